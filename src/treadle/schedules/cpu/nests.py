"""The last rule, for any nest of loops: under a time loop, with recurrences, several stores or ranges that vary.

From the outside in, it looks for a loop to share among threads and a loop to run in vector lanes, by a count of cycles.
Every step is a primitive, so one that would change the answer is refused, and the next best is tried.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.dependence import dependences
from treadle.analysis.sites import Access
from treadle.analysis.structure import accumulation
from treadle.analysis.typical import is_guess, typical
from treadle.arith.analyzer import simplify
from treadle.errors import ScheduleError
from treadle.ir.expr import Buffer, Load, static
from treadle.ir.stmt import Block, For, LoopKind, While
from treadle.ir.visit import blocks_in, perfect_nest, walk
from treadle.schedules.context import Context, size, stride
from treadle.schedules.cpu.buried_gemms import schedule_buried_gemm
from treadle.schedules.cpu.cycles import LARGE_SIZE, Cycles, sharing_period
from treadle.schedules.cpu.loop_handles import block_handle, loop_handle, outermost_loops
from treadle.schedules.steps import fill_panels, pack, unroll_tile
from treadle.schedules.steps.loops import by_kind, fused
from treadle.schedules.steps.outline import name_result, split
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.threads import run_on_threads, spreads_well
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.primitives.privatizing import copied_elements
from treadle.scheduling.tree import path_to

_STRIP = 256
"""How many neighbouring columns go down an array together: enough for the hardware to fetch ahead."""
_STREAMS = 4
_LEAST_REUSE = 6
_WORTHWHILE = 0.85


def is_nest(ctx: Context, handle: BlockRV) -> bool:
    return bool(ctx.sch.get_loops(handle))


def nest(ctx: Context, handle: BlockRV) -> None:
    top = ctx.sch.get_loops(handle)[0]
    if ctx.block(handle).init and by_kind(ctx.sch, handle, [top])[1]:  # its init is to stay in the nest
        top = ctx.sch.add_unit_loop(top)
    inside = {block.identity for block in blocks_in([ctx.sch.get(top)])}
    ctx.pending[:] = [other for other in ctx.pending if other.identity not in inside]
    for block in blocks_in([ctx.sch.get(top)]):
        if block.init and not _attempt(ctx, _open_sum, block_handle(ctx, block), True):
            _attempt(ctx, _open_sum, block_handle(ctx, block), False)
    for block in blocks_in([ctx.sch.get(top)]):
        _attempt(ctx, _take_whole_elements, block, top)
    _schedule(ctx, top, may_thread=True)


def _open_sum(ctx: Context, handle: BlockRV, in_registers: bool) -> bool:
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


def _schedule(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    """`may_thread` is false inside a loop that has the threads."""
    if ctx.sch.get(loop).kind is LoopKind.UNROLLED:
        return
    if may_thread and (others := schedule_buried_gemm(ctx, loop)) is not None:
        for other in others:
            _schedule(ctx, other, may_thread)
        return
    for part in _turned_along_rows(ctx, loop):
        _schedule_in_place(ctx, part, may_thread)


def _schedule_in_place(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    found, cycles = ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    is_worthy = may_thread and (found.kind is LoopKind.PARALLEL or _is_worth_threads(ctx, cycles, found))
    if is_worthy and _is_independent(ctx, found) and cycles.trips(found) > 1:
        _share_iterations(ctx, loop)
    elif not (is_worthy and any(_attempt(ctx, way, loop) for way in (_share_strips, _share_sums))):
        _vectorize(ctx, loop, may_thread)


def _attempt(ctx: Context, way: Callable[..., object], *args: object) -> bool:
    """Nothing stays of a way that is refused, or that returns false."""
    try:
        with ctx.atomically():
            if not way(ctx, *args):
                raise ScheduleError("it does not apply")
    except ScheduleError:
        return False
    return True


def _is_independent(ctx: Context, loop: For) -> bool:
    return next(dependences(ctx.func, [loop]), None) is None


def _copied_elements(ctx: Context, loop: For) -> int | None:
    """In each private copy of the loop's totals. None if its iterations do more than add to those."""
    counts = copied_elements(ctx.func, loop) if loop.start.pure and loop.extent.pure else None
    return max(map(size, counts)) if counts else None


# Threads


def _least_cycles(ctx: Context) -> int:
    """Those that are worth threads. A register tile does sixteen multiply-adds in a cycle."""
    return ctx.target.costs.threaded_work // 16


def _is_worth_threads(ctx: Context, cycles: Cycles, loop: For) -> bool:
    """A loop of unknown length gets tasks that are each worth it, so a short one runs as one task."""
    return _best(ctx, cycles, loop).cycles >= _least_cycles(ctx) or _is_open_ended(ctx, loop)


