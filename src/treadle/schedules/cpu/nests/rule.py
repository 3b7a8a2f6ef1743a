"""The last rule, for any nest of loops: under a time loop, with recurrences, several stores or ranges that vary.

From the outside in, it looks for a loop to share among threads and a loop to run in vector lanes, by a count of cycles.
Every step is a primitive, so one that would change the answer is refused, and the next best is tried.
"""

from __future__ import annotations

from treadle.analysis.typical import is_guess
from treadle.ir.stmt import For, LoopKind
from treadle.ir.visit import blocks_in, perfect_nest
from treadle.schedules.context import Context
from treadle.schedules.cpu.nests.buried_gemms import schedule_buried_gemm
from treadle.schedules.cpu.nests.cycles import LARGE_SIZE, Cycles
from treadle.schedules.cpu.nests.loop_handles import block_handle, loop_handle, outermost_loops
from treadle.schedules.cpu.nests.reshaping import interleave_rows, open_sum, take_whole_elements, turned_along_rows
from treadle.schedules.cpu.nests.time_tiles import plan_time_tiles
from treadle.schedules.cpu.nests.ways import best_way, elements_in_a_copy, is_independent, take_way
from treadle.schedules.steps.loops import by_kind, fused
from treadle.schedules.steps.outline import name_result, split
from treadle.schedules.threads import run_on_threads, spreads_well
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.tree import path_to

_STRIPS = (1024, 512, 256, 64, 16)
"""How many neighbouring columns go down an array together. The more, the better the hardware fetches ahead."""


def is_nest(ctx: Context, handle: BlockRV) -> bool:
    return bool(ctx.sch.get_loops(handle))


def nest(ctx: Context, handle: BlockRV) -> None:
    top = ctx.sch.get_loops(handle)[0]
    if ctx.block(handle).init and by_kind(ctx.sch, handle, [top])[1]:  # its init is to stay in the nest
        top = ctx.sch.add_unit_loop(top)
    inside = {block.identity for block in blocks_in([ctx.sch.get(top)])}
    ctx.pending[:] = [other for other in ctx.pending if other.identity not in inside]
    for block in blocks_in([ctx.sch.get(top)]):
        if block.init and not ctx.attempt(open_sum, block_handle(ctx, block), True):
            ctx.attempt(open_sum, block_handle(ctx, block), False)
    for block in blocks_in([ctx.sch.get(top)]):
        ctx.attempt(take_whole_elements, block, top)
    _schedule(ctx, top, may_thread=True)


