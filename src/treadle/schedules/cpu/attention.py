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
from treadle.schedules.cpu.blocking import Tile, even_part, register_tiles, tile_registers
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.cpu.gemm import multiply_below, stage_left
from treadle.schedules.cpu.rows import gather_rows, row_stages
from treadle.schedules.product import Product, as_product
from treadle.schedules.steps.packing import can_pack, fill_panels, pack
from treadle.schedules.steps.tiles import epilogue_of, fused, is_worth_threads, run_on_threads
from treadle.scheduling.trace import BlockRV, LoopRV

_ENOUGH_HEADS = 6
"""With fewer, threads share out chunks of rows, and the keys and values are packed beforehand."""
_SCORE_BYTES = 16 << 10
"""A chunk's scores should fit in the first-level cache twice, but a packed panel must meet a few tiles of rows."""
_LEAST_ROWS = 24


@dataclass(frozen=True)
class _Side:
    """One of the two products."""

    handle: BlockRV
    product: Product
    tile: Tile
    is_constant: bool


def _is_plain(ctx: Context, handle: BlockRV) -> bool:
    """Whether a block is a batch of matrix products whose axes are in the usual order."""
    block = ctx.block(handle)
    product, store = as_product(block), sole_store(block)
    if product is None or store is None or product.group or len(product.reduction) != 1 or len(block.axes) < 3:
        return False
    usual = product.row is block.axes[-3] and same(store.indices, [axis.var for axis in block.axes[:-1]])
    return usual and can_pack(product.right, product.column.var)


def _chain(ctx: Context, second: BlockRV) -> tuple[BlockRV, BlockRV] | None:
    """The first product, and the last stage between it and the second."""
    product = as_product(ctx.block(second))
    weights = ctx.producer(product.left.buffer, second) if product and _is_plain(ctx, second) else None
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
    queries = stage_left(ctx, scorer)
    scores, result = epilogue_of(ctx, scorer), epilogue_of(ctx, handle)
    first = _side(ctx, scorer, 6)
    is_strided = static(first.product.column.extent) is not None  # else each row's address takes a register
    second = _side(ctx, handle, first.tile.rows * (1 + is_strided))
    packers = [(side, _pack(ctx, side)) for side in (first, second)]
    threaded = is_worth_threads(ctx, scorer, cost=2)

    *heads, row = _leading_loops(ctx, result, handle)
    chunks, within = sch.split(row, [None, _chunk_rows(ctx, first.product, max(first.tile.rows, second.tile.rows))])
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
        fill_panels(ctx, packer, side.product.right, side.product.column.var, side.tile.columns, int(is_private))

    multiply_below(ctx, scorer, outer, first.tile, scores)
    multiply_below(ctx, handle, outer, second.tile, result)
    if queries is not None:
        elementwise(ctx, queries, outer)
    for mark, loop in marks:
        mark(loop)
    if threaded:
        run_on_threads(ctx, task)


def _side(ctx: Context, handle: BlockRV, tallest: int) -> _Side:
    product = as_product(ctx.block(handle))
    assert product is not None and product.row is not None
    extents = size(product.row.extent), size(product.column.extent)
    best, *others = register_tiles(*extents, ctx.lanes(handle), tile_registers(ctx), tallest)
    return _Side(handle, product, ctx.choose("tile", best, others[:3]), ctx.is_constant(product.right.buffer))


def _pack(ctx: Context, side: _Side) -> BlockRV:
    product = side.product
    return pack(ctx, side.handle, product.right, product.column.var, side.tile.columns, product.reduction)


def _chunk_rows(ctx: Context, product: Product, height: int) -> int:
    tile_bytes = volume([product.column]) * height * dt.itemsize(product.right.dtype)
    most = ctx.choose("chunk", max(_SCORE_BYTES // tile_bytes, _LEAST_ROWS // height), (2, 4, 8, 16))
    return even_part(-(-size(product.row.extent if product.row else ONE) // height), most) * height


def _leading_loops(ctx: Context, epilogue: BlockRV, handle: BlockRV) -> list[LoopRV]:
    """The epilogue's loops over the product's matrices and then its rows, whatever their order in the epilogue."""
    block = ctx.block(epilogue)
    (load,) = (load for load in block_loads(block) if load.buffer in ctx.outputs(handle))
    loop_of = {axis.var: loop for axis, loop in zip(block.axes, ctx.sch.get_loops(epilogue))}
    read = [loop_of.pop(index) for index in load.indices if index in loop_of]  # type: ignore[call-overload]
    return [*loop_of.values(), *read[:-1]]
