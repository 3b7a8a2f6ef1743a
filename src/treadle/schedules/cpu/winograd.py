"""The schedule for a batch of products between two transforms, as in Winograd's convolution and Strassen's product.

Its stages have the shape (*positions, tile, channel). For a chunk of tiles and one panel of the weights, the products
at every position are made and at once summed into the result, so that they never leave the cache.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle import dtype as dt
from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import simplify
from treadle.arith.division import by_constant
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, Binary, Const, Expr, Select, Var
from treadle.ir.stmt import Block
from treadle.ir.visit import subexpressions, substitute
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.schedules.cpu.blocking import ENOUGH_TASKS, choose_tile, even_part, most_rows
from treadle.schedules.cpu.gemm import multiply_below
from treadle.schedules.steps.gemm import Gemm, gemm_of
from treadle.schedules.steps.outline import split
from treadle.schedules.steps.tiling import Tile
from treadle.schedules.threads import fused, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.notes import Size

_CHANNELS = 128
"""How many channels of a tile go through both halves of a transform at a time."""


def _choices(block: Block) -> list[Expr]:
    """The indices by whose value a block chooses among several sums."""
    store = sole_store(block)
    tests = (x.condition for x in subexpressions(store.value) if isinstance(x, Select)) if store else ()
    return list(dict.fromkeys(x.a for x in tests if isinstance(x, Binary) and x.op == "==" and x.pure))


def _transforms_after(ctx: Context, handle: BlockRV) -> list[BlockRV]:
    """The chain of stages that take sums of a block's results."""
    if (reader := ctx.consumer(handle)) is None:
        return []
    loads = [load for load in block_loads(ctx.block(reader)) if load.buffer in ctx.outputs(handle)]
    if len(loads) < 2 or len({load.indices[-2:] for load in loads}) > 1 or len(loads[0].indices) < 3:
        return []
    return [reader, *_transforms_after(ctx, reader)]


def _transforms_before(ctx: Context, handle: BlockRV) -> list[BlockRV]:
    """Likewise the stages that make a block's operand, the nearest first."""
    producers = (ctx.producer(load.buffer, handle) for load in block_loads(ctx.block(handle)))
    stage = next((each for each in producers if each is not None and _choices(ctx.block(each))), None)
    return [] if stage is None else [stage, *_transforms_before(ctx, stage)]


def is_winograd(ctx: Context, handle: BlockRV) -> bool:
    gemm = gemm_of(ctx.block(handle))
    if gemm is None or not gemm.batch or len(gemm.k) != 1 or gemm.group:
        return False
    is_plain = len(gemm.batch) + 2 == len(gemm.a.indices) == len(ctx.block(handle).axes) - 1
    return is_plain and bool(_transforms_before(ctx, handle) and _transforms_after(ctx, handle))


def winograd(ctx: Context, handle: BlockRV) -> None:
    sch, gemm = ctx.sch, gemm_of(ctx.block(handle))
    assert gemm is not None
    before, (*after, last) = _transforms_before(ctx, handle), _transforms_after(ctx, handle)
    for stage in (*before, *after, last):
        ctx.take(stage)
    tile, chunk, is_private = _plan(ctx, gemm, ctx.lanes(handle))
    threaded = is_worth_threads(ctx, handle)

    tiles, across, serial, chosen = _split_into_tiles(ctx, last, [handle, *after][-1])
    panel, columns = split(sch, across, tile.named[1], "n_panel", "n_inner")
    sch.reorder(*tiles, panel, *serial, *chosen, columns)
    chunks, each_tile = split(sch, fused(ctx, tiles), Size.named("tiles_in_chunk", chunk), "chunk", "tile")
    sch.reorder(panel, each_tile)
    for stage in reversed(after):
        sch.compute_at(stage, each_tile, preserve_unit_loops=True)
    sch.compute_at(handle, panel, preserve_unit_loops=True)
    if is_private:
        sch.compute_at(before[0], chunks, preserve_unit_loops=True)
    own_tiles = _transform_input(ctx, before, outer=int(is_private))
    multiply_below(ctx, handle, tile)

    for stage in after:
        _write_out(ctx, stage, sch.get_loops(stage)[3:])
    for loop in chosen:
        sch.unroll(loop)
    sch.vectorize(columns)
    if threaded:
        run_on_threads(ctx, chunks if is_private else sch.fuse(chunks, panel))
        run_on_threads(ctx, None if is_private else own_tiles)


