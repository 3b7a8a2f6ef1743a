"""Moving the stages around a block into its loops."""

from collections.abc import Sequence

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, Buffer
from treadle.ir.stmt import Block
from treadle.schedules.context import block_loads, is_injective
from treadle.schedules.steps.loops import fused
from treadle.schedules.steps.outline import public_step, statement_of
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.schedule import BaseSchedule


def take_epilogue(sch: BaseSchedule, block: BlockLike) -> BlockRV:
    """The block that is to take each finished sum out of its register, for `reverse_compute_at`.

    That is the sum's only reader, if it is elementwise and reads each result once; and otherwise a new copy.
    """
    block = sch.get_block(block) if isinstance(block, str) else block
    readers, func = sch.get_consumers(block), sch.mod[block.function]
    is_result = any(buffer in func.buffers for buffer in footprint(statement_of(sch, block)).outside(write=True))
    if len(readers) == 1 and not is_result and ready_for(sch, block, readers[0]):
        return readers[0]
    return sch.cache_write(block, 0, "local")


def ready_for(sch: BaseSchedule, block: BlockRV, reader: BlockRV) -> bool:
    """Whether `reader` can be the block's epilogue. If so, the block now runs after the reader's other producers."""
    consumer, store = statement_of(sch, reader), sole_store(statement_of(sch, block))
    if store is None or not is_injective(consumer) or not _reads_each_once(consumer, store.buffer):
        return False
    found = footprint(sch.mod[block.function])
    last = max((w for load in block_loads(consumer) for w in found.writes(load.buffer)), key=lambda w: w.position)
    if last.buffer is not store.buffer:
        if last.site.block is None:
            return False
        try:
            sch.move_after(block, sch.get_block(last.site.block.name))
        except ScheduleError:
            return False
    return True


@public_step
def gather_rows(
    sch: BaseSchedule, last: BlockLike, stages: Sequence[BlockLike], rank: int, *, outer: int = 0
) -> LoopRV:
    """Runs all the `stages` of one row, and then `last`, before the next row. Returns the loop over rows.

    A row is chosen by `rank` of the last block's loops, after the `outer` ones that are another block's.
    """
    if not (loops := sch.get_loops(last)[outer : outer + rank]):
        raise ScheduleError(f"cannot gather_rows: no loops are left by rank={rank} and outer={outer}")
    row = fused(sch, loops, "row")
    for stage in reversed(stages):
        sch.compute_at(stage, row)
    return row


@public_step
def compute_all_at(sch: BaseSchedule, stages: Sequence[BlockLike], loop: LoopRV) -> None:
    """`compute_at` for stages in the order in which they run. Each keeps a loop for each axis, as `multiply` needs."""
    for stage in reversed(stages):
        sch.compute_at(stage, loop, preserve_unit_loops=True)


def _reads_each_once(consumer: Block, buffer: Buffer) -> bool:
    """Whether the consumer's axes are the buffer's in some order, with the last one last."""
    loads = [load for load in block_loads(consumer) if load.buffer is buffer]
    if len(loads) != 1:
        return False
    read = [(index, extent) for index, extent in zip(loads[0].indices, loads[0].buffer.shape) if extent is not ONE]
    axes = [(axis.var, axis.extent) for axis in consumer.axes if axis.extent is not ONE]
    return len(read) == len(axes) and set(read) == set(axes) and read[-1:] == axes[-1:]
