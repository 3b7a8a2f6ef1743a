"""Converters of reductions, softmax and normalisations."""

import math
from collections.abc import Sequence

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.composites import require_extremes
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import with_channels
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import product
from treadle.ir.graph import Value
from treadle.ops.axes import position, positions

_PLAIN = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min", "ReduceProd": "prod"}
_AROUND_A_SUM = {
    "ReduceL1": ("abs", None),
    "ReduceL2": ("square", "sqrt"),
    "ReduceSumSquare": ("square", None),
    "ReduceLogSum": (None, "log"),
}


def _reduced_axes(node: Node) -> Sequence[int]:
    axes, skip = node.axes(1, since=13 if node.op_type == "ReduceSum" else 18), node.attribute("noop_with_empty_axes")
    return sorted(positions(axes or (() if skip else None), len(node.input().shape)))


def _in_floats(node: Node) -> Value:
    dtype = node.input().dtype
    return node.graph.cast(node.input(), dt.accumulator(dtype) if dtype in dt.FLOATS else "float64")


def for_squares(node: Node) -> Value:
    """The input in a type in which its squares neither overflow nor vanish, if there is one."""
    return node.graph.cast(node.input(), "float32" if node.input().dtype == "float16" else "float64")


@converts(*_PLAIN)
def _reduce(node: Node) -> Value:
    axes, keepdims = _reduced_axes(node), bool(node.attribute("keepdims"))
    return node.emit(_PLAIN[node.op_type], node.input(), axis=axes, keepdims=keepdims) if axes else node.input()


@converts(*_AROUND_A_SUM)
def _reduce_around_a_sum(node: Node) -> Value:
    (before, after), dtype = _AROUND_A_SUM[node.op_type], node.input().dtype
    x = for_squares(node) if after else _in_floats(node) if dtype in dt.FLOATS else node.input()
    x = node.emit(before, x) if before else x
    total = node.emit("sum", x, axis=_reduced_axes(node), keepdims=bool(node.attribute("keepdims")))
    return node.graph.cast(node.emit(after, total) if after else total, dtype)


@converts("ReduceLogSumExp")
def _reduce_log_sum_exp(node: Node) -> Value:
    x, axes, keepdims = _in_floats(node), _reduced_axes(node), bool(node.attribute("keepdims"))
    peak = node.emit("max", x, axis=axes, keepdims=True)
    shift = node.emit("where", node.emit("isfinite", peak), peak, scalar(0, x.dtype))
    total = node.emit("sum", node.emit("exp", node.emit("subtract", x, shift)), axis=axes, keepdims=keepdims)
    result = node.emit("add", node.emit("log", total), node.graph.respell(shift, total.shape))
    return node.graph.cast(result, node.input().dtype)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Value:
    keepdims, last = bool(node.attribute("keepdims")), bool(node.attribute("select_last_index"))
    x = node.input()
    axis = position(node.attribute("axis"), len(x.shape))
    require_extremes(node.graph, x, [axis])
    return node.emit(node.op_type.lower(), x, axis=axis, keepdims=keepdims, select_last_index=last)


@converts("CumSum", "CumProd")
def _running_total(node: Node) -> Value:
    exclusive, reverse = bool(node.attribute("exclusive")), bool(node.attribute("reverse"))
    return node.emit(node.op_type.lower(), node.input(), axis=node.number(1), exclusive=exclusive, reverse=reverse)


@converts("LogCumSumExp")
def _log_cum_sum_exp(node: Node) -> Value:
    return node.emit("logcumsumexp", node.input(), axis=node.attribute("axis"))


def as_rows(node: Node) -> tuple[Value, int]:
    """The input of a softmax or its kin, and its axis. Before opset 13 all the later axes counted as part of that."""
    x = node.input()
    axis = position(node.attribute("axis"), len(x.shape))
    return x if node.opset >= 13 else node.graph.respell(x, (*x.shape[:axis], product(x.shape[axis:]))), axis


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Value:
    (x, axis), op = as_rows(node), "nn.softmax" if node.op_type == "Softmax" else "nn.log_softmax"
    return node.graph.respell(node.emit(op, x, axis=axis), node.input().shape)


@converts("LRN")
def _lrn(node: Node) -> Value:
    return node.emit(
        "nn.lrn", node.input(), **{name: node.attribute(name) for name in ("size", "bias", "alpha", "beta")}
    )


def normalized_rows(node: Node, op: str) -> tuple[Value, list[int]]:
    """The result of a normalisation over the last axes, and those axes."""
    node.choice("stash_type", (1,))
    x, epsilon = node.input(), node.attribute("epsilon")
    axes = list(range(position(node.attribute("axis"), len(x.shape)), len(x.shape)))
    parameters, row = [each for each in (node.input(1), node.optional(2)) if each is not None], x.shape[axes[0] :]
    if all(p.dtype == x.dtype and len(p.shape) == len(row) and all(map(equal, p.shape, row)) for p in parameters):
        return node.emit(op, x, *parameters, axes=axes, epsilon=epsilon), axes
    result = node.graph.cast(node.emit(op, x, axes=axes, epsilon=epsilon), parameters[0].dtype)
    for combine, parameter in zip(("multiply", "add"), parameters):
        result = node.emit(combine, result, parameter)
    return result, axes


