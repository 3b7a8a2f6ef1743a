"""Which iterations of a loop touch the same memory.

The method: guess the loop's variable as a function of the element written, then prove that at another access the
same function gives that access's iteration, plus a constant. The constant is the distance of the dependence.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.analysis.accesses import Access, Footprint, Site, footprint
from treadle.analysis.coverage import private_depth
from treadle.arith.inverse import solve
from treadle.arith.spans import sweep
from treadle.ir.expr import Buffer, Var
from treadle.ir.stmt import Allocate, For, PrimFunc
from treadle.ir.visit import same, substitution, walk


class Dependence(NamedTuple):
    """Two accesses that may meet. For each loop: `other`'s iteration less `write`'s, or None if that is unknown."""

    write: Access
    other: Access
    distances: tuple[int | None, ...]


def distances(write: Access, other: Access, depth: int, count: int) -> tuple[int | None, ...]:
    """The distances in the `count` shared loops after the outer `depth`, which are in the same iteration for both."""
    forward = _distances_from(write, other, depth, count)
    if None not in forward or write is other:
        return forward
    backward = _distances_from(other, write, depth, count)
    return tuple(a if a is not None or b is None else -b for a, b in zip(forward, backward))


def _distances_from(first: Access, second: Access, depth: int, count: int) -> tuple[int | None, ...]:
    axes = [axis for axis, pair in enumerate(zip(first.indices, second.indices)) if pair[0].pure and pair[1].pure]
    symbols = {Var("index"): axis for axis in axes}
    running = first.site.running(depth)
    guess = solve(first.site.analyzer, [(first.indices[axis], symbol) for symbol, axis in symbols.items()], running)
    sides = [
        (access, substitution({s: access.indices[axis] for s, axis in symbols.items()})) for access in (first, second)
    ]
    result = []
    for var, start, _ in first.site.loops[depth : depth + count]:
        formula = guess.get(var, start)
        offsets = [access.site.analyzer.linear(at(formula) - var).value for access, at in sides if formula.pure]
        if offsets and offsets[0] is not None and offsets[1] is not None and formula.vars.isdisjoint(running):
            result.append(offsets[0] - offsets[1])
        else:
            result.append(None)
    return tuple(result)


def disjoint(a: Access, b: Access, depth: int) -> bool:
    """Whether two accesses stay apart while all but the outer `depth` loops run."""
    outer = Site(a.site.given, a.site.loops[:depth]).analyzer
    for x, y in zip(a.indices, b.indices):
        p, q = sweep(a.site.analyzer, x, a.site.running(depth)), sweep(b.site.analyzer, y, b.site.running(depth))
        if p and q and any(outer.nonnegative(s.first - t.first - t.width - 1) for s, t in ((p, q), (q, p))):
            return True
    return False


def dependences(func: PrimFunc, loops: Sequence[For]) -> Iterator[Dependence]:
    """The dependences between different iterations of some perfectly nested loops, given outermost first."""
    found = footprint(func)
    depth = len(found.loop_sites[loops[0].var].loops) - 1
    by_buffer: dict[Buffer, list[Access]] = {}
    for access in found.under(loops[-1]):
        by_buffer.setdefault(access.buffer, []).append(access)
    local = {stmt.buffer for stmt in walk(loops[-1].body) if isinstance(stmt, Allocate)}
    for buffer, accesses in by_buffer.items():
        if buffer not in local:
            yield from _through(func, found, accesses, depth, len(loops))


def _through(func: PrimFunc, found: Footprint, accesses: list[Access], depth: int, count: int) -> Iterator[Dependence]:
    distinct: list[Access] = []
    for access in sorted(accesses, key=lambda access: not access.is_write):
        if not any(_repeats(access, other) for other in distinct):
            distinct.append(access)
    for index, write in enumerate(distinct):
        for other in distinct[index:] if write.is_write else ():
            apart = distances(write, other, depth, count)
            if all(distance == 0 for distance in apart) or disjoint(write, other, depth):
                continue
            if write.buffer not in func.buffers and private_depth(found, write.buffer) >= depth + count:
                return
            yield Dependence(write, other, apart)


def _repeats(access: Access, other: Access) -> bool:
    """Whether `other`, which is a write if `access` is, has every dependence that `access` has."""
    alike = access.site.path[:-1] == other.site.path[:-1] and same(access.site.conditions, other.site.conditions)
    return alike and same(access.indices, other.indices) and all(index.pure for index in access.indices)
