"""Copying an operand into the order in which a register tile reads it."""

import math
from collections.abc import Sequence

from treadle import dtype as dt
from treadle.analysis.structure import sole_store
from treadle.ir.expr import Expr, Load, Var
from treadle.ir.stmt import Axis
from treadle.schedules.context import Context, block_loads, size, stride
from treadle.schedules.cpu.elementwise import LINE_ELEMENTS, WAYS
from treadle.schedules.steps.tiles import MEMORY_COST, is_worth_threads, run_on_threads
from treadle.scheduling.trace import BlockRV, LoopRV


def can_pack(load: Load, column: Var) -> bool:
    """Whether the columns are one whole dimension of the operand."""
    holders = [index for index in load.indices if column in index.vars]
    return len(holders) == 1 and holders[0] is column and all(index.pure for index in load.indices)


def _dimension_of(load: Load, column: Var) -> int:
    return next(axis for axis, index in enumerate(load.indices) if index is column)


def pack(
    ctx: Context,
    handle: BlockRV,
    load: Load,
    column: Var,
    width: int,
    reduction: Sequence[Axis],
    group: int | None = None,
    depth: int = 1,
) -> BlockRV:
    """Stores the operand as [others][panel][reduction][width], and returns the block that fills it.

    That is the stage that computed it, if there is one, and else a copy. Panels do not straddle a `group` of columns.
    With a `depth`, that many steps of the innermost sum lie side by side, after the width.
    """
    sch, index = ctx.sch, ctx.read_index(handle, load.buffer)
    packer = ctx.producer(load.buffer, handle) or sch.cache_read(handle, index, "global", [handle])
    ctx.take(packer)
    across = _dimension_of(load, column)
    summed = [next((n for n, axis in enumerate(reduction) if axis.var in each.vars), -1) for each in load.indices]
    inner = sorted((axis for axis, n in enumerate(summed) if n >= 0), key=summed.__getitem__)
    outer = [axis for axis in range(len(load.indices)) if axis != across and axis not in inner]

    def panels(*old: Expr) -> list[Expr]:
        groups, within = ([old[across] // group], old[across] % group) if group else ([], old[across])
        steps, side_by_side = [old[axis] for axis in inner], []
        if depth > 1:
            steps[-1], side_by_side = steps[-1] // depth, [steps[-1] % depth]
        return [*(old[axis] for axis in outer), *groups, within // width, *steps, within % width, *side_by_side]

    sch.transform_layout(packer, ("write", 0), panels)
    return packer


def fill_panels(
    ctx: Context, packer: BlockRV, load: Load, column: Var, width: int, outer: int = 0, depth: int = 1
) -> None:
    """Has the packing block write one row of a panel at a time, in vector lanes. `outer` loops are not its own."""
    sch = ctx.sch
    loops = sch.get_loops(packer)[outer:]
    across, word = _dimension_of(load, column), []
    if depth > 1:
        block = ctx.block(packer)
        store = sole_store(block)
        inner = next(n for n, axis in enumerate(block.axes) if store and axis.var in store.indices[-1].vars)
        loops[inner], *word = sch.split(loops[inner], [None, depth])
    panel, lane = sch.split(loops.pop(across), [None, width])
    lanes = ctx.lanes(packer)
    if outer and load.buffer.shape[_dimension_of(load, column)].vars and width > lanes and width % lanes == 0:
        vector, lane = sch.split(lane, [None, lanes])  # so that a short panel skips its empty vectors
        loops.insert(0, vector)
    elif depth == 1 and not ctx.is_constant(load.buffer) and (along := _colliding_loop(ctx, packer, loops, lane)):
        group, lane = sch.split(lane, [None, WAYS])
        loops = [*(loop for loop in loops if loop is not along), group, along]
    sch.reorder(panel, *loops, lane, *word)
    for loop in word:
        sch.unroll(loop)
    sch.vectorize(lane)
    if not outer and is_worth_threads(ctx, packer, MEMORY_COST):
        run_on_threads(ctx, panel)


def _colliding_loop(ctx: Context, packer: BlockRV, loops: list[LoopRV], lane: LoopRV) -> LoopRV | None:
    """The loop along the source's rows, if a panel has so many in one set of the first-level cache that they thrash."""
    block, width = ctx.block(packer), size(ctx.extent(lane))
    for source in block_loads(block)[:1]:
        strides = {var: stride(source, axis.var) for axis in block.axes for var in axis.value.vars}
        apart = (strides.get(lane.var) or 1) * dt.itemsize(source.dtype)
        if width > WAYS and width * math.gcd(apart, 4096) >= WAYS * 4096:
            long = (loop for loop in loops if size(ctx.extent(loop)) >= LINE_ELEMENTS)
            return next((loop for loop in long if strides.get(loop.var) == 1), None)
    return None
