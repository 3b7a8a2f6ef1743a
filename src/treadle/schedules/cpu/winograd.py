"""The rule for a batch of GEMMs between two transforms, as in Winograd's convolution.

Its stages have the shape (*positions, tile, channel).
"""

from dataclasses import dataclass

from treadle import dtype as dt
from treadle.analysis.typical import is_guess
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.schedules.cpu.blocking import choose_tile
from treadle.schedules.cpu.gemm import multiply_in_place
from treadle.schedules.steps import compute_all_at, tile_image, transform_tiles, unroll_cases
from treadle.schedules.steps.gemm import Gemm, gemm_of, require_gemm
from treadle.schedules.steps.loops import fused
from treadle.schedules.steps.outline import section, split
from treadle.schedules.steps.tiling import Tile
from treadle.schedules.steps.transforms import choosing_indices
from treadle.schedules.threads import busy_share, coarse_part, even_part, fine_part, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.notes import Size

_CHANNELS = 128
"""How many channels of a tile go through both halves of a transform at a time."""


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
    stage = next((each for each in producers if each is not None and choosing_indices(ctx.block(each))), None)
    return [] if stage is None else [stage, *_transforms_before(ctx, stage)]


def is_winograd(ctx: Context, handle: BlockRV) -> bool:
    gemm = gemm_of(ctx.block(handle))
    if gemm is None or not gemm.batch or len(gemm.k) != 1 or gemm.group:
        return False
    is_plain = len(gemm.batch) + 2 == len(gemm.a.indices) == len(ctx.block(handle).axes) - 1
    return is_plain and bool(_transforms_before(ctx, handle) and _transforms_after(ctx, handle))


def winograd(ctx: Context, handle: BlockRV) -> None:
    before, after = _transforms_before(ctx, handle)[::-1], _transforms_after(ctx, handle)
    for stage in (*before, *after):
        ctx.take(stage)
    plan = _plan(ctx, require_gemm(ctx.sch, handle), ctx.lanes(handle))
    (_in_phases if plan.tasks == "positions" else _in_chunks)(ctx, before, handle, after, plan)


@dataclass(frozen=True)
class _Plan:
    tasks: str
    lanes: int
    channels: int
    tile: Tile
    chunk: int
    """In the image's tiles; or where tasks are positions, in register tiles."""

    @property
    def widths(self) -> tuple[Size, Size]:
        return Size.named("channels", self.channels), Size.named("lanes", self.lanes)


def _in_chunks(ctx: Context, before: list[BlockRV], handle: BlockRV, after: list[BlockRV], plan: _Plan) -> None:
    """For a chunk of tiles and one panel, the sums at every position are transformed back while in the cache."""
    sch, threaded, is_private = ctx.sch, is_worth_threads(ctx, handle), plan.tasks == "chunks"
    with section(sch, "Make a chunk of the image's tiles, one panel of channels at a time."):
        tiles, panel = tile_image(sch, after[-1], [handle, *after][-2], plan.tile.named[1])
        chunks, tile = split(sch, tiles, Size.named("tiles_in_chunk", plan.chunk), "chunk", "tile")
        sch.reorder(panel, tile)
        compute_all_at(sch, after[:-1], tile)
        compute_all_at(sch, [handle], panel)
        compute_all_at(sch, before[-1:] if is_private else [], chunks)
    with section(sch, "Transform, multiply at each position, and transform back."):
        inputs = transform_tiles(sch, before, *plan.widths, outer=int(is_private))
        multiply_in_place(ctx, handle, plan.tile)
        for stage in after[:-1]:
            unroll_cases(sch, stage, plan.widths[1], outer=3)
        for task in ([chunks] if is_private else [inputs, fused(sch, [chunks, panel])]) if threaded else []:
            run_on_threads(ctx, task)


def _in_phases(ctx: Context, before: list[BlockRV], handle: BlockRV, after: list[BlockRV], plan: _Plan) -> None:
    """For few tiles, which would make few tasks: each of the three phases is finished before the next."""
    sch, threaded = ctx.sch, is_worth_threads(ctx, handle)
    with section(sch, "Transform the input, and multiply at each position."):
        inputs = transform_tiles(sch, before, *plan.widths)
        panels = multiply_in_place(ctx, handle, plan.tile, tiles_in_task=Size.named("tiles_in_task", plan.chunk))
    with section(sch, "Transform the sums back into the image."):
        tiles, panel = tile_image(sch, after[-1], [handle, *after][-2], Size.named("width", 2 * plan.lanes))
        compute_all_at(sch, after[:-1], panel)
        for stage in after[:-1]:
            unroll_cases(sch, stage, plan.widths[1], outer=2)
        for task in [inputs, panels, fused(sch, [tiles, panel])] if threaded else []:
            run_on_threads(ctx, task)


def _plan(ctx: Context, gemm: Gemm, lanes: int) -> _Plan:
    """A task is a chunk of tiles, with its own part of the input; or a chunk and a panel; or a position's GEMM."""
    tiles, columns, depth = gemm.rows, size(gemm.n.extent), volume(gemm.k)
    channels = lanes * even_part(-(-depth // lanes), _CHANNELS // lanes)
    tile = choose_tile(ctx, tiles, columns, lanes, 6, volume(gemm.batch))
    rows, panels = -(-tiles // tile.rows), -(-columns // tile.columns)
    row_bytes = volume(gemm.batch) * dt.itemsize(gemm.a.dtype) * tile.rows

    def most_rows(width: int) -> int:
        """A weight must meet a few register tiles each time it is fetched, and a chunk should stay in the cache."""
        return even_part(rows, max(ctx.target.l2_bytes // 2 // (row_bytes * width), 4))

    is_unknown = gemm.m is not None and is_guess(gemm.m.extent)
    by_panels = is_unknown or busy_share(ctx, panels, rows, most_rows(tile.columns)) >= 1
    usual = "chunks" if tiles > columns else "panels" if by_panels else "positions"
    match tasks := ctx.choose("tasks", usual, ("chunks", "panels", "positions")):
        case "positions":
            return _Plan(tasks, lanes, channels, tile, fine_part(ctx, volume(gemm.batch) * panels, rows))
        case "panels":
            chunk = most_rows(tile.columns)
        case _:
            chunk = min(most_rows(depth), 4) if is_unknown else coarse_part(ctx, 1, rows, most_rows(depth))
    chunk = ctx.choose("chunk", chunk, (even_part(rows, n) for n in (1, 2, 3, 4, 6, 8, 12, 24)))
    return _Plan(tasks, lanes, channels, tile, min(chunk * tile.rows, tiles))
