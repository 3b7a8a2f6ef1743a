"""Tiling a GEMM's loops around a microkernel."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from treadle.analysis.structure import sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import Buffer, static
from treadle.schedules.context import input_index, size
from treadle.schedules.steps.gemm import require_gemm
from treadle.schedules.steps.loops import fused
from treadle.schedules.steps.outline import name_result, public_step, split, statement_of
from treadle.schedules.steps.panels import can_pack, fill_panels, pack
from treadle.schedules.steps.registers import accumulate_in_registers, unroll_tile
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.notes import Size
from treadle.scheduling.schedule import BaseSchedule


class Tile(NamedTuple):
    rows: int
    columns: int

    @property
    def named(self) -> tuple[Size, Size]:
        return Size.named("tile_rows", self.rows), Size.named("tile_columns", self.columns)


class Order(StrEnum):
    """What the threads share out."""

    BATCH = auto()  # whole matrices
    ROWS = auto()  # M blocks, each looping over all N panels: for a B that is smaller than A
    PANELS = auto()  # N panels, each looping over all of M


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    order: Order
    chunk: int
    """How many tiles make an M block, which meets every panel; 0 if M is not blocked."""
    piece: int
    """How many of those tiles make a task with one panel; 0 for all of them."""
    blocks: int
    """Into how many blocks K is cut, so that a panel's part stays in the second-level cache."""
    unroll: int


@dataclass(frozen=True)
class Nest:
    """The loops are `outer`, `blocks`, `sweep`, `summed` and `tile`, in that order."""

    outer: list[LoopRV]
    matrix: list[LoopRV]
    block: list[LoopRV]
    panel: list[LoopRV]
    """Those of `outer` that choose a matrix of the batch; its M block too; and all up to the one over panels."""
    blocks: list[LoopRV]
    """Over the blocks of K, if it has any."""
    sweep: list[LoopRV]
    """Over the tiles that use one panel in turn."""
    summed: list[LoopRV]
    tile: list[LoopRV]
    """The microkernel's: some steps along K, its rows and its columns."""

    @property
    def home(self) -> LoopRV:
        """The innermost loop in whose body the sums are complete."""
        return self.outer[-1] if self.blocks else (self.outer + self.sweep)[-1]


@public_step
def multiply(
    sch: BaseSchedule,
    block: BlockLike,
    rows: int,
    columns: int,
    *,
    unroll: int = 4,
    epilogue: BlockRV | None = None,
    pack_b: bool = False,
    tiles_in_task: int = 0,
) -> LoopRV | None:
    """The library's GEMM, for a block whose innermost loops are one for each of its axes, in order.

    Your own loops may be around those. A tile of `rows` by `columns` stays in registers for the whole of K, and the
    `epilogue`, or else a new copy, takes it out. A block with no init, as `blockize` leaves, adds to what C holds.
    With `pack_b`, B is packed beforehand: all of it, or in a nested block the part that the block around it reads.
    With `tiles_in_task`, it returns a loop for threads to share, whose iterations are that many tiles of one panel.
    """
    block = sch.get_block(block) if isinstance(block, str) else block
    gemm, found = require_gemm(sch, block), statement_of(sch, block)
    outer, has_init = len(sch.get_loops(block)) - len(found.axes), bool(found.init)
    if not all(isinstance(each, int) and each > 0 for each in (rows, columns, unroll, tiles_in_task or 1)):
        raise ScheduleError(f"cannot multiply: its sizes are whole numbers, not {rows, columns, unroll, tiles_in_task}")
    reads = [load for load in gemm.b_reads if load is gemm.b or can_pack(load, gemm.n.var)] if pack_b else []
    batched, is_known = not tiles_in_task, not any(axis.extent.vars for axis in found.axes)
    piece = tiles_in_task if is_known and tiles_in_task * rows < gemm.rows else 0
    packers = [pack(sch, block, _index_of(sch, block, load.buffer), columns, batched=batched) for load in reads]
    nest = tile_gemm(sch, block, Blocking(Tile(rows, columns), Order.PANELS, 0, piece, 1, unroll))
    result = epilogue or (sch.cache_write(block, 0, "local") if has_init else None)
    if result is not None:
        sch.reverse_compute_at(result, nest.home)
        unroll_tile(sch, result, len(sch.get_loops(result)) - outer - len(nest.outer + nest.sweep))
    if has_init:
        accumulate_in_registers(sch, block, nest.summed[0], nest.tile)
    else:  # lowering keeps each whole tile of C in registers while K runs
        unroll_tile(sch, block, len(nest.tile))
    for packer in packers:
        fill_panels(sch, packer, parallel=True)
    if packers and (is_known or batched) and (store := sole_store(statement_of(sch, packers[0]))):
        index = _index_of(sch, block, store.buffer)
        sch.prefetch(block, index, ((batched and nest.matrix) or nest.panel)[-1], at=nest.summed[-1], offset=1)
    return fused(sch, nest.outer) if tiles_in_task else None


