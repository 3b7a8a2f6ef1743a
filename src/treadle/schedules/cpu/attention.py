"""The schedule for two products with reductions along rows between them, as attention has its softmax.

A few rows at a time go through all three, so their scores never leave the cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle import dtype as dt
from treadle.analysis.structure import sole_store
from treadle.ir.expr import ONE, static
from treadle.ir.visit import same
from treadle.schedules.context import Kernel, block_loads, size, volume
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


def _is_plain(kernel: Kernel, handle: BlockRV) -> bool:
    """Whether a block is a batch of matrix products whose axes are in the usual order."""
    block = kernel.block(handle)
    product, store = as_product(block), sole_store(block)
    if product is None or store is None or product.group or len(product.reduction) != 1 or len(block.axes) < 3:
        return False
    usual = product.row is block.axes[-3] and same(store.indices, [axis.var for axis in block.axes[:-1]])
    return usual and can_pack(product.right, product.column.var)


def _chain(kernel: Kernel, second: BlockRV) -> tuple[BlockRV, BlockRV] | None:
    """The first product, and the last stage between it and the second."""
    product = as_product(kernel.block(second))
    weights = kernel.producer(product.left.buffer, second) if product and _is_plain(kernel, second) else None
    if weights is None:
        return None
    stages = row_stages(kernel, weights)
    first = next((stage for stage in reversed(stages) if _is_plain(kernel, stage)), None)
    if first is None or not any(kernel.block(stage).init for stage in stages[stages.index(first) + 1 :]):
        return None
    leading = ([axis.extent for axis in kernel.block(each).axes[:-2]] for each in (first, second))
    return (first, weights) if same(*leading) else None


def is_attention(kernel: Kernel, handle: BlockRV) -> bool:
    return _chain(kernel, handle) is not None


def attention(kernel: Kernel, handle: BlockRV) -> None:
    sch, chain = kernel.sch, _chain(kernel, handle)
    assert chain is not None
    scorer, weights = chain
    kernel.take(scorer)
    kernel.take(weights)
    queries = stage_left(kernel, scorer)
    scores, result = epilogue_of(kernel, scorer), epilogue_of(kernel, handle)
    first = _side(kernel, scorer, 6)
    is_strided = static(first.product.column.extent) is not None  # else each row's address takes a register
    second = _side(kernel, handle, first.tile.rows * (1 + is_strided))
    packers = [(side, _pack(kernel, side)) for side in (first, second)]
    threaded = is_worth_threads(kernel, scorer, cost=2)

    *heads, row = _leading_loops(kernel, result, handle)
    chunks, within = sch.split(row, [None, _chunk_rows(kernel, first.product, max(first.tile.rows, second.tile.rows))])
    sch.reorder(*heads, chunks, within)
    by_head = bool(heads) and size(*map(kernel.extent, heads)) >= _ENOUGH_HEADS
    by_head = bool(heads) and kernel.choose("by_head", by_head, (False, True))
    task = fused(kernel, heads if by_head else [*heads, chunks])
    home, outer = (chunks, 2) if by_head else (task, 1)
    for stage in (handle, weights):
        sch.compute_at(stage, home, preserve_unit_loops=True)
    marks = gather_rows(kernel, weights, outer)
    for stage in filter(None, (scores, scorer, queries)):
        sch.compute_at(stage, home, preserve_unit_loops=True)
    for side, packer in packers:
        is_private = by_head and not side.is_constant
        if is_private:
            sch.compute_at(packer, task, preserve_unit_loops=True)
        fill_panels(kernel, packer, side.product.right, side.product.column.var, side.tile.columns, int(is_private))

    multiply_below(kernel, scorer, outer, first.tile, scores)
    multiply_below(kernel, handle, outer, second.tile, result)
    if queries is not None:
        elementwise(kernel, queries, outer)
    for mark, loop in marks:
        mark(loop)
    if threaded:
        run_on_threads(kernel, task)


def _side(kernel: Kernel, handle: BlockRV, tallest: int) -> _Side:
    product = as_product(kernel.block(handle))
    assert product is not None and product.row is not None
    extents = size(product.row.extent), size(product.column.extent)
    best, *others = register_tiles(*extents, kernel.lanes(handle), tile_registers(kernel), tallest)
    return _Side(handle, product, kernel.choose("tile", best, others[:3]), kernel.is_constant(product.right.buffer))


def _pack(kernel: Kernel, side: _Side) -> BlockRV:
    product = side.product
    return pack(kernel, side.handle, product.right, product.column.var, side.tile.columns, product.reduction)


def _chunk_rows(kernel: Kernel, product: Product, height: int) -> int:
    tile_bytes = volume([product.column]) * height * dt.itemsize(product.right.dtype)
    most = kernel.choose("chunk", max(_SCORE_BYTES // tile_bytes, _LEAST_ROWS // height), (2, 4, 8, 16))
    return even_part(-(-size(product.row.extent if product.row else ONE) // height), most) * height


def _leading_loops(kernel: Kernel, epilogue: BlockRV, handle: BlockRV) -> list[LoopRV]:
    """The epilogue's loops over the product's matrices and then its rows, whatever their order in the epilogue."""
    block = kernel.block(epilogue)
    (load,) = (load for load in block_loads(block) if load.buffer in kernel.outputs(handle))
    loop_of = {axis.var: loop for axis, loop in zip(block.axes, kernel.sch.get_loops(epilogue))}
    read = [loop_of.pop(index) for index in load.indices if index in loop_of]  # type: ignore[call-overload]
    return [*loop_of.values(), *read[:-1]]
