"""Converters of ONNX Runtime's operators on weights in blocks, written from its schemas."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.microsoft.domain import DOMAIN
from treadle.frontend.onnx.narrow_integers import NarrowIntegers
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.frontend.onnx.quantization import spread_over_blocks
from treadle.ir.expr import ONE, ZERO, as_index, as_indices, static
from treadle.ir.graph import Constant, TensorType, Value
from treadle.ops.axes import position, with_item
from treadle.ops.blocks.linear import Part, linear_blocks, unpack_bits

_SCALES = ("float32", "float16", "bfloat16")
_INT8_ACTIVATIONS = 4


def _constant(node: Node, place: int, dtypes: Sequence[str], *shape: int) -> Constant:
    """An input with as many elements as this shape. Exporters differ in how they spell it, and may reshape it."""
    value, name = node.input(place), node.input_name(place)
    if value.dtype not in dtypes or static(value.type.size) != math.prod(shape):
        wanted = f"{' or '.join(dtypes)} of shape {list(shape)}"
        raise ModelError(f"its input {name} must be {wanted}, not {value.dtype} of shape {list(value.shape)}")
    if (constant := node.graph.constant_behind(value)) is None:
        raise UnsupportedError(f"its input {name} must be an initializer")
    return constant


def _block_size(node: Node) -> int:
    if (block := node.attribute("block_size")) < 16 or block & block - 1:
        raise ModelError(f"its block_size must be a power of 2 and at least 16, not {block}")
    return block


def _matrix(node: Node, codes: Constant, rows: int, columns: int) -> Value:
    """The weights in float32, with columns to spare. Nodes that share their initializers share the bytes."""
    bits, block = node.choice("bits", (4, 2, 8)), _block_size(node)
    count = -(-columns // block)
    scales, zeros = _constant(node, 2, _SCALES, rows, count), None
    if node.has_input(3):
        width = -(-count * bits // 8) if node.input(3).dtype == "uint8" else count
        zeros = _constant(node, 3, ("uint8", *_SCALES), rows, width)

    def part(constant: Constant) -> Part:
        return Part(constant.dtype, lambda: constant.numpy().reshape(rows, -1))

    if (key := (codes, scales, zeros, rows, columns, bits, block)) not in node.scope.blocks:
        centres = part(zeros) if zeros else None
        if zeros and zeros.dtype == "uint8":
            centres = Part("uint8", lambda: unpack_bits(part(zeros).fetch(), bits))
        shape = rows, columns
        node.scope.blocks[key] = linear_blocks(codes.name, shape, bits, block, part(codes), part(scales), centres)
    data, format = node.scope.blocks[key]
    return node.emit("dequantize_blocks", data, format=format)


@converts_extension(
    DOMAIN,
    "MatMulNBits",
    "A B scales",
    "zero_points g_idx bias",
    K=0,
    N=0,
    accuracy_level=0,
    bits=4,
    block_size=0,
    weight_prepacked=0,
)
def _matmul_n_bits(node: Node) -> Value:
    graph, x, depth, width = node.graph, node.input(), node.attribute("K"), node.attribute("N")
    node.choice("weight_prepacked", (0,))
    if min(depth, width) < 1 or not x.shape or x.dtype not in _SCALES:
        raise ModelError(f"it needs a positive K and N, and rows of {' or '.join(_SCALES)}")
    block, dtype = _block_size(node), x.dtype
    codes = _constant(node, 1, ["uint8"], width, -(-depth // block), block * node.choice("bits", (4, 2, 8)) // 8)
    if node.has_input(4):
        groups = node.numbers(4)
        if len(groups) < depth or groups[:depth] != [column // block for column in range(depth)]:
            raise UnsupportedError("its input 'g_idx' must put neighbours in one block; reorder the weights")
    weights, x = (
        _matrix(node, codes, width, depth),
        graph.cast(graph.shaped(x, (*x.shape[:-1], as_index(depth))), "float32"),
    )
    if spare := static(weights.shape[1] - depth):
        x = node.emit("nn.pad", x, pad_width=[ZERO] * (2 * len(x.shape) - 1) + [spare])
    if node.choice("accuracy_level", range(5)) == _INT8_ACTIVATIONS:
        x = node.emit("round_blocks", x)
    result = node.emit("matmul", x, node.emit("permute_dims", weights, axes=[1, 0]))
    if (bias := node.optional(5)) is not None:
        result = node.emit("add", result, graph.shaped(graph.cast(bias, "float32"), result.shape[-1:]))
    return graph.cast(result, dtype)


def _unpacked(node: Node, place: int, shape: Sequence[int], bits: int) -> Value:
    """Bytes that hold integers along their last axis, whose rows start at a byte."""
    stored = *shape[:-1], -(-shape[-1] * bits // 8)
    packed = _constant(node, place, ["uint8"], *stored)

    def fetch() -> np.ndarray:
        return unpack_bits(packed.numpy().reshape(stored), bits)[..., : shape[-1]]

    return Constant(packed.name, TensorType(as_indices(shape), "uint8"), fetch)


def _table(node: Node) -> tuple[Value, int]:
    """What it gathers from, and the size of its last axis without any columns to spare."""
    data, scales, zeros = node.input(0), node.input(2), node.optional(3)
    bits, block, is_narrow = node.choice("bits", (4, 2, 8)), _block_size(node), isinstance(data, NarrowIntegers)
    if not (sizes := data.type.static_shape) or not all(sizes) or not (is_narrow or data.dtype == "uint8"):
        raise ModelError("its data must be a constant of int4, uint4 or uint8, and not empty")
    axis, shape = position(node.attribute("quantize_axis"), len(sizes)), list(sizes)
    shape[-1] *= 1 if is_narrow else 8 // bits
    counts = with_item(shape, axis, -(-shape[axis] // block))
    node.graph.shaped(scales, as_indices(counts))
    if is_narrow:
        if zeros is not None and (zeros.dtype, type(zeros)) != (data.dtype, NarrowIntegers):
            raise ModelError("its data and its zero points must be of one type")
    elif len(shape) == 2 and axis == 1:
        return _matrix(node, _constant(node, 0, ["uint8"], *sizes), *shape), shape[1]
    else:
        data = _unpacked(node, 0, shape, bits)
        zeros = zeros and _unpacked(node, 3, counts, bits)
    spread = partial(spread_over_blocks, node, shape=data.shape, axis=axis, block=block)
    zeros = spread(zeros) if zeros else scalar(0 if is_narrow else 1 << bits - 1, data.dtype)
    return node.emit("dequantize_linear", data, spread(scales), zeros), shape[-1]


@converts_extension(
    DOMAIN,
    "GatherBlockQuantized",
    "data indices scales",
    "zero_points",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def _gather_block_quantized(node: Node) -> Value:
    """An index that is out of range gives zeros."""
    graph, emit, (table, columns), dtype = node.graph, node.emit, _table(node), node.input(2).dtype
    axis = position(node.attribute("gather_axis"), len(table.shape))
    if node.input(1).dtype not in dt.INTEGERS or (axis and not isinstance(node.input(), NarrowIntegers)):
        raise ModelError("its indices must be integers, and its gather_axis 0 for data of uint8")
    indices, size = graph.cast(node.input(1), dt.INDEX), table.shape[axis]
    bounds = emit("greater_equal", indices, graph.scalar(-size)), emit("less", indices, graph.scalar(size))
    is_inside = emit("logical_and", *bounds)
    rows = emit("take", table, emit("where", is_inside, indices, scalar(0, dt.INDEX)), axis=axis)
    if static(table.shape[-1]) != columns:
        rows = graph.cut(rows, len(rows.shape) - 1, 0, columns)
    is_inside = graph.respell(is_inside, (*indices.shape, *[ONE] * (len(table.shape) - axis - 1)))
    return emit("where", is_inside, graph.cast(rows, dtype), scalar(0, dtype))
