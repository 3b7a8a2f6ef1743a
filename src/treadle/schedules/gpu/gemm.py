"""The schedule for matmuls, plain or batched, and for convolutions, ordinary or grouped.

A block of threads copies a step of each operand to shared memory, and each thread adds to its own tile of the result in
registers. The epilogue takes the tile straight from there.
"""

from treadle.errors import ScheduleError
from treadle.ir.gpu_builtins import PREFETCH_SHARED
from treadle.schedules.context import Context
from treadle.schedules.gpu.implicit_gemm import flattening_of, prepare
from treadle.schedules.gpu.tiles import PADDING, choose_tile
from treadle.schedules.steps import unroll_tile
from treadle.schedules.steps.gpu import bind_blocks, fill_together, spatial_and_summed, tile_threads
from treadle.scheduling.handles import BlockRV

_VECTOR = 4
"""A thread's results come in runs of this many, so that a warp reads one unbroken stretch of shared memory."""


def is_matmul(ctx: Context, handle: BlockRV) -> bool:
    """With fewer rows or columns, too little is used twice to be worth a copy."""
    shape = flattening_of(ctx.block(handle))
    return shape is not None and min(shape.sizes[1:]) >= 4


def matmul(ctx: Context, handle: BlockRV) -> None:
    sch, shape = ctx.sch, flattening_of(ctx.block(handle))
    assert shape is not None
    tile = choose_tile(ctx, shape, ctx.outputs(handle)[0].dtype)
    if tile is None:
        raise ScheduleError("the target's limits allow no tile")
    handle, results, copies = prepare(ctx, handle, shape, tile[:3], tile.splits, rows_last=True)
    runs = [min(count, _VECTOR) for count in (tile.height, tile.width)]
    repeats = [tile.height // runs[0], tile.width // runs[1]]
    nest = tile_threads(sch, handle, tile.threads, runs, repeats, tile.step, target=None)
    sch.set_scope(handle, 0, "local")
    for result in results:
        sch.reverse_compute_at(result, nest.threads[-1])
    for copy in copies:
        sch.compute_at(copy, nest.steps[-1])
        fill_together(sch, copy)
        if (rank := len(ctx.outputs(copy)[0].shape)) > 1:
            sch.storage_align(copy, 0, rank - 2, 2 * PADDING, PADDING)
    init = sch.decompose_reduction(handle, nest.steps[0])
    for block in (init, *results):
        unroll_tile(sch, block, len(spatial_and_summed(sch, block)[0]))
    for loop in (*nest.within, *nest.tile):
        sch.unroll(loop)
    bind_blocks(sch, nest.blocks, ctx.target)
    sch.annotate(nest.steps[-1], PREFETCH_SHARED, 1)
