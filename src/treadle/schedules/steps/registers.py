"""Holding a tile of results in registers."""

from collections.abc import Sequence

from treadle.errors import ScheduleError
from treadle.ir.expr import static
from treadle.ir.stmt import AxisKind
from treadle.schedules.steps.outline import public_step, statement_of
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.schedule import BaseSchedule


@public_step
def unroll_tile(sch: BaseSchedule, block: BlockLike, count: int) -> None:
    """Vectorises the innermost of a block's last `count` loops, and unrolls the others. Symbolic ones stay loops."""
    loops = sch.get_loops(block)
    if not (isinstance(count, int) and 0 <= count <= len(loops)):
        raise ScheduleError(f"cannot unroll_tile: the block has {len(loops)} loops, so count cannot be {count!r}")
    _unroll(sch, loops[len(loops) - count :])


@public_step
def accumulate_in_registers(sch: BaseSchedule, block: BlockLike, over: LoopRV, tile: Sequence[LoopRV]) -> BlockRV:
    """Clears a sum's accumulators before the loop `over`, and unrolls the `tile`, with its last loop in vector lanes.

    Give the sum an epilogue first, with `reverse_compute_at`, so that it writes a buffer of one tile. Returns the
    block that clears.
    """
    summed = {var for axis in statement_of(sch, block).axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    init = sch.decompose_reduction(block, over)
    _unroll(sch, tile)
    unroll_tile(sch, init, sum(loop.var not in summed for loop in tile))
    return init


def _unroll(sch: BaseSchedule, loops: Sequence[LoopRV]) -> None:
    for loop in loops:
        if static(sch.get(loop).extent) is not None:
            (sch.vectorize if loop is loops[-1] else sch.unroll)(loop)
