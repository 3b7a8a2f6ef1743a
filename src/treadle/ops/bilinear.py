"""Products with fewer multiplications: Winograd's convolution and Strassen's matrix product.

Both cut the input into tiles, take a few sums within each tile, multiply each sum by a matrix of weights that was
summed beforehand, and take sums of those products. Every stage has the shape (*positions, tile, channel).
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from treadle import te
from treadle.arith.analyzer import equal, prove, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, ceildiv, product, static
from treadle.ir.graph import OpKind
from treadle.ir.math import fmuladd
from treadle.ops.operator import operator, require_dtype
from treadle.ops.windows import Window
from treadle.ops.winograd_guard import guarded
from treadle.te import Tensor

Matrix = Sequence[Sequence[Fraction | int]]


class Scheme(NamedTuple):
    """The result is `output @ ((data @ x) * (weight @ w))`."""

    data: Matrix
    weight: Matrix
    output: Matrix


STRASSEN = Scheme(
    data=((1, 0, 0, 1), (0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 0, 0), (-1, 0, 1, 0), (0, 1, 0, -1)),
    weight=((1, 0, 0, 1), (1, 0, 0, 0), (0, 1, 0, -1), (-1, 0, 1, 0), (0, 0, 0, 1), (1, 1, 0, 0), (0, 0, 1, 1)),
    output=((1, 0, 0, 1, -1, 0, 1), (0, 0, 1, 0, 1, 0, 0), (0, 1, 0, 1, 0, 0, 0), (1, -1, 1, 0, 0, 1, 0)),
)
"""Each matrix's quarters are numbered by rows."""

_POINTS = {2: ("0", "1", "-1"), 4: ("0", "5/8", "-5/8", "3/2", "-3/2")}
"""Where the polynomials are evaluated, besides at infinity. Points near 1 in size keep the rounding error small."""
WINOGRAD_TILES = tuple(_POINTS)


@cache
def winograd_scheme(tile: int) -> Scheme:
    """For `tile` results of a filter of 3 along one axis, by Toom and Cook's evaluation and interpolation."""
    points, zero = [Fraction(point) for point in _POINTS[tile]], Fraction(0)

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        """The coefficients of the monic polynomial, from the constant up."""
        coefficients = [Fraction(1)]
        for root in roots:
            coefficients = [low - root * high for low, high in zip([zero, *coefficients], [*coefficients, zero])]
        return coefficients

    others = [[other for other in points if other != point] for point in points]
    scales = [Fraction(math.prod(point - other for other in rest)) for point, rest in zip(points, others)]
    return Scheme(
        data=[*([*with_roots(rest), zero] for rest in others), with_roots(points)],
        weight=[*([point**k / scale for k in range(3)] for point, scale in zip(points, scales)), [0, 0, 1]],
        output=[[*(point**k for point in points), int(k == tile - 1)] for k in range(tile)],
    )


def winograd_weights(filters: np.ndarray, tile: int) -> np.ndarray:
    """What `winograd_conv2d` takes in place of filters laid out as HWIO."""
    matrix = np.array(winograd_scheme(tile).weight, np.float64)
    sums = np.einsum("pt,tn->pn", np.kron(matrix, matrix).astype(filters.dtype), filters.reshape(9, -1))
    return sums.reshape(tile + 2, tile + 2, *filters.shape[2:])