def _is_open_ended(ctx: Context, loop: For) -> bool:
    return loop.extent.pure and is_guess(*(loop.extent.vars & {*ctx.func.sizes}))


def _runs_once(ctx: Context, cycles: Cycles, loop: For) -> bool:
    return all(cycles.trips(outer) == 1 for outer in path_to(ctx.func, loop)[:-1] if isinstance(outer, For))


def _share_iterations(ctx: Context, loop: LoopRV) -> None:
    sch, found, cycles = ctx.sch, ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    best, trips = _best(ctx, cycles, found), cycles.trips(found)
    grain = int(_least_cycles(ctx) * trips // best.cycles) if found.extent.vars and found.extent.pure else 0
    if best.loop is found:
        (loop, *_) = _run_in_lanes(ctx, loop, best)
        grain //= best.width
    else:
        band = [loop]
        for inner in perfect_nest(found)[1:]:
            is_plain = not inner.extent.vars and not found.extent.vars and inner.extent.pure and inner is not best.loop
            if spreads_well(ctx, trips) or not (
                is_plain and _is_independent(ctx, inner) and any(outermost_loops(inner.body))
            ):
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
    free = next((each for each in band[1:] if cycles.trips(each) >= 8 and _is_independent(ctx, each)), None)
    if free is None:
        return False
    outer, strip = [loop_handle(ctx, each) for each in band[: band.index(free)]], loop_handle(ctx, free)
    if free is band[-1]:
        usual = next(
            (n for n in (4 * _STRIP, 2 * _STRIP, _STRIP, _STRIP // 4) if cycles.trips(free) >= 2 * n), _STRIP // 16
        )
        width = ctx.choose("strip", usual, (64, 256, 1024))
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
    if (elements := _copied_elements(ctx, found)) is None:
        return False
    work = _best(ctx, cycles, found).cycles * (
        LARGE_SIZE if _is_open_ended(ctx, found) and _runs_once(ctx, cycles, found) else 1
    )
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


# Lanes


@dataclass(frozen=True)
class _Way:
    """The quickest way through a nest. `loop` is its outermost, if that is the one in the lanes."""

    cycles: float
    loop: For | None = None
    width: int = 1
    is_sum: bool = False
    packed: list[Access] = field(default_factory=list)


def _best(ctx: Context, cycles: Cycles, loop: For) -> _Way:
    inner, trips, lanes = list(outermost_loops(loop.body)), cycles.trips(loop), cycles.lanes(loop)
    saved = sum(cycles.scalar(each) - _best(ctx, cycles, each).cycles for each in inner)
    outside = _Way(max(cycles.scalar(loop) - trips * saved, trips))
    if trips < 4 or loop.kind is LoopKind.UNROLLED or not (loop.start.pure and loop.extent.pure):
        return outside
    is_sum = not _is_independent(ctx, loop)
    if is_sum and not (trips >= 2 * lanes and _copied_elements(ctx, loop) == 1):
        return outside
    packed = [] if is_sum else _worth_packing(ctx, cycles, loop)
    cost = cycles.in_lanes(loop, {access.buffer for access in packed})
    if is_sum:  # the lanes are combined as a tree, or else one by one
        cost += lanes * (2 if any(map(accumulation, blocks_in([loop]))) else 24)
    if cost > _WORTHWHILE * outside.cycles:
        return outside
    has_chain = is_sum or any(isinstance(stmt, For | While) for stmt in walk(loop.body))
    vectors = next(n for n in ((4, 2, 1) if has_chain else (2, 1)) if n == 1 or trips >= 4 * n * lanes)
    width = min(vectors * lanes, static(loop.extent) or vectors * lanes, *cycles.periods(loop))
    return _Way(cost, loop, width, is_sum, packed)


def _worth_packing(ctx: Context, cycles: Cycles, loop: For) -> list[Access]:
    """The reads of inputs that the lanes would gather many times over."""
    found, worthy = footprint(ctx.func), dict[Buffer, Access]()
    for read in found.inside(loop):
        if read.buffer not in ctx.func.buffers or found.writes(read.buffer) or cycles.is_contiguous(read, loop):
            continue
        around = [each for each in read.site.path if isinstance(each, For)]
        ignored = [each for each in around if not any(each.var in index.vars for index in read.indices)]
        is_reused = math.prod(map(cycles.trips, ignored)) >= _LEAST_REUSE and around[-1] not in ignored
        if is_reused and read.site.block and can_pack(Load(read.buffer, read.indices), loop.var):
            worthy.setdefault(read.buffer, read)
    return list(worthy.values())


def _vectorize(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    if _attempt(ctx, _interleave_rows, loop, may_thread):
        return
    found = ctx.sch.get(loop)
    best = _best(ctx, Cycles(ctx.func, ctx.target), found)
    if best.loop is not found or not _attempt(ctx, _run_in_lanes, loop, best):
        _schedule_inner_loops(ctx, loop, may_thread)


def _schedule_inner_loops(ctx: Context, loop: LoopRV, may_thread: bool) -> None:
    for inner in [loop_handle(ctx, each) for each in outermost_loops(ctx.sch.get(loop).body)]:
        _schedule(ctx, inner, may_thread)


def _run_in_lanes(ctx: Context, loop: LoopRV, way: _Way) -> list[LoopRV]:
    sch, lanes = ctx.sch, Cycles(ctx.func, ctx.target).lanes(ctx.sch.get(loop))
    width = ctx.choose("width", way.width, (n * lanes for n in (1, 2, 4) if n * lanes <= 2 * way.width))
    for read in way.packed:
        _attempt(ctx, _pack, loop, read, width)
    vectors, lane = split(sch, loop, width, "vectors", "lane")
    added = sch.privatize(lane) if way.is_sum else []
    for clear, total in zip(added[::2], added[1::2]):
        unroll_tile(sch, clear, 1)
        if accumulation(ctx.block(total)):  # which is then summed as a tree
            sch.unroll(sch.get_loops(total)[-1])
    sch.vectorize(lane)
    return [vectors, lane]


def _pack(ctx: Context, loop: LoopRV, read: Access, width: int) -> bool:
    assert read.site.block is not None
    handle = block_handle(ctx, read.site.block)
    moving = [axis for axis in ctx.block(handle).axes if axis.kind == "spatial" and size(axis.extent) > 1]
    axis = next((n for n, each in enumerate(moving) if each.value is loop.var), None)
    if axis is not None:
        packer = pack(ctx.sch, handle, ctx.read_index(handle, read.buffer), width, axis=axis)
        is_large = size(*read.buffer.shape) * ctx.target.costs.memory_work >= ctx.target.costs.threaded_work
        fill_panels(ctx.sch, packer, lanes=ctx.lanes(packer), parallel=is_large)
    return axis is not None


# Order


def _interleave_rows(ctx: Context, loop: LoopRV, may_thread: bool) -> bool:
    """Takes a few rows of a sum down columns at once. That saves stores, and keeps more reads of memory in flight."""
    found, cycles = ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    _, *inner = perfect_nest(found)
    if len(inner) != 1 or any(outermost_loops(inner[0].body)) or min(map(cycles.trips, (found, *inner))) < 64:
        return False
    moves = any(
        found.var in x.vars for each in footprint(ctx.func).inside(found) if each.is_write for x in each.indices
    )
    if may_thread or moves or _best(ctx, cycles, inner[0]).is_sum:
        return False
    column = loop_handle(ctx, inner[0])
    _, row = split(ctx.sch, loop, _STREAMS, "rows", "row")
    ctx.sch.reorder(column, row)
    ctx.sch.unroll(row)
    best = _best(ctx, Cycles(ctx.func, ctx.target), ctx.sch.get(column))
    return best.loop is not None and not best.is_sum and bool(_run_in_lanes(ctx, column, best))


def _take_whole_elements(ctx: Context, block: Block, top: LoopRV) -> bool:
    """Where a few iterations share an element, they become one, so that the lanes can take neighbouring elements."""
    loop = next((each for each in reversed(path_to(ctx.func, block)) if isinstance(each, For)), None)
    if loop is None or loop.var is top.var or loop.kind is not LoopKind.SERIAL or any(outermost_loops(loop.body)):
        return False
    period = max((sharing_period(each.indices, loop.var) for each in footprint(ctx.func).inside(loop)), default=1)
    if period == 1 or static(simplify(loop.extent % period)) != 0:
        return False
    ctx.sch.unroll(split(ctx.sch, loop_handle(ctx, loop), period, "element", "within")[1])
    return True


def _turned_along_rows(ctx: Context, loop: LoopRV) -> list[LoopRV]:
    """The outermost loops after moving this one inward, if it runs along rows and the loops inside go down columns."""
    found, cycles = ctx.sch.get(loop), Cycles(ctx.func, ctx.target)
    if cycles.trips(found) < _STRIP // 2 or not _goes_down_columns(ctx, cycles, found):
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
        is_large = (
            math.prod(typical(n, LARGE_SIZE) for n in access.buffer.shape) * dt.itemsize(access.buffer.dtype)
            > ctx.target.l2_bytes // 8
        )
        if innermost is not loop and cycles.trips(innermost) >= 64 and across != 0 and along != 0 and is_large:
            votes.append(along == 1 and across != 1)
    return bool(votes) and all(votes)
