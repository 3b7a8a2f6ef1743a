"""Loads and stores of one lane or many: contiguous, strided, gathered or scattered, and under a mask.

Loads assume no alignment, which costs nothing, and lets weights be read from a mapped file that has none.
"""

from typing import NamedTuple

from treadle import dtype as dt
from treadle.codegen.llvm.arithmetic import memory_type
from treadle.codegen.llvm.builder import YES, Builder, Value, integer, mangled, vector_type
from treadle.codegen.llvm.transposing import transposed
from treadle.ir.expr import Buffer

_MOST_SHUFFLED_STRIDE = 4


class Place(NamedTuple):
    """Where an element is in each lane: `stride` elements on from the last lane's, starting at `pointer`.

    That may itself be a vector. Only the lanes of `mask` are touched. With `pads`, a vector of odd width is cheaper
    as part of a wider one than in pieces. A place with `word_bits` holds several narrow elements.
    """

    buffer: Buffer
    pointer: Value
    stride: int
    lanes: int
    mask: Value
    pads: bool
    word_bits: int = 0

    @property
    def scalar(self) -> str:
        return f"i{self.word_bits}" if self.word_bits else memory_type(self.buffer.dtype)


def lane_numbers(lanes: int, step: int = 1) -> Value:
    return Value(f"<{', '.join(f'i64 {dt.represent(lane * step, dt.INDEX)}' for lane in range(lanes))}>", "i64", lanes)


def load(out: Builder, place: Place) -> Value:
    value = _read(out, place)
    return out.binary("icmp ne", value, integer(0, "i8")) if place.buffer.dtype == "bool" else value


def _read(out: Builder, place: Place) -> Value:
    buffer, pointer, stride, lanes, mask, *_ = place
    scalar = place.scalar

    def plain(address: Value, count: int) -> Value:
        text = f"load {vector_type(scalar, count)}, {address.text}, align 1"
        return out.load(buffer, text, scalar, count)

    if pointer.lanes == 1 and stride == 0:
        if mask is YES:
            return plain(pointer, 1)
        # One element for all lanes, which is there if any of them wants it.
        wanted = out.insert(Value("zeroinitializer", "i1", 2), out.any_lane(mask), 0)
        return out.extract(_masked_read(out, place._replace(stride=1, lanes=2, mask=wanted)), integer(0))
    if mask is not YES or pointer.lanes > 1:
        return _masked_read(out, place)
    if padded := _padded(place):
        return out.shuffle(_masked_read(out, padded), list(range(lanes)))
    if stride == 1:
        return plain(pointer, lanes)
    if abs(stride) <= _MOST_SHUFFLED_STRIDE and lanes >= 4 and lanes.bit_count() == 1:
        # Whole vectors, of which the last is moved back so as to end at the last element that is wanted.
        low, span = min(0, (lanes - 1) * stride), (lanes - 1) * abs(stride) + 1
        starts = [min(n * lanes, span - lanes) for n in range(1 << (abs(stride) - 1).bit_length())]
        joined = out.join([plain(out.offset(pointer, scalar, integer(low + start)), lanes) for start in starts])
        places = ((at // lanes, at) for at in (lane * stride - low for lane in range(lanes)))
        return out.shuffle(joined, [part * lanes + at - starts[part] for part, at in places])
    value = Value("poison", scalar, lanes)
    for lane in range(lanes):
        value = out.insert(value, plain(out.offset(pointer, scalar, integer(lane * stride)), 1), lane)
    return value


def store(out: Builder, place: Place, value: Value, whole: bool = False) -> None:
    """With `whole`, LLVM may not make a masked store of it."""
    buffer, pointer, stride, lanes, mask, *_ = place
    value = out.widen(out.convert("zext", value, "i8") if buffer.dtype == "bool" else value, lanes)
    align = dt.itemsize(buffer.dtype)
    if mask is not YES or pointer.lanes > 1:
        out.line(_masked_call(out, place, value, is_write=True))
    elif padded := _padded(place):
        wide = out.shuffle(value, [min(lane, lanes) for lane in range(padded.lanes)])
        out.line(_masked_call(out, padded, wide, is_write=True))
    elif lanes == 1 or (stride == 1 and value.type != "<3 x i8>"):  # for Arm, LLVM aborts on those cut from 64 bits
        out.line(f"store {'volatile ' * whole}{value.text}, {pointer.text}, align {align}")
    else:
        for lane in range(lanes):
            address = out.offset(pointer, value.scalar, integer(lane * stride))
            out.line(f"store {out.extract(value, integer(lane))}, {address}, align {align}")
    out.forget(buffer)


def store_interleaved(out: Builder, parts: list[tuple[Place, Value]]) -> None:
    """In each lane, the places follow one another. If the lanes' runs do too, that is one store.

    Otherwise a square of them is transposed, and each lane's run is a store.
    """
    first, count = parts[0][0], len(parts)
    is_square = first.lanes == count > 2 and first.mask is YES and dt.itemsize(first.buffer.dtype) == 4
    if is_square and first.stride != count:
        rows = transposed(out, [out.widen(value, count) for _, value in parts])
        for lane, row in enumerate(rows):
            start = out.extract(first.pointer, integer(lane)) if first.pointer.lanes > 1 else first.pointer
            pointer = out.offset(start, first.scalar, integer(lane * first.stride))
            store(out, first._replace(pointer=pointer, stride=1), row)
        return
    if first.stride != count or first.pointer.lanes > 1:
        for place, value in parts:
            store(out, place, value)
        return
    lanes, mask = first.lanes, first.mask
    joined = out.join([out.widen(value, lanes) for _, value in parts])
    if mask.lanes > 1:
        mask = out.shuffle(mask, [lane for lane in range(lanes) for _ in parts])
    mixed = out.shuffle(joined, [part * lanes + lane for lane in range(lanes) for part in range(count)])
    store(out, first._replace(stride=1, lanes=lanes * count, mask=mask), mixed)


def _padded(place: Place) -> Place | None:
    if not place.pads or place.stride != 1 or place.lanes.bit_count() == 1:
        return None
    lanes = 1 << place.lanes.bit_length()
    mask = ", ".join("i1 true" if lane < place.lanes else "i1 false" for lane in range(lanes))
    return place._replace(lanes=lanes, mask=Value(f"<{mask}>", "i1", lanes))


def _masked_read(out: Builder, place: Place) -> Value:
    elsewhere = Value("zeroinitializer", place.scalar, place.lanes)
    return out.load(place.buffer, _masked_call(out, place, elsewhere, is_write=False), elsewhere.scalar, place.lanes)


def _masked_call(out: Builder, place: Place, data: Value, is_write: bool) -> str:
    """In the spelling with an alignment operand, which LLVM 22 upgrades to its own."""
    where, kind = place.pointer, "store" if is_write else "load"
    if where.lanes > 1 or place.stride != 1:
        kind = "scatter" if is_write else "gather"
        if place.stride:
            where = out.offset(where, data.scalar, lane_numbers(place.lanes, place.stride))
        where = out.widen(where, place.lanes)
    name = f"llvm.masked.{kind}.{mangled(data)}.{mangled(where)}"
    align = dt.itemsize(place.buffer.dtype) if is_write else 1
    args = where, integer(align, "i32"), out.widen(place.mask, place.lanes)
    return out.call_text(name, "void", data, *args) if is_write else out.call_text(name, data.type, *args, data)
