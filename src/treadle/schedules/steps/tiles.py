"""Steps that several schedules share."""

from collections.abc import Sequence

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, static
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.scheduling.trace import BlockRV, LoopRV

MEMORY_COST = 8
"""An element that goes through memory takes about as long as this many multiply-adds in a register tile."""
THREADED_WORK = 160_000
"""In multiply-adds. Below this, handing work to other threads costs more than it saves."""


def fused(ctx: Context, loops: Sequence[LoopRV]) -> LoopRV:
    return loops[0] if len(loops) == 1 else ctx.sch.fuse(*loops)


def is_worth_threads(ctx: Context, handle: BlockRV, cost: int = 1) -> bool:
    """`cost` is how many multiply-adds one instance of the block is worth."""
    work = volume(ctx.block(handle).axes) * cost
    is_close = THREADED_WORK // 16 < work < THREADED_WORK * 4
    return ctx.choose("threads", work >= THREADED_WORK, (False, True) if is_close else ())


def run_on_threads(ctx: Context, loop: LoopRV | None) -> None:
    if loop is not None and size(ctx.extent(loop)) > 1:
        ctx.sch.parallel(loop)


def epilogue_of(ctx: Context, handle: BlockRV) -> BlockRV:
    """The block that takes each finished sum out of its register: the sole consumer, or else a new copy."""
    return take_epilogue(ctx, handle) or ctx.sch.cache_write(handle, 0, "local")


def take_epilogue(ctx: Context, handle: BlockRV) -> BlockRV | None:
    """The sole consumer, if it reads each result once. The block then runs after the consumer's other producers."""
    if (consumer := ctx.consumer(handle)) is None:
        return None
    loads, (result,) = block_loads(ctx.block(consumer)), ctx.outputs(handle)
    if sum(load.buffer is result for load in loads) != 1 or not _reads_each_once(ctx, consumer, handle):
        return None
    if handle not in ctx.takers.get(consumer, [handle]):
        return None
    writes = (write for load in loads for write in footprint(ctx.func).writes(load.buffer))
    last = max(writes, key=lambda write: write.position)
    if last.buffer is not result:
        if last.site.block is None:
            return None
        try:
            ctx.sch.move_after(handle, ctx.sch.get_block(last.site.block.name))
        except ScheduleError:
            return None
    ctx.take(consumer)
    return consumer


def _reads_each_once(ctx: Context, consumer: BlockRV, producer: BlockRV) -> bool:
    """Whether the consumer's axes are the producer's in some order, with the last one last."""
    block, store = ctx.block(consumer), sole_store(ctx.block(producer))
    assert store is not None
    (load,) = (load for load in block_loads(block) if load.buffer is store.buffer)
    read = [(index, extent) for index, extent in zip(load.indices, store.buffer.shape) if extent is not ONE]
    axes = [(axis.var, axis.extent) for axis in block.axes if axis.extent is not ONE]
    return len(read) == len(axes) and set(read) == set(axes) and read[-1:] == axes[-1:]


def unroll_tile(ctx: Context, handle: BlockRV, count: int) -> None:
    """Writes out the innermost `count` loops around a block, with the last in vector lanes."""
    loops = ctx.sch.get_loops(handle)
    for loop in loops[len(loops) - count :]:
        if static(ctx.extent(loop)) is not None:
            (ctx.sch.vectorize if loop is loops[-1] else ctx.sch.unroll)(loop)
