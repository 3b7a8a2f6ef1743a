"""Packing an operand in panels, which is the order in which a microkernel reads it."""

from contextlib import suppress

from treadle import dtype as dt
from treadle.analysis.regions import outside_accesses
from treadle.analysis.structure import load_at, sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import ZERO, Expr, Load, Var, static
from treadle.ir.stmt import AxisKind, Block
from treadle.schedules.context import block_loads, is_far_apart, moving_axes, size, stride
from treadle.schedules.steps.loops import fused, loop_along
from treadle.schedules.steps.outline import public_step, statement_of
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.schedule import BaseSchedule

_FILLING_TASKS = 32
WAYS = 8
"""How many lines the first-level cache holds at once, however far apart they are."""


def can_pack(load: Load, column: Var) -> bool:
    """Whether the columns are one whole dimension of the operand."""
    holders = [index for index in load.indices if column in index.vars]
    return len(holders) == 1 and holders[0] is column and all(index.pure for index in load.indices)


@public_step
def pack(
    sch: BaseSchedule,
    block: BlockLike,
    index: int,
    width: int,
    *,
    axis: int = -1,
    group: int | None = None,
    depth: int = 1,
    batched: bool = False,
    stage: BlockRV | None = None,
) -> BlockRV:
    """Stores a block's `index`th input as [others][panel][K][width], and returns the block that fills it.

    That is a new copy, unless you give the `stage` that computes the input. Panels run across the `axis`th of the
    block's spatial axes that are longer than 1, and do not straddle a `group` of columns. With a `depth`, that many
    steps along K lie side by side, after the width. If `batched`, a panel holds its columns of every matrix.
    """
    found = statement_of(sch, block)
    load, column = _operand(found, index, axis)
    if not all(isinstance(each, int) and each > 0 for each in (width, depth, group or 1)):
        raise ScheduleError(f"cannot pack: width, depth and group are whole numbers, not {(width, depth, group)}")
    others = [each for each in found.axes_of(AxisKind.SPATIAL) if batched and each.var is not column]
    inside = [*others, *found.axes_of(AxisKind.REDUCE)]
    across = next(n for n, each in enumerate(load.indices) if column in each.vars)
    ranks = [next((n for n, axis in enumerate(inside) if axis.var in each.vars), -1) for each in load.indices]
    inner = sorted((n for n, rank in enumerate(ranks) if rank >= 0), key=ranks.__getitem__)
    outer = [n for n in range(len(load.indices)) if n != across and n not in inner]

    def panels(*old: Expr) -> list[Expr]:
        groups, within = ([old[across] // group], old[across] % group) if group else ([], old[across])
        steps, side_by_side = [old[n] for n in inner], []
        if depth > 1 and steps:
            steps[-1], side_by_side = steps[-1] // depth, [steps[-1] % depth]
        return [*(old[n] for n in outer), *groups, within // width, *steps, within % width, *side_by_side]

    packer = stage or sch.cache_read(block, index, "global", [block])
    if load.buffer.shape[across].vars and depth == 1 and not group and (columns := loop_along(sch, packer, across)):
        with suppress(ScheduleError):  # pads the last panel: on some CPUs a masked store costs as much as twenty others
            sch.round_up(columns, width)
    sch.transform_layout(packer, ("write", 0), panels)
    return packer


@public_step
def fill_panels(
    sch: BaseSchedule, packer: BlockLike, *, depth: int = 1, lanes: int | None = None, parallel: bool = False
) -> None:
    """Has the block that `pack` returned write one row of a panel at a time, in vector lanes. `depth` is as there.

    For a copy that runs in every call, give the `lanes` of a vector: it then skips empty vectors, and
    transposes in registers. With `parallel`, threads share the panels.
    """
    block, every = statement_of(sch, packer), sch.get_loops(packer)
    store, last = sole_store(block), -1 - (depth > 1)
    width = static(store.buffer.shape[last]) if store and len(store.indices) > -last else None
    if store is None or width is None or len(every) < len(block.axes):
        raise ScheduleError(f'cannot fill_panels: "{block.name}" is not a block from pack, with a loop for each axis')
    outer = len(every) - len(block.axes)
    loops, word, across = every[outer:], [], _axis_in(block, store.indices[last])
    if depth > 1:
        inner = _axis_in(block, store.indices[-1])
        loops[inner], *word = sch.split(loops[inner], [None, depth])
    panel, lane = sch.split(loops.pop(across), [None, width])
    if lanes and depth == 1 and width % WAYS == 0 and (along := _loop_along_rows(sch, packer, loops, lane)):
        (squares, vector), (group, row) = sch.split(along, [None, WAYS]), sch.split(lane, [None, WAYS])
        loops, lane, word = [*(loop for loop in loops if loop is not along), group, squares], vector, [row]
    elif lanes and outer and block.axes[across].extent.vars and width > lanes and width % lanes == 0:
        vector, lane = sch.split(lane, [None, lanes])
        loops.insert(0, vector)
    sch.reorder(panel, *loops, lane, *word)
    for loop in word:
        sch.unroll(loop)
    sch.vectorize(lane)
    if parallel:
        _share_out(sch, [panel, *loops[:-1]])


def _share_out(sch: BaseSchedule, loops: list[LoopRV]) -> None:
    """Fuses as many of the loops as make enough tasks, if their lengths are known."""
    count = 1
    while count < len(loops) and size(*(sch.get(loop).extent for loop in loops[:count])) < _FILLING_TASKS:
        if any(sch.get(loop).extent.vars for loop in loops[: count + 1]):
            break
        count += 1
    if size(*(sch.get(loop).extent for loop in loops[:count])) > 1:
        sch.parallel(fused(sch, loops[:count]))


def _operand(block: Block, index: int, axis: int) -> tuple[Load, Var]:
    """A read of the input, and the variable of the axis that its panels run across."""
    inputs, axes = list(outside_accesses(block, write=False)), moving_axes(block, AxisKind.SPATIAL)
    try:
        buffer, column = inputs[index], axes[axis].var
    except (IndexError, TypeError):
        has = f"{len(inputs)} inputs and {len(axes)} spatial axes"
        raise ScheduleError(f'cannot pack input {index!r} across axis {axis!r}: "{block.name}" has {has}') from None
    for load in reversed(block_loads(block)):
        origin = dict.fromkeys(load.vars - {each.var for each in block.axes}, ZERO)  # that of a block around it
        if load.buffer is buffer and can_pack(load_at(load, origin), column):
            return load, column
    raise ScheduleError(f"cannot pack {buffer.name}: {column.name} is not the whole index of one of its dimensions")


def _axis_in(block: Block, index: Expr) -> int:
    position = next((n for n, axis in enumerate(block.axes) if axis.var in index.vars), None)
    if position is None:
        raise ScheduleError(f'cannot fill_panels: the panels of "{block.name}" are one element wide')
    return position


def _loop_along_rows(sch: BaseSchedule, packer: BlockLike, loops: list[LoopRV], lane: LoopRV) -> LoopRV | None:
    """The loop along the source's rows, if each of a panel's columns is one of them. Codegen turns squares of words."""
    block = statement_of(sch, packer)
    axes = {var: axis.var for axis in block.axes for var in axis.value.vars}
    store = sole_store(block)
    for source in block_loads(block)[:1] if store and dt.itemsize(store.buffer.dtype) == 4 else ():
        if is_far_apart(source, axes[lane.var], WAYS):
            long = (loop for loop in loops if loop.var in axes and size(sch.get(loop).extent) >= WAYS)
            return next((loop for loop in long if stride(source, axes[loop.var]) == 1), None)
    return None
