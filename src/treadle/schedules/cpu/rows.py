"""The schedule for reductions along rows, and the stages around them: softmax, normalisation, plain sums.

Every stage of one row runs before the next row starts, so that the row is read from memory once.
"""

from collections.abc import Callable
from functools import partial

from treadle.analysis.structure import accumulation
from treadle.ir.expr import ONE, static
from treadle.ir.stmt import AxisKind, Block
from treadle.schedules.context import Context, block_loads, is_injective, size, volume
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.threads import fused, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV

_MOST_ACCUMULATORS = 4

Mark = tuple[Callable[[LoopRV], None], LoopRV]


def row_stages(ctx: Context, last: BlockRV) -> list[BlockRV]:
    """A block, and before it the pending ones whose results only it and the others among them read."""
    stages = [last]
    for handle in reversed(ctx.pending):
        readers, group = ctx.readers(handle), [ctx.block(stage) for stage in stages]
        if handle is not last and readers and all(reader in group for reader in readers):
            stages.insert(0, handle)
    return stages


def shares_rows(ctx: Context, handle: BlockRV) -> bool:
    return any(ctx.block(stage).init for stage in row_stages(ctx, handle))


def rows(ctx: Context, last: BlockRV) -> None:
    for mark, loop in gather_rows(ctx, last):
        mark(loop)


def gather_rows(ctx: Context, last: BlockRV, outer: int = 0) -> list[Mark]:
    """All of the schedule but for some marks on loops, which it returns. `outer` loops belong to another block."""
    sch, stages = ctx.sch, row_stages(ctx, last)
    rank = _row_rank(ctx, stages)
    if rank and ctx.block(last).init:  # a row's partial results then stay inside the loop over rows
        stages.append(last := sch.cache_write(last, 0, "local"))
    for stage in reversed(stages[:-1]):  # what rows share is computed once, beforehand
        if not rank or not is_row_wise(ctx, stage, stages, rank):
            stages.remove(stage)
    threaded = not outer and any(is_worth_threads(ctx, stage, cost=16) for stage in stages)
    row = fused(ctx, sch.get_loops(last)[outer : outer + rank]) if rank else None
    for stage in reversed(stages[:-1]):
        ctx.take(stage)
        assert row is not None
        sch.compute_at(stage, row)
    formulas = [stage for stage in stages if is_injective(ctx.block(stage))]
    marks = [mark for stage in stages if ctx.block(stage).init for mark in _reduce_in_lanes(ctx, stage)]
    for stage in formulas:
        elementwise(ctx, stage, outer + (row is not None))
    return [*marks, (partial(run_on_threads, ctx), row)] if threaded and row else marks


def _row_rank(ctx: Context, stages: list[BlockRV]) -> int:
    """How many leading axes of the last stage pick out a row, from which all of that row's reductions follow."""
    blocks = [ctx.block(stage) for stage in stages]
    rank = min(_leading_spatial_axes(block) for block in blocks if block.init or block is blocks[-1])
    reduced = _reduced(ctx, stages[:-1])
    while rank and not all(is_row_wise(ctx, stage, stages, rank) for stage in reduced):
        rank -= 1
    return rank if volume(blocks[-1].axes[:rank]) > 1 else 0


def _reduced(ctx: Context, stages: list[BlockRV]) -> list[BlockRV]:
    """The reductions, and the stages that depend on one."""
    found: list[BlockRV] = []
    for stage in stages:
        if ctx.block(stage).init or any(ctx.block(stage) in ctx.readers(each) for each in found):
            found.append(stage)
    return found


def _leading_spatial_axes(block: Block) -> int:
    return next((n for n, axis in enumerate(block.axes) if axis.kind is not AxisKind.SPATIAL), len(block.axes))


def is_row_wise(ctx: Context, stage: BlockRV, stages: list[BlockRV], rank: int) -> bool:
    """Whether each reader's first `rank` axes pick out the same row of the stage's result."""
    outputs, group = ctx.outputs(stage), [ctx.block(each) for each in stages]
    for reader in ctx.readers(stage):
        if reader is None or reader not in group or len(reader.axes) < rank:
            return False
        for load in (load for load in block_loads(reader) if load.buffer in outputs):
            for n, axis in enumerate(reader.axes[:rank]):
                if axis.extent is not ONE and (n >= len(load.indices) or load.indices[n] is not axis.var):
                    return False
    return True


def _reduce_in_lanes(ctx: Context, handle: BlockRV) -> list[Mark]:
    """Gives each lane of a few vectors its own partial result. Returns loops to mark once nothing moves any more."""
    sch, block, lanes = ctx.sch, ctx.block(handle), ctx.lanes(handle)
    summed = {var for axis in block.axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    inner = [loop for loop in sch.get_loops(handle) if loop.var in summed]
    if not inner:
        return []
    length = size(ctx.extent(inner[-1]))
    if length < 2 * lanes or not accumulation(block):
        sch.decompose_reduction(handle, inner[0])
        return []
    known = static(ctx.extent(inner[-1])) is not None
    vectors = next((n for n in (_MOST_ACCUMULATORS, 2) if length >= 4 * lanes * n), 1) if known else 2
    vectors = ctx.choose("accumulators", vectors, (n for n in (1, 2, 4) if length >= 2 * lanes * n))
    _, lane = sch.split(inner[-1], [None, vectors * lanes])
    lanewise = sch.rfactor(lane, factor_axis=-1)
    *around, partial_lane = sch.get_loops(lanewise)
    cleared = sch.decompose_reduction(lanewise, around[-len(inner)])
    sch.decompose_reduction(handle, lane)
    return [(sch.vectorize, sch.get_loops(cleared)[-1]), (sch.vectorize, partial_lane), (sch.unroll, lane)]
