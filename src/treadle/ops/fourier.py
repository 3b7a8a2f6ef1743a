"""Fourier transforms, and the frames and filter banks around them. A complex number is a last axis of size 2."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import prove, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, ZERO, Expr, as_index, select, static
from treadle.ir.graph import OpKind
from treadle.ops.axes import Index, position, stage, with_item, with_new_item, without_item
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

_Signals = Callable[[Index, Expr, Expr], Expr]
"""An element, given which signal, the place in it, and 0 for the real part or 1 for the imaginary one."""

_WIDE = "float64"
"""Each result is a sum of terms that mostly cancel, so the small ones would have no right digit in float32."""
_LONGEST_FACTOR = 32
_LONGEST_MATRIX = 512


def _rotations(length: Expr, sign: int, name: str) -> Tensor:
    """For each power of the root of unity, what each part of a number adds to each part of its product with that."""

    def element(power: Expr, given: Expr, made: Expr) -> Expr:
        angle = power.astype(_WIDE) / length.astype(_WIDE) * (sign * 2 * math.pi)
        return select(given == made, te.cos(angle), te.sin(angle) * (made - given).astype(_WIDE))

    return te.compute((length, 2, 2), element, f"{name}_roots")


def _summed(x: _Signals, batch: Sequence[Expr], length: Expr, parts: Expr, sign: int, name: str) -> _Signals:
    """The transform by its definition: a matmul, if the matrix is small."""
    roots, j, p = _rotations(length, sign, name), te.reduce_axis((0, length), "j"), te.reduce_axis((0, parts), "p")

    def coefficient(place: Expr, part: Expr, column: Expr) -> Expr:
        return roots[place * (column // 2) % length, part, column % 2]

    is_small = prove(length <= _LONGEST_MATRIX)
    matrix = te.compute((length, parts, length * 2), coefficient, f"{name}_matrix") if is_small else coefficient
    terms = stage((*batch, length, parts), lambda i: x(i[:-2], i[-2], i[-1]), f"{name}_terms")
    sums = stage(
        (*batch, length * 2), lambda i: te.sum(terms[(*i[:-1], j, p)] * matrix(j, p, i[-1]), [j, p]), f"{name}_sum"
    )
    return lambda signal, k, part: sums[(*signal, k * 2 + part)]


def _transformed(x: _Signals, batch: Sequence[Expr], length: Expr, parts: Expr, sign: int, name: str) -> _Signals:
    """Cooley and Tukey's: a length of `a * b` is `b` transforms of length `a`, a rotation, and `a` of length `b`."""
    n = static(length) or 0
    factors = [factor for factor in range(2, min(math.isqrt(n), _LONGEST_MATRIX) + 1) if n % factor == 0]
    if n <= _LONGEST_FACTOR or not factors:
        return _summed(x, batch, length, parts, sign, name)
    a = as_index(max((factor for factor in factors if factor <= _LONGEST_FACTOR), default=factors[0]))
    b, roots = length // a, _rotations(length, sign, f"{name}_twiddle")
    first = _summed(lambda s, j, part: x(s[:-1], j * b + s[-1], part), (*batch, b), a, parts, sign, name)

    def rotated(signal: Index, j: Expr, part: Expr) -> Expr:
        real, imaginary = (
            first((*signal[:-1], j), signal[-1], p) * roots[j * signal[-1], p, part] for p in (ZERO, ONE)
        )
        return real + imaginary

    second = _transformed(rotated, (*batch, a), b, as_index(2), sign, name)
    return lambda signal, k, part: second((*signal, k % a), k // a, part)


@operator("signal.dft", OpKind.OPAQUE)
def dft(
    data: Tensor, length: Any = None, axis: int = -2, inverse: bool = False, onesided: bool = False, name: str = "T_dft"
) -> Tensor:
    """The transform along `axis`, cut or padded to `length`. The last axis has size 1 if the numbers are real.

    With `onesided` the signal is real, and its spectrum has only the first `length // 2 + 1` frequencies. The time is
    n log n for a fixed length with small factors, and otherwise quadratic.
    """
    require_dtype("dft", dt.FLOATS, data)
    axis = position(axis, data.ndim)
    size, parts, to_real = data.shape[axis], data.shape[-1], onesided and inverse
    if axis == data.ndim - 1 or static(parts) not in ((2,) if to_real else (1,) if onesided else (1, 2)):
        raise ScriptError(f"axis {axis} of {list(data.shape)} does not hold the real or complex numbers that dft needs")
    length = simplify(((size - 1) * 2 if to_real else size) if length is None else as_index(length))
    if prove(length < 1):
        raise ScriptError(f"a dft cannot have length {length}")

    def given(signal: Index, place: Expr, part: Expr) -> Expr:
        value = data[(*with_new_item(signal, axis, place), part)].astype(_WIDE)
        return value if prove(length <= size) else select(place < size, value, 0)

    def mirrored(signal: Index, place: Expr, part: Expr) -> Expr:
        conjugate = given(signal, length - place, part) * (1 - part * 2).astype(_WIDE)
        return select(place * 2 <= length, given(signal, place, part), conjugate)

    batch = without_item(data.shape[:-1], axis)
    spectrum = _transformed(mirrored if to_real else given, batch, length, parts, 1 if inverse else -1, name)

    def element(index: Index) -> Expr:
        value = spectrum(without_item(index[:-1], axis), index[axis], index[-1])
        return (value / length.astype(_WIDE) if inverse else value).astype(data.dtype)

    count = length // 2 + 1 if onesided and not inverse else length
    return stage((*with_item(data.shape[:-1], axis, count), 1 if to_real else 2), element, name)


@operator("signal.frames", OpKind.INJECTIVE)
def frames(data: Tensor, length: Any, step: Any, axis: int = -1, name: str = "T_frames") -> Tensor:
    """Puts two axes in place of one: the whole frames that start every `step` elements, and the `length` of each."""
    axis, length, step = position(axis, data.ndim), as_index(length), as_index(step)
    if prove(step < 1) or prove(length > data.shape[axis]):
        raise ScriptError(f"cannot cut {data.shape[axis]} elements into frames of {length}, {step} apart")
    shape = (*data.shape[:axis], (data.shape[axis] - length) // step + 1, length, *data.shape[axis + 1 :])
    return stage(shape, lambda i: data[(*i[:axis], i[axis] * step + i[axis + 1], *i[axis + 2 :])], name)


@operator("signal.triangular_filters", OpKind.OPAQUE)
def triangular_filters(edges: Tensor, bins: Any, dtype: str = "float32", name: str = "T_filters") -> Tensor:
    """[bins, filters]: filter i rises from 0 at bin `edges[i]` to 1 at the next edge, and is 0 again at the third."""
    require_dtype("the edges of triangular_filters", dt.FLOATS, edges)

    def element(frequency: Expr, i: Expr) -> Expr:
        at, low, peak, high = frequency.astype(edges.dtype), edges[i], edges[i + 1], edges[i + 2]
        slope = select(at < peak, (at - low) / (peak - low), (high - at) / (high - peak))
        return select(at == peak, 1, select((low < at) & (at < high), slope, 0)).astype(dtype)

    return te.compute((bins, edges.shape[0] - 2), element, name)
