"""Resampling images. Coordinates are exact fractions, so no pixel is chosen by a rounding error."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import Analyzer
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, ZERO, Expr, as_indices, maximum, minimum, select
from treadle.ir.graph import OpKind
from treadle.ops.axes import stage
from treadle.ops.operator import operator, require_dtype
from treadle.ops.windows import per_axis, relayout
from treadle.te import Tensor

METHODS = ("nearest_neighbor", "linear", "cubic")
COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn")
ROUNDINGS = {
    "floor": lambda top, bottom: top // bottom,
    "ceil": lambda top, bottom: (top + bottom - 1) // bottom,
    "round": lambda top, bottom: (top * 2 + bottom) // (bottom * 2),
    "round_prefer_ceil": lambda top, bottom: (top * 2 + bottom) // (bottom * 2),
    "round_prefer_floor": lambda top, bottom: (top * 2 + bottom - 1) // (bottom * 2),
}


def as_ratio(scale: float) -> Fraction:
    """The simple fraction that a float32 scale stands for, if there is one: 0.7 is 7/10."""
    simple = Fraction(scale).limit_denominator(4096)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _coordinate(mode: str, i: Expr, old: Expr, new: Expr, scale: float | None) -> tuple[Expr, Expr]:
    """Where pixel `i` of `new` lies among the `old`, as a numerator and a denominator."""
    if mode == "align_corners":
        return i * (old - 1), maximum(new - 1, 1)
    up, down = (new, old) if scale is None else as_indices(as_ratio(scale).as_integer_ratio())
    if mode == "asymmetric":
        return i * down, up
    top = (i * 2 + 1) * down - (0 if mode == "tf_half_pixel_for_nn" else up)
    return select(new > 1, top, 0) if mode == "pytorch_half_pixel" else top, up * 2


def _cubic_weights(t: Expr, alpha: float) -> list[Expr]:
    """Keys's kernel at the four pixels around a point that is `t` past the second."""
    near = [(d * (alpha + 2) - (alpha + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [(((d - 5) * d + 8) * d - 4) * alpha for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _total(terms: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: a + b, terms)


@operator("image.resize2d", OpKind.INJECTIVE)
def resize2d(
    data: Tensor,
    size: Any,
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "round",
    cubic_alpha: float = -0.75,
    cubic_exclude: bool = False,
    scales: Sequence[float] | None = None,
    name: str = "resize",
) -> Tensor:
    """An image of height and width `size`. `scales` places the samples, where it is not the ratio of the sizes.

    Samples past the edge repeat it; with `cubic_exclude` they are left out instead.
    """
    mode = coordinate_transformation_mode
    for given, choices in ((method, METHODS), (mode, COORDINATE_MODES), (rounding_method, ROUNDINGS)):
        if given not in choices:
            raise ScriptError(f"resize2d does not know {given!r}; the choices are {', '.join(choices)}")
    require_dtype(f"{method} resize2d", dt.BITS if method == "nearest_neighbor" else dt.FLOATS, data)
    batch, channels, *image = relayout(data.shape, layout, "NCHW")
    output, wide = as_indices(per_axis(size, 2, "size")), dt.accumulator(data.dtype)

    def samples(i: Any, old: Expr, new: Expr, scale: float | None) -> list[tuple[Expr, Expr]]:
        """The pixels along one axis that pixel `i` is made of, and their weights."""
        top, bottom = _coordinate(mode, i, old, new, scale)
        if method == "nearest_neighbor":
            places, weights = [ROUNDINGS[rounding_method](top, bottom)], [te.const(ONE)]
        else:
            t = (top % bottom).astype(wide) / bottom.astype(wide)
            weights = [1 - t, t] if method == "linear" else _cubic_weights(t, cubic_alpha)
            places = [top // bottom + (tap + 1 - len(weights) // 2) for tap in range(len(weights))]
        if method == "cubic" and cubic_exclude:
            weights = [select((place >= 0) & (place < old), weight, 0) for place, weight in zip(places, weights)]
            weights = [weight / _total(weights) for weight in weights]
        analyzer = Analyzer().within((i, ZERO, new))
        return [(analyzer.simplify(minimum(maximum(place, 0), old - 1)), w) for place, w in zip(places, weights)]

    def element(index: tuple[Expr, ...]) -> Expr:
        n, c, *pixel = relayout(index, layout, "NCHW")
        rows, columns = map(samples, pixel, image, output, per_axis(scales, 2, "scales"))

        def at(y: Expr, x: Expr) -> Expr:
            return data[relayout((n, c, y, x), "NCHW", layout)]

        if method == "nearest_neighbor":
            return at(rows[0][0], columns[0][0])
        return _total([_total([at(y, x) * u for x, u in columns]) * v for y, v in rows]).astype(data.dtype)

    return stage(relayout((batch, channels, *output), "NCHW", layout), element, name)
