"""Finding the block that takes each finished sum out of its register."""

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE
from treadle.schedules.context import Context, block_loads
from treadle.scheduling.handles import BlockRV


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
