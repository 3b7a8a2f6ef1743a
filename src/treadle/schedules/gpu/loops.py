"""The schedule for plain loops, around a block or inside it: a thread for each iteration of the independent ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle.analysis.dependence import races
from treadle.analysis.typical import is_guess
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, static
from treadle.ir.gpu_builtins import UNORDERED_WRITES
from treadle.ir.stmt import Allocate, Assert, AxisKind, Body, For, If, Let
from treadle.ir.visit import perfect_nest
from treadle.schedules.context import Context, size
from treadle.schedules.gpu.hardware import gpu_of, threads_for, threads_to_spread
from treadle.schedules.gpu.launches import require_launches
from treadle.schedules.steps.gpu import USUAL_THREADS, bind_threads
from treadle.schedules.steps.loops import fused
from treadle.scheduling.handles import BlockRV, LoopRV

_Band = list[LoopRV]
"""Perfectly nested loops."""
_FEW_STEPS = 32
"""One thread may as well make this many updates in order."""


def loops(ctx: Context, handle: BlockRV) -> None:
    """If no loop is independent, one thread runs them all."""
    sch, around = ctx.sch, ctx.sch.get_loops(handle)
    _explain(ctx, handle, ScheduleError("each of its rows takes one thread, which does its steps in order"))
    ways = [_bind_rows, _bind_updates] if around else [_bind_inner_nests]
    if not any(ctx.attempt(way, handle) for way in ways):
        sch.bind(sch.add_unit_loop(around[0] if around else handle), "blockIdx.x")


def _explain(ctx: Context, handle: BlockRV, error: ScheduleError) -> None:
    ctx.left_serial[ctx.block(handle).name] = error


def _bind_rows(ctx: Context, handle: BlockRV) -> bool:
    """As many of the outer loops as are independent."""
    around = ctx.sch.get_loops(handle)
    summed = {var for axis in ctx.block(handle).axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    for count in range(next((n for n, loop in enumerate(around) if loop.var in summed), len(around)), 0, -1):
        try:
            with ctx.atomically():
                return _bind_band(ctx, around[:count])
        except ScheduleError as error:
            _explain(ctx, handle, error)
    return False


def _bind_updates(ctx: Context, handle: BlockRV) -> bool:
    """The same for a histogram and its like, whose iterations depend on each other only through their updates."""
    if _count(ctx, ctx.sch.get_loops(handle)) <= _FEW_STEPS:
        return False
    ctx.sch.annotate(handle, UNORDERED_WRITES, 1)
    return _bind_rows(ctx, handle)


def _bind_inner_nests(ctx: Context, handle: BlockRV) -> bool:
    """Each nest inside the block is a launch, and a loop or a condition around several runs on the host."""
    handles = {loop.var: loop for loop in ctx.sch.get_inner_loops(handle)}
    found = _nests(ctx, ctx.block(handle).body)
    nests = [[[handles[loop.var] for loop in band] for band in _bands(nest)] for nest in found]
    is_spread = False
    for bands in nests:
        if _are_updates_worth_freeing(ctx, handle, bands):
            ctx.attempt(_free_updates, handle, bands)
        free = [_independent(ctx, handle, band) for band in bands]
        pairs = sorted(((band, own) for band, own in zip(bands, free) if own), key=lambda pair: -_count(ctx, pair[1]))
        ways = [[each] for each in pairs]
        if len(pairs) > 1:
            ways.insert(0, sorted(pairs[:2], key=lambda pair: bands.index(pair[0])))
        if any(ctx.attempt(_bind_nest, bands[0][0], way) for way in ways):
            is_spread = True
        else:
            ctx.sch.bind(ctx.sch.add_unit_loop(bands[0][0]), "blockIdx.x")
    if is_spread:
        require_launches(ctx, handle)
    return is_spread


def _nests(ctx: Context, body: Body) -> list[For]:
    """There are none if anything else in the body needs a thread."""
    found: list[For] = []
    for stmt in body:
        if isinstance(stmt, If) and stmt.condition.pure and not stmt.otherwise:
            inner = _nests(ctx, stmt.body)
        elif isinstance(stmt, For):
            inner = several if _are_launches(ctx, stmt, several := _nests(ctx, stmt.body)) else [stmt]
        elif isinstance(stmt, Allocate):
            continue
        else:
            inner = []
        if not inner:
            return []
        found += inner
    return found


def _are_launches(ctx: Context, loop: For, nests: Sequence[For]) -> bool:
    """Whether a loop must keep its order, and each of its steps is several nests, one of them worth a launch."""
    is_large = any(size(*(each.extent for each in perfect_nest(nest))) > _FEW_STEPS for nest in nests)
    return len(nests) > 1 and is_large and loop.extent.pure and any(races(ctx.func, loop, None))


def _bands(loop: For) -> Iterator[list[For]]:
    """The perfect nests from `loop` inwards, as far as only names and checks lie between them."""
    yield (band := perfect_nest(loop))
    *before, last = band[-1].body or [None]
    if isinstance(last, For) and all(isinstance(stmt, Let | Assert) for stmt in before):
        yield from _bands(last)


def _independent(ctx: Context, handle: BlockRV, band: _Band) -> _Band:
    free = []
    for loop in (loop for loop in band if ctx.extent(loop) is not ONE):
        if race := next(races(ctx.func, ctx.sch.get(loop), "blockIdx.x"), None):
            _explain(ctx, handle, ScheduleError(str(race)))
        else:
            free.append(loop)
    return free


def _are_updates_worth_freeing(ctx: Context, handle: BlockRV, bands: Sequence[_Band]) -> bool:
    """Only where the order would cost much, since a float sum's rounding then varies."""
    free = [loop for band in bands for loop in _independent(ctx, handle, band)]
    ordered = [loop for band in bands for loop in band if loop not in free]
    is_long = _count(ctx, ordered) > _FEW_STEPS or is_guess(*map(ctx.extent, ordered))
    return is_long and _count(ctx, free) < gpu_of(ctx).costs.busy_threads