@operator("nn.winograd_conv2d", OpKind.CONTRACTION)
def winograd_conv2d(
    data: Tensor,
    weight: Tensor,
    padding: Any = (0, 0),
    direct: Tensor | None = None,
    scales: Tensor | None = None,
    name: str = "winograd",
) -> Tensor:
    """A 3x3 convolution of NHWC images. `weight` comes from `winograd_weights`, and its shape gives the tile.

    With the `direct` filters, as HWIO, and the `scales` of their `Balance`, doubtful results are summed directly.
    """
    require_dtype("winograd_conv2d", ("float32", "float64"), data, weight, direct, scales)
    span = static(weight.shape[0]) if weight.ndim == 4 else None
    if data.ndim != 4 or span is None or span - 2 not in _POINTS or not _agrees(weight, span, span, data.shape[3]):
        raise ScriptError(f"winograd_conv2d of {list(data.shape)} cannot use weights of {list(weight.shape)}")
    tile, (batch, *image, channels), filters = span - 2, data.shape, weight.shape[3]
    scheme, window = winograd_scheme(tile), Window.of((3, 3), 1, 1, padding)
    height, width = window.output_shape(image)
    down, across = (simplify(ceildiv(extent, tile)) for extent in (height, width))
    tiles = simplify(batch * down * across)

    def pixel(t: Expr, i: int, j: Expr, c: Expr) -> Expr:
        y, x = t // across % down * tile + i - window.before[0], t % across * tile + j - window.before[1]
        inside = [x >= 0, x < image[1]]
        inside += [] if prove(window.before[0] <= i) else [y >= 0]
        inside += [] if prove((down - 1) * tile + i - window.before[0] < image[0]) else [y < image[0]]
        return te.if_then_else(te.all(*inside), data[t // across // down, y, x, c], te.const(0, data.dtype))

    def tile_of(n: Expr, y: Expr, x: Expr) -> Expr:
        return (n * down + y // tile) * across + x // tile

    spans = range(span)
    columns = te.compute(
        (span, span, tiles, channels),
        lambda p, j, t, c: _row_of(scheme.data, p, [pixel(t, i, j, c) for i in spans]),
        f"{name}_columns",
    )
    sums = te.compute(
        columns.shape, lambda p, q, t, c: _row_of(scheme.data, q, [columns[p, j, t, c] for j in spans]), f"{name}_sums"
    )
    c = te.reduce_axis((0, channels), "c")
    products = te.compute(
        (span, span, tiles, filters), lambda p, q, t, f: te.sum(sums[p, q, t, c] * weight[p, q, c, f], axis=c), name
    )
    rows = te.compute(
        (tile, span, tiles, filters),
        lambda i, q, t, f: _row_of(scheme.output, i, [products[p, q, t, f] for p in spans]),
        f"{name}_rows",
    )
    result = te.compute(
        (batch, height, width, filters),
        lambda n, y, x, f: _row_of(scheme.output, x % tile, [rows[y % tile, q, tile_of(n, y, x), f] for q in spans]),
        f"{name}_result",
    )
    if direct is None and scales is None:
        return result
    if direct is None or scales is None or not (_is(direct, 3, 3, channels, filters) and _is(scales, 2, channels)):
        raise ScriptError(f"winograd_conv2d needs filters of {[3, 3, channels, filters]} and scales of {[2, channels]}")
    return guarded(result, data, direct, scales, window, tile, name)


@operator("strassen_matmul", OpKind.CONTRACTION)
def strassen_matmul(data: Tensor, weight: Tensor, name: str = "strassen") -> Tensor:
    """Matrices times one that is given as the seven sums of its quarters. A tile is two neighbouring rows of a matrix.

    It mixes the rows of a tile, so no pass uses it. It is here because stored scripts may call it.
    """
    require_dtype("strassen_matmul", ("float32", "float64"), data, weight)
    if not (data.ndim == weight.ndim == 3 and _agrees(weight, 7, data.shape[2] // 2) and equal(data.shape[2] % 2, 0)):
        raise ScriptError(f"strassen_matmul of {list(data.shape)} cannot use weights of {list(weight.shape)}")
    (batch, height, _), (_, depth, width) = data.shape, weight.shape
    pairs = simplify(ceildiv(height, 2))
    tiles = simplify(product((batch, pairs)))

    def quarter(t: Expr, i: int, j: int, c: Expr) -> Expr:
        row = t % pairs * 2 + i
        element = data[t // pairs, row, j * depth + c]
        is_there = i == 0 or equal(height % 2, 0)
        return element if is_there else te.if_then_else(row < height, element, te.const(0, data.dtype))

    sums = te.compute(
        (7, tiles, depth),
        lambda p, t, c: _row_of(STRASSEN.data, p, [quarter(t, i, j, c) for i in (0, 1) for j in (0, 1)]),
        f"{name}_sums",
    )
    c = te.reduce_axis((0, depth), "c")
    products = te.compute((7, tiles, width), lambda p, t, f: te.sum(sums[p, t, c] * weight[p, c, f], axis=c), name)

    def result(n: Expr, row: Expr, column: Expr) -> Expr:
        terms = [products[p, n * pairs + row // 2, column % width] for p in range(7)]
        return _row_of(STRASSEN.output, row % 2 * 2 + column // width, terms)

    return te.compute((batch, height, width * 2), result, f"{name}_result")


def _agrees(weight: Tensor, *sizes: Any) -> bool:
    return all(map(equal, weight.shape, sizes))


def _is(tensor: Tensor, *shape: Any) -> bool:
    return tensor.ndim == len(shape) and _agrees(tensor, *shape)


def _row_of(matrix: Matrix, index: Expr, terms: Sequence[Expr]) -> Expr:
    """Element `index` of `matrix @ terms`. Unrolling the index leaves only the sums."""
    *earlier, result = (_combination(row, terms) for row in matrix)
    for number, value in reversed(list(enumerate(earlier))):
        result = te.if_then_else(index == number, value, result)
    return result


def _combination(coefficients: Sequence[Fraction | int], terms: Sequence[Expr]) -> Expr:
    """It starts from a term that needs no multiplication, so that each other term is one multiply-add."""
    (first, total), *rest = sorted(((c, x) for c, x in zip(coefficients, terms) if c), key=lambda pair: pair[0] != 1)
    total = total if first == 1 else total * float(first)
    for coefficient, term in rest:
        if abs(coefficient) == 1:
            total = total + term if coefficient > 0 else total - term
        else:
            total = fmuladd(term, float(coefficient), total)
    return total
