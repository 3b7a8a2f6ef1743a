"""The schedule for a block whose producers were asked to run inside it, a tile at a time, in shared memory."""

import math

from treadle import dtype as dt
from treadle.errors import ScheduleError
from treadle.ir.expr import static
from treadle.ir.stmt import AxisKind
from treadle.schedules.context import Context, block_loads, size
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.gpu.hardware import gpu_of, threads_for
from treadle.schedules.steps.gpu import bind_blocks, fill_together, spatial_and_summed
from treadle.schedules.steps.loops import fused
from treadle.scheduling.handles import BlockRV, LoopRV

_REUSE = 8
"""How many results a thread takes along an axis that the producers do not depend on, such as filters."""


def with_producers(ctx: Context, handle: BlockRV, stages: list[BlockRV]) -> None:
    """Takes the whole sum's operands at once if they fit, and else ever smaller steps of its longest axis."""
    summed = ctx.block(handle).axes_of(AxisKind.REDUCE)
    *earlier, last = [None, 16, 4, 1] if summed else [None]
    for step in earlier:
        try:
            with ctx.atomically():
                return _tile(ctx, handle, stages, step)
        except ScheduleError:
            continue
    return _tile(ctx, handle, stages, last)


def _tile(ctx: Context, handle: BlockRV, stages: list[BlockRV], step: int | None) -> None:
    sch, block = ctx.sch, ctx.block(handle)
    for stage in (handle, *stages):
        ctx.take(stage)
    staged = {buffer for stage in stages for buffer in ctx.outputs(stage)}
    used = {var for load in block_loads(block) if load.buffer in staged for var in load.vars}
    epilogue = epilogue_of(ctx, handle) if block.init else None
    spatial, summed = spatial_and_summed(sch, handle)
    spatial = spatial or [sch.add_unit_loop(summed[0] if summed else handle)]
    depends = {axis.value for axis in block.axes if axis.var in used}

    room, reuse, parts = threads_for(ctx, 128), _REUSE, list[list[LoopRV]]()
    for loop in reversed(spatial):
        extent = 1 << (size(ctx.extent(loop)) - 1).bit_length()
        threads = min(extent, room, 16) if loop.var in depends or loop is spatial[-1] else 1
        own = 1 if loop.var in depends else min(extent // threads, reuse)
        room, reuse = room // threads, reuse // own
        parts.insert(0, sch.split(loop, [None, threads, own]))
    blocks, bound, tile = (list(level) for level in zip(*parts))
    steps = []
    if step is not None:
        longest = max(range(len(summed)), key=lambda number: size(ctx.extent(summed[number])))
        *steps, summed[longest] = sch.split(summed[longest], [None, step])
    sch.reorder(*blocks, *bound, *steps, *summed, *tile)
    thread = fused(ctx.sch, bound)
    sch.bind(thread, "threadIdx.x")
    if epilogue is not None:
        sch.set_scope(handle, 0, "local")
        sch.reverse_compute_at(epilogue, thread)
    for stage in reversed(stages):
        sch.set_scope(stage, 0, "shared")
        sch.compute_at(stage, steps[0] if steps else blocks[-1])
    _require_room(ctx, handle, stages)
    for stage in stages:
        fill_together(sch, stage)
    if block.init:
        sch.decompose_reduction(handle, (steps + summed)[0])
    bind_blocks(sch, blocks, ctx.target)


def _require_room(ctx: Context, handle: BlockRV, stages: list[BlockRV]) -> None:
    needed = 0.0
    for stage in stages:
        extents = (static(ctx.extent(loop)) or math.inf for loop in spatial_and_summed(ctx.sch, stage)[0])
        needed += math.prod(extents) * dt.itemsize(ctx.outputs(stage)[0].dtype) + 64
    if needed > gpu_of(ctx).max_shared_bytes:
        names = " and ".join(f'"{ctx.block(stage).name}"' for stage in stages)
        raise ScheduleError(
            f'cannot fuse {names} into "{ctx.block(handle).name}": what one tile reads does not fit in shared '
            "memory, or has no fixed size.\nLeave it out of fuse=."
        )
