"""How far one tensor is from another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treadle import dtype as dt

_LEAST_MASK = 1e30
"""Masks are written as the largest float, and say nothing of how large a tensor's other elements are."""
_MOST_FLIPPED = 1e-3
"""The share of elements that rounding may push across a threshold."""


@dataclass(frozen=True)
class Difference:
    """The worst element. `error` is relative to the expected tensor's largest, and infinite if it is no number."""

    error: float
    index: tuple[int, ...] | None = None
    found: float | None = None
    expected: float | None = None


NO_DIFFERENCE = Difference(0.0)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.name in dt.FLOATS


def magnitude(array: np.ndarray) -> float:
    sizes = np.abs(_widened(array))
    return float(sizes.max(initial=0, where=sizes < _LEAST_MASK))


def arrangements(found: np.ndarray, expected: np.ndarray) -> Iterator[np.ndarray]:
    """`found` in the shape of `expected`: as it is, and as if a layout had moved the channels to the end."""
    if found.size != expected.size or is_float(found) != is_float(expected):
        return
    if expected.dtype == np.int8 and found.dtype in (np.uint8, np.int16):  # activations are kept unsigned, or widened
        yield from arrangements(found.astype(np.int32) - 128, expected)
    yield found.reshape(expected.shape)
    for axis in {3: (1, 0), 4: (1,), 5: (1,)}.get(expected.ndim, ()):
        if expected.shape[axis] > 1:
            yield np.moveaxis(found.reshape(np.moveaxis(expected, axis, -1).shape), -1, axis)


def unlikeness(found: np.ndarray, arranged: np.ndarray, expected: np.ndarray) -> tuple[bool, float]:
    """Tells the right one of the `arrangements` where all are far off, and the worst element says nothing.

    That one mostly has the innermost dimension that was `found`, and then the least difference on average.
    """
    with np.errstate(all="ignore"):
        errors = np.abs(_widened(arranged) - _widened(expected)) if is_float(expected) else arranged != expected
        return _innermost(arranged) != _innermost(found), float(np.mean(np.nan_to_num(errors, posinf=0)))


def _innermost(array: np.ndarray) -> int:
    return min(((stride, size) for stride, size in zip(array.strides, array.shape) if size > 1), default=(0, 1))[1]


def difference(found: np.ndarray, expected: np.ndarray, least_scale: float = 0, may_flip: bool = False) -> Difference:
    """Integers must be equal, and NaN and infinity in the same places. With `may_flip`, the worst few are ignored."""
    if found.shape != expected.shape:
        return Difference(np.inf)
    if not expected.size:
        return NO_DIFFERENCE
    if is_float(expected):
        a, b = _widened(found), _widened(expected)
        with np.errstate(all="ignore"):
            errors = np.abs(a - b) / np.maximum(np.abs(b), max(magnitude(b), least_scale))
        errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(errors), np.inf, errors))
    else:
        errors = np.where(found == expected, 0, np.inf)
    ignored = int(errors.size * _MOST_FLIPPED) if may_flip else 0
    worst = np.argpartition(errors, -1 - ignored, axis=None)[-1 - ignored] if ignored else errors.argmax()
    index = tuple(map(int, np.unravel_index(worst, expected.shape)))
    return Difference(float(errors[index]), index, found[index].item(), expected[index].item())


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