def _plan(ctx: Context, gemm: Gemm, lanes: int) -> tuple[Tile, int, bool]:
    """The register tile, the tiles in a chunk, and whether each thread transforms the input for its own chunks.

    It does if there are enough chunks to share out. Otherwise all is transformed first, and threads take panels.
    """
    tiles, columns, cache = gemm.rows, size(gemm.n.extent), ctx.target.l2_bytes
    tile = choose_tile(ctx, tiles, columns, lanes, 6)
    is_private = tiles >= 2 * ENOUGH_TASKS * tile.rows and (tiles > columns or columns < 4 * tile.columns)
    is_private = ctx.choose("private", is_private or columns < 2 * tile.columns, (False, True))
    if not is_private and columns < ENOUGH_TASKS * tile.columns and tile.columns > 2 * lanes:
        tile = choose_tile(ctx, tiles, 2 * lanes, lanes, most_rows(gemm))  # for more panels to share out
    position_bytes = volume(gemm.batch) * dt.itemsize(gemm.a.dtype)
    rows, depth = -(-tiles // tile.rows), volume(gemm.k)
    # A weight must meet a few register tiles each time it is fetched, and a chunk's sums should stay in the cache.
    most = max(cache // 2 // (position_bytes * (depth if is_private else tile.columns) * tile.rows), 4)
    if is_private:
        most = min(most, max(rows // ENOUGH_TASKS, 2))
    chunk = ctx.choose("chunk", even_part(rows, most), (even_part(rows, n) for n in (1, 2, 3, 4, 6, 8, 12, 24)))
    return tile, min(chunk * tile.rows, tiles), is_private


def _split_into_tiles(
    ctx: Context, last: BlockRV, source: BlockRV
) -> tuple[list[LoopRV], LoopRV, list[LoopRV], list[LoopRV]]:
    """Splits the last stage's loops by how it reads `source`.

    Returns those that number the tile, the one over the channels, and those within a tile: first the ones that only
    move the reads, and then the ones that choose the sum.
    """
    block = ctx.block(last)
    *positions, number, channel = next(x for x in block_loads(block) if x.buffer in ctx.outputs(source)).indices
    loop_of = {axis.var: loop for axis, loop in zip(block.axes, ctx.sch.get_loops(last))}
    tiles, within = [], {}
    factors = dict(filter(None, (by_constant(part, "//") for part in subexpressions(number))))
    for var in sorted((var for var in loop_of if var in number.vars), key=lambda var: -_reach(number, var, loop_of)):
        loop, factor = loop_of.pop(var), factors.get(var, 1)
        if factor > 1:
            loop, within[var] = ctx.sch.split(loop, [None, factor])
        tiles.append(loop)
    whole, factor = by_constant(channel, "%") or (channel, 1)
    across = loop_of.pop(var := _the_variable(whole, loop_of))
    if factor > 1:
        within[var], across = ctx.sch.split(across, [None, factor])
    units = [loop_of.pop(var) for var, loop in list(loop_of.items()) if ctx.extent(loop) is ONE]
    within |= loop_of
    moving = {var for index in positions for var in index.vars}
    serial, chosen = ([loop for var, loop in within.items() if (var in moving) is moves] for moves in (True, False))
    return [*units, *tiles] or [ctx.sch.add_unit_loop(last)], across, serial, chosen


def _reach(index: Expr, var: Var, axes: Collection[Var]) -> int:
    """How far an index moves with one of its axes, at typical sizes."""
    point = {each: Const(size(each) if each not in axes else 64 * (each is var)) for each in index.vars}
    return size(simplify(substitute(index, point)))


def _the_variable(index: Expr, loops: dict[Var, LoopRV]) -> Var:
    found = [var for var in index.vars if var in loops]
    if len(found) != 1:
        raise ScheduleError(f"the index {index} does not follow one loop")
    return found[0]


def _transform_input(ctx: Context, stages: Sequence[BlockRV], outer: int) -> LoopRV:
    """Takes one tile at a time through all the stages, and returns the loop over tiles."""
    sch = ctx.sch
    *positions, tiles, channels = sch.get_loops(stages[0])[outer:]
    lanes = ctx.lanes(stages[0])
    vectors = even_part(-(-size(ctx.extent(channels)) // lanes), _CHANNELS // lanes)
    groups, channels = sch.split(channels, [None, vectors * lanes])
    sch.reorder(tiles, groups, *positions, channels)
    for stage in stages[1:]:
        sch.compute_at(stage, groups, preserve_unit_loops=True)
    for stage in stages:
        _write_out(ctx, stage, sch.get_loops(stage)[outer + 2 :])
    return tiles


def _write_out(ctx: Context, stage: BlockRV, loops: Sequence[LoopRV]) -> None:
    """Unrolls the loops that choose the sum around one vector of channels, so that the sums share their loads."""
    sch, block = ctx.sch, ctx.block(stage)
    choosing = {var for index in _choices(block) for var in index.vars}
    variables = {var for axis in block.axes if axis.var in choosing for var in axis.value.vars}
    chosen = [loop for loop in loops[:-1] if loop.var in variables]
    vectors, lane = sch.split(loops[-1], [None, ctx.lanes(stage)])
    sch.reorder(*(loop for loop in loops[:-1] if loop not in chosen), vectors, *chosen, lane)
    for loop in chosen:
        sch.unroll(loop)
    sch.vectorize(lane)
