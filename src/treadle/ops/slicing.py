"""Operators that cut, join, pad and repeat: each element comes from a place that the shapes decide."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal, prove, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import (
    ONE,
    ZERO,
    Expr,
    as_index,
    as_indices,
    ceildiv,
    conjunction,
    maximum,
    minimum,
    select,
    static,
)
from treadle.ir.graph import OpKind
from treadle.ops.axes import position, positions, stage, with_item
from treadle.ops.broadcasting import broadcast_index
from treadle.ops.operator import operator, require_dtype
from treadle.ops.windows import padded
from treadle.te import Tensor

BEYOND_ANY_SIZE = 2**62
"""Exporters write the largest int64 for "no bound". This is as good, and a size can be added to it."""


@operator("broadcast_to", OpKind.INJECTIVE)
def broadcast_to(x: Tensor, shape: Sequence[Any], name: str = "T_broadcast_to") -> Tensor:
    sizes = as_indices(shape)
    if x.ndim > len(sizes) or not all(old is ONE or equal(old, new) for old, new in zip(x.shape[::-1], sizes[::-1])):
        raise ScriptError(f"cannot broadcast {list(x.shape)} to {list(sizes)}")
    return stage(sizes, lambda index: x[broadcast_index(x.shape, index)], name)


@operator("stretch", OpKind.INJECTIVE)
def stretch(x: Tensor, shape: Sequence[Any], name: str = "T_stretch") -> Tensor:
    """`broadcast_to` a shape of the same rank, for symbolic sizes that the caller requires to be 1 or as in `shape`."""
    sizes = _of_same_rank(x, shape)

    def element(index: tuple[Expr, ...]) -> Expr:
        return x[[i if equal(old, new) else minimum(i, old - 1) for i, old, new in zip(index, x.shape, sizes)]]

    return stage(sizes, element, name)


@operator("pad_or_crop", OpKind.INJECTIVE)
def pad_or_crop(x: Tensor, shape: Sequence[Any], name: str = "T_pad_or_crop") -> Tensor:
    """Each axis cut off at its new size, or filled up to it with zeros."""
    sizes = _of_same_rank(x, shape)

    def element(index: tuple[Expr, ...]) -> Expr:
        inside = conjunction(i < old for i, old, new in zip(index, x.shape, sizes) if not equal(old, new))
        return select(inside, x[index], te.const(0, x.dtype))

    return stage(sizes, element, name)


def _of_same_rank(x: Tensor, shape: Sequence[Any]) -> tuple[Expr, ...]:
    if len(shape) != x.ndim:
        raise ScriptError(f"a tensor of shape {list(x.shape)} needs {x.ndim} sizes, not {len(shape)}")
    return as_indices(shape)


@operator("put_row", OpKind.INJECTIVE)
def put_row(x: Tensor, place: Tensor, row: Tensor, name: str = "T_put_row") -> Tensor:
    """`x` with `row` at the index `place` of its first axis."""
    require_dtype("put_row", dt.BITS, x, row)
    if place.ndim or row.ndim + 1 != x.ndim or not all(map(equal, x.shape[1:], row.shape)):
        raise ScriptError(f"cannot put a row of shape {list(row.shape)} at one index of {list(x.shape)}")
    return stage(x.shape, lambda index: select(index[0] == place[()], row[index[1:]], x[index]), name)


def _bounded(number: int) -> int:
    return max(-BEYOND_ANY_SIZE, min(number, BEYOND_ANY_SIZE))


def _slice_bound(bound: Expr, size: Expr, step: int) -> Expr:
    low, high = (ZERO, size) if step > 0 else (as_index(-1), size - 1)
    if abs(value := static(bound) or 0) >= BEYOND_ANY_SIZE:
        return high if value > 0 else low
    return simplify(select(bound < 0, maximum(bound + size, low), minimum(bound, high)))


@operator("strided_slice", OpKind.INJECTIVE)
def strided_slice(
    x: Tensor,
    axes: Sequence[int],
    begin: Sequence[Any],
    end: Sequence[Any],
    strides: Sequence[int] | None = None,
    assume_inbound: bool = False,
    name: str = "T_strided_slice",
) -> Tensor:
    """`begin:end:stride` along each of `axes`, as in Python. With `assume_inbound` the bounds are taken as given."""
    steps = [1] * len(axes) if strides is None else list(map(int, strides))
    if not len(axes) == len(begin) == len(end) == len(steps) or 0 in steps:
        raise ScriptError("strided_slice needs a begin, an end and a stride other than 0 for each of its axes")
    shape, walks = list(x.shape), {}
    for axis, first, stop, step in zip(positions(axes, x.ndim), as_indices(begin), as_indices(end), steps):
        if not assume_inbound:
            first, stop = (_slice_bound(bound, x.shape[axis], step) for bound in (first, stop))
        step = _bounded(step)
        count = ceildiv(stop - first if step > 0 else first - stop, abs(step))
        shape[axis], walks[axis] = count if assume_inbound else maximum(count, 0), (first, step)

    def element(index: tuple[Expr, ...]) -> Expr:
        return x[[simplify(walks[a][0] + i * walks[a][1]) if a in walks else i for a, i in enumerate(index)]]

    return stage(shape, element, name)


@operator("split", OpKind.INJECTIVE)
def split(x: Tensor, indices_or_sections: Any, axis: int = 0, name: str = "T_split") -> tuple[Tensor, ...]:
    """Cuts at the given indices, or into that many sections, of which the last may be shorter."""
    size = x.shape[position(axis, x.ndim)]
    if isinstance(indices_or_sections, Sequence):
        cuts = list(indices_or_sections)
    elif indices_or_sections >= 1:
        cuts = [ceildiv(size, indices_or_sections) * part for part in range(1, indices_or_sections)]
    else:
        raise ScriptError(f"cannot split into {indices_or_sections} sections")
    bounds = enumerate(pairwise([0, *cuts, size]))
    return tuple(strided_slice(x, [axis], [a], [b], name=f"{name}_{i}" if i else name) for i, (a, b) in bounds)


@operator("concat", OpKind.INJECTIVE)
def concat(tensors: Sequence[Tensor], axis: int = 0, name: str = "T_concat") -> Tensor:
    if not tensors:
        raise ScriptError("concat needs at least one tensor")
    require_dtype("concat", dt.BITS, *tensors)
    first = tensors[0]
    axis = position(axis, first.ndim)
    for x in tensors:
        if x.ndim != first.ndim or not all(map(equal, with_item(x.shape, axis, first.shape[axis]), first.shape)):
            raise ScriptError(f"cannot join {list(first.shape)} and {list(x.shape)} along axis {axis}")
    parts = [x for x in tensors if x.shape[axis] is not ZERO] or [first]
    starts = list(accumulate((x.shape[axis] for x in parts), lambda a, b: simplify(a + b), initial=as_index(0)))

    def among(low: int, high: int, index: tuple[Expr, ...]) -> Expr:
        if high - low == 1:
            return parts[low][with_item(index, axis, index[axis] - starts[low])]
        middle = (low + high) // 2
        return select(index[axis] < starts[middle], among(low, middle, index), among(middle, high, index))

    return stage(with_item(first.shape, axis, starts[-1]), lambda index: among(0, len(parts), index), name)


def _reflected(i: Expr, size: Expr, widest: Expr) -> Expr:
    last = size - 1
    once = i if prove(widest <= last) else i % (last * 2)
    mirrored = last - maximum(last - maximum(once, -once), maximum(once, -once) - last)
    return mirrored if once is i else _unless_inside(i, size, mirrored)


def _unless_inside(i: Expr, size: Expr, outside: Expr) -> Expr:
    """A choice that lowering can take out of the interior, where a remainder by a symbolic size would be slow."""
    return select((i >= 0) & (i < size), i, outside) if size.vars else outside


_BORDERS = {
    "reflect": _reflected,
    "replicate": lambda i, size, _: minimum(maximum(i, 0), size - 1),
    "circular": lambda i, size, _: _unless_inside(i, size, i % size),
}


@operator("nn.pad", OpKind.INJECTIVE)
def pad(
    data: Tensor, pad_width: Sequence[Any], pad_mode: str = "constant", pad_value: float = 0.0, name: str = "T_pad"
) -> Tensor:
    """`pad_width` is before and after the first axis, then before and after the second, and so on."""
    widths = as_indices(pad_width)
    if len(widths) != 2 * data.ndim or any((static(width) or 0) < 0 for width in widths):
        raise ScriptError(f"padding {data.ndim} axes takes {2 * data.ndim} widths, none negative, not {list(widths)}")
    before, after = widths[::2], widths[1::2]
    if pad_mode == "constant":
        return padded(data, before, after, pad_value, name)
    if pad_mode not in _BORDERS:
        raise ScriptError(f"there is no pad_mode {pad_mode!r}; the modes are constant, {', '.join(_BORDERS)}")

    def source(i: Expr, size: Expr, low: Expr, high: Expr) -> Expr:
        return i if low is ZERO and high is ZERO else simplify(_BORDERS[pad_mode](i - low, size, maximum(low, high)))

    shape = [size + low + high for size, low, high in zip(data.shape, before, after)]
    return stage(shape, lambda index: data[list(map(source, index, data.shape, before, after))], name)


@operator("tile", OpKind.INJECTIVE)
def tile(data: Tensor, repeats: Any, name: str = "T_tile") -> Tensor:
    """`numpy.tile`."""
    counts = as_indices(repeats if isinstance(repeats, Sequence) else (repeats,))
    rank = max(len(counts), data.ndim)
    counts, sizes = ((ONE,) * (rank - len(each)) + each for each in (counts, data.shape))

    def element(index: tuple[Expr, ...]) -> Expr:
        wrapped = [i if count is ONE else i % size for i, count, size in zip(index, counts, sizes)]
        return data[broadcast_index(data.shape, wrapped)]

    return stage([size * count for size, count in zip(sizes, counts)], element, name)


def _triangle(x: Tensor, k: Any, upper: bool, name: str) -> Tensor:
    if x.ndim < 2:
        raise ScriptError(f"a tensor of shape {list(x.shape)} has no diagonal")
    if (known := static(as_index(k))) is not None:
        k = _bounded(known)

    def element(index: tuple[Expr, ...]) -> Expr:
        diagonal, column = index[-2] + k, index[-1]
        return select(diagonal <= column if upper else column <= diagonal, x[index], te.const(0, x.dtype))

    return stage(x.shape, element, name)


@operator("tril", OpKind.INJECTIVE)
def tril(x: Tensor, k: Any = 0, name: str = "T_trilu") -> Tensor:
    """Zeros above diagonal `k` of the last two axes."""
    return _triangle(x, k, False, name)


@operator("triu", OpKind.INJECTIVE)
def triu(x: Tensor, k: Any = 0, name: str = "T_trilu") -> Tensor:
    """Zeros below diagonal `k` of the last two axes."""
    return _triangle(x, k, True, name)
