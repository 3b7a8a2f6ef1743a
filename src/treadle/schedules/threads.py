"""Whether work is worth threads, and how finely to cut it. None of that depends on the number of threads.

Each thread takes a run of neighbouring tasks, so on few threads a fine cut visits memory as a coarse one would.
"""

from collections.abc import Sequence
from contextlib import suppress

from treadle.analysis.typical import is_guess
from treadle.errors import ScheduleError
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.schedules.steps.loops import fused
from treadle.scheduling.handles import BlockRV, LoopRV

_ROUNDS = 3
"""With this many tasks for each core, at most a quarter of the time is idle, on any number of cores."""


def is_worth_threads(ctx: Context, handle: BlockRV, cost: int = 1, is_open_ended: bool = False) -> bool:
    """`cost` is how many multiply-adds one instance of the block is worth.

    With `is_open_ended`, the rule makes tasks that are each worth a thread, so a size that is unknown may be any.
    """
    work, least = volume(ctx.block(handle).axes) * cost, ctx.target.costs.threaded_work
    if is_open_ended and is_guess(*(axis.extent for axis in ctx.block(handle).axes)):
        return ctx.choose("threads", True, [False])
    return ctx.choose("threads", work >= least, (False, True) if least // 16 < work < least * 4 else ())


def is_copy_worth_threads(ctx: Context, handle: BlockRV, is_open_ended: bool = False) -> bool:
    """A formula's first few reads hide behind its trip through memory."""
    reads = len(block_loads(ctx.block(handle)))
    return is_worth_threads(ctx, handle, ctx.target.costs.memory_work * max(reads // 2, 1), is_open_ended)


def run_on_threads(ctx: Context, loop: LoopRV | None) -> None:
    """A loop fused from several of symbolic lengths may be past proof. The rule's other steps still pay."""
    if loop is not None and size(ctx.extent(loop)) > 1:
        try:
            ctx.sch.parallel(loop)
        except ScheduleError as error:
            ctx.left_serial |= {ctx.block(inner).name: error for inner in ctx.sch.get_child_blocks(loop)}


def share_among_threads(ctx: Context, loops: Sequence[LoopRV]) -> None:
    """Fuses nested loops into one for the threads. If that is past proof, the outer ones stay serial."""
    for start in range(len(loops) - 1):
        with suppress(ScheduleError), ctx.sch.atomically():
            if size(*map(ctx.extent, loops[start:])) > 1:
                ctx.sch.parallel(fused(ctx.sch, loops[start:]))
            return
    run_on_threads(ctx, max(loops, key=lambda loop: size(ctx.extent(loop)), default=None))


def even_part(extent: int, most: int) -> int:
    """The smallest part of at most `most` that covers `extent` in the fewest steps."""
    steps = -(-max(extent, 1) // most)
    return -(-max(extent, 1) // steps)


def fine_part(ctx: Context, tasks: int, extent: int) -> int:
    """Where cutting is free: how much of a loop to leave in each of `tasks`, so that any number of cores keep busy."""
    most = min(tasks * extent // (_ROUNDS * ctx.target.costs.most_cores), extent)
    return next((part for part in range(min(most, 256), 1, -1) if extent % part == 0), 1) if most < extent else extent


def coarse_part(ctx: Context, tasks: int, extent: int, most: int) -> int:
    """Where each cut costs: the largest part, up to `most`, that spreads well; or else the one that spreads best."""
    parts = dict.fromkeys(even_part(extent, part) for part in range(max(min(most, extent, 256), 1), 0, -1))
    return max(parts, key=lambda part: min(busy_share(ctx, tasks, extent, part), 1))


def spreads_well(ctx: Context, tasks: int) -> bool:
    return busy_share(ctx, tasks) >= 1


def busy_share(ctx: Context, tasks: int, extent: int = 1, part: int = 1) -> float:
    """Of the share that is enough: 70% of the time on all the cores, and 80% on half of them."""
    count, cores = max(tasks * -(-extent // part), 1), ctx.target.costs.most_cores
    enough = {cores: 0.7, max(cores // 2, 1): 0.8}
    return min(tasks * extent / (-(-count // n) * n * part) / share for n, share in enough.items())
