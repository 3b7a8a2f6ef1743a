"""The maximum and the mean under a sliding window."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import Analyzer, simplify
from treadle.ir.expr import ZERO, Expr, ceildiv, maximum, minimum, product
from treadle.ir.graph import OpKind
from treadle.ops.axes import stage
from treadle.ops.operator import operator, require_dtype
from treadle.ops.windows import Ints, Window, per_axis, relayout
from treadle.te import Tensor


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
    batch, channels, *image = relayout(data.shape, layouts[0], "NCHW")
    output = window.output_shape(image, ceil_mode)
    if ceil_mode:  # the last window may hang over the padding that was asked for
        reach = (ceildiv(size + low, step) for size, low, step in zip(image, window.before, window.dilations))
        # Taps that even the first window has beyond the image meet nothing but padding.
        sizes = (simplify(minimum(size, most)) if not most.vars else size for size, most in zip(window.sizes, reach))
        window = replace(window, sizes=tuple(sizes))
        last = window.position([size - 1 for size in output], [size - 1 for size in window.sizes])
        after = (maximum(end + 1 - size - low, 0) for end, size, low in zip(last, image, window.before))
        window = replace(window, after=tuple(map(simplify, after)))
    source = window.pad(data, layouts[0], "NCHW", neutral, names[0])
    taps = [te.reduce_axis((0, size), f"rv{axis}") for axis, size in enumerate(window.sizes)]

    def element(index: tuple[Expr, ...]) -> Expr:
        n, c, *pixel = relayout(index, layouts[1], "NCHW")
        return fold(source[relayout((n, c, *window.position(pixel, taps)), "NCHW", layouts[0])], taps)

    return stage(relayout((batch, channels, *output), "NCHW", layouts[1]), element, names[1])


@operator("nn.max_pool2d", OpKind.CONTRACTION)
def max_pool2d(
    data: Tensor,
    pool_size: Ints = (1, 1),
    strides: Ints = (1, 1),
    padding: Any = (0, 0),
    dilation: Ints = (1, 1),
    ceil_mode: bool = False,
    layout: str = "NCHW",
    out_layout: str | None = None,
    name: str = "pool_max",
) -> Tensor:
    window = Window.of(per_axis(pool_size, 2, "pool_size"), strides, dilation, padding)
    least = -math.inf if data.dtype in dt.FLOATS else te.min_value(data.dtype)
    return _pool(data, window, ceil_mode, (layout, out_layout or layout), te.max, least, (f"{name}_pad", name))


def _taps_counted(window: Window, image: Sequence[Expr], pixel: Sequence[Expr], include_pad: bool) -> Expr:
    """How many taps of the window for `pixel` fall on the image, or on it and its padding."""
    counts = []
    for axis, start in enumerate(window.position(pixel, (ZERO, ZERO))):
        low, high, step = window.before[axis], window.before[axis] + image[axis], window.dilations[axis]
        if include_pad:
            low, high = ZERO, high + window.after[axis]
        counts.append(minimum(ceildiv(high - start, step), window.sizes[axis]) - maximum(ceildiv(low - start, step), 0))
    return product(counts)


@operator("nn.avg_pool2d", OpKind.CONTRACTION)
def avg_pool2d(
    data: Tensor,
    pool_size: Ints = (1, 1),
    strides: Ints = (1, 1),
    padding: Any = (0, 0),
    dilation: Ints = (1, 1),
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str = "NCHW",
    out_layout: str | None = None,
    name: str = "pool_avg",
) -> Tensor:
    require_dtype("avg_pool2d", dt.FLOATS, data)
    window = Window.of(per_axis(pool_size, 2, "pool_size"), strides, dilation, padding)
    wide, out_layout = dt.accumulator(data.dtype), out_layout or layout

    def fold(x: Expr, taps: Sequence[Expr]) -> Expr:
        return te.sum(x.astype(wide), taps)

    total = _pool(data, window, ceil_mode, (layout, out_layout), fold, 0, (f"{name}_pad", f"{name}_sum"))

    def element(index: tuple[Any, ...]) -> Expr:
        image, pixel = relayout(data.shape, layout, "NCHW")[2:], relayout(index, out_layout, "NCHW")[2:]
        analyzer = Analyzer().within(*((i, ZERO, size) for i, size in zip(index, total.shape)))
        count = analyzer.simplify(_taps_counted(window, image, pixel, count_include_pad))
        return (total[index] / count.astype(wide)).astype(data.dtype)

    return stage(total.shape, element, name)
