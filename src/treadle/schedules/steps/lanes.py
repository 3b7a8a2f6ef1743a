"""Putting a block's innermost work in vector lanes. In each step, the first `outer` loops are another block's."""

import math

from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import Analyzer
from treadle.arith.division import by_constant
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, Load, product, static
from treadle.ir.stmt import Axis, Block
from treadle.ir.visit import expressions_in, subexpressions
from treadle.schedules.context import block_loads, is_far_apart, size, stride
from treadle.schedules.steps.loops import by_kind, fused
from treadle.schedules.steps.outline import public_step, statement_of
from treadle.schedules.steps.panels import WAYS
from treadle.schedules.steps.registers import accumulate_in_registers
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.schedule import BaseSchedule

_LINE_ELEMENTS = 16
_TASK_ELEMENTS = 2048
_LARGE_TASK = 16384
"""Where the size is not known: an array of no more elements than this is then one task, and needs no other thread."""
_FEW_ROWS = 8


@public_step
def run_in_lanes(
    sch: BaseSchedule, block: BlockLike, width: int, *, outer: int = 0, tasks: bool = False
) -> LoopRV | None:
    """Vectorises the longest stretch of memory that an elementwise block runs through, `width` elements at a time.

    With `tasks`, it fuses the rest into one loop for threads to share, and returns that, if there is any.
    """
    found, loops = statement_of(sch, block), moving_loops(sch, block, outer)
    if not loops:
        return None
    count = _contiguous_loops(sch, found, loops)
    if period := _period(found, loops[-1]):
        loops[-1:] = sch.split(loops[-1], [None, period])
    *leading, inner = [*loops[:-count], fused(sch, loops[-count:], "stretch")]
    extent = sch.get(inner).extent
    *steps, vector = [inner] if not extent.vars and size(extent) <= width else sch.split(inner, [None, width])
    if tasks and steps and size(extent) > 2 * _TASK_ELEMENTS:
        leading.append(sch.split(steps[0], [None, max(_TASK_ELEMENTS // width, 1)])[0])
    elif tasks and steps and extent.vars and size(*(sch.get(loop).extent for loop in leading)) < _FEW_ROWS:
        leading.append(sch.split(steps[0], [None, max(_LARGE_TASK // width, 1)])[0])
    elif tasks and len(leading) == 1 and sch.get(leading[0]).extent.vars and not extent.vars:
        leading = sch.split(leading[0], [None, max(_LARGE_TASK // 2 // max(size(extent), 1), 1)])[:1]
    elif tasks and not steps and len(leading) > 1:
        leading.pop()  # one short vector is too little for a task
    task = fused(sch, leading) if tasks and leading else None
    (sch.vectorize if size(sch.get(vector).extent) >= 4 else sch.unroll)(vector)
    return task


@public_step
def transpose_in_tiles(sch: BaseSchedule, block: BlockLike, *, outer: int = 0, tasks: bool = False) -> LoopRV | None:
    """Has a block that transposes read squares of 8 by 8, turned in registers. `tasks` is as in `run_in_lanes`."""
    loops = moving_loops(sch, block, outer)
    if (along := transposed_loop(sch, block, loops)) is None:
        raise ScheduleError(f'cannot transpose_in_tiles: "{statement_of(sch, block).name}" reads its inputs in order')
    others = [loop for loop in loops[:-1] if loop is not along]
    line, within = sch.split(along, [None, 2 * _LINE_ELEMENTS])
    square, lane = sch.split(within, [None, WAYS])
    group, row = sch.split(loops[-1], [None, WAYS])
    sch.reorder(*others, line, group, square, lane, row)
    task = fused(sch, [*others, line]) if tasks else None
    sch.unroll(row)
    sch.vectorize(lane)
    return task


@public_step
def reduce_in_lanes(sch: BaseSchedule, block: BlockLike, width: int) -> None:
    """Gives each of `width` lanes its own partial result of a reduction, and then combines those.

    It adds blocks, so move this one and its neighbours to their places first.
    """
    block = sch.get_block(block) if isinstance(block, str) else block
    _, summed = by_kind(sch, block)
    if not summed:
        raise ScheduleError(f'cannot reduce_in_lanes: "{statement_of(sch, block).name}" has no reduce loop')
    _, lane = sch.split(summed[-1], [None, width])
    lanewise = sch.rfactor(lane, factor_axis=-1)
    *around, partial_lane = sch.get_loops(lanewise)
    cleared = sch.decompose_reduction(lanewise, around[-len(summed)])
    sch.decompose_reduction(block, lane)
    sch.vectorize(sch.get_loops(cleared)[-1])
    sch.vectorize(partial_lane)
    sch.unroll(lane)


@public_step
def sum_in_lanes(sch: BaseSchedule, block: BlockLike, width: int, *, outer: int = 0) -> None:
    """Has a reduction over a small window make `width` neighbouring results at once, each in its own lane."""
    block = sch.get_block(block) if isinstance(block, str) else block
    spatial, summed = by_kind(sch, block, sch.get_loops(block)[outer:])
    if not (spatial and summed):
        raise ScheduleError(f'cannot sum_in_lanes: "{statement_of(sch, block).name}" needs a spatial and a reduce loop')
    vectors, lane = sch.split(spatial[-1], [None, width])
    sch.reorder(*spatial[:-1], vectors, *summed, lane)
    is_short = len(summed) > 1 and size(sch.get(summed[-1]).extent) <= WAYS
    accumulate_in_registers(sch, block, summed[0], [*summed[-1:] * is_short, lane])


@public_step
def run_rows_in_lanes(sch: BaseSchedule, block: BlockLike, width: int, *, tasks: bool = False) -> LoopRV | None:
    """For a block with loops inside it, such as a scan: runs `width` neighbouring rows in lockstep.

    `tasks` is as for `run_in_lanes`.
    """
    if not (loops := sch.get_loops(block)):
        raise ScheduleError(f'cannot run_rows_in_lanes: "{statement_of(sch, block).name}" has no loops around it')
    vectors, lane = sch.split(loops[-1], [None, width])
    task = fused(sch, [*loops[:-1], vectors]) if tasks else None
    sch.vectorize(lane)
    return task


def moving_loops(sch: BaseSchedule, block: BlockLike, outer: int) -> list[LoopRV]:
    """Without the innermost ones of one iteration."""
    loops = sch.get_loops(block)[outer:]
    while loops and sch.get(loops[-1]).extent is ONE:
        loops.pop()
    return loops


def stretch_of(sch: BaseSchedule, block: BlockLike, loops: list[LoopRV]) -> int | None:
    """How many elements `run_in_lanes` finds side by side, if that is known."""
    found = statement_of(sch, block)
    extents = [sch.get(loop).extent for loop in loops[-_contiguous_loops(sch, found, loops) :]]
    return _period(found, loops[-1]) or static(product(extents))


def transposed_loop(sch: BaseSchedule, block: BlockLike, loops: list[LoopRV]) -> LoopRV | None:
    """The outer loop in which an operand is contiguous, if the innermost takes it to a new cache line every time."""
    found = statement_of(sch, block)
    axes = {loop: axis for loop in loops for axis in found.axes if _steps_by_one(axis, loop)}
    if not loops or loops[-1] not in axes or size(sch.get(loops[-1]).extent) <= WAYS:
        return None
    for load in block_loads(found):
        if is_far_apart(load, axes[loops[-1]].var, _LINE_ELEMENTS):
            for loop, axis in axes.items():
                if stride(load, axis.var) == 1 and size(sch.get(loop).extent) >= WAYS:
                    return loop
    return None


def _steps_by_one(axis: Axis, loop: LoopRV) -> bool:
    return Analyzer().linear(axis.value).terms.get(loop.var) == 1


def _period(block: Block, loop: LoopRV) -> int | None:
    """After how many iterations the reads jump, as they do when heads are merged. Up to there they can be vectors."""
    variables = [axis.var for axis in block.axes if axis.value is loop.var]
    parts = (part for load in block_loads(block) for part in subexpressions(*load.indices))
    periods = [found[1] for part in parts if (found := by_constant(part, "%")) and found[0] in variables]
    return period if periods and (period := math.gcd(*periods)) >= WAYS else None


def _contiguous_loops(sch: BaseSchedule, block: Block, loops: list[LoopRV]) -> int:
    """How many of the innermost loops every access runs through in one stretch, or ignores."""
    store = sole_store(block)
    axes = {axis.value: axis for axis in block.axes}
    if store is None or any(
        not isinstance(x, Load) and x.dtype == "bool" and x.pure and x.vars for x in expressions_in(block.body)
    ):
        return 1  # a guard on an index is cheap only while that index is a loop
    accesses = [Load(store.buffer, store.indices), *block_loads(block)]

    def continues(outer: Axis | None, inner: Axis | None, span: int | None) -> bool:
        if outer is None or inner is None or span is None:
            return False
        steps = [(stride(access, outer.var), stride(access, inner.var)) for access in accesses]
        return outer.extent is ONE or all(a is not None and b is not None and a == b * span for a, b in steps)

    count, span = 1, static(sch.get(loops[-1]).extent)
    while count < len(loops) and continues(axes.get(loops[-count - 1].var), axes.get(loops[-1].var), span):
        count += 1
        extent = static(sch.get(loops[-count]).extent)
        span = None if extent is None or span is None else span * extent
    return count
