"""The rule for a block that is one formula for each element."""

from treadle.ir.expr import Call
from treadle.ir.stmt import Block
from treadle.ir.visit import expressions_in
from treadle.schedules.context import Context, is_injective
from treadle.schedules.steps.lanes import moving_loops, run_in_lanes, stretch_of, transpose_in_tiles, transposed_loop
from treadle.schedules.threads import is_copy_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV


def is_elementwise(ctx: Context, handle: BlockRV) -> bool:
    return is_injective(ctx.block(handle))


def elementwise(ctx: Context, handle: BlockRV, outer: int = 0) -> None:
    """Runs the innermost stretch of memory in vector lanes, and shares the rest among threads.

    With `outer`, that many loops belong to another block, and only those below are scheduled.
    """
    sch, loops = ctx.sch, moving_loops(ctx.sch, handle, outer)
    if not loops:
        return
    threaded = not outer and is_copy_worth_threads(ctx, handle)
    if transposed_loop(sch, handle, loops):
        task = transpose_in_tiles(sch, handle, outer=outer, tasks=threaded)
    else:
        width = _width(ctx, handle, stretch_of(sch, handle, loops))
        task = run_in_lanes(sch, handle, width, outer=outer, tasks=threaded)
    run_on_threads(ctx, task)


def _width(ctx: Context, handle: BlockRV, length: int | None) -> int:
    lanes = ctx.lanes(handle)
    if length is not None and length <= 2 * lanes:
        return 2 * lanes
    is_whole = length is not None and length % (2 * lanes) == 0
    return lanes * ctx.choose("vectors", 2 if is_whole or _is_costly(ctx.block(handle)) else 1, (1, 2, 4))


def _is_costly(block: Block) -> bool:
    """Whether the formula is a long chain, which runs faster for two vectors at once."""
    return any(isinstance(x, Call) and x.op in ("exp", "erf", "tanh") for x in expressions_in(block.body))
