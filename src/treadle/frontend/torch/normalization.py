"""Converters of softmax and the normalisations, which stay whole so that each is one kernel."""

from typing import Any

from treadle.arith.analyzer import simplify
from treadle.errors import UnsupportedError
from treadle.frontend.builder.movement import with_channels
from treadle.frontend.torch.creation import filled
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.reductions import moments
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Constant, Value
from treadle.ops.masking import zero_where_hidden

Results = tuple[Value | None, ...]


@converts("_softmax _log_softmax")
def _softmax(node: Node, x: Value, dim: int, _half_to_float: bool) -> Value:
    x, axis = node.along(node.tensor(x), dim)
    return node.emit(f"nn.{node.name[1:]}", x, axis=axis)


@converts("_safe_softmax")
def _safe_softmax(node: Node, x: Value, dim: int, _dtype: Any) -> Value:
    x, axis = node.along(node.tensor(x), dim)
    return zero_where_hidden(node.emit, node.emit("nn.softmax", x, axis=axis), x, axis, x.dtype)


def _with_statistics(node: Node, result: Value, x: Value, axes: list[int], epsilon: float, keepdim: bool) -> Results:
    """The result, the mean and the reciprocal of the standard deviation."""
    if not (node.is_used(1) or node.is_used(2)):
        return result, None, None
    variance, mean = moments(node, node.operand(x), axes, keepdim)
    return result, mean, node.emit("rsqrt", node.compute("add", variance, epsilon))


def _scale_and_shift(node: Node, shape: Any, weight: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return weight or filled(node, shape, 1), bias or filled(node, shape, 0)


@converts("native_layer_norm")
def _layer_norm(node: Node, x: Value, row: list[Any], weight: Value | None, bias: Value | None, eps: Any) -> Results:
    axes, epsilon = list(range(len(x.shape) - len(row), len(x.shape))), node.constant(eps, "eps")
    parameters = _scale_and_shift(node, row, weight, bias) if bias else (weight,)
    result = node.emit("nn.layer_norm", x, *parameters, axes=axes, epsilon=epsilon)
    return _with_statistics(node, result, x, axes, epsilon, True)


@converts("native_group_norm")
def _group_norm(
    node: Node, x: Value, weight: Value | None, bias: Value | None, _n: Any, _c: Any, _area: Any, groups: int, eps: Any
) -> Results:
    given = weight or bias
    x = with_channels(node.graph, x, given.shape[0] if given else simplify(x.shape[1] // groups * groups))
    (batch, channels, *image), epsilon = x.shape, node.constant(eps, "eps")
    parameters, axes = _scale_and_shift(node, [channels], weight, bias), list(range(2, len(x.shape)))
    result = node.emit("nn.group_norm", x, *parameters, num_groups=groups, channel_axis=1, axes=axes, epsilon=epsilon)
    grouped = node.graph.respell(x, [batch, groups, product([channels // groups, *image])])
    return _with_statistics(node, result, grouped, [2], epsilon, False)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    node: Node, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, _rate: Any, eps: Any
) -> Results:
    x = with_channels(node.graph, x, mean.shape[0])
    parameters, nothing = _scale_and_shift(node, x.shape[1:2], weight, bias), filled(node, [0], 0)
    epsilon = node.constant(eps, "eps")
    if all(isinstance(each, Constant) for each in (weight, bias, mean, variance) if each):
        return node.emit("nn.batch_norm", x, *parameters, mean, variance, axis=1, epsilon=epsilon), nothing, nothing
    # Nothing can be folded into the weights before it, but elementwise operators still join their kernel.
    x, scale, shift, mean, variance = (node.tensor(each, node.wide) for each in (x, *parameters, mean, variance))
    scale = node.emit("divide", scale, node.emit("sqrt", node.compute("add", variance, epsilon)))
    for op, parameter in (("subtract", mean), ("multiply", scale), ("add", shift)):
        x = node.emit(op, x, node.graph.reshape(parameter, [-1, *[1] * len(x.shape[2:])]))
    return x, nothing, nothing


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_by_its_own(
    node: Node, x: Value, weight: Value | None, bias: Value | None, training: bool, _rate: Any, eps: Any
) -> Results:
    """Instance normalisation comes as this, with the batch among the channels."""
    if not training:
        raise UnsupportedError("it has no statistics to normalise by")
    axes, epsilon = [0] * (x.shape[0] is not ONE) + list(range(2, len(x.shape))), node.constant(eps, "eps")
    result = node.emit("nn.layer_norm", node.operand(x), axes=axes, epsilon=epsilon)
    for op, parameter in (("multiply", weight), ("add", bias)):
        if parameter:
            result = node.emit(op, result, node.graph.reshape(node.operand(parameter), [-1, *[1] * len(x.shape[2:])]))
    return _with_statistics(node, result, x, [0, *range(2, len(x.shape))], epsilon, False)