def _free_updates(ctx: Context, handle: BlockRV, bands: Sequence[_Band]) -> bool:
    before = [_independent(ctx, handle, band) for band in bands]
    ctx.sch.annotate(handle, UNORDERED_WRITES, 1)
    return before != [_independent(ctx, handle, band) for band in bands]


def _bind_nest(ctx: Context, top: LoopRV, chosen: Sequence[tuple[_Band, _Band]]) -> bool:
    """`chosen` has one or two bands, each with its independent loops. Each thread runs the other loops in order."""
    sch = ctx.sch
    if top not in chosen[0][0]:  # or the host would run the outer loops, and launch in each iteration
        sch.bind(sch.add_unit_loop(top), "vthread")
    for band, free in chosen:
        if band[: len(free)] != free:
            sch.reorder(*free, *(loop for loop in band if loop not in free))
    if len(chosen) == 1:
        return _bind_band(ctx, chosen[0][1])
    (_, outer), (_, inner) = chosen
    across = min(threads_for(ctx, count := _count(ctx, inner)), 1 << (count - 1).bit_length())
    stretch, column = sch.split(fused(sch, inner), [None, across])
    block, row = sch.split(fused(sch, outer), [None, max(threads_for(ctx, USUAL_THREADS // 2) // across, 1)])
    for loop, axis in ((block, "blockIdx.x"), (row, "threadIdx.y"), (column, "threadIdx.x")):
        sch.bind(loop, axis)
    if 1 < (static(ctx.extent(stretch)) or 0) <= gpu_of(ctx).max_grid_yz:
        sch.bind(stretch, "blockIdx.y")
    return True


def _bind_band(ctx: Context, band: _Band) -> bool:
    bind_threads(ctx.sch, band, threads_to_spread(ctx, _count(ctx, band)))
    return True


def _count(ctx: Context, *bands: _Band) -> int:
    return size(*(ctx.extent(loop) for band in bands for loop in band))
