"""Finding the results that Winograd's convolution may not give within 1e-5 of their terms, to sum them directly.

Its rounding error follows the 2-norm of a whole input tile, where a direct sum's follows the 1-norm of its own window.
So a result is kept only if that 1-norm is a few times the 2-norm, which also means that many terms share it. Both
norms weigh each channel by how much the filters use it. The window's norm stands for the sum of the terms' magnitudes
only if no filter is nearly blind to a part of the window, so other filters do not get Winograd's convolution at all.
"""

import math
from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from treadle import te
from treadle.arith.analyzer import in_range, simplify
from treadle.ir.expr import Expr, ceildiv, minimum, select
from treadle.ir.math import fmuladd
from treadle.ops.loops import Loops
from treadle.ops.windows import Window
from treadle.te import Tensor

_LEAST_ENERGY = 1e-30
"""Each element that is not zero adds up to this much to its square, which might underflow."""
_LEAST_SCALE, _LARGEST_WEIGHT = 2.0**-20, 2.0**20
"""With these, the squares of a tile overflow before its transforms or their products do."""
_WEAKEST_CHANNEL, _WEAKEST_TAP, _TINY_WEIGHT = 1 / 32, 1 / 8, 1 / 50
"""Magnitudes, where each filter's root mean square is 1."""
_MOST_TINY = 1 / 8
_MOST_COHERENCE = 0.95
"""Of a filter's sum over its 1-norm. Where all terms have one sign, their rounding errors add up."""
_GRID = 256
"""People expect exact results from a filter whose weights are all whole numbers of 1/256."""


class Balance(NamedTuple):
    """The weight of each input channel in the norms, and the largest weight of any filter after that is taken out."""

    channels: np.ndarray
    peak: float

    def margin(self, tile: int) -> float:
        """How many times the tile's 2-norm a window's 1-norm must be. `benchmarks/winograd_error.py` checks this."""
        return max(math.sqrt(self.peak) * (1.1 if tile > 2 else 0.7), 2)

    def scales(self, tile: int) -> np.ndarray:
        """What `winograd_conv2d` takes: the factors of the channels in the 1-norm, and in the 2-norm."""
        return np.stack([self.channels, self.channels * np.float32(self.margin(tile))])


def balance_of(filters: np.ndarray) -> Balance | None:
    """For filters laid out as HWIO. None if the guard cannot vouch for them. Zero filters and channels are exact."""
    weights = filters.reshape(9, *filters.shape[2:])
    sizes = np.abs(weights)
    largest = sizes.max((0, 1))
    if not 0 < largest.max() <= _LARGEST_WEIGHT:
        return None
    if not (live := largest > 0).all():
        weights, sizes, largest = weights[..., live], sizes[..., live], largest[live]
    is_coherent = np.abs(weights.sum((0, 1))) > _MOST_COHERENCE * sizes.sum((0, 1))
    if is_coherent.any() or (np.rint(sizes * _GRID) == sizes * _GRID).all((0, 1)).any():
        return None
    sizes /= largest
    sizes /= _root_mean_square(sizes, "f")
    channels = _root_mean_square(sizes, "c")
    if not (used := channels > 0).all():
        sizes = sizes[:, used]
    sizes /= channels[used, None]
    sizes /= _root_mean_square(sizes, "f")
    is_blind = sizes.mean(0).min() < _WEAKEST_CHANNEL or sizes.mean(1).min() < _WEAKEST_TAP
    if is_blind or (sizes < _TINY_WEIGHT).mean((0, 1), np.float32).max() > _MOST_TINY:
        return None
    return Balance(np.maximum(channels, np.float32(_LEAST_SCALE)), float(sizes.max()))


def _root_mean_square(sizes: np.ndarray, axis: str) -> np.ndarray:
    squares = np.einsum(f"tcf,tcf->{axis}", sizes, sizes)
    return np.sqrt(squares * (squares.size / sizes.size))


def guarded(
    result: Tensor, data: Tensor, filters: Tensor, scales: Tensor, window: Window, tile: int, name: str
) -> Tensor:
    """`result`, with the direct sums in place of each row of a tile that has a doubtful window."""
    doubtful = _doubtful_rows(result, data, scales, window, tile, name)
    direct = _direct_sums(doubtful, data, filters, window, tile, f"{name}_direct")
    return te.compute(
        result.shape,
        lambda n, y, x, f: select(doubtful[n, y, x // tile], direct[n, y, x // tile, x % tile, f], result[n, y, x, f]),
        f"{name}_guarded",
    )


def _doubtful_rows(result: Tensor, data: Tensor, scales: Tensor, window: Window, tile: int, name: str) -> Tensor:
    (batch, *image, channels), (height, width) = data.shape, result.shape[1:3]
    down, across = (simplify(ceildiv(extent, tile)) for extent in (height, width))
    c = te.reduce_axis((0, channels), "c")

    def norm(n: Expr, y: Expr, x: Expr, squared: Expr) -> Expr:
        size = abs(data[n, y, x, c] * scales[squared, c])
        return te.sum(select(squared > 0, fmuladd(size, size, minimum(size, _LEAST_ENERGY)), size), axis=c)

    def padded_norm(squared: Expr, n: Expr, *place: Expr) -> Expr:
        pixel = [index - low for index, low in zip(place, window.before)]
        return select(te.all(*map(in_range, pixel, image)), norms[(n, *pixel, squared)], 0)

    norms = te.compute((batch, *image, 2), norm, f"{name}_norms")
    shape = (2, batch, down * tile + 2, across * tile + 2)
    padded = te.compute(shape, padded_norm, f"{name}_norms_pad", varargs_names=["y", "x"])

    def is_doubtful(n: Expr, y: Expr, x: Expr) -> Expr:
        spans = range(tile + 2)
        energy = _total(_total(padded[1, n, y // tile * tile + i, x * tile + j] for j in spans) for i in spans)
        columns = [_total(padded[0, n, y + i, x * tile + j] for i in range(3)) for j in spans]
        windows = [select(x * tile + j < width, _total(columns[j : j + 3]), math.inf) for j in range(tile)]
        least = reduce(minimum, windows)
        return ~((least * least >= energy) & (energy < math.inf))

    return te.compute((batch, height, across), is_doubtful, f"{name}_doubtful")


def _total(terms: Iterable[Expr]) -> Expr:
    return reduce(add, terms)


def _direct_sums(doubtful: Tensor, data: Tensor, filters: Tensor, window: Window, tile: int, name: str) -> Tensor:
    """Only the doubtful rows are written, which no formula could say."""
    (*_, channels, count), image = filters.shape, data.shape[1:3]
    code = Loops(name, (*doubtful.shape, count))
    n, y, x, f = code.row
    sums = code.result((*doubtful.shape, tile, count), data.dtype)
    with code.when(doubtful[n, y, x]):
        with code.unrolled("j", tile) as j:
            code.store(sums[n, y, x, j, f], 0)
        with code.grid((3, 3, channels), "r") as (ry, rx, c), code.unrolled("j", tile) as j:
            pixel = y + ry - window.before[0], x * tile + j + rx - window.before[1]
            element = select(te.all(*map(in_range, pixel, image)), data[(n, *pixel, c)], 0)
            code.store(sums[n, y, x, j, f], sums[n, y, x, j, f] + element * filters[ry, rx, c, f])
    return code.finish()[0]
