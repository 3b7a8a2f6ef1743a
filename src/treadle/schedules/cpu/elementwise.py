"""The rule for a block that is one formula for each element."""

from treadle.analysis.structure import sole_store
from treadle.ir.expr import Call, Load
from treadle.ir.stmt import Block
from treadle.ir.visit import expressions_in
from treadle.schedules.context import Context, is_injective, size, stride
from treadle.schedules.steps.lanes import moving_loops, run_in_lanes, stretch_of, transpose_in_tiles, transposed_loop
from treadle.schedules.threads import is_copy_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV


def is_elementwise(ctx: Context, handle: BlockRV) -> bool:
    return is_injective(ctx.block(handle))


def elementwise(ctx: Context, handle: BlockRV, outer: int = 0) -> None:
    """Runs the innermost stretch of memory in vector lanes, and shares the rest among threads.

    With `outer`, that many loops belong to another block, and only those below are scheduled.
    """
    sch, loops = ctx.sch, moving_loops(ctx.sch, handle, outer)
    if not loops:
        return
    loops = loops if outer else _in_the_results_order(ctx, handle, loops)
    threaded = not outer and is_copy_worth_threads(ctx, handle, is_open_ended=True)
    if transposed_loop(sch, handle, loops):
        task = transpose_in_tiles(sch, handle, outer=outer, tasks=threaded)
    else:
        width = _width(ctx, handle, stretch_of(sch, handle, loops))
        task = run_in_lanes(sch, handle, width, outer=outer, tasks=threaded)
    run_on_threads(ctx, task)


def _in_the_results_order(ctx: Context, handle: BlockRV, loops: list[LoopRV]) -> list[LoopRV]:
    """A user's own loops may run down the result's columns."""
    block, store = ctx.block(handle), sole_store(ctx.block(handle))
    assert store is not None
    steps = {axis.value: stride(Load(store.buffer, store.indices), axis.var) for axis in block.axes}
    along = next((loop for loop in loops[:-1] if steps.get(loop.var) == 1 and size(ctx.extent(loop)) >= 8), None)
    if along is None or steps.get(loops[-1].var) == 1:
        return loops
    ctx.sch.reorder(*(loops := [*(loop for loop in loops if loop is not along), along]))
    return loops


def _width(ctx: Context, handle: BlockRV, length: int | None) -> int:
    lanes = ctx.lanes(handle)
    if length is not None and length <= 2 * lanes:
        return 2 * lanes
    is_whole = length is not None and length % (2 * lanes) == 0
    return lanes * ctx.choose("vectors", 2 if is_whole or _is_costly(ctx.block(handle)) else 1, (1, 2, 4))


def _is_costly(block: Block) -> bool:
    """Whether the formula is a long chain, which runs faster for two vectors at once."""
    return any(isinstance(x, Call) and x.op in ("exp", "erf", "tanh") for x in expressions_in(block.body))
