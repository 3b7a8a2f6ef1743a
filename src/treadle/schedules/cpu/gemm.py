"""The rule for matmuls, plain or batched, and for convolutions, ordinary or grouped.

A tile of C stays in registers while a packed panel of B streams past it. The epilogue takes the tile straight from the
registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.ir.expr import Expr, Load
from treadle.ir.visit import substitute
from treadle.schedules.context import Context, block_loads, size, stride, volume
from treadle.schedules.cpu.blocking import plan_blocking, plan_unrolling
from treadle.schedules.cpu.dots import dot_for, fill_words
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.cpu.packing import fill_operand, pack_operand
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.inlining import is_free
from treadle.schedules.steps import accumulate_in_registers, flatten_rows, multiply, unroll_tile
from treadle.schedules.steps.gemm import Gemm, gemm_of, require_gemm
from treadle.schedules.steps.outline import name_result, section
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.steps.tiling import Blocking, Nest, Order, Tile, tile_gemm
from treadle.schedules.threads import fused, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.notes import Size


def is_matmul(ctx: Context, handle: BlockRV) -> bool:
    """A vector by the rows of a matrix that changes is left to be dot products: packing would cost as much again."""
    gemm = gemm_of(ctx.block(handle))
    if gemm is None:
        return False
    along_rows = stride(gemm.b, gemm.k[-1].var) == 1
    return gemm.rows > 1 or not along_rows or ctx.is_constant(gemm.b.buffer)


def matmul(ctx: Context, handle: BlockRV) -> None:
    sch, dot = ctx.sch, dot_for(ctx, handle, require_gemm(ctx.sch, handle))
    depth = dot.depth if dot else 1
    stage, epilogue = stage_a(ctx, handle, depth), epilogue_of(ctx, handle)
    flatten_rows(sch, handle, epilogue)
    gemm = require_gemm(sch, handle)
    # With vpmaddwd, LLVM would add up the unrolled steps first, in registers that are not there.
    plan = plan_blocking(ctx, gemm, ctx.lanes(handle), may_unroll=not (dot and dot.name == "vpmaddwd"))
    threaded, constant = is_worth_threads(ctx, handle), ctx.is_constant(gemm.b.buffer)

    with section(sch, "Tile C, and stream panels of B past each tile."):
        packer = _pack_b(ctx, handle, gemm, plan, depth)
        nest = tile_gemm(sch, handle, plan, depth)
        sch.reverse_compute_at(epilogue, nest.home)
        tasks = _share_out(ctx, nest, plan.order, has_stage=stage is not None, is_constant=constant)
        task = fused(ctx, nest.outer[: tasks.loops])
        if tasks.loops > 1:
            name_result(sch, "task")
        around = [task, *nest.outer[tasks.loops :]]
        if stage is not None and tasks.stage_a:
            sch.compute_at(stage, task)
        if packer is not None and tasks.pack_b:
            sch.compute_at(packer, task, preserve_unit_loops=True)
        if stage is not None:
            (fill_words if dot else elementwise)(ctx, stage, int(tasks.stage_a))
        if packer is not None:
            fill_operand(ctx, packer, gemm.b, tasks.pack_b, depth)

    with section(sch, "Keep the tile in registers until its sums are complete."):
        accumulate_in_registers(sch, handle, (nest.blocks + nest.summed)[0], nest.tile)
        unroll_tile(sch, epilogue, 1 if nest.blocks else len(sch.get_loops(epilogue)) - len(around + nest.sweep))
        if dot:
            handle = sch.blockize(sch.get_loops(handle)[-1])
            sch.tensorize(handle, dot.name)
        run_on_threads(ctx, task if threaded else None)
        if packer is not None and constant and plan.prefetch:
            index = ctx.read_index(handle, ctx.outputs(packer)[0])
            sch.prefetch(handle, index, (around + nest.blocks)[-1], at=nest.summed[-1], offset=tasks.on_one_panel)


def multiply_below(ctx: Context, handle: BlockRV, tile: Tile, epilogue: BlockRV | None = None) -> None:
    """For a GEMM inside the loops of another block. Its B is packed if that is a weight."""
    gemm, unroll = require_gemm(ctx.sch, handle), Size.named("unroll", plan_unrolling(ctx))
    pack_b = gemm.b.buffer in ctx.constants and can_pack(gemm.b, gemm.n.var)
    multiply(ctx.sch, handle, *tile.named, unroll=unroll, epilogue=epilogue, pack_b=pack_b)


@dataclass(frozen=True)
class _Tasks:
    """A task is an iteration of the first few `loops`. It stages what only it reads, and so finds that in its cache."""

    loops: int
    stage_a: bool
    pack_b: bool
    on_one_panel: int
    """How many in a row use the same panel."""


def _share_out(ctx: Context, nest: Nest, order: Order, has_stage: bool, is_constant: bool) -> _Tasks:
    m_blocks = size(*map(ctx.extent, nest.rows))
    if order is Order.BATCH:
        return _Tasks(len(nest.batch), has_stage, not is_constant, 1)
    if order is Order.ROWS:
        return _Tasks(len(nest.batch + nest.rows if has_stage else nest.outer), has_stage, False, 1)
    return _Tasks(len(nest.outer), False, not is_constant and m_blocks == 1, 1 if nest.blocks else m_blocks)


def _pack_b(ctx: Context, handle: BlockRV, gemm: Gemm, plan: Blocking, depth: int) -> BlockRV | None:
    """A copy costs a pass over the operand, so one made in every call must be read often, or be needed."""
    is_needed = depth > 1 or stride(gemm.b, gemm.n.var) != 1
    if (is_needed or gemm.rows > plan.tile.rows or ctx.is_constant(gemm.b.buffer)) and can_pack(gemm.b, gemm.n.var):
        return pack_operand(ctx, handle, gemm.b, plan.tile.named[1], group=gemm.group, depth=depth)
    return None


def stage_a(ctx: Context, handle: BlockRV, depth: int = 1) -> BlockRV | None:
    """A is read `depth` elements at a time: with 1, any layout will do. Returns a stage to be kept."""
    gemm = require_gemm(ctx.sch, handle)
    producer = ctx.producer(gemm.a.buffer, handle)
    if producer is None or gemm.a.buffer is gemm.b.buffer:
        return None
    ctx.take(producer)
    stage = ctx.block(producer)
    if depth > 1:
        return producer
    if is_free(stage):
        source = substitute(block_loads(stage)[0], {a.var: i for a, i in zip(stage.axes, gemm.a.indices)})
        if isinstance(source, Load) and all(stride(source, axis.var) is not None for axis in gemm.k):
            ctx.sch.compute_inline(producer)
            return None
    elif volume(stage.axes[-1:]) < ctx.lanes(producer) // 2:
        _keep_source_order(ctx, producer)
    return producer


def _keep_source_order(ctx: Context, stage: BlockRV) -> None:
    """Lays out a stage whose last axis is too short for a vector, such as an image's colours, as its source is."""
    block = ctx.block(stage)
    strides = [stride(load, axis.var) for load in block_loads(block)[:1] for axis in block.axes]
    if 1 in strides[:-1]:
        last = strides.index(1)

        def reordered(*old: Expr) -> list[Expr]:
            return [*old[:last], *old[last + 1 :], old[last]]

        ctx.sch.transform_layout(stage, ("write", 0), reordered)
        ctx.sch.transform_block_layout(stage, reordered)
