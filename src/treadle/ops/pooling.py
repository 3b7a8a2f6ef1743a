"""The maximum, the sum and the mean under a window that slides over any number of spatial axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import Analyzer, equal, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import ZERO, Expr, ceildiv, maximum, minimum, product, select, static
from treadle.ir.graph import OpKind
from treadle.ir.indexing import flat_index
from treadle.ops.accumulation import NUMBERS
from treadle.ops.axes import stage
from treadle.ops.operator import operator, require_dtype
from treadle.ops.windows import SPATIAL_RANKS, Ints, Window, per_axis, relayout, standard_layout
from treadle.te import Tensor

_LARGE_WINDOW = 32
"""One that is larger is likely meant to cover any image, and is worth a symbolic extent."""


def _pool(
    data: Tensor,
    window: Window,
    ceil_mode: bool,
    layouts: tuple[str, str],
    fold: Callable[..., Expr],
    neutral: Any,
    names: tuple[str, str],
) -> Tensor:
    """Folds each window. `layouts` are the input's and the result's; `names` are the padding's and the result's."""
    standard = standard_layout(len(window.sizes))
    batch, channels, *image = relayout(data.shape, layouts[0], standard)
    output = window.output_shape(image, ceil_mode)
    if ceil_mode:  # the last window may hang over the padding that was asked for
        reach = (ceildiv(size + low, step) for size, low, step in zip(image, window.before, window.dilations))
        # Taps that even the first window has beyond the image meet nothing but padding.
        sizes = (
            simplify(minimum(size, most)) if not most.vars or (static(size) or 0) > _LARGE_WINDOW else size
            for size, most in zip(window.sizes, reach)
        )
        window = replace(window, sizes=tuple(sizes))
        last = window.position([size - 1 for size in output], [size - 1 for size in window.sizes])
        after = (maximum(end + 1 - size - low, 0) for end, size, low in zip(last, image, window.before))
        window = replace(window, after=tuple(map(simplify, after)))
    source = window.pad(data, layouts[0], standard, neutral, names[0])
    taps = [te.reduce_axis((0, size), f"rv{axis}") for axis, size in enumerate(window.sizes)]

    def element(index: tuple[Expr, ...]) -> Expr:
        n, c, *pixel = relayout(index, layouts[1], standard)
        return fold(source[relayout((n, c, *window.position(pixel, taps)), standard, layouts[0])], taps)

    return stage(relayout((batch, channels, *output), standard, layouts[1]), element, names[1])


def _taps_counted(window: Window, image: Sequence[Expr], pixel: Sequence[Expr], include_pad: bool) -> Expr:
    """How many taps of the window for `pixel` fall on the image, or on it and its padding."""
    counts = []
    for axis, start in enumerate(window.position(pixel, [ZERO] * len(pixel))):
        low, high, step = window.before[axis], window.before[axis] + image[axis], window.dilations[axis]
        if include_pad:
            low, high = ZERO, high + window.after[axis]
        counts.append(minimum(ceildiv(high - start, step), window.sizes[axis]) - maximum(ceildiv(low - start, step), 0))
    return product(counts)


def _folding_pool(kind: str, rank: int) -> Callable[..., Tensor]:
    """`kind` is "max" or "sum"."""

    def definition(
        data: Tensor,
        pool_size: Ints = (1,) * rank,
        strides: Ints = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Ints = (1,) * rank,
        ceil_mode: bool = False,
        layout: str = standard_layout(rank),
        out_layout: str | None = None,
        name: str = f"pool_{kind}",
    ) -> Tensor:
        """Folds each window, leaving out the padding. With `ceil_mode` a last, partial window counts too."""
        require_dtype(f"{kind}_pool{rank}d", dt.BITS if kind == "max" else NUMBERS, data)
        window = Window.of(per_axis(pool_size, rank, "pool_size"), strides, dilation, padding)
        least = -math.inf if data.dtype in dt.FLOATS else te.min_value(data.dtype)
        fold, neutral = (te.max, least) if kind == "max" else (te.sum, 0)
        return _pool(data, window, ceil_mode, (layout, out_layout or layout), fold, neutral, (f"{name}_pad", name))

    return operator(f"nn.{kind}_pool{rank}d", OpKind.CONTRACTION)(definition)


def _average_pool(rank: int) -> Callable[..., Tensor]:
    standard = standard_layout(rank)

    def definition(
        data: Tensor,
        pool_size: Ints = (1,) * rank,
        strides: Ints = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Ints = (1,) * rank,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        layout: str = standard,
        out_layout: str | None = None,
        name: str = "pool_avg",
    ) -> Tensor:
        """The mean of each window, in which the padding counts as zeros if `count_include_pad`."""
        require_dtype(f"avg_pool{rank}d", dt.FLOATS, data)
        window = Window.of(per_axis(pool_size, rank, "pool_size"), strides, dilation, padding)
        wide, out_layout = dt.accumulator(data.dtype), out_layout or layout

        def fold(x: Expr, taps: Sequence[Expr]) -> Expr:
            return te.sum(x.astype(wide), taps)

        total = _pool(data, window, ceil_mode, (layout, out_layout), fold, 0, (f"{name}_pad", f"{name}_sum"))

        def element(index: tuple[Any, ...]) -> Expr:
            image, pixel = relayout(data.shape, layout, standard)[2:], relayout(index, out_layout, standard)[2:]
            analyzer = Analyzer().within(*((i, ZERO, size) for i, size in zip(index, total.shape)))
            count = analyzer.simplify(_taps_counted(window, image, pixel, count_include_pad))
            return (total[index] / count.astype(wide)).astype(data.dtype)

        return stage(total.shape, element, name)

    return operator(f"nn.avg_pool{rank}d", OpKind.CONTRACTION)(definition)


max_pool1d, max_pool2d, max_pool3d, *_ = (_folding_pool("max", rank) for rank in SPATIAL_RANKS)

avg_pool1d, avg_pool2d, avg_pool3d, *_ = map(_average_pool, SPATIAL_RANKS)
for _rank in SPATIAL_RANKS:
    _folding_pool("sum", _rank)


@operator("nn.max_pool_indices", OpKind.OPAQUE)
def max_pool_indices(
    data: Tensor,
    maxima: Tensor,
    pool_size: Ints = 1,
    strides: Ints = 1,
    padding: Any = 0,
    dilation: Ints = 1,
    name: str = "pool_indices",
) -> Tensor:
    """Where a max pool found each of its `maxima` first: the pixel's place in its own image, in row-major order.

    Of several NaNs it finds the last, as torch does. Both tensors have their channels second.
    """
    require_dtype("max_pool_indices", dt.BITS, data, maxima)
    if data.ndim < 3 or data.ndim != maxima.ndim or not all(map(equal, data.shape[:2], maxima.shape)):
        raise ScriptError(f"a tensor of shape {list(maxima.shape)} is not a pool of {list(data.shape)}")
    image = data.shape[2:]
    window = Window.of(per_axis(pool_size, len(image), "pool_size"), strides, dilation, padding)
    taps = [te.reduce_axis((0, size), f"rv{axis}") for axis, size in enumerate(window.sizes)]

    def element(index: tuple[Expr, ...]) -> Expr:
        pixel = [place - low for place, low in zip(window.position(index[2:], taps), window.before)]
        x = data[(*index[:2], *pixel)]
        inside = te.all(*((place >= 0) & (place < size) for place, size in zip(pixel, image)))
        found = select(inside, (x == maxima[index]) | te.isnan(x), False)
        place = flat_index(pixel, image)
        return te.min(select(found, select(te.isnan(x), -1 - place, place), product(image)), taps)

    ranks = stage(maxima.shape, element, f"{name}_rank")
    return stage(maxima.shape, lambda index: select(ranks[index] < 0, -1 - ranks[index], ranks[index]), name)
