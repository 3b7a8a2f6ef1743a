"""Recognising a window that slides over a tensor: convolution and pooling."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import equal, in_range
from treadle.ir.expr import ONE, ZERO, Const, Expr, Load, as_indices, maximum, product, static
from treadle.ir.graph import Value
from treadle.ir.visit import same
from treadle.ops.windows import Window
from treadle.raising.emitter import sizes
from treadle.raising.expressions import Scope
from treadle.raising.fields import (
    Axes,
    Field,
    Roles,
    among,
    arrange,
    axes_in,
    extents,
    layout_of,
    moving,
    new_axis,
    without,
)
from treadle.raising.views import Walk, view
from treadle.te.tensor import IterVar

_IMAGE_LAYOUTS = ("NCHW", "NHWC")
_FILTER_LAYOUTS = ("OIHW", "HWIO", "OHWI")
_USUAL_PLACES = ((2, 3), (1, 2))


class _Slide(NamedTuple):
    """The index `start + pixel * stride + tap * dilation`. A pixel or a tap that is the only one has no axis."""

    start: int = 0
    pixel: Axes = ()
    stride: int = 1
    tap: Axes = ()
    dilation: int = 1

    @property
    def is_window(self) -> bool:
        return bool(self.pixel and self.tap)

    @property
    def size(self) -> Expr:
        return product(extents(self.tap))


Guess = dict[int, _Slide]
"""How the window moves along each of one or two dimensions of a tensor."""


class Image(NamedTuple):
    """A tensor under a window: its elements, with whole `rows` and `columns`, and how the window moves over those."""

    field: Field
    rows: Axes
    columns: Axes
    slides: tuple[_Slide, ...]
    padding: tuple[Expr, ...]
    first: set[IterVar]  # the axes of the tensor's first dimension, which is a pool's batch

    @property
    def others(self) -> Axes:
        return without(self.field.axes, (*self.rows, *self.columns))

    @property
    def geometry(self) -> dict[str, Any]:
        strides, dilation = zip(*((slide.stride, slide.dilation) for slide in self.slides))
        return {"strides": strides, "dilation": dilation, "padding": sizes(self.padding)}

    def tensor(self, scope: Scope, batch: Axes, channels: Axes) -> tuple[Value, str]:
        roles = {"N": batch, "C": channels, "H": self.rows, "W": self.columns}
        return _laid_out(scope, self.field, roles, _IMAGE_LAYOUTS)

    def result(self, scope: Scope, batch: Axes, channels: Axes, usual: str) -> tuple[Axes, str | None]:
        """The axes of a result in the layout nearest to the stage's own, and that layout unless it is the usual one."""
        roles = {"N": batch, "C": channels, "H": self.slides[0].pixel, "W": self.slides[1].pixel}
        layout = layout_of(roles, scope.spatial, extents(scope.spatial), (usual, *_IMAGE_LAYOUTS))
        return tuple(chain(*(roles[letter] for letter in layout))), None if layout == usual else layout


def _laid_out(scope: Scope, field: Field, roles: Roles, usual: Sequence[str]) -> tuple[Value, str]:
    layout = layout_of(roles, field.axes, field.value.shape, usual)
    return arrange(scope.graph, field, [roles[letter] for letter in layout]), layout


def _slide(scope: Scope, index: Expr, elsewhere: set[IterVar]) -> _Slide | None:
    walk = Walk.of(scope.analyzer, index)
    if walk is None or not isinstance(walk.start, Const) or min(walk.steps.values(), default=1) < 0:
        return None
    pixel, tap = among(scope.spatial, walk.steps), among(scope.summed, walk.steps)
    if len(pixel) > 1 or len(tap) > 1 or not elsewhere.isdisjoint(walk.steps):
        return None
    stride, dilation = (walk.steps[axes[0]] if axes else 1 for axes in (pixel, tap))
    return _Slide(walk.start.value, pixel, stride, tap, dilation)


