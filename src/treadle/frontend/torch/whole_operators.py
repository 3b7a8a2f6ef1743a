"""Keeping whole the calls that torch would rewrite, with other results, before a backend sees them.

Its nearest-neighbour interpolation picks other pixels than in eager mode, and its attention adds a boolean mask.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.products import attention
from treadle.frontend.torch.resizing import nearest
from treadle.frontend.torch.tensors import memory_order
from treadle.ir.graph import Value

_NEAREST = {"nearest": "upsample_nearest", "nearest-exact": "upsample_nearest_exact"}


def _resized_example(x: Tensor, shape: list[int], order: list[int], _scales: list[float]) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _nearest_in_torch(name: str, x: Tensor, shape: list[int], order: list[int], scales: list[float]) -> Tensor:
    resized = getattr(torch.ops.aten, f"{name}{x.ndim - 2}d")(x, shape[2:], *scales)
    return _resized_example(x, shape, order, scales).copy_(resized)


def _keep_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes, ctx.scales = (output.shape[2:], inputs[0].shape), inputs[3]


def _nearest_gradient(name: str, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    backward = getattr(torch.ops.aten, f"{name}{gradient.ndim - 2}d_backward")
    return backward(gradient, *ctx.sizes, *ctx.scales), None, None, None


_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
_LIBRARY.define("attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool gqa) -> Tensor")
for _name, _torchs in zip(_NEAREST.values(), ("upsample_nearest", "_upsample_nearest_exact")):
    _LIBRARY.define(f"{_name}(Tensor x, SymInt[] shape, int[] order, float[] scales) -> Tensor")
    _LIBRARY.impl(_name, partial(_nearest_in_torch, _torchs), "CPU")
    torch.library.register_fake(f"treadle::{_name}", _resized_example)
    torch.library.register_autograd(f"treadle::{_name}", partial(_nearest_gradient, _torchs), setup_context=_keep_sizes)


whole_attention = torch.ops.treadle.attention


@torch.library.register_fake("treadle::attention")
def _in_torch(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: Any, gqa: bool) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=gqa)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _attention_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Those of torch's plain spelling, which computes the scores again and so keeps none."""
    needs = ctx.needs_input_grad
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        args = [x.detach().requires_grad_() if needed else x for x, needed in zip(ctx.saved_tensors, needs)]
        found = iter(torch.autograd.grad(_in_torch(*args, *ctx.options), list(compress(args, needs)), gradient))
    return tuple(next(found) if needed else None for needed in needs)


_LIBRARY.impl("attention", _in_torch, "CPU")
torch.library.register_autograd("treadle::attention", _attention_gradients, setup_context=_keep_arguments)


@converts("treadle::attention")
def _convert_attention(node: Node, q: Value, k: Value, v: Value, mask: Any, *options: Any) -> Value:
    return attention(node, q, k, v, mask, 0, *options)


@converts(*(f"treadle::{name}" for name in _NEAREST.values()))
def _convert_nearest(node: Node, x: Value, shape: list[Any], _order: Any, scales: list[float]) -> Value:
    return nearest(node, x, shape[2:], *scales)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p or torch.is_autocast_enabled("cpu"):  # torch draws the numbers, and chooses the types
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return whole_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)


def _interpolation(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def interpolate(*args: Any, **kwargs: Any) -> Tensor:
        """Torch's own result checks the arguments, and gives the shape and the strides."""
        given, result = inspect.signature(function).bind(*args, **kwargs).arguments, function(*args, **kwargs)
        if (name := _NEAREST.get(given.get("mode", "nearest"))) is None:
            return result
        scales = [] if given.get("recompute_scale_factor") else given.get("scale_factor") or []
        scales = scales if isinstance(scales, tuple | list) else [scales] * (result.ndim - 2)
        operator = getattr(torch.ops.treadle, name)
        return operator(given["input"].to(result.dtype), result.shape, memory_order(result), list(map(float, scales)))

    return interpolate


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    functional.scaled_dot_product_attention: _attention,
    **{f: _interpolation(f) for f in (functional.interpolate, functional.upsample, functional.upsample_nearest)},
}


def keep_whole(module: fx.GraphModule) -> None:
    """Changes a graph from TorchDynamo, and those of its branches and loops."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.op == "call_function":
                    node.target = _REPLACEMENTS.get(node.target, node.target)
            each.recompile()
