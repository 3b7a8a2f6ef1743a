"""From statements back to handles, for rules that choose loops by looking at a whole nest."""

from collections.abc import Iterator

from treadle.errors import ScheduleError
from treadle.ir.stmt import Block, Body, For
from treadle.ir.visit import blocks_in, bodies
from treadle.schedules.context import Context
from treadle.scheduling.handles import BlockRV, LoopRV


def block_handle(ctx: Context, block: Block) -> BlockRV:
    for step in ctx.sch.trace:
        if step.name == "get_block" and step.result.identity is block.identity:
            return step.result
    if sum(other.name == block.name for other in blocks_in(ctx.func.body)) == 1:
        return ctx.sch.get_block(block.name)
    children = ctx.sch.get_child_blocks(ctx.sch.get_block("root"))
    if (found := next((each for each in children if each.identity is block.identity), None)) is None:
        raise ScheduleError(f'several nested blocks are named "{block.name}"')
    return found


def loop_handle(ctx: Context, loop: For) -> LoopRV:
    """For a loop that holds a block."""
    block = blocks_in([loop])[0]
    return next(each for each in ctx.sch.get_loops(block_handle(ctx, block)) if each.var is loop.var)


def outermost_loops(body: Body) -> Iterator[For]:
    """Those that are in no other loop or block of the body, and that hold a block to know them by."""
    for stmt in body:
        if isinstance(stmt, For):
            yield from [stmt] if blocks_in([stmt]) else []
        elif not isinstance(stmt, Block):
            yield from outermost_loops(sum(bodies(stmt), ()))
