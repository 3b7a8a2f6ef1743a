"""Changing a nest's loops so that some loop becomes fit for vector lanes."""

from __future__ import annotations

import math
from itertools import takewhile

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.typical import typical
from treadle.arith.analyzer import simplify
from treadle.errors import ScheduleError
from treadle.ir.expr import Load, static
from treadle.ir.stmt import Block, For, LoopKind
from treadle.ir.visit import perfect_nest
from treadle.schedules.context import Context, stride
from treadle.schedules.cpu.nests.cycles import LARGE_SIZE, Cycles, sharing_period
from treadle.schedules.cpu.nests.loop_handles import loop_handle, outermost_loops
from treadle.schedules.cpu.nests.ways import best_way, take_way
from treadle.schedules.steps.loops import by_kind
from treadle.schedules.steps.outline import split
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.tree import path_to

_STREAMS = 4
_LONG_ROW = 128


def open_sum(ctx: Context, handle: BlockRV, in_registers: bool) -> bool:
    """Takes a reduction's init out of its loops, and so leaves what a user would write as plain loops."""
    sch, loops = ctx.sch, ctx.sch.get_loops(handle)
    spatial, summed = by_kind(sch, handle, loops)
    around = list(takewhile(spatial.__contains__, loops))
    if not (summed and around):
        return False
    for index in range(len(ctx.outputs(handle))) if in_registers and around == spatial else ():
        sch.reverse_compute_at(sch.cache_write(handle, index, "local"), around[-1])
    sch.decompose_reduction(handle, summed[0])
    return True


def take_whole_elements(ctx: Context, block: Block, top: LoopRV) -> bool:
    """Where a few iterations share an element, they become one, so that the lanes can take neighbouring elements."""
    loop = next((each for each in reversed(path_to(ctx.func, block)) if isinstance(each, For)), None)
    if loop is None or loop.var is top.var or loop.kind is not LoopKind.SERIAL or any(outermost_loops(loop.body)):
        return False
    period = max((sharing_period(each.indices, loop.var) for each in footprint(ctx.func).inside(loop)), default=1)
    if period == 1 or static(simplify(loop.extent % period)) != 0:
        return False
    ctx.sch.unroll(split(ctx.sch, loop_handle(ctx, loop), period, "element", "within")[1])
    return True


def turned_along_rows(ctx: Context, loop: LoopRV) -> list[LoopRV]:
    """The outermost loops after moving this one inward, if it runs along rows and the loops inside go down columns."""
    found, cycles = ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    if cycles.trips(found) < _LONG_ROW or not _goes_down_columns(ctx, cycles, found):
        return [loop]
    try:
        with ctx.atomically():
            parts = ctx.sch.distribute(loop) if len(found.body) > 1 else [loop]
            for position, part in enumerate(parts):
                if len(band := perfect_nest(ctx.sch.get(part))) > 1:
                    inner = [loop_handle(ctx, each) for each in band[1:]]
                    ctx.sch.reorder(*inner, part)
                    parts[position] = inner[0]
    except ScheduleError:
        return [loop]
    return parts


def _goes_down_columns(ctx: Context, cycles: Cycles, loop: For) -> bool:
    """Whether each large array is contiguous in the loop, and a long loop inside takes it to a new cache line."""
    inside, votes = footprint(ctx.func).inside(loop), []
    for access in inside:
        innermost = next(each for each in reversed(access.site.path) if isinstance(each, For))
        element = Load(access.buffer, access.indices)
        along, across = (stride(element, each.var) if element.indices else 0 for each in (loop, innermost))
        elements = math.prod(typical(extent, LARGE_SIZE) for extent in access.buffer.shape)
        is_large = elements * dt.itemsize(access.buffer.dtype) > ctx.target.l2_bytes // 8
        if innermost is not loop and cycles.trips(innermost) >= 64 and across != 0 and along != 0 and is_large:
            votes.append(along == 1 and across != 1)
    return bool(votes) and all(votes)


def interleave_rows(ctx: Context, loop: LoopRV) -> bool:
    """Takes a few rows of a sum down columns at once. That saves stores, and keeps more reads of memory in flight."""
    found, cycles = ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    _, *inner = perfect_nest(found)
    if len(inner) != 1 or any(outermost_loops(inner[0].body)) or min(map(cycles.trips, (found, *inner))) < 64:
        return False
    writes = (access for access in footprint(ctx.func).inside(found) if access.is_write)
    moves = any(found.var in index.vars for write in writes for index in write.indices)
    if moves or best_way(ctx, cycles, inner[0]).is_sum:
        return False
    column = loop_handle(ctx, inner[0])
    _, row = split(ctx.sch, loop, _STREAMS, "rows", "row")
    ctx.sch.reorder(column, row)
    ctx.sch.unroll(row)
    best = best_way(ctx, Cycles(ctx.func, ctx.target), ctx.sch.get(column))
    return best.loop is not None and not best.is_sum and bool(take_way(ctx, column, best))