def _guesses(scope: Scope, indices: Sequence[Expr], fixed: set[IterVar]) -> list[Guess]:
    """Which one or two dimensions the window may move along, the likeliest first. No pixel's axis is among `fixed`."""
    slides = {}
    for place, index in enumerate(indices):
        if slide := _slide(scope, index, fixed | axes_in(*indices[:place], *indices[place + 1 :])):
            slides[place] = slide
    windows = [place for place, slide in slides.items() if slide.is_window]
    usual = [places for places in _USUAL_PLACES if len(indices) == 4 and slides.keys() >= set(places)]
    guesses = [{p: slides[p] for p in places} for places in (*usual, *combinations(windows, 2), *zip(windows))]
    return sorted(guesses, key=lambda guess: _likelihood(scope, guess), reverse=True)


def _likelihood(scope: Scope, guess: Guess) -> list[int]:
    """Any guess that fits gives the right answer. This prefers the one that the author is likely to have meant."""

    def signs(place: int, slide: _Slide) -> tuple[int, ...]:
        stays_in_place = same(moving(scope.spatial[place : place + 1]), slide.pixel)
        return slide.is_window, 1, stays_in_place, slide.stride > 1, -len(slide.tap), len(slide.pixel)

    return list(map(sum, zip(*map(signs, guess, guess.values()))))


