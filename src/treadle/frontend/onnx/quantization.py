"""Converters of quantised operators.

A product multiplies the 8-bit operands as they are, and sums in int32. Zero points are taken out of the sum, where
they become corrections by the sums of rows and columns. Integers wrap, so that changes no result.
"""

import math
from collections.abc import Sequence

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.composites import matrix_product
from treadle.frontend.builder.folding import is_scalar_constant, scalar
from treadle.frontend.builder.movement import with_channels
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.node import Node, converts
from treadle.frontend.onnx.windows import along_channels, filter_sizes, spatial_rank, window_attributes
from treadle.ir.expr import ONE, ZERO, Expr, ceildiv
from treadle.ir.graph import Constant, Value
from treadle.ops.axes import position, with_item
from treadle.ops.blocks.formats import format_named

_GGUF = [f"gguf:{name}" for name in "q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k".split()]  # noqa: SIM905


def _is_zero(zero_point: Value | None) -> bool:
    return zero_point is None or (isinstance(zero_point, Constant) and not zero_point.numpy().any())


def _spread(node: Node, parameter: Value) -> Value:
    """A scale or a zero point, whether for the tensor, an axis or blocks, in a shape that broadcasts to the input's."""
    shape, axis, block = node.input().shape, node.attribute("axis", 1), node.attribute("block_size", 0)
    if parameter.type.size is ONE and len(parameter.shape) <= 1:
        return node.graph.respell(parameter, ())
    axis = position(axis, len(shape))
    if block <= 0:
        return node.graph.reshape(parameter, with_item([ONE] * len(shape), axis, shape[axis]))
    return spread_over_blocks(node, parameter, shape, axis, block)


def spread_over_blocks(node: Node, parameter: Value, shape: Sequence[Expr], axis: int, block: int) -> Value:
    if len(parameter.shape) != len(shape):
        raise ModelError(f"blocks of {list(shape)} cannot have parameters of shape {list(parameter.shape)}")
    node.graph.agree(parameter.shape[axis], ceildiv(shape[axis], block))
    return node.emit("spread_blocks", parameter, axis=axis, block=block, size=shape[axis])


def _named_dtype(node: Node, attribute: str) -> str | None:
    return dtype_of(code, f"its {attribute}") if (code := node.attribute(attribute)) else None


