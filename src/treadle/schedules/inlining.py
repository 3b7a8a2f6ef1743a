"""Inlining the elementwise stages that cost no more where they are used."""

from contextlib import suppress

from treadle.analysis.structure import contraction, sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import Const, Load, Select
from treadle.ir.stmt import AxisKind, Block
from treadle.ir.visit import subexpressions
from treadle.schedules.context import (
    Context,
    block_loads,
    is_far_apart,
    is_injective,
    moving_axes,
    read_at,
    stride,
    volume,
)
from treadle.schedules.steps.gemm import gemm_of
from treadle.scheduling.handles import BlockRV


def inline_cheap_stages(ctx: Context) -> None:
    """Last stage first, so that the arms of a diamond have met again before its top is judged.

    What a contraction reads is left for its schedule, which may want the stage for packing.
    """
    for handle in reversed(list(ctx.pending)):
        block = ctx.block(handle)
        readers = ctx.readers(handle)
        if not is_injective(block) or not all(ctx.handle(reader) for reader in readers):
            continue
        if _is_worth_inlining(block, [reader for reader in readers if reader]) or _is_read_in_place(ctx, handle):
            with suppress(ScheduleError):
                ctx.sch.compute_inline(handle)
                ctx.take(handle)


def inline_rearrangement(ctx: Context, stage: BlockRV) -> None:
    """Only a stage that does no arithmetic, such as padding. That costs nothing to repeat for each tap."""
    if only_rearranges(ctx.block(stage)):
        ctx.sch.compute_inline(stage)
        ctx.take(stage)


def only_rearranges(block: Block) -> bool:
    store = sole_store(block)
    return store is not None and all(x.pure or isinstance(x, Load | Select) for x in subexpressions(store.value))


def is_free(block: Block) -> bool:
    """Whether a stage only renumbers elements."""
    store = sole_store(block)
    return store is not None and isinstance(store.value, Load) and all(index.pure for index in store.value.indices)


def source_of(stage: Block, load: Load) -> Load | None:
    """If a stage only renumbers elements, the one that a read of its result stands for."""
    if not is_free(stage):
        return None
    (source,) = block_loads(stage)
    return Load(source.buffer, read_at(stage, source, load.indices))


def _is_read_in_place(ctx: Context, handle: BlockRV) -> bool:
    """Whether a stage only transposes weights that are not constant.

    One row then takes dot products with them where they lie, and more rows pack them, a panel at a time.
    """
    block, (reader, *others) = ctx.block(handle), ctx.readers(handle) or [None]
    gemm = gemm_of(reader) if reader and not others and is_free(block) else None
    if gemm is None or (gemm.batch and gemm.rows > 1) or gemm.b.buffer not in ctx.outputs(handle):
        return False
    source = source_of(block, gemm.b)
    assert source is not None
    return stride(source, gemm.k[-1].var) == 1 and not ctx.is_constant(source.buffer)


def _is_worth_inlining(block: Block, readers: list[Block]) -> bool:
    store = sole_store(block)
    assert store is not None
    loads = [load for reader in readers for load in block_loads(reader) if load.buffer is store.buffer]
    if any(not index.pure for load in loads for index in load.indices):
        return False  # the bounds check needs the buffer
    if isinstance(store.value, Const):
        return True
    if any((found := contraction(reader)) and found.columns for reader in readers):
        return False
    if transposes(block) and any(reader.init and _has_window(reader, loads) for reader in readers):
        return False
    return is_free(block) or (len(readers) == 1 and _evaluations(readers[0], loads) <= volume(block.axes))


def transposes(stage: Block) -> bool:
    """Whether a stage's neighbouring elements come from far apart, so that a window had better not gather them."""
    last = moving_axes(stage, AxisKind.SPATIAL)[-1:]
    return any(is_far_apart(load, axis.var, 5) for load in block_loads(stage) for axis in last)


def _has_window(reader: Block, loads: list[Load]) -> bool:
    spatial, summed = ({axis.var for axis in reader.axes_of(kind)} for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    return any(index.vars & spatial and index.vars & summed for load in loads for index in load.indices)


def _evaluations(reader: Block, loads: list[Load]) -> int:
    """How often the reader would compute the formula. A guarded read is taken to run once for each element."""
    store = sole_store(reader)
    guarded = (
        store is not None and isinstance(store.value, Select) and store.value.condition.pure and is_injective(reader)
    )
    if (
        guarded
        and len(loads) == 1
        and all(axis.var in load.vars or volume([axis]) == 1 for load in loads for axis in reader.axes)
    ):
        return 0
    return volume(reader.axes) * len(loads)
