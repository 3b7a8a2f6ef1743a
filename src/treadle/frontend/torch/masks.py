"""Recognising the boolean masks of attention, which torch's layers turn into 0 and minus infinity, and add."""

import math
from typing import Any

import torch
from torch import fx

from treadle.frontend.torch.node import Node
from treadle.frontend.torch.views import viewed_by
from treadle.ir.graph import Value

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default, aten._unsafe_view.default, aten.constant_pad_nd.default)
_FILLS = (aten.scalar_tensor.default, aten.full.default, aten.full_like.default)


def _origin(node: fx.Node) -> fx.Node:
    """Where the elements were computed."""
    while viewed_by(node) or node.target in _COPIES:
        node = node.all_input_nodes[0]
    return node


def _fill(node: Any) -> Any:
    return node.args[-1] if node.target in _FILLS else None


def was_boolean(mask: Any) -> bool:
    """Whether an argument is a boolean mask as floats, or the sum of one and another mask."""
    if not isinstance(mask, fx.Node):
        return False
    mask = _origin(mask)
    if mask.target is aten.add.Tensor:
        return any(map(was_boolean, mask.args))
    return mask.target is aten.where.self and set(map(_fill, mask.args[1:])) == {0, -math.inf}


def with_selection(node: Node, source: Any, mask: Value) -> list[Value]:
    """The mask that `source` has become, and the boolean one that it stands for, if any."""
    selects = mask.dtype != "bool" and was_boolean(source)
    return [mask, node.compute("not_equal", mask, -math.inf)] if selects else [mask]


def mask_of_scores(scores: fx.Node) -> Any:
    """`nn.MultiheadAttention` computes its weights as `softmax(baddbmm(mask, ...))` when it returns them."""
    is_masked = scores.target is aten.baddbmm.default and not scores.kwargs and was_boolean(scores.args[0])
    return scores.args[0] if is_masked and [user.target for user in scores.users] == [aten._softmax.default] else None


def mask_of_weights(weights: fx.Node) -> Any:
    """The mask of such a softmax."""
    while weights.target in (aten.clone.default, aten.alias.default):
        weights = weights.all_input_nodes[0]
    is_softmax = weights.target is aten._softmax.default and weights.args[1] == -1
    return mask_of_scores(weights.all_input_nodes[0]) if is_softmax else None