def _schedule(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    """`may_thread` is false inside a loop that has the threads."""
    if ctx.sch.get(loop).kind is LoopKind.UNROLLED:
        return
    if may_thread and (others := schedule_buried_gemm(ctx, loop)) is not None:
        for other in others:
            _schedule(ctx, other, may_thread)
        return
    if may_thread and (tile := plan_time_tiles(ctx, ctx.sch.get(loop))) and ctx.attempt(_tile_time, loop, *tile):
        return
    for part in turned_along_rows(ctx, loop):
        _schedule_in_place(ctx, part, may_thread)


def _tile_time(ctx: Context, loop: LoopRV, steps: int, rows: int) -> bool:
    _, *phases = ctx.sch.tile_time(loop, steps, rows)
    for phase in phases:
        (inner,) = outermost_loops(ctx.sch.get(phase).body)
        _schedule_inner_loops(ctx, loop_handle(ctx, inner), may_thread=False)
    for phase in phases:
        ctx.sch.parallel(phase)
    return True


def _schedule_in_place(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    found, cycles = ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    is_worthy = may_thread and (found.kind is LoopKind.PARALLEL or _is_worth_threads(ctx, cycles, found))
    if is_worthy and is_independent(ctx, found) and cycles.trips(found) > 1:
        _share_iterations(ctx, loop)
    elif not (is_worthy and any(ctx.attempt(way, loop) for way in (_share_strips, _share_sums))):
        _vectorize(ctx, loop, may_thread)


def _vectorize(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    if not may_thread and ctx.attempt(interleave_rows, loop):
        return
    found = ctx.sch.get(loop)
    best = best_way(ctx, Cycles(ctx.func, ctx.target), found)
    if best.loop is not found or not ctx.attempt(take_way, loop, best):
        _schedule_inner_loops(ctx, loop, may_thread)


def _schedule_inner_loops(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    for inner in [loop_handle(ctx, each) for each in outermost_loops(ctx.sch.get(loop).body)]:
        _schedule(ctx, inner, may_thread)


def _least_cycles(ctx: Context) -> int:
    """Those that are worth threads. A register tile does sixteen multiply-adds in a cycle."""
    return ctx.target.costs.threaded_work // 16


def _is_worth_threads(ctx: Context, cycles: Cycles, loop: For) -> bool:
    """A loop of unknown length gets tasks that are each worth it, so a short one runs as one task."""
    return best_way(ctx, cycles, loop).cycles >= _least_cycles(ctx) or _is_open_ended(ctx, loop)


def _is_open_ended(ctx: Context, loop: For) -> bool:
    return loop.extent.pure and is_guess(*(loop.extent.vars & {*ctx.func.sizes}))


def _runs_once(ctx: Context, cycles: Cycles, loop: For) -> bool:
    return all(cycles.trips(outer) == 1 for outer in path_to(ctx.func, loop)[:-1] if isinstance(outer, For))


def _share_iterations(ctx: Context, loop: LoopRV) -> None:
    sch, found, cycles = ctx.sch, ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    best, trips = best_way(ctx, cycles, found), cycles.trips(found)
    grain = int(_least_cycles(ctx) * trips // best.cycles) if found.extent.vars and found.extent.pure else 0
    if best.loop is found:
        loop = take_way(ctx, loop, best)
        grain //= best.width
    else:
        band = [loop]
        for inner in perfect_nest(found)[1:]:
            is_plain = not (inner.extent.vars or found.extent.vars) and inner.extent.pure
            is_outer = is_plain and any(outermost_loops(inner.body)) and best_way(ctx, cycles, inner).loop is None
            if spreads_well(ctx, trips) or not (is_outer and is_independent(ctx, inner)):
                break
            band, trips = [*band, loop_handle(ctx, inner)], trips * cycles.trips(inner)
        loop = fused(sch, band)
        _schedule_inner_loops(ctx, loop, may_thread=False)
    if grain > 1:
        loop, _ = split(sch, loop, 1 << grain.bit_length() - 1, "task", "step")
    _mark_threads(ctx, loop)


def _mark_threads(ctx: Context, loop: LoopRV) -> None:
    if ctx.sch.get(loop).kind is not LoopKind.PARALLEL:
        run_on_threads(ctx, loop)


def _share_strips(ctx: Context, loop: LoopRV) -> bool:
    """Moves strips of an independent loop outside the sequential ones, as for a filter that runs down columns."""
    sch, cycles = ctx.sch, Cycles(ctx.func, ctx.target)
    band = perfect_nest(sch.get(loop))
    free = next((each for each in band[1:] if cycles.trips(each) >= 8 and is_independent(ctx, each)), None)
    if free is None:
        return False
    outer, strip = [loop_handle(ctx, each) for each in band[: band.index(free)]], loop_handle(ctx, free)
    if free is band[-1]:
        usual = next((width for width in _STRIPS if cycles.trips(free) >= 2 * width), _STRIPS[-1])
        width = ctx.choose("strip", usual, _STRIPS)
        if cycles.trips(free) <= width:
            return False
        strip, _ = split(sch, strip, width, "strip", "column")
    sch.reorder(strip, *outer)
    _schedule_inner_loops(ctx, strip, may_thread=False)
    sch.parallel(strip)
    return True


def _share_sums(ctx: Context, loop: LoopRV) -> bool:
    """Gives each of a few parts of the loop its own totals. How many depends on shapes alone."""
    sch, found, cycles = ctx.sch, ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    if (elements := elements_in_a_copy(ctx, found)) is None:
        return False
    is_unbounded = _is_open_ended(ctx, found) and _runs_once(ctx, cycles, found)
    work = best_way(ctx, cycles, found).cycles * (LARGE_SIZE if is_unbounded else 1)
    most = min(work // (16 * elements + _least_cycles(ctx) // 2), ctx.target.costs.most_cores, cycles.trips(found))
    if most < 2:
        return False
    parts = ctx.choose("parts", 1 << int(most).bit_length() - 1, (2, 8, 64))
    part, _ = sch.split(loop, [parts, None])
    name_result(sch, "part", "step")
    added = sch.privatize(part)
    _schedule_inner_loops(ctx, part, may_thread=False)
    for block in added:
        if len(axes := ctx.block(block).axes) > 1:
            _vectorize(ctx, sch.get_loops(block)[-len(axes)], may_thread=False)
    sch.parallel(part)
    return True
