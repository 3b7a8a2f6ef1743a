"""The schedule for a block that is one formula for each element."""

import math

from treadle.analysis.structure import sole_store
from treadle.arith.division import by_constant
from treadle.ir.expr import ONE, Call, Load, static
from treadle.ir.stmt import Axis, Block
from treadle.ir.visit import expressions_in, subexpressions
from treadle.schedules.context import Context, block_loads, is_injective, size, stride
from treadle.schedules.steps.panels import LINE_ELEMENTS, WAYS
from treadle.schedules.threads import MEMORY_COST, fused, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV

_TASK_ELEMENTS = 4096


def is_elementwise(ctx: Context, handle: BlockRV) -> bool:
    return is_injective(ctx.block(handle))


def elementwise(ctx: Context, handle: BlockRV, outer: int = 0) -> None:
    """Runs the innermost stretch of memory in vector lanes, and shares the rest among threads.

    With `outer`, that many loops belong to another block, and only those below are scheduled.
    """
    sch, block, lanes = ctx.sch, ctx.block(handle), ctx.lanes(handle)
    loops = sch.get_loops(handle)[outer:]
    while loops and ctx.extent(loops[-1]) is ONE:
        loops.pop()
    if not loops:
        return
    threaded = not outer and is_worth_threads(ctx, handle, MEMORY_COST)
    if along := _transposed_loop(ctx, block, loops):
        _transpose_in_tiles(ctx, loops, along, threaded)
        return
    count = _contiguous_loops(ctx, block, loops)
    if period := _period(block, loops[-1]):
        loops[-1:] = sch.split(loops[-1], [None, period])
    *leading, inner = [*loops[:-count], fused(ctx, loops[-count:])]
    extent = static(ctx.extent(inner))
    if extent is not None and extent <= 2 * lanes:
        vector, steps = inner, []
    else:
        is_whole = extent is not None and extent % (2 * lanes) == 0
        vectors = ctx.choose("vectors", 2 if is_whole or _is_costly(block) else 1, (1, 2, 4))
        *steps, vector = sch.split(inner, [None, vectors * lanes])
    if threaded and steps and size(ctx.extent(steps[0])) * lanes > _TASK_ELEMENTS:
        leading.append(sch.split(steps[0], [None, _TASK_ELEMENTS // lanes // 2])[0])
    elif threaded and not steps and len(leading) > 1:
        leading.pop()  # one short vector is too little for a task
    task = fused(ctx, leading) if threaded and leading else None
    (sch.vectorize if size(ctx.extent(vector)) >= 4 else sch.unroll)(vector)
    run_on_threads(ctx, task)


def _is_costly(block: Block) -> bool:
    """Whether the formula is a long chain, which runs faster for two vectors at once."""
    return any(isinstance(x, Call) and x.op in ("exp", "erf", "tanh") for x in expressions_in(block.body))


def _period(block: Block, loop: LoopRV) -> int | None:
    """After how many iterations the reads jump, as they do when heads are merged. Up to there they can be vectors."""
    variables = [axis.var for axis in block.axes if axis.value is loop.var]
    parts = (part for load in block_loads(block) for part in subexpressions(*load.indices))
    periods = [found[1] for part in parts if (found := by_constant(part, "%")) and found[0] in variables]
    return period if periods and (period := math.gcd(*periods)) >= WAYS else None


def _transposed_loop(ctx: Context, block: Block, loops: list[LoopRV]) -> LoopRV | None:
    """The outer loop in which an operand is contiguous, if the innermost takes it to a new cache line every time."""
    axes = {loop: axis for loop in loops for axis in block.axes if axis.value is loop.var}
    if loops[-1] not in axes or size(ctx.extent(loops[-1])) <= WAYS:
        return None
    for load in block_loads(block):
        if abs(stride(load, axes[loops[-1]].var) or 0) >= LINE_ELEMENTS:
            for loop, axis in axes.items():
                if stride(load, axis.var) == 1 and size(axis.extent) >= WAYS:
                    return loop
    return None


def _transpose_in_tiles(ctx: Context, loops: list[LoopRV], along: LoopRV, threaded: bool) -> None:
    """Reads a few cache lines to their ends before it starts on others."""
    sch, others = ctx.sch, [loop for loop in loops[:-1] if loop is not along]
    line, within = sch.split(along, [None, LINE_ELEMENTS])
    group, lane = sch.split(loops[-1], [None, WAYS])
    sch.reorder(*others, line, group, within, lane)
    task = fused(ctx, [*others, line]) if threaded else None
    sch.vectorize(lane)
    run_on_threads(ctx, task)


def _contiguous_loops(ctx: Context, block: Block, loops: list[LoopRV]) -> int:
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

    count, span = 1, static(ctx.extent(loops[-1]))
    while count < len(loops) and continues(axes.get(loops[-count - 1].var), axes.get(loops[-1].var), span):
        count += 1
        extent = static(ctx.extent(loops[-count]))
        span = None if extent is None or span is None else span * extent
    return count
