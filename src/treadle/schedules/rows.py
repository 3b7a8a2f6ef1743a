"""The schedule for reductions along rows, and the stages around them: softmax, normalisation, plain sums.

Every stage of one row runs before the next row starts, so that the row is read from memory once.
"""

from treadle.analysis.structure import accumulation
from treadle.ir.expr import ONE, static
from treadle.ir.stmt import AxisKind, Block
from treadle.schedule.trace import BlockRV
from treadle.schedules.elementwise import elementwise
from treadle.schedules.kernel import Kernel, block_loads, is_injective, size, volume
from treadle.schedules.steps import fused, is_worth_threads, run_on_threads

_MOST_ACCUMULATORS = 4


def _stages(kernel: Kernel, last: BlockRV) -> list[BlockRV]:
    """A block, and before it the pending ones whose results only it and the others among them read."""
    stages = [last]
    for handle in reversed(kernel.pending):
        readers, group = kernel.readers(handle), [kernel.block(stage) for stage in stages]
        if handle is not last and readers and all(reader in group for reader in readers):
            stages.insert(0, handle)
    return stages


def shares_rows(kernel: Kernel, handle: BlockRV) -> bool:
    return any(kernel.block(stage).init for stage in _stages(kernel, handle))


def rows(kernel: Kernel, last: BlockRV) -> None:
    sch, stages = kernel.sch, _stages(kernel, last)
    reductions = [kernel.block(stage) for stage in stages if kernel.block(stage).init]
    rank = min(_leading_spatial_axes(block) for block in (*reductions, kernel.block(last)))
    reduced = _reduced(kernel, stages[:-1])
    while rank and not all(_is_row_wise(kernel, stage, stages, rank) for stage in reduced):
        rank -= 1
    for stage in reversed(stages[:-1]):  # what is shared between rows is computed once, beforehand
        if not _is_row_wise(kernel, stage, stages, rank):
            stages.remove(stage)
    rank = rank if volume(kernel.block(last).axes[:rank]) > 1 else 0
    threaded = any(is_worth_threads(kernel, stage, cost=16) for stage in stages)
    if not rank:
        stages = [last]
    row = fused(kernel, sch.get_loops(last)[:rank]) if rank else None
    for stage in reversed(stages[:-1]):
        kernel.take(stage)
        assert row is not None
        sch.compute_at(stage, row)
    tiles = [tile for stage in stages if kernel.block(stage).init for tile in _reduce_in_lanes(kernel, stage, bool(rank))]
    for stage in stages:
        if stage not in dict(tiles) and is_injective(kernel.block(stage)):
            elementwise(kernel, stage, outer=int(bool(rank)))
    for block, vectorize in tiles:
        if vectorize is not None:
            (sch.vectorize if vectorize else sch.unroll)(sch.get_loops(block)[-1])
    if threaded:
        run_on_threads(kernel, row)


def _reduced(kernel: Kernel, stages: list[BlockRV]) -> list[BlockRV]:
    """The reductions, and the stages that depend on one."""
    found: list[BlockRV] = []
    for stage in stages:
        if kernel.block(stage).init or any(kernel.block(stage) in kernel.readers(each) for each in found):
            found.append(stage)
    return found


def _leading_spatial_axes(block: Block) -> int:
    return next((n for n, axis in enumerate(block.axes) if axis.kind is not AxisKind.SPATIAL), len(block.axes))


def _is_row_wise(kernel: Kernel, stage: BlockRV, stages: list[BlockRV], rank: int) -> bool:
    """Whether each reader's first `rank` axes pick out the same row of the stage's result."""
    outputs, group = kernel.outputs(stage), [kernel.block(each) for each in stages]
    for reader in kernel.readers(stage):
        if reader is None or reader not in group or len(reader.axes) < rank:
            return False
        for load in (load for load in block_loads(reader) if load.buffer in outputs):
            for n, axis in enumerate(reader.axes[:rank]):
                if axis.extent is not ONE and (n >= len(load.indices) or load.indices[n] is not axis.var):
                    return False
    return True


def _reduce_in_lanes(kernel: Kernel, handle: BlockRV, in_row: bool) -> list[tuple[BlockRV, bool | None]]:
    """Gives each lane of a few vectors its own partial result. Returns each block, with whether its last loop is lanes."""
    sch, block, lanes = kernel.sch, kernel.block(handle), kernel.lanes(handle)
    loops = sch.get_loops(handle)
    summed = {var for axis in block.axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    inner = [loop for loop in loops if loop.var in summed]
    if not inner:
        return [(handle, None)]
    length = size(kernel.extent(inner[-1]))
    if length < 2 * lanes or not accumulation(block):
        return [(sch.decompose_reduction(handle, inner[0]), None), (handle, None)]
    known = static(kernel.extent(inner[-1])) is not None
    width = next(lanes * n for n in (_MOST_ACCUMULATORS, 2, 1) if n == 1 or (known and length >= 4 * lanes * n))
    inner[-1], lane = sch.split(inner[-1], [None, width])
    partial = sch.rfactor(lane, factor_axis=-1)
    first = sch.get_loops(partial)[-len(inner) - 1]
    cleared = sch.decompose_reduction(partial, first)
    started = sch.decompose_reduction(handle, lane)
    return [(cleared, True), (partial, True), (started, None), (handle, False)]
