"""Finding, among the pending blocks, the one that takes each finished sum out of its register."""

from treadle.schedules.context import Context
from treadle.schedules.steps.stages import ready_for
from treadle.scheduling.handles import BlockRV


def epilogue_of(ctx: Context, handle: BlockRV) -> BlockRV:
    """The sole consumer, or else a new copy."""
    return pending_epilogue(ctx, handle) or ctx.sch.cache_write(handle, 0, "local")


def pending_epilogue(ctx: Context, handle: BlockRV) -> BlockRV | None:
    consumer = ctx.consumer(handle)
    if consumer is None or handle not in ctx.takers.get(consumer, [handle]) or not ready_for(ctx.sch, handle, consumer):
        return None
    ctx.take(consumer)
    return consumer