@converts("QuantizeLinear")
def _quantize_linear(node: Node) -> Value:
    node.ignore("saturate")  # this is about 8-bit floats
    scale, zero, dtype = node.input(1), node.optional(2), _named_dtype(node, "output_dtype")
    if zero is not None and dtype not in (None, zero.dtype):
        raise ModelError(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    precision = _named_dtype(node, "precision") or (scale.dtype if scale.dtype in dt.FLOATS else "float64")
    zero = scalar(0, dtype or "uint8") if zero is None else _spread(node, zero)
    return node.emit("quantize_linear", node.input(), _spread(node, node.graph.cast(scale, precision)), zero)


@converts("DequantizeLinear")
def _dequantize_linear(node: Node) -> Value:
    x, scale = node.input(), _spread(node, node.input(1))
    zero = scalar(0, x.dtype) if _is_zero(node.optional(2)) else _spread(node, node.input(2))
    return node.emit("dequantize_linear", x, scale, zero, out_dtype=_named_dtype(node, "output_dtype"))


@converts("DequantizePacked")
def _dequantize_packed(node: Node) -> Value:
    name, shape, x = node.choice("format", _GGUF).removeprefix("gguf:"), node.attribute("shape"), node.input()
    format, dtype = format_named(name), _named_dtype(node, "output_dtype") or "float32"
    if not shape or min(shape) < 0 or shape[-1] % format.values or len(x.shape) != 1 or dtype not in dt.FLOATS:
        raise ModelError(f"it takes a vector of bytes, and gives floats in rows of a multiple of {format.values}")
    rows = node.graph.reshape(x, (math.prod(shape[:-1]), shape[-1] // format.values * format.size))
    if not all(shape):
        return node.emit("zeros", shape=shape, dtype=dtype)
    return node.graph.cast(node.graph.respell(node.emit("dequantize_blocks", rows, format=name), shape), dtype)


def _extreme(node: Node, name: str, x: Value) -> Value:
    """Of each row first, which threads can share out."""
    rows = node.emit(name, x, axis=-1) if len(x.shape) > 1 else x
    return node.emit(name, node.emit("flatten", rows))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> tuple[Value, ...]:
    x, emit = node.input(), node.emit
    zero = scalar(0, x.dtype)
    low, high = emit("minimum", _extreme(node, "min", x), zero), emit("maximum", _extreme(node, "max", x), zero)
    step = emit("divide", emit("subtract", high, low), scalar(255, x.dtype))
    scale = emit("where", emit("equal", high, low), scalar(1, x.dtype), step)
    zero_point = emit("quantize_linear", emit("negative", low), scale, scalar(0, "uint8"))
    return emit("quantize_linear", x, scale, zero_point), scale, zero_point


def _for_rows(node: Node, parameter: Value) -> Value:
    """A vector with an element for each row of a matrix becomes a column."""
    if parameter.type.size is ONE:
        return node.graph.respell(parameter, ())
    return node.graph.respell(parameter, (*parameter.shape, ONE)) if len(parameter.shape) == 1 else parameter


def _for_columns(node: Node, parameter: Value) -> Value:
    return node.graph.respell(parameter, ()) if parameter.type.size is ONE else parameter


def _integer_product(node: Node, a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    """`(a - a_zero) @ (b - b_zero)`."""
    emit, cast = node.emit, node.graph.cast
    if b.dtype == "uint8" and isinstance(b, Constant) and isinstance(b_zero, Constant):
        # Less 128, weights suit the instructions for bytes, and a zero point of 128 needs no correction.
        b, b_zero = (cast(emit("bitwise_xor", x, scalar(128, "uint8")), "int8") for x in (b, b_zero))
    result, both_matrices = matrix_product(node.graph, a, b, "int32"), min(len(a.shape), len(b.shape)) > 1
    rows, depth = cast(a, "int32"), -min(len(b.shape), 2)
    if a_zero is not None and not _is_zero(a_zero):
        a_zero = cast(_for_rows(node, a_zero), "int32")
        columns = emit("sum", cast(b, "int32"), axis=depth, keepdims=both_matrices)
        result, rows = emit("subtract", result, emit("multiply", columns, a_zero)), emit("subtract", rows, a_zero)
    if b_zero is not None and not _is_zero(b_zero):
        sums = emit("sum", rows, axis=-1, keepdims=len(b.shape) > 1)
        result = emit("subtract", result, emit("multiply", sums, cast(_for_columns(node, b_zero), "int32")))
    return result


def _padded_with(node: Node, x: Value, zero: Value, padding: list[Expr]) -> Value:
    rank = spatial_rank(x)
    widths = [ZERO] * 4 + [padding[axis + side] for axis in range(rank) for side in (0, rank)]
    if all(width is ZERO for width in widths):
        return x
    if isinstance(zero, Constant) and is_scalar_constant(zero):
        return node.emit("nn.pad", x, pad_width=widths, pad_value=zero.numpy().item())
    return node.emit("add", node.emit("nn.pad", node.emit("subtract", x, zero), pad_width=widths), zero)


def _integer_convolution(node: Node, x: Value, x_zero: Value | None, weight: Value, weight_zero: Value | None) -> Value:
    """Weights that are not centred on 0 are moved there, and then take 16 bits."""
    emit, cast, rank, groups = node.emit, node.graph.cast, spatial_rank(x), node.attribute("group")
    window = window_attributes(node, filter_sizes(node, weight))
    x = with_channels(node.graph, x, weight.shape[1] * groups)
    if weight_zero is not None and not _is_zero(weight_zero):
        centres = node.graph.reshape(cast(weight_zero, "int16"), (-1, *[ONE] * (rank + 1)))
        weight = emit("subtract", cast(weight, "int16"), centres)
    if x_zero is None or _is_zero(x_zero):
        return emit(f"nn.conv{rank}d", x, weight, groups=groups, out_dtype="int32", **window)
    x_zero = node.graph.reshape(x_zero, ())
    x = _padded_with(node, x, x_zero, window.pop("padding"))
    result = emit(f"nn.conv{rank}d", x, weight, groups=groups, out_dtype="int32", **window)
    totals = along_channels(node, emit("sum", cast(weight, "int32"), axis=list(range(1, rank + 2))), result)
    return emit("subtract", result, emit("multiply", totals, cast(x_zero, "int32")))


def _requantized(node: Node, sums: Value, left_scale: Value, right_scale: Value) -> Value:
    """The result of a QLinear operator, whose own scale and zero point are its inputs 6 and 7."""
    scale, zero = (_for_rows(node, node.input(position)) for position in (6, 7))
    left, right, scale, sums = (node.graph.cast(x, "float32") for x in (left_scale, right_scale, scale, sums))
    factor = node.emit("divide", node.emit("multiply", left, right), scale)
    return node.emit("quantize_linear", node.emit("multiply", sums, factor), scalar(1, "float32"), zero)


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Value:
    return _integer_product(node, node.input(0), node.optional(2), node.input(1), node.optional(3))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, *_ = node.inputs
    sums = _integer_product(node, a, a_zero, b, b_zero)
    return _requantized(node, sums, _for_rows(node, a_scale), _for_columns(node, b_scale))


@converts("ConvInteger")
def _conv_integer(node: Node) -> Value:
    return _integer_convolution(node, node.input(0), node.optional(2), node.input(1), node.optional(3))


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> Value:
    sums = _integer_convolution(node, node.input(0), node.input(2), node.input(3), node.input(5))
    if (bias := node.optional(8)) is not None:
        sums = node.emit("add", sums, along_channels(node, bias, sums))
    return _requantized(node, sums, node.graph.reshape(node.input(1), ()), along_channels(node, node.input(4), sums))