def _index_of(sch: BaseSchedule, block: BlockRV, buffer: Buffer) -> int:
    return input_index(statement_of(sch, block), buffer)


def tile_gemm(sch: BaseSchedule, block: BlockRV, plan: Blocking, depth: int = 1) -> Nest:
    """With a `depth`, a loop over that many steps along K goes inside the tile, for a dot instruction to replace."""
    gemm, axes, every = require_gemm(sch, block), statement_of(sch, block).axes, sch.get_loops(block)
    loop_of, (tile_rows, tile_columns) = dict(zip(axes, every[-len(axes) :])), plan.tile.named
    if len(every) < len(axes):
        raise ScheduleError("cannot tile the GEMM: it needs a loop for each axis, as preserve_unit_loops=True leaves")
    name_result(sch, *["outer"] * (len(every) - len(axes)), *map(gemm.role_of, axes))
    batch, images, summed = ([loop_of[axis] for axis in some] for some in (gemm.batch, gemm.images, gemm.k))
    *groups, n = split(sch, loop_of[gemm.n], gemm.group, "group", "n") if gemm.group else [loop_of[gemm.n]]
    n_panel, n_inner = split(sch, n, tile_columns, "n_panel", "n_inner")
    tiles, m_inner = [], []
    if gemm.m is not None:
        tiles, m_inner = ([loop] for loop in split(sch, loop_of[gemm.m], tile_rows, "m_tile", "m_inner"))
    m_block, tiles = _split_tiles(sch, tiles, Size.named("tiles_in_block", plan.chunk), "m_block")
    m_piece, tiles = _split_tiles(sch, tiles, Size.named("tiles_in_task", plan.piece), "m_piece")
    if plan.order is not Order.PANELS:
        rows, pieces, sweep = images + m_block, m_piece, tiles
    elif plan.piece or plan.blocks > 1:
        rows, pieces, sweep = m_block, images + m_piece, tiles
    else:
        rows, pieces, sweep = m_block, [], images + tiles
    panel = [*batch, *rows, *groups, n_panel]
    summed[-1], *word = split(sch, summed[-1], depth, "k", "k_word") if depth > 1 else summed[-1:]
    blocks = _split_into_blocks(sch, summed, plan.blocks)
    tile = [*_split_off_steps(sch, summed, plan.unroll), *m_inner, n_inner]
    sch.reorder(*panel, *pieces, *blocks, *sweep, *summed, *tile, *word)
    return Nest(panel + pieces, batch, batch + rows, panel, blocks, sweep, summed, tile)


def _split_tiles(sch: BaseSchedule, tiles: list[LoopRV], count: Size, name: str) -> tuple[list[LoopRV], list[LoopRV]]:
    """A loop over runs of `count` tiles, and one through a run. Either may be missing."""
    if not (tiles and count):
        return [], tiles
    if count == 1:
        return tiles, []
    outer, inner = split(sch, tiles[0], count, name, "m_tile")
    return [outer], [inner]


def _split_into_blocks(sch: BaseSchedule, summed: list[LoopRV], count: int) -> list[LoopRV]:
    """Takes a loop over about `count` equal blocks off the outermost reduce loop, which stays in `summed`."""
    extents = enumerate(size(sch.get(loop).extent) for loop in summed)
    position, extent = next(((n, extent) for n, extent in extents if extent > 1), (0, 1))
    count = next((n for n in range(min(count, extent), 2 * count + 1) if extent % n == 0), count)
    if count == 1:
        return []
    length = Size.named("block_depth", -(-extent // count))
    blocks, summed[position] = split(sch, summed[position], length, "k_block", "k_in_block")
    return [blocks]


def _split_off_steps(sch: BaseSchedule, summed: list[LoopRV], most: int) -> list[LoopRV]:
    """Takes a loop to unroll off the innermost reduce loop."""
    extent = static(sch.get(summed[-1]).extent)
    if extent is not None and extent <= 3 and len(summed) > 1:
        return [summed.pop()]
    steps = most if extent is None else math.gcd(extent or 1, most)
    if steps == 1:
        return []
    summed[-1], inner = split(sch, summed[-1], Size.named("unroll", steps), "k_outer", "k_inner")
    return [inner]
