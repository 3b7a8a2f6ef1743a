"""Whether work is worth threads, and sharing it among them."""

from collections.abc import Sequence
from contextlib import suppress

from treadle.errors import ScheduleError
from treadle.schedules.context import Context, size, volume
from treadle.scheduling.handles import BlockRV, LoopRV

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
    """A loop fused from several of symbolic lengths may be past proof. The rule's other steps still pay."""
    if loop is not None and size(ctx.extent(loop)) > 1:
        with suppress(ScheduleError):
            ctx.sch.parallel(loop)
