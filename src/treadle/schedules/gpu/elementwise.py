"""The schedules for a block that is one formula for each element."""

from treadle import dtype as dt
from treadle.ir.expr import Load, static
from treadle.ir.stmt import AxisKind
from treadle.schedules.context import Context, block_loads, is_injective, moving_axes, size, volume
from treadle.schedules.gpu.hardware import gpu_of, threads_for, threads_to_spread
from treadle.schedules.steps.coalescing import first_step, main_load, vector_lanes
from treadle.schedules.steps.gpu import bind_blocks, bind_threads, cooperative_load
from treadle.scheduling.handles import BlockRV

_SIDE = 32
"""Of a transposed tile: a warp reads one row of it, and writes one column."""


def elementwise(ctx: Context, handle: BlockRV) -> None:
    """Neighbouring threads write neighbouring elements: a vector each, if that leaves enough threads."""
    sch, block = ctx.sch, ctx.block(handle)
    moving, count = moving_axes(block, AxisKind.SPATIAL), volume(block.axes)
    lanes = min(vector_lanes(buffer.dtype) for buffer in ctx.outputs(handle))
    while lanes > 1 and (
        not moving or (static(moving[-1].extent) or 1) % lanes or count < lanes * gpu_of(ctx).costs.busy_threads // 4
    ):
        lanes //= 2
    if ctx.choose("lanes", lanes, [1]) == 1:
        bind_threads(sch, handle, threads_to_spread(ctx, count))
        return
    loops = sch.get_loops(handle)[: block.axes.index(moving[-1]) + 1]
    loops[-1], vector = sch.split(loops[-1], [None, lanes])
    bind_threads(sch, loops, threads_to_spread(ctx, count // lanes))
    sch.vectorize(vector)


def is_transposition(ctx: Context, handle: BlockRV) -> bool:
    return is_injective(ctx.block(handle)) and _crossing(ctx, handle) is not None


def transposition(ctx: Context, handle: BlockRV) -> None:
    """A tile goes through shared memory, so that both the reads and the writes run along memory."""
    sch, crossing = ctx.sch, _crossing(ctx, handle)
    assert crossing is not None
    load, along, across = crossing
    loops, height = sch.get_loops(handle), max(threads_for(ctx, _SIDE * 8) // _SIDE, 1)
    others = [loop for number, loop in enumerate(loops) if number not in (along, across)]
    band, rounds, row = sch.split(loops[along], [None, _SIDE // height, height])
    stretch, column = sch.split(loops[across], [None, _SIDE])
    sch.reorder(*others, band, stretch, rounds, row, column)
    sch.bind(row, "threadIdx.y")
    sch.bind(column, "threadIdx.x")
    sch.unroll(rounds)
    copy = cooperative_load(sch, handle, ctx.read_index(handle, load.buffer), stretch, lanes=1)
    bind_blocks(sch, [*others, band, stretch], ctx.target)
    written = ctx.block(handle).axes[across].var
    dimension = max(number for number, index in enumerate(load.indices) if written in index.vars)
    sch.storage_align(copy, 0, dimension, 2, 1)  # an odd stride puts a column's elements in different banks


def _crossing(ctx: Context, handle: BlockRV) -> tuple[Load, int, int] | None:
    """A load that runs along another axis than the result does, and the positions of the two axes."""
    block, gpu = ctx.block(handle), gpu_of(ctx)
    load, moving = main_load(block), moving_axes(block, AxisKind.SPATIAL)
    if load is None or not moving or first_step(load, moving[-1].var) < 16 or size(moving[-1].extent) < 16:
        return None
    variables = {axis.var for axis in block.axes}
    is_plain = all(not index.vars or index in variables for index in load.indices)
    fits = gpu.max_threads_per_block >= _SIDE and gpu.max_shared_bytes >= 2 * _SIDE * _SIDE * dt.itemsize(load.dtype)
    if not (is_plain and fits and sum(each.buffer is load.buffer for each in block_loads(block)) == 1):
        return None
    along = next((axis for axis in moving if first_step(load, axis.var) == 1 and size(axis.extent) >= 16), None)
    return None if along is None else (load, block.axes.index(along), block.axes.index(moving[-1]))
