"""The schedule for a block of plain loops, such as a sort or a scan. Only its axes, the rows, can be rearranged."""

from treadle.analysis.regions import outside_accesses
from treadle.analysis.structure import loads_in
from treadle.ir.expr import Load, static
from treadle.ir.stmt import AxisKind, Block, Body, For, Store, While
from treadle.ir.visit import bodies, expressions_in, walk
from treadle.schedules.context import Context, size, stride
from treadle.schedules.steps import run_rows_in_lanes
from treadle.schedules.steps.loops import fused
from treadle.schedules.threads import is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV

_PAGE, _FEW_LINES = 1024, 64
"""In elements. Nothing is fetched ahead from one page to another, so steps a page apart take a few lines at once."""


def has_rows_of_loops(ctx: Context, handle: BlockRV) -> bool:
    block = ctx.block(handle)
    is_spatial = all(axis.kind is AxisKind.SPATIAL for axis in block.axes)
    return bool(block.axes) and is_spatial and any(isinstance(stmt, For | While) for stmt in walk(block.body))


def rows_of_loops(ctx: Context, handle: BlockRV) -> None:
    """Shares the rows among threads. Rows that lie side by side in memory also run in vector lanes."""
    sch, block, lanes = ctx.sch, ctx.block(handle), ctx.lanes(handle)
    threaded = is_worth_threads(ctx, handle, ctx.target.costs.scalar_work * _steps(block.body))
    if size(block.axes[-1].extent) >= 4 and _is_side_by_side(block):
        length = static(block.axes[-1].extent)
        width = min(4 * lanes, length) if length and length < _PAGE else _FEW_LINES
        task = run_rows_in_lanes(sch, handle, width, tasks=threaded)
    else:
        task = fused(sch, sch.get_loops(handle)) if threaded else None
    run_on_threads(ctx, task)


def _steps(body: Body) -> int:
    return sum(
        (size(stmt.extent) if isinstance(stmt, For) else 1) * max(sum(map(_steps, bodies(stmt))), 1) for stmt in body
    )


def _is_side_by_side(block: Block) -> bool:
    """Whether neighbours along the last axis take the same path, through neighbouring elements."""
    stmts, axis = list(walk(block.body)), block.axes[-1]
    outside = {*outside_accesses(block, write=False), *outside_accesses(block, write=True)}
    stores = [Load(stmt.buffer, stmt.indices) for stmt in stmts if isinstance(stmt, Store)]
    accesses = [each for each in (*stores, *loads_in(*expressions_in(block.body))) if each.buffer in outside]
    is_regular = not any(isinstance(stmt, While) for stmt in stmts)
    return is_regular and all(stride(each, axis.var) == 1 for each in accesses if axis.var in each.vars)
