"""Folding batch normalisation, and any other constant scale of the channels, into the weights before it."""

import numpy as np

from treadle.ir.expr import ONE
from treadle.ir.graph import Constant, Graph, OpCall, Value
from treadle.ops.broadcasting import same_shape
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.shapes import with_rank
from treadle.passes.simplify.constant_folding import fold

FOLDED_TYPES = ("float32", "float64")
"""Half-precision weights would lose too much by being rounded again, and could overflow."""
_FAR_DEVIATIONS = 16
_LARGEST_SCALE = 2.0**24
"""A larger one might make a weight overflow, though no result does."""


def fold_batch_norms(graph: Graph) -> Graph:
    return rewrite(graph, fold, _expand_batch_norm, _scale_weights, _merge_biases)


def _expand_batch_norm(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    if call.op.name != "nn.batch_norm" or call.args[0].dtype not in FOLDED_TYPES:
        return None
    x, *parameters = call.args
    arrays = [each.numpy().astype(np.float64) for each in parameters if isinstance(each, Constant)]
    if len(arrays) != len(parameters):
        return None
    gamma, beta, mean, variance = arrays
    shape = (-1, *[1] * (len(x.shape) - 1 - call.attrs["axis"] % len(x.shape)))
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + call.attrs["epsilon"])
        # A mean of many deviations is taken off first, which is all but exact, unless `x` is a rounded sum anyway.
        is_far = (mean * mean > _FAR_DEVIATIONS**2 * (variance + call.attrs["epsilon"])).any()
        centres_first = is_far and not _is_biased_product(graph, x)
        shift = beta if centres_first else beta - mean * scale
        mean, scale, shift = (each.astype(x.dtype).reshape(shape) for each in (mean, scale, shift))
    if not np.isfinite([scale, shift]).all():
        return None
    if centres_first:
        x = graph.emit(op("subtract", x, Constant.of(mean, f"{results[0].name}_mean")))
    scaled = graph.emit(op("multiply", x, Constant.of(scale, f"{results[0].name}_scale")))
    return graph.emit(op("add", scaled, Constant.of(shift, f"{results[0].name}_shift")))


def _is_biased_product(graph: Rewriter, value: Value) -> bool:
    """With a constant bias, or with none."""
    summed = (_with_constant(graph.producer(value), "add", value) or (value,))[0]
    gemm = graph.producer(summed)
    return gemm is not None and _channel_axes(gemm, summed) is not None


def _scale_weights(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """`(x @ w + bias) * scale` is `x @ (w * scale) + bias * scale`."""
    if not (operands := _with_constant(call, "multiply", results[0])) or graph.readers(operands[0]):
        return None
    value, scale = operands
    add = _with_constant(graph.producer(value), "add", value)
    summed = add[0] if add else value
    gemm = graph.producer(summed)
    if not gemm or (add and graph.readers(summed) > 1) or not (axes := _channel_axes(gemm, summed)):
        return None
    (data, weight), (result_axis, weight_axis) = gemm.args, axes
    if not isinstance(weight, Constant) or weight.dtype != scale.dtype or graph.readers(weight) > 1:
        return None
    if any(
        size is not ONE for axis, size in enumerate(with_rank(scale.shape, len(value.shape))) if axis != result_axis
    ):
        return None
    if not (np.abs(scale.numpy()) <= _LARGEST_SCALE).all():
        return None
    factors = Constant.of(scale.numpy().reshape(-1, *[1] * (len(weight.shape) - 1 - weight_axis)), scale.name)
    bias = graph.emit(op("multiply", add[1], scale)) if add else None
    scaled = graph.emit(OpCall(gemm.op, (data, graph.emit(op("multiply", weight, factors))), gemm.attrs), [summed])
    return graph.emit(op("add", scaled, bias), absorbing=[value]) if bias else scaled


def _merge_biases(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """Only after a GEMM, whose sum is reordered anyway: elsewhere `x + c - c` may be meant to round `x`."""
    if not (outer := _with_constant(call, "add", results[0])) or graph.readers(outer[0]):
        return None
    if not (inner := _with_constant(graph.producer(outer[0]), "add", outer[0])):
        return None
    gemm = graph.producer(inner[0])
    if not gemm or not _channel_axes(gemm, inner[0]):
        return None
    a, b = inner[1], outer[1]
    sizes = a.type.static_shape or (), b.type.static_shape or ()
    if np.prod(np.broadcast_shapes(*sizes)) > max(map(np.prod, sizes)):
        return None
    return graph.emit(op("add", inner[0], graph.emit(op("add", a, b))), absorbing=[outer[0]])


def _with_constant(call: OpCall | None, name: str, result: Value) -> tuple[Value, Constant] | None:
    """The operands of a call of `name` on a constant and a value that it does not stretch, the constant last."""
    if call and call.op.name == name and result.dtype in FOLDED_TYPES:
        for value, constant in (call.args, call.args[::-1]):
            if isinstance(constant, Constant) and value.dtype == constant.dtype:
                return (value, constant) if same_shape(value.shape, result.shape) else None
    return None


def _channel_axes(call: OpCall, result: Value) -> tuple[int, int] | None:
    """Where the output channels of a GEMM are: in its result, and in its weights."""
    if call.op.name == "matmul" and len(call.args[1].shape) > 1:
        return len(result.shape) - 1, len(call.args[1].shape) - 1
    if "kernel_layout" in call.attrs and (call.attrs["groups"] == 1 or not call.op.name.endswith("_transpose")):
        layout = call.attrs["out_layout"] or call.attrs["data_layout"]
        return layout.index("C"), call.attrs["kernel_layout"].index("O")
    return None
