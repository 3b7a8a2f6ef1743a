"""A derived schedule for a GPU.

Each block is a launch. A group of threads takes a tile of its result and each thread a smaller one, and what the
threads of a group all read may be staged in shared memory.
"""

from contextlib import suppress

from treadle.analysis.structure import accumulation, sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import Buffer, static
from treadle.ir.stmt import Axis, AxisKind
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.steps.loops import by_kind, fused
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.target.gpu import GPUTarget

_THREAD_AXES = ("threadIdx.y", "threadIdx.x")
_ENOUGH_RESULTS = 2048
"""Fewer than this leave most of a GPU idle, unless threads share each sum."""


def schedule_block(ctx: Context, handle: BlockRV) -> None:
    block = ctx.block(handle)
    spatial, summed = block.axes_of(AxisKind.SPATIAL), block.axes_of(AxisKind.REDUCE)
    moving = [axis for axis in spatial if size(axis.extent) > 1]
    is_long = block.init and accumulation(block) and volume(summed) >= 32
    if len(spatial) + len(summed) < len(block.axes):
        mark_loops(ctx, handle)
    elif is_long and ctx.choose(
        "split_sum", volume(spatial) < min(_ENOUGH_RESULTS, volume(summed)), [True, not moving]
    ):
        _split_sum(ctx, handle)
    elif moving:
        _tile(ctx, handle, moving[-2:])


def mark_loops(ctx: Context, handle: BlockRV) -> None:
    """For a block in loops of its author's own: a thread for each iteration of the outermost, if that is legal."""
    sch = ctx.sch
    for loop in sch.get_loops(handle)[:1]:
        with suppress(ScheduleError):
            if sch.get(loop).thread is None:
                groups, threads = sch.split(loop, [None, _thread_count(ctx, "threads", size(ctx.extent(loop)), 64)])
                sch.bind(groups, "blockIdx.x")
                sch.bind(threads, "threadIdx.x")


def _thread_count(ctx: Context, name: str, extent: int, usual: int, others: int = 1) -> int:
    """A power of two that, with the threads along `others` axes, stays within the target's limit."""
    assert isinstance(ctx.target, GPUTarget)
    most = min(ctx.target.max_threads_per_block, 512) // others
    options = [2**n for n in range(10) if 2**n <= most and 2**n < 2 * extent][-6:] or [1]
    return ctx.choose(name, min(options, key=lambda option: abs(option - usual)), options)


def _tile(ctx: Context, handle: BlockRV, axes: list[Axis]) -> None:
    sch, block = ctx.sch, ctx.block(handle)
    summed, loop_of = block.axes_of(AxisKind.REDUCE), dict(zip(block.axes, ctx.sch.get_loops(handle)))
    epilogue = epilogue_of(ctx, handle) if block.init and sole_store(block) else None
    if epilogue is not None:
        sch.set_scope(handle, 0, "local")
    levels, counts = list[list[LoopRV]](), list[int]()
    for axis in reversed(axes):
        extent = size(axis.extent)
        options = [n for n in (1, 2, 4, 8) if n == 1 or 2 * n <= extent]
        each = ctx.choose("per_thread", options[:3][-1] if summed else 1, options)
        usual = 16 if summed and len(axes) > 1 else 4 if counts else 64
        counts.insert(0, _thread_count(ctx, "threads", -(-extent // each), usual, counts[0] if counts else 1))
        group, inside = sch.split(loop_of[axis], [None, counts[0] * each])
        levels.insert(0, [group, *sch.split(inside, [counts[0], each])])
    groups, threads, tile = ([level[n] for level in levels] for n in range(3))
    others = [loop_of[axis] for axis in block.axes_of(AxisKind.SPATIAL) if axis not in axes]
    steps, within = [loop_of[axis] for axis in summed], []
    if steps:
        options = [n for n in (2, 4, 8, 16, 32) if n < 2 * size(summed[-1].extent)] or [1]
        steps[-1], *within = sch.split(steps[-1], [None, ctx.choose("step", options[:3][-1], options)])
    sch.reorder(*others, *groups, *threads, *steps, *within, *tile)
    sch.bind(fused(ctx.sch, others + groups), "blockIdx.x")
    names = _THREAD_AXES[-len(threads) :]
    for loop, name in zip(threads, names):
        sch.bind(loop, name)
    if epilogue is not None:
        sch.reverse_compute_at(epilogue, threads[-1])
    for buffer in _shared_operands(ctx, handle, axes):
        _stage(ctx, handle, buffer, (threads + steps)[-1], dict(zip(names, counts)))
    init = sch.decompose_reduction(handle, steps[0]) if block.init and steps else None
    for each_block in filter(None, (init, epilogue)):
        _unroll(ctx, sch.get_loops(each_block)[1 + len(threads) :])
    is_unrolled: bool = ctx.choose("unroll", False, [bool(within)])
    _unroll(ctx, within + tile if is_unrolled else tile)


def _unroll(ctx: Context, loops: list[LoopRV]) -> None:
    for loop in loops:
        if static(ctx.extent(loop)) is not None:
            ctx.sch.unroll(loop)


def _shared_operands(ctx: Context, handle: BlockRV, axes: list[Axis]) -> list[Buffer]:
    """Of those whose elements several threads read. Sharing is the default for the operands of a sum."""
    block, chosen = ctx.block(handle), []
    for buffer in dict.fromkeys(load.buffer for load in block_loads(block)):
        loads = [load for load in block_loads(block) if load.buffer is buffer]
        lacks_an_axis = all(any(axis.var not in load.vars for axis in axes) for load in loads)
        overlaps = len(loads) > 1 or any(len(index.vars) > 1 for index in loads[0].indices)
        is_compact = (
            all(index.pure for load in loads for index in load.indices) and len({load.vars for load in loads}) == 1
        )
        is_reused = is_compact and buffer.shape and (lacks_an_axis or overlaps)
        if is_reused and ctx.choose("shared", lacks_an_axis and bool(block.init), [False, True]):
            chosen.append(buffer)
    return chosen


def _stage(ctx: Context, handle: BlockRV, buffer: Buffer, at: LoopRV, threads: dict[str, int]) -> None:
    """All the threads of a group copy its part of an operand together."""
    sch = ctx.sch
    copy = sch.cache_read(handle, ctx.read_index(handle, buffer), "shared", [handle])
    sch.compute_at(copy, at, preserve_unit_loops=True)
    _, *bound = sch.split(fused(ctx.sch, sch.get_loops(copy)[-len(buffer.shape) :]), [None, *threads.values()])
    for loop, name in zip(bound, threads):
        sch.bind(loop, name)


def _split_sum(ctx: Context, handle: BlockRV) -> None:
    """A group of threads for each result."""
    sch, (spatial, summed) = ctx.sch, by_kind(ctx.sch, handle)
    sch.reorder(*spatial, *summed)
    whole = fused(ctx.sch, summed)
    _, threads = sch.split(whole, [None, _thread_count(ctx, "sum_threads", size(ctx.extent(whole)), 128)])
    if spatial:
        sch.bind(fused(ctx.sch, spatial), "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
