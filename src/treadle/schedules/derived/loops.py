"""Sorting a block's loops by what they run over."""

from treadle.ir.stmt import AxisKind
from treadle.schedules.context import Context
from treadle.scheduling.handles import BlockRV, LoopRV


def spatial_and_summed(ctx: Context, handle: BlockRV, outer: int = 0) -> tuple[list[LoopRV], list[LoopRV]]:
    """Those below the first `outer` that a block does not sum over, and those that it does."""
    summed = {var for axis in ctx.block(handle).axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    loops = ctx.sch.get_loops(handle)[outer:]
    return [loop for loop in loops if loop.var not in summed], [loop for loop in loops if loop.var in summed]