def _image(
    scope: Scope, value: Value, indices: Sequence[Expr], guess: Guess, is_neutral: Callable[[Any], bool]
) -> Image | None:
    """Takes over the padding of the tensor if it is of a neutral value, and cuts off what no window reaches."""
    graph, given = scope.graph, as_indices([0] * 2 * len(indices))
    if (call := graph.made_by(value, "nn.pad")) and is_neutral(call.attrs["pad_value"]):
        widths = as_indices(call.attrs["pad_width"])
        if all(width is ZERO or place // 2 in guess for place, width in enumerate(widths)):
            value, given = call.args[0], widths
    before, after = [], []
    for place, slide in guess.items():
        if (lead := static(given[2 * place] - slide.start)) is None:
            return None
        count, size = product(extents(slide.pixel)), value.shape[place] + min(lead, 0)
        reach = (count - 1) * slide.stride + (slide.size - 1) * slide.dilation + 1 - max(lead, 0)
        before.append(Const(max(lead, 0)))

        def fits(trail: Expr, slide: _Slide = slide, size: Expr = size, count: Expr = count) -> bool:
            window = Window((slide.size,), (slide.stride,), (slide.dilation,), (before[-1],), (trail,))
            return equal(window.output_shape([size])[0], count)

        trails = filter(
            fits, (before[-1], given[2 * place + 1], ZERO, scope.analyzer.simplify(maximum(reach - size, 0)))
        )
        if (trail := next(trails, None)) is None:
            trail, size = ZERO, reach
        if scope.analyzer.prove(size <= 0) or not scope.analyzer.prove(size - min(lead, 0) <= value.shape[place]):
            return None
        after.append(trail)
        value = graph.slice(value, {place: (Const(max(-lead, 0)), 1, size)})
    whole = {place: new_axis("whole", value.shape[place]) for place in guess}
    analyzer = scope.analyzer.within(*((axis, *axis.dom) for axis in whole.values()))
    field = view(graph, analyzer, value, [whole.get(place, index) for place, index in enumerate(indices)])
    if field is None:
        return None
    rows, columns = [(), *(moving([axis]) for axis in whole.values())][-2:]
    padding = (*(ZERO, *before)[-2:], *(ZERO, *after)[-2:])
    return Image(field, rows, columns, (_Slide(), *guess.values())[-2:], padding, axes_in(indices[0]))


def convolution(scope: Scope, a: Expr, b: Expr, out_dtype: str | None, skips_padding: bool = False) -> Field | None:
    """The sum of `a * b`, if either is an image under a window and the other is the same at each pixel."""
    shared = axes_in(a) & axes_in(b)
    groups = among(scope.spatial, shared)
    count = static(product(extents(groups)))
    if count is None or not set(moving(scope.summed)) <= shared:
        return None
    readings = [
        (guess, source, weight)
        for data, weight in ((a, b), (b, a))
        if (source := scope.source(data))
        for guess in _guesses(scope, source[1], set(groups))
    ]
    slides = any(map(_slides, (guess for guess, _, _ in readings)))
    readings.sort(key=lambda reading: _likelihood(scope, reading[0]), reverse=True)
    for guess, (value, indices), weight in readings:
        if not (_slides(guess) if slides else _is_pointwise(scope, weight)):
            continue
        image = _image(scope, value, indices, guess, lambda fill: fill == 0)
        if image and not (skips_padding and all(pad is ZERO for pad in image.padding)):
            batch, depth = without(among(image.others, scope.spatial), groups), among(image.others, scope.summed)
            x, data_layout = image.tensor(scope, batch, (*groups, *depth))
            filters = (*groups, *among(scope.spatial, axes_in(weight) - shared))
            roles = {"O": filters, "I": depth, "H": image.slides[0].tap, "W": image.slides[1].tap}
            w, kernel_layout = _laid_out(scope, scope.field(weight), roles, _FILTER_LAYOUTS)
            axes, out_layout = image.result(scope, batch, filters, data_layout)
            layouts = {"data_layout": data_layout, "kernel_layout": kernel_layout, "out_layout": out_layout}
            attrs = {"groups": count, "out_dtype": out_dtype, "skips_padding": skips_padding, **image.geometry}
            result = scope.graph.call("nn.conv2d", x, w, **attrs, **layouts)
            return Field(result, tuple(axes))
    return None


def _slides(guess: Guess) -> bool:
    return any(slide.is_window for slide in guess.values())


def _is_pointwise(scope: Scope, weight: Expr) -> bool:
    """A convolution whose windows do not slide is a matrix product too. Its filters' shape tells which was meant."""
    if not (isinstance(weight, Load) and len(weight.indices) == 4 <= len(scope.spatial)):
        return False
    sums_channels = not weight.indices[1].vars.isdisjoint(scope.summed)
    return len(scope.summed) >= 3 or (sums_channels and all(size is ONE for size in weight.buffer.shape[2:]))


def pooled(scope: Scope, term: Expr, is_neutral: Callable[[Any], bool]) -> Image | None:
    """The image, if `term` is its elements and the summed axes are the taps of a window that slides."""
    value, indices = scope.source(term) or (None, [])
    for guess in _guesses(scope, indices, set()):
        taps = {tap for slide in guess.values() for tap in slide.tap}
        if value and taps == set(moving(scope.summed)) and _slides(guess):
            return _image(scope, value, indices, guess, is_neutral)
    return None


def pool(scope: Scope, op: str, image: Image, **attrs: Any) -> Field:
    has_batch = len(image.field.value.shape) == 4
    batch = among(image.others, image.first) if has_batch else image.others[:-1]
    channels = without(image.others, batch)
    x, layout = image.tensor(scope, batch, channels)
    axes, out_layout = image.result(scope, batch, channels, layout)
    attrs |= {"pool_size": sizes([slide.size for slide in image.slides]), "layout": layout, "out_layout": out_layout}
    return Field(scope.graph.call(op, x, **image.geometry, **attrs), tuple(axes))


def counts_taps_inside(scope: Scope, image: Image, divisor: Expr) -> bool:
    """Whether the divisor is, at each pixel, the number of taps that are not in the padding."""

    def counts() -> Iterator[Expr]:
        for slide, before, axes in zip(image.slides, image.padding, (image.rows, image.columns)):
            first = (slide.pixel[0] if slide.pixel else ZERO) * slide.stride - before
            places = (first + tap * slide.dilation for tap in range(static(slide.size) or 0))
            inside = (in_range(place, product(extents(axes))).astype(dt.INDEX) for place in places)
            yield reduce(operator.add, inside)

    if any(not 0 < (static(slide.size) or 0) <= 64 for slide in image.slides):
        return False
    agrees = scope.table(divisor == product(counts()).astype(divisor.dtype), [*chain(*(s.pixel for s in image.slides))])
    return agrees is not None and bool(np.all(agrees))
