"""Matmuls and convolutions that are padded to whole tiles, the only kind that a tile instruction can make.

The weights come filled up with zeros, and the results of the padding are dropped. In an unfolded matmul, the left
matrix is a copy of the data with a row for each pixel and its window, and then repetitions of the last row.
"""

from collections.abc import Callable, Sequence
from operator import add
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import prove, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import Const, Expr, as_indices, ceildiv, minimum, product, static
from treadle.ir.graph import OpKind
from treadle.ir.indexing import flat_index
from treadle.ir.instructions import MOST_SQUARES, STRIP_SIDE, TILE_ROWS
from treadle.ops.axes import Index, stage, unravel_index
from treadle.ops.convolution import conv2d
from treadle.ops.operator import operator
from treadle.ops.windows import Ints, Window, padded
from treadle.te import Tensor


@operator("unfolded_matmul", OpKind.CONTRACTION)
def unfolded_matmul(data: Tensor, weight: Tensor, columns: int, name: str = "matmul") -> Tensor:
    """The matmul with the corner of `weight` that has `columns` columns, in int32 or float32."""
    if data.ndim < 2:
        raise ScriptError(f"unfolded_matmul takes matrices, not a tensor of shape {list(data.shape)}")
    *leading, rows, depth = data.shape
    return _multiply(lambda outer, i, k: data[(*outer, i, k)], leading, [rows], depth, weight, columns, name)


@operator("nn.unfolded_conv", OpKind.CONTRACTION)
def unfolded_conv(
    data: Tensor,
    weight: Tensor,
    filters: int,
    kernel_size: Sequence[int],
    strides: Ints = 1,
    padding: Any = 0,
    dilation: Ints = 1,
    name: str = "conv",
) -> Tensor:
    """A convolution with the channels last. A row of `weight` is for a tap and a channel, and a column for a filter."""
    if data.ndim != len(kernel_size) + 2:
        raise ScriptError(f"a window of {list(kernel_size)} cannot slide over a tensor of shape {list(data.shape)}")
    batch, *image, channels = data.shape
    window = Window.of(kernel_size, strides, dilation, padding)
    source, output = data, window.output_shape(image)
    if any(static(width) != 0 for width in (*window.before, *window.after)):
        before, after = (as_indices((0, *side, 0)) for side in (window.before, window.after))
        source = padded(data, before, after, 0, f"{name}_pad")

    def element(outer: Index, i: Expr, k: Expr) -> Expr:
        *tap, channel = unravel_index(k, (*window.sizes, channels))
        return source[(*outer, *window.position(unravel_index(i, output), tap), channel)]

    return _multiply(element, [batch], output, product(window.sizes) * channels, weight, filters, name)


@operator("nn.tiled_conv2d", OpKind.CONTRACTION)
def tiled_conv2d(
    data: Tensor, weight: Tensor, filters: int, stride: int = 1, padding: Any = 0, name: str = "conv"
) -> Tensor:
    """A convolution of NHWC with the first `filters` of HWIO, in int32 or float32, that copies no window.

    The image is padded until a row of the result is whole tiles, and the rows come in pairs.
    """
    if data.ndim != 4 or weight.ndim != 4 or not prove((weight.shape[3] >= filters) & (filters >= 0)):
        raise ScriptError(f"cannot convolve {list(data.shape)} with {filters} filters of {list(weight.shape)}")
    window = Window.of(weight.shape[:2], stride, 1, padding)
    output = window.output_shape(data.shape[1:3])
    spare = [simplify(-size % part * stride) for size, part in zip(output, (2, TILE_ROWS))]
    widths = (*window.before, *map(add, window.after, spare))
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    sums = conv2d(data, weight, stride, widths, **layouts, out_dtype=_sum_type(data), name=name)
    return stage((data.shape[0], *output, filters), lambda index: sums[index], f"{name}_crop")


def _sum_type(data: Tensor) -> str:
    return "float32" if data.dtype in dt.FLOATS else "int32"


def _in_even_strips(squares: Expr) -> Expr:
    """At least as many squares, which strips of a good height divide evenly."""
    count = static(squares)
    if count is None or count <= MOST_SQUARES:
        return squares
    return Const(min(-(-count // height) * height for height in range(MOST_SQUARES // 2, MOST_SQUARES + 1)))


def _multiply(
    element: Callable[[Index, Expr, Expr], Expr],
    leading: Sequence[Expr],
    pixels: Sequence[Expr],
    depth: Expr,
    weight: Tensor,
    columns: int,
    name: str,
) -> Tensor:
    if weight.ndim != 2 or not prove((depth <= weight.shape[0]) & (weight.shape[1] >= columns) & (columns >= 0)):
        raise ScriptError(f"weights of shape {list(weight.shape)} hold no matrix of {depth} by {columns}")
    rows, count = product(pixels), len(leading)
    height = simplify(_in_even_strips(ceildiv(rows, STRIP_SIDE)) * STRIP_SIDE)

    def unfolded(index: Index) -> Expr:
        i, k = index[count:]
        value = element(index[:count], i if prove(height <= rows) else minimum(i, rows - 1), k)
        return value if prove(weight.shape[0] <= depth) else te.if_then_else(k < depth, value, te.const(0, value.dtype))

    left = stage((*leading, height, weight.shape[0]), unfolded, f"{name}_rows")
    k, wide = te.reduce_axis((0, weight.shape[0]), "k"), _sum_type(left)

    def summed(index: Index) -> Expr:
        return te.sum(left[(*index[:-1], k)].astype(wide) * weight[k, index[-1]].astype(wide), axis=k)

    sums = stage((*leading, height, weight.shape[1]), summed, name)

    def folded(index: Index) -> Expr:
        return sums[(*index[:count], flat_index(index[count:-1], pixels), index[-1])]

    return stage((*leading, *pixels, columns), folded, f"{name}_fold")
