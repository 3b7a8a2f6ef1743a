"""Proving that two products of bytes fit in 16 bits, from what a function stores in their buffers."""

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.arith.value_ranges import value_range
from treadle.ir.expr import Buffer, Load
from treadle.ir.stmt import PrimFunc, Store


def pairs_fit(func: PrimFunc, first: Buffer, second: Buffer) -> bool:
    least, greatest = dt.limits("int16")
    return all(least <= 2 * a * b <= greatest for a in _stored_range(func, first) for b in _stored_range(func, second))


def _stored_range(func: PrimFunc, buffer: Buffer, seen: frozenset[Buffer] = frozenset()) -> tuple[int, int]:
    """A parameter may hold anything, and so may what is written through a view."""
    stores = [write.site.path[-1] for write in footprint(func).writes(buffer)]
    values = [store.value for store in stores if isinstance(store, Store) and store.buffer is buffer]
    if buffer in (*func.buffers, *seen) or not values or len(values) < len(stores):
        return dt.limits(buffer.dtype)
    ranges = (_stored_range(func, x.buffer, seen | {buffer}) if isinstance(x, Load) else value_range(x) for x in values)
    lows, highs = zip(*ranges)
    return min(lows), max(highs)
