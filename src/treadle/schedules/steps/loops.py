"""Finding and sorting a block's loops, and fusing any number of them."""

from collections.abc import Sequence

from treadle.analysis.accesses import footprint
from treadle.ir.stmt import AxisKind
from treadle.schedules.steps.outline import name_result, statement_of
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.schedule import BaseSchedule


def fused(sch: BaseSchedule, loops: Sequence[LoopRV], name: str = "task") -> LoopRV:
    if len(loops) == 1:
        return loops[0]
    loop = sch.fuse(*loops)
    name_result(sch, name)
    return loop


def by_kind(
    sch: BaseSchedule, block: BlockLike, loops: Sequence[LoopRV] | None = None
) -> tuple[list[LoopRV], list[LoopRV]]:
    """Of some or all of a block's loops: those that choose one of its results, and those that it reduces over."""
    loops = sch.get_loops(block) if loops is None else loops
    summed = {var for axis in statement_of(sch, block).axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    return [loop for loop in loops if loop.var not in summed], [loop for loop in loops if loop.var in summed]


def loop_along(sch: BaseSchedule, block: BlockLike, dimension: int) -> LoopRV | None:
    """The loop that is the whole index of one dimension of a block's first result."""
    found = statement_of(sch, block)
    index = next(access for access in footprint(found).accesses if access.is_write).indices[dimension]
    value = next((axis.value for axis in found.axes if axis.var is index), None)
    return next((loop for loop in sch.get_loops(block) if loop.var is value), None)
