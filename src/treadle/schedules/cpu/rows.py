"""The schedule for reductions along rows, and the stages around them: softmax, normalisation, plain sums.

Every stage of one row runs before the next row starts, so that the row is read from memory once.
"""

import math

from treadle.analysis.structure import accumulation
from treadle.analysis.typical import is_guess, typical
from treadle.ir.expr import ONE
from treadle.ir.stmt import AxisKind, Block
from treadle.schedules.context import (
    Context,
    block_loads,
    is_far_apart,
    is_injective,
    moving_axes,
    size,
    stride,
    volume,
)
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.cpu.nests.cycles import LARGE_SIZE, sharing_period
from treadle.schedules.steps import gather_rows, reduce_in_lanes
from treadle.schedules.steps.loops import by_kind
from treadle.schedules.threads import is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV

_MOST_ACCUMULATORS = 4


def row_stages(ctx: Context, last: BlockRV, most: float = math.inf) -> list[BlockRV]:
    """A block, and before it the pending ones whose results only it and the others among them read."""
    stages = [last]
    for handle in reversed(ctx.pending):
        if len(stages) > most:
            break
        readers, group = ctx.readers(handle), [ctx.block(stage) for stage in stages]
        if handle is not last and readers and all(reader in group for reader in readers):
            stages[:0] = [] if _needs_other_loops(ctx, ctx.block(handle)) else [handle]
    return stages


def shares_rows(ctx: Context, handle: BlockRV) -> bool:
    """A reduction that is no plain sum of a row, or has one result and many terms, is left to the `nest` rule."""
    block = ctx.block(handle)
    if block.init and (not accumulation(block) or is_one_long_sum(ctx, block) or _needs_other_loops(ctx, block)):
        return False
    return any(ctx.block(stage).init for stage in row_stages(ctx, handle))


def _needs_other_loops(ctx: Context, block: Block) -> bool:
    return bool(block.init) and (_is_packed(block) or streams_down_columns(ctx, block))


def streams_down_columns(ctx: Context, block: Block) -> bool:
    """Whether a sum reads each element of a large input once, down long columns. It had better take whole rows."""
    spatial, summed = moving_axes(block, AxisKind.SPATIAL), moving_axes(block, AxisKind.REDUCE)
    for load in block_loads(block) if len(spatial) == len(summed) == 1 else ():
        is_large = typical(spatial[0].extent, LARGE_SIZE) >= 512 and typical(summed[0].extent, LARGE_SIZE) >= 256
        is_input = load.buffer in ctx.func.buffers and not ctx.is_constant(load.buffer)
        if is_large and is_input and stride(load, spatial[0].var) == 1 and is_far_apart(load, summed[0].var, 512):
            return True
    return False


def _is_packed(block: Block) -> bool:
    """Whether several terms share an element, as two 4-bit numbers do a byte."""
    last = block.axes_of(AxisKind.REDUCE)[-1:]
    return any(sharing_period(load.indices, axis.var) > 1 for load in block_loads(block) for axis in last)


def is_one_long_sum(ctx: Context, block: Block, results: int = 1) -> bool:
    """Whether threads must share the terms, since there are no more than so many results."""
    spatial, summed = block.axes_of(AxisKind.SPATIAL), block.axes_of(AxisKind.REDUCE)
    is_long = volume(block.axes) * 4 >= ctx.target.costs.threaded_work or is_guess(*(a.extent for a in summed[:1]))
    return volume(spatial) <= results and not any(axis.extent.vars for axis in spatial) and is_long


def rows(ctx: Context, last: BlockRV) -> None:
    threaded = any(is_worth_threads(ctx, stage, cost=16) for stage in row_stages(ctx, last))
    row, stages = gather_stages(ctx, last)
    vectorize_stages(ctx, stages, outer=int(row is not None))
    run_on_threads(ctx, row if threaded else None)


def gather_stages(ctx: Context, last: BlockRV, outer: int = 0) -> tuple[LoopRV | None, list[BlockRV]]:
    """The loop over rows, if there are several, and the stages in it. `outer` loops belong to another block."""
    stages = row_stages(ctx, last)
    rank = _row_rank(ctx, stages)
    if not rank:
        return None, [last]
    if ctx.block(last).init:  # a row's partial results then stay inside the loop over rows
        stages.append(last := ctx.sch.cache_write(last, 0, "local"))
    for stage in reversed(stages[:-1]):  # what rows share is computed once, beforehand
        if not is_row_wise(ctx, stage, stages, rank):
            stages.remove(stage)
    for stage in stages:
        ctx.take(stage)
    return gather_rows(ctx.sch, last, stages[:-1], rank, outer=outer), stages


def vectorize_stages(ctx: Context, stages: list[BlockRV], outer: int) -> None:
    formulas = [stage for stage in stages if is_injective(ctx.block(stage))]
    for stage in [stage for stage in stages if ctx.block(stage).init]:
        _reduce(ctx, stage)
    for stage in formulas:
        elementwise(ctx, stage, outer)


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


def _reduce(ctx: Context, handle: BlockRV) -> None:
    """In the lanes of a few vectors, if the row is long enough."""
    lanes, (_, summed) = ctx.lanes(handle), by_kind(ctx.sch, handle)
    if not summed:
        return
    extent = ctx.extent(summed[-1])
    if size(extent) < 2 * lanes or not accumulation(ctx.block(handle)):
        ctx.sch.decompose_reduction(handle, summed[0])
        return
    vectors = next((n for n in (_MOST_ACCUMULATORS, 2) if size(extent) >= 4 * lanes * n), 1)
    options = (n for n in (1, 2, 4) if size(extent) >= 2 * lanes * n)
    reduce_in_lanes(ctx.sch, handle, lanes * ctx.choose("accumulators", 2 if extent.vars else vectors, options))
