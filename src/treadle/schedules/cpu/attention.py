"""The schedule for two products with reductions along rows between them, as attention has its softmax.

A few rows at a time go through all three, so their scores never leave the cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle import dtype as dt
from treadle.analysis.structure import sole_store
from treadle.ir.expr import ONE, static
from treadle.ir.visit import same
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.schedules.cpu.blocking import even_part, register_tiles, tile_registers
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.cpu.gemm import multiply_below, stage_a
from treadle.schedules.cpu.packing import fill_operand, pack_operand
from treadle.schedules.cpu.rows import gather_rows, row_stages
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.steps.gemm import Gemm, gemm_of
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.steps.tiling import Tile
from treadle.schedules.threads import fused, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV

_ENOUGH_HEADS = 6
"""With fewer, threads share out chunks of rows, and the keys and values are packed beforehand."""
_SCORE_BYTES = 16 << 10
"""A chunk's scores should fit in the first-level cache twice, but a packed panel must meet a few tiles of rows."""
_LEAST_ROWS = 24


@dataclass(frozen=True)
class _Side:
    """One of the two products."""

    handle: BlockRV
    gemm: Gemm
    tile: Tile
    is_constant: bool


def _is_plain(ctx: Context, handle: BlockRV) -> bool:
    """Whether a block is a batch of matrix products whose axes are in the usual order."""
    block = ctx.block(handle)
    gemm, store = gemm_of(block), sole_store(block)
    if gemm is None or store is None or gemm.group or len(gemm.k) != 1 or len(block.axes) < 3:
        return False
    usual = gemm.m is block.axes[-3] and same(store.indices, [axis.var for axis in block.axes[:-1]])
    return usual and can_pack(gemm.b, gemm.n.var)


def _chain(ctx: Context, second: BlockRV) -> tuple[BlockRV, BlockRV] | None:
    """The first product, and the last stage between it and the second."""
    gemm = gemm_of(ctx.block(second))
    weights = ctx.producer(gemm.a.buffer, second) if gemm and _is_plain(ctx, second) else None
    if weights is None:
        return None
    stages = row_stages(ctx, weights)
    first = next((stage for stage in reversed(stages) if _is_plain(ctx, stage)), None)
    if first is None or not any(ctx.block(stage).init for stage in stages[stages.index(first) + 1 :]):
        return None
    leading = ([axis.extent for axis in ctx.block(each).axes[:-2]] for each in (first, second))
    return (first, weights) if same(*leading) else None


def is_attention(ctx: Context, handle: BlockRV) -> bool:
    return _chain(ctx, handle) is not None


def attention(ctx: Context, handle: BlockRV) -> None:
    sch, chain = ctx.sch, _chain(ctx, handle)
    assert chain is not None
    scorer, weights = chain
    ctx.take(scorer)
    ctx.take(weights)
    queries = stage_a(ctx, scorer)
    scores, result = epilogue_of(ctx, scorer), epilogue_of(ctx, handle)
    first = _side(ctx, scorer, 6)
    is_strided = static(first.gemm.n.extent) is not None  # else each row's address takes a register
    second = _side(ctx, handle, first.tile.rows * (1 + is_strided))
    packers = [(side, pack_operand(ctx, side.handle, side.gemm.b, side.tile.named[1])) for side in (first, second)]
    threaded = is_worth_threads(ctx, scorer, cost=2)

    *heads, row = _leading_loops(ctx, result, handle)
    chunks, within = sch.split(row, [None, _chunk_rows(ctx, first.gemm, max(first.tile.rows, second.tile.rows))])
    sch.reorder(*heads, chunks, within)
    by_head = bool(heads) and size(*map(ctx.extent, heads)) >= _ENOUGH_HEADS
    by_head = bool(heads) and ctx.choose("by_head", by_head, (False, True))
    task = fused(ctx, heads if by_head else [*heads, chunks])
    home, outer = (chunks, 2) if by_head else (task, 1)
    for stage in (handle, weights):
        sch.compute_at(stage, home, preserve_unit_loops=True)
    marks = gather_rows(ctx, weights, outer)
    for stage in filter(None, (scores, scorer, queries)):
        sch.compute_at(stage, home, preserve_unit_loops=True)
    for side, packer in packers:
        is_private = by_head and not side.is_constant
        if is_private:
            sch.compute_at(packer, task, preserve_unit_loops=True)
        fill_operand(ctx, packer, side.gemm.b, is_private)

    multiply_below(ctx, scorer, first.tile, scores)
    multiply_below(ctx, handle, second.tile, result)
    if queries is not None:
        elementwise(ctx, queries, outer)
    for mark, loop in marks:
        mark(loop)
    if threaded:
        run_on_threads(ctx, task)


def _side(ctx: Context, handle: BlockRV, tallest: int) -> _Side:
    gemm = gemm_of(ctx.block(handle))
    assert gemm is not None and gemm.m is not None
    extents = size(gemm.m.extent), size(gemm.n.extent)
    best, *others = register_tiles(*extents, ctx.lanes(handle), tile_registers(ctx), tallest)
    return _Side(handle, gemm, ctx.choose("tile", best, others[:3]), ctx.is_constant(gemm.b.buffer))


def _chunk_rows(ctx: Context, gemm: Gemm, height: int) -> int:
    tile_bytes = volume([gemm.n]) * height * dt.itemsize(gemm.b.dtype)
    most = ctx.choose("chunk", max(_SCORE_BYTES // tile_bytes, _LEAST_ROWS // height), (2, 4, 8, 16))
    return even_part(-(-size(gemm.m.extent if gemm.m else ONE) // height), most) * height


def _leading_loops(ctx: Context, epilogue: BlockRV, handle: BlockRV) -> list[LoopRV]:
    """The epilogue's loops over the product's matrices and then its rows, whatever their order in the epilogue."""
    block = ctx.block(epilogue)
    (load,) = (load for load in block_loads(block) if load.buffer in ctx.outputs(handle))
    loop_of = {axis.var: loop for axis, loop in zip(block.axes, ctx.sch.get_loops(epilogue))}
    read = [loop_of.pop(index) for index in load.indices if index in loop_of]  # type: ignore[call-overload]
    return [*loop_of.values(), *read[:-1]]