@converts("RMSNormalization")
def _rms_normalization(node: Node) -> Value:
    return normalized_rows(node, "nn.rms_norm")[0]


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> tuple[Value, ...]:
    result, axes = normalized_rows(node, "nn.layer_norm")
    if not any(node.outputs[1:]):
        return (result,)
    x = node.graph.cast(node.input(), "float32")
    mean = node.emit("mean", x, axis=axes, keepdims=True)
    variance = node.emit("mean", node.emit("square", node.emit("subtract", x, mean)), axis=axes, keepdims=True)
    return result, mean, node.emit("rsqrt", node.emit("add", variance, scalar(node.attribute("epsilon"), x.dtype)))


def _trained(node: Node, x: Value, parameters: list[Value]) -> tuple[list[Value], list[Value]]:
    """The parameters with the batch's own statistics, and the running statistics after this batch."""
    emit, axes, momentum = node.emit, [0, *range(2, len(x.shape))], node.attribute("momentum")
    x = node.graph.cast(x, dt.accumulator(x.dtype))
    mean = emit("mean", x, axis=axes, keepdims=True)
    statistics = [emit("flatten", mean), emit("mean", emit("square", emit("subtract", x, mean)), axis=axes)]

    def running(old: Value, new: Value) -> Value:
        kept = emit("multiply", node.graph.cast(old, x.dtype), scalar(momentum, x.dtype))
        return node.graph.cast(emit("add", kept, emit("multiply", new, scalar(1 - momentum, x.dtype))), old.dtype)

    return parameters[:2] + statistics, list(map(running, parameters[2:], statistics))


@converts("BatchNormalization")
def _batch_normalization(node: Node) -> list[Value]:
    node.ignore("momentum")  # this updates the statistics in training
    is_training, (x, *parameters) = node.attribute("training_mode"), node.inputs
    if any(node.outputs[1:]) and not is_training:
        raise UnsupportedError("training mode is supported only from opset 14; export the model for inference")
    channels = x if len(x.shape) > 1 else node.graph.reshape(x, (-1, 1))
    if not node.attribute("spatial", 1):  # statistics for each element of a sample, not each channel
        channels = node.graph.respell(channels, (channels.shape[0], product(channels.shape[1:])))
        parameters = [node.graph.reshape(each, channels.shape[1:]) for each in parameters]
    channels = with_channels(node.graph, channels, parameters[0].type.size)
    parameters, running = _trained(node, channels, parameters) if is_training else (parameters, [])
    result = node.emit("nn.batch_norm", channels, *parameters, axis=1, epsilon=node.attribute("epsilon"))
    return [node.graph.respell(result, x.shape), *running]


@converts("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: Node) -> Value:
    node.choice("stash_type", (1,))
    x, *parameters = node.inputs
    if len(x.shape) < 2:
        raise ModelError(f"a tensor of shape {list(x.shape)} has no channels")
    groups, channels = node.attribute("num_groups", parameters[0].type.size), x.shape[1]
    if node.op_type == "GroupNormalization" and node.opset < 21:  # a scale and a bias for each group, not each channel
        columns = [node.graph.reshape(each, (groups, 1)) for each in parameters]
        spread = [node.emit("broadcast_to", each, shape=(groups, channels // groups)) for each in columns]
        parameters = [node.graph.reshape(each, [channels]) for each in spread]
    x = with_channels(node.graph, x, parameters[0].type.size)
    axes, epsilon = list(range(2, len(x.shape))), node.attribute("epsilon")
    return node.emit("nn.group_norm", x, *parameters, num_groups=groups, channel_axis=1, axes=axes, epsilon=epsilon)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Value:
    emit, x = node.emit, for_squares(node)
    axes = sorted(positions(node.attribute("axes") or None, len(x.shape)))
    for _ in range(2):  # the second takes out the rounding of the first mean, which a deviation of 0 would magnify
        x = emit("subtract", x, emit("mean", x, axis=axes, keepdims=True))
    deviation = emit("sqrt", emit("mean", emit("square", x), axis=axes, keepdims=True))
    divisor = emit("add", deviation, scalar(node.attribute("epsilon", 1e-9), x.dtype))
    return node.graph.cast(emit("divide", x, divisor), node.input().dtype)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Value:
    x, order = for_squares(node), node.choice("p", (2, 1))
    terms = node.emit("abs" if order == 1 else "square", x)
    norm = node.emit("sum", terms, axis=[node.attribute("axis")], keepdims=True)
    norm = norm if order == 1 else node.emit("sqrt", norm)
    divisor = node.emit("where", node.emit("equal", norm, scalar(0, x.dtype)), scalar(math.inf, x.dtype), norm)
    return node.graph.cast(node.emit("divide", x, divisor), node.input().dtype)
