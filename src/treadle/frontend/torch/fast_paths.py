"""The fused operators that torch's transformer layers call for inference, spelled out. Torch has no such spelling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.frontend.torch.whole_operators import whole_attention

_KEY_PADDING = 1
"""The kind of mask that has a row for each sample. The others broadcast as they are."""


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    query, key, value = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is None:
        weights = scores.softmax(-1)
        mixed = weights @ value
    else:  # whatever is not zero hides a key, even in a mask of floats
        visible = (mask[:, None, None] if mask_type == _KEY_PADDING and mask.ndim == 2 else mask) == 0
        weights = torch.where(visible, scores, -math.inf).softmax(-1)
        mixed = whole_attention(query, key, value, visible, False, None, False)
        mixed = torch.where(visible.any(-1, keepdim=True), mixed, math.nan)  # here torch gives no zeros
    result = functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else result.new_empty(0)


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        norm = [width], scale, shift, epsilon
        x = x + block(functional.layer_norm(x, *norm)) if norm_first else functional.layer_norm(x + block(x), *norm)
    return x


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
