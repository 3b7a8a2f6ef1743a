"""Choosing the loop of a nest that runs in vector lanes, and putting it there."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from treadle.analysis.accesses import footprint
from treadle.analysis.dependence import dependences
from treadle.analysis.sites import Access
from treadle.analysis.structure import accumulation
from treadle.ir.expr import Buffer, Load, static
from treadle.ir.stmt import AxisKind, For, LoopKind, While
from treadle.ir.visit import blocks_in, walk
from treadle.schedules.context import Context, size
from treadle.schedules.cpu.nests.cycles import Cycles
from treadle.schedules.cpu.nests.loop_handles import block_handle, outermost_loops
from treadle.schedules.steps import fill_panels, pack, unroll_tile
from treadle.schedules.steps.outline import split
from treadle.schedules.steps.panels import can_pack
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.primitives.privatizing import copied_elements

_LEAST_REUSE = 6
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class Way:
    """The quickest way through a nest. `loop` is its outermost, if that is the one in the lanes."""

    cycles: float
    loop: For | None = None
    width: int = 1
    is_sum: bool = False
    packed: list[Access] = field(default_factory=list)


def best_way(ctx: Context, cycles: Cycles, loop: For) -> Way:
    inner, trips, lanes = list(outermost_loops(loop.body)), cycles.trips(loop), cycles.lanes(loop)
    saved = sum(cycles.scalar(each) - best_way(ctx, cycles, each).cycles for each in inner)
    outside = Way(max(cycles.scalar(loop) - trips * saved, trips))
    if trips < 4 or loop.kind is LoopKind.UNROLLED or not (loop.start.pure and loop.extent.pure):
        return outside
    is_sum = not is_independent(ctx, loop)
    if is_sum and not (trips >= 2 * lanes and elements_in_a_copy(ctx, loop) == 1):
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
    return Way(cost, loop, width, is_sum, packed)


def take_way(ctx: Context, loop: LoopRV, way: Way) -> LoopRV:
    """Returns the loop over vectors."""
    sch, lanes = ctx.sch, Cycles(ctx.func, ctx.target).lanes(ctx.sch.get(loop))
    width = ctx.choose("width", way.width, (n * lanes for n in (1, 2, 4) if n * lanes <= 2 * way.width))
    for read in way.packed:
        ctx.attempt(_pack, loop, read, width)
    vectors, lane = split(sch, loop, width, "vectors", "lane")
    added = sch.privatize(lane) if way.is_sum else []
    for clear, total in zip(added[::2], added[1::2]):
        unroll_tile(sch, clear, 1)
        if accumulation(ctx.block(total)):  # which is then summed as a tree
            sch.unroll(sch.get_loops(total)[-1])
    sch.vectorize(lane)
    return vectors


def is_independent(ctx: Context, loop: For) -> bool:
    return next(dependences(ctx.func, [loop]), None) is None


def elements_in_a_copy(ctx: Context, loop: For) -> int | None:
    """In each private copy of the loop's totals. None if its iterations do more than add to those."""
    counts = copied_elements(ctx.func, loop) if loop.start.pure and loop.extent.pure else None
    return max(map(size, counts)) if counts else None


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


def _pack(ctx: Context, loop: LoopRV, read: Access, width: int) -> bool:
    assert read.site.block is not None
    handle = block_handle(ctx, read.site.block)
    moving = [axis for axis in ctx.block(handle).axes if axis.kind is AxisKind.SPATIAL and size(axis.extent) > 1]
    axis = next((n for n, each in enumerate(moving) if each.value is loop.var), None)
    if axis is not None:
        packer = pack(ctx.sch, handle, ctx.read_index(handle, read.buffer), width, axis=axis)
        is_large = size(*read.buffer.shape) * ctx.target.costs.memory_work >= ctx.target.costs.threaded_work
        fill_panels(ctx.sch, packer, lanes=ctx.lanes(packer), parallel=is_large)
    return axis is not None
