"""The schedule for matrix products, plain or batched, and for convolutions, ordinary or grouped.

A tile of the result stays in registers while a packed panel of the right operand streams past it. The epilogue takes
the tile straight from the registers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from treadle.analysis.structure import sole_store
from treadle.ir.expr import ZERO, Expr, Load, static
from treadle.ir.visit import same, substitute
from treadle.schedules.context import Context, block_loads, read_at, size, stride, volume
from treadle.schedules.cpu.blocking import Blocking, Order, Tile, plan_blocking, plan_unrolling
from treadle.schedules.cpu.dots import dot_for, fill_words
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.product import Product, as_product
from treadle.schedules.steps.inlining import is_free
from treadle.schedules.steps.packing import can_pack, fill_panels, pack
from treadle.schedules.steps.tiles import epilogue_of, fused, is_worth_threads, run_on_threads, unroll_tile
from treadle.scheduling.trace import BlockRV, LoopRV


def is_matmul(ctx: Context, handle: BlockRV) -> bool:
    """A vector by the rows of a matrix that changes is left to be dot products: packing would cost as much again."""
    product = as_product(ctx.block(handle))
    if product is None:
        return False
    along_rows = stride(product.right, product.reduction[-1].var) == 1
    return product.rows > 1 or not along_rows or ctx.is_constant(product.right.buffer)


def matmul(ctx: Context, handle: BlockRV) -> None:
    sch = ctx.sch
    dot = dot_for(ctx, handle, _product(ctx, handle))
    depth = dot.depth if dot else 1
    staged = stage_left(ctx, handle, depth)
    epilogue = epilogue_of(ctx, handle)
    _flatten_rows(ctx, handle, epilogue)
    product = _product(ctx, handle)
    plan = plan_blocking(ctx, product, ctx.lanes(handle))
    if dot and dot.name == "vpmaddwd":  # LLVM would add up the unrolled steps first, in registers that are not there
        plan = replace(plan, unroll=1)
    threaded, constant = is_worth_threads(ctx, handle), ctx.is_constant(product.right.buffer)
    packer = _pack_right(ctx, handle, product, plan, constant, depth)

    nest = _tile(ctx, handle, product, plan, depth=depth)
    sch.reverse_compute_at(epilogue, nest.home)
    same_panel = size(*map(ctx.extent, nest.rows)) if plan.order is Order.PANELS and not nest.blocks else 1
    # A thread stages for itself what only its task reads, and so finds that in its own cache.
    stages_left = staged is not None and plan.order is not Order.PANELS
    owns_panel = plan.order is Order.PANELS and size(*map(ctx.extent, nest.rows)) == 1
    packs_right = not constant and (plan.order is Order.BATCH or owns_panel)
    shared = len(nest.batch + nest.rows) if stages_left and plan.order is Order.ROWS else len(nest.outer)
    count = len(nest.batch) if plan.order is Order.BATCH else shared
    task = fused(ctx, nest.outer[:count])
    around = [task, *nest.outer[count:]]
    if staged is not None and stages_left:
        sch.compute_at(staged, task)
    if packer is not None and packs_right:
        sch.compute_at(packer, task, preserve_unit_loops=True)
    init = sch.decompose_reduction(handle, (nest.blocks + nest.summed)[0])

    if staged is not None:
        (fill_words if dot else elementwise)(ctx, staged, int(stages_left))
    if packer is not None:
        fill_panels(ctx, packer, product.right, product.column.var, plan.tile.columns, int(packs_right), depth)
    tile_loops = 1 + (product.row is not None)
    unroll_tile(ctx, init, tile_loops)
    unroll_tile(ctx, epilogue, 1 if nest.blocks else len(sch.get_loops(epilogue)) - len(around + nest.sweep))
    if dot:
        handle = sch.blockize(sch.get_loops(handle)[-1])
        sch.tensorize(handle, dot.name)
    unroll_tile(ctx, handle, nest.unrolled + tile_loops)
    if threaded:
        run_on_threads(ctx, task)
    if packer is not None and constant and plan.prefetch:
        index = ctx.read_index(handle, ctx.outputs(packer)[0])
        sch.prefetch(handle, index, (around + nest.blocks)[-1], at=nest.summed[-1], offset=same_panel)


def multiply_below(ctx: Context, handle: BlockRV, outer: int, tile: Tile, epilogue: BlockRV | None = None) -> None:
    """Schedules the part of a product that is below `outer` loops of another block. It has a loop for each axis.

    The `epilogue`, or else a new copy, takes each tile out of the registers.
    """
    sch, product = ctx.sch, _product(ctx, handle)
    plan = Blocking(tile, Order.PANELS, 0, 1, plan_unrolling(ctx), prefetch=True)
    packer = None
    if product.right.buffer in ctx.constants and can_pack(product.right, product.column.var):
        inside = (*product.batch, *product.reduction)
        packer = pack(ctx, handle, product.right, product.column.var, tile.columns, inside)
    nest = _tile(ctx, handle, product, plan, outer)
    result = epilogue or sch.cache_write(handle, 0, "local")
    sch.reverse_compute_at(result, nest.home)
    init = sch.decompose_reduction(handle, nest.summed[0])
    tile_loops = 1 + (product.row is not None)
    unroll_tile(ctx, init, tile_loops)
    unroll_tile(ctx, result, len(sch.get_loops(result)) - outer - len(nest.outer + nest.sweep))
    unroll_tile(ctx, handle, nest.unrolled + tile_loops)
    if packer is not None:
        fill_panels(ctx, packer, product.right, product.column.var, tile.columns)
        index = ctx.read_index(handle, ctx.outputs(packer)[0])
        sch.prefetch(handle, index, nest.batch[-1], at=nest.summed[-1], offset=1)


@dataclass(frozen=True)
class _Nest:
    """The loops are `outer`, `blocks`, `sweep`, `summed`, some `unrolled` steps of the sum, and the tile."""

    outer: list[LoopRV]
    batch: list[LoopRV]
    rows: list[LoopRV]
    """Those of `outer` that choose matrices, and those that choose rows."""
    blocks: list[LoopRV]
    """Over the blocks of a long sum, if it has any."""
    sweep: list[LoopRV]
    """Over the tiles that use one panel in turn."""
    summed: list[LoopRV]
    unrolled: int

    @property
    def home(self) -> LoopRV:
        """The innermost loop in whose body the sums are complete."""
        return self.outer[-1] if self.blocks else (self.outer + self.sweep)[-1]


def _tile(ctx: Context, handle: BlockRV, product: Product, plan: Blocking, above: int = 0, depth: int = 1) -> _Nest:
    """With a `depth`, a loop over that many steps of the sum goes inside the tile."""
    sch = ctx.sch
    loop_of = dict(zip(ctx.block(handle).axes, sch.get_loops(handle)[above:]))
    batch, images, summed = ([loop_of[a] for a in axes] for axes in (product.batch, product.images, product.reduction))
    across = loop_of[product.column]
    *groups, across = sch.split(across, [None, product.group]) if product.group else [across]
    panel, tile_columns = sch.split(across, [None, plan.tile.columns])
    tiles, tile_rows, chunks = [], [], []
    if product.row is not None:
        tiles, tile_rows = ([loop] for loop in sch.split(loop_of[product.row], [None, plan.tile.rows]))
        if plan.chunk:
            chunks, tiles = ([loop] for loop in sch.split(tiles[0], [None, plan.chunk]))
    if plan.order is Order.PANELS and not plan.chunk and plan.blocks == 1:
        rows, sweep = [], images + tiles
    else:
        rows, sweep = images + chunks, tiles
    outer = [*batch, *groups, panel, *rows] if plan.order is Order.PANELS else [*batch, *rows, *groups, panel]
    summed[-1], *word = sch.split(summed[-1], [None, depth]) if depth > 1 else summed[-1:]
    blocks = _split_into_blocks(ctx, summed, plan.blocks)
    unrolled = _split_off_steps(ctx, summed, plan.unroll)
    sch.reorder(*outer, *blocks, *sweep, *summed, *unrolled, *tile_rows, tile_columns, *word)
    return _Nest(outer, batch, rows, blocks, sweep, summed, len(unrolled))


def _split_into_blocks(ctx: Context, summed: list[LoopRV], count: int) -> list[LoopRV]:
    """Takes a loop over about `count` equal blocks off the outermost reduce loop, which stays in `summed`."""
    position, extent = next(((n, e) for n, loop in enumerate(summed) if (e := size(ctx.extent(loop))) > 1), (0, 1))
    count = next((n for n in range(min(count, extent), 2 * count + 1) if extent % n == 0), count)
    if count == 1:
        return []
    blocks, summed[position] = ctx.sch.split(summed[position], [None, -(-extent // count)])
    return [blocks]


def _split_off_steps(ctx: Context, summed: list[LoopRV], most: int) -> list[LoopRV]:
    """Takes a loop to unroll off the innermost reduce loop."""
    extent = static(ctx.extent(summed[-1]))
    if extent is not None and extent <= 3 and len(summed) > 1:
        return [summed.pop()]
    steps = most if extent is None else math.gcd(extent or 1, most)
    if steps == 1:
        return []
    summed[-1], inner = ctx.sch.split(summed[-1], [None, steps])
    return [inner]


def _product(ctx: Context, handle: BlockRV) -> Product:
    product = as_product(ctx.block(handle))
    assert product is not None
    return product


def _pack_right(
    ctx: Context, handle: BlockRV, product: Product, plan: Blocking, constant: bool, depth: int
) -> BlockRV | None:
    """A copy costs a pass over the operand, so one made in every call must be read often, or be needed."""
    column = product.column.var
    pays = constant or depth > 1 or product.rows > plan.tile.rows or stride(product.right, column) != 1
    if pays and can_pack(product.right, column):
        return pack(ctx, handle, product.right, column, plan.tile.columns, product.reduction, product.group, depth)
    return None


def stage_left(ctx: Context, handle: BlockRV, depth: int = 1) -> BlockRV | None:
    """The left operand is read `depth` elements at a time: with 1, any layout will do. Returns a stage to be kept."""
    product = _product(ctx, handle)
    producer = ctx.producer(product.left.buffer, handle)
    if producer is None or product.left.buffer is product.right.buffer:
        return None
    ctx.take(producer)
    stage = ctx.block(producer)
    if depth > 1:
        return producer
    if is_free(stage):
        source = substitute(block_loads(stage)[0], {a.var: i for a, i in zip(stage.axes, product.left.indices)})
        if isinstance(source, Load) and all(stride(source, axis.var) is not None for axis in product.reduction):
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


def _flatten_rows(ctx: Context, handle: BlockRV, epilogue: BlockRV) -> None:
    """Numbers an image's pixels as one axis, so that a tile may run over the end of a row of them."""
    block, reader, product = ctx.block(handle), ctx.block(epilogue), _product(ctx, handle)
    store = sole_store(block)
    assert store is not None
    start = end = len(store.indices) - 1
    while start and block.axes[start - 1] in (product.row, *product.images) and static(block.axes[start - 1].extent):
        start -= 1
        if volume(block.axes[start:end]) >= 1024 and end - start > 1:
            break
    sizes = [size(axis.extent) for axis in block.axes[start:end]]
    if sum(extent > 1 for extent in sizes) < 2 or not same(store.indices, [a.var for a in block.axes[: end + 1]]):
        return
    (read,) = (load for load in block_loads(reader) if load.buffer is store.buffer)

    def flat(*old: Expr) -> list[Expr]:
        pixel = sum((old[start + n] * math.prod(sizes[n + 1 :]) for n in range(len(sizes)) if sizes[n] > 1), ZERO)
        return [*old[:start], pixel, *old[end:]]

    ctx.sch.transform_layout(handle, ("write", 0), flat)
    ctx.sch.transform_block_layout(handle, flat)
    ctx.sch.transform_block_layout(epilogue, lambda *old: flat(*read_at(reader, read, old)))
