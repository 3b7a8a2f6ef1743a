"""The schedule for float16 matmuls and convolutions on NVIDIA's tensor cores, which sum in float32.

Each of four warps holds a quarter of the block's tile in fragments. The results go through shared memory to the
epilogue, since no thread knows which elements of a fragment it has.
"""

import re
from dataclasses import replace

from treadle.analysis.structure import accumulation, contraction
from treadle.ir.expr import Cast, Load
from treadle.ir.gpu_builtins import FRAGMENT_SIDE as SIDE
from treadle.ir.gpu_builtins import PREFETCH_SHARED
from treadle.ir.stmt import Block
from treadle.schedules.context import Context, block_loads
from treadle.schedules.gpu.hardware import gpu_of
from treadle.schedules.gpu.implicit_gemm import Flattening, flattening_of, prepare
from treadle.schedules.steps.gpu import bind_blocks, fill_together
from treadle.scheduling.handles import BlockRV

_TILES = ((128, 64), (64, 64), (32, 64), (32, 32))
_STEP = 32
_WARPS = 2
"""Along each side of the tile."""
_PADDING = 8
"""Added to the rows of a shared operand, so that the rows of a fragment begin in different banks."""


def fits_tensor_cores(ctx: Context, handle: BlockRV) -> bool:
    gpu, block = gpu_of(ctx), ctx.block(handle)
    if gpu.kind != "cuda" or int(re.sub(r"\D", "", gpu.arch or "0")) < 70 or gpu.warp_size != 32:
        return False
    found, shape = contraction(block), flattening_of(block)
    if found is None or shape is None or shape.dtypes != ("float16", "float16") or not _tiles(ctx):
        return False
    sides = found.left, found.right
    is_widened = all(isinstance(x, Cast) and x.dtype == "float32" and isinstance(x.value, Load) for x in sides)
    return is_widened and min(shape.sizes[1:]) >= SIDE // 2


def tensor_cores(ctx: Context, handle: BlockRV) -> None:
    sch, shape = ctx.sch, _with_rows_first(ctx.block(handle))
    height, width, splits = _choose_tile(ctx, shape)
    handle, results, copies = prepare(ctx, handle, shape, (height, width, _STEP), splits, rows_last=False)
    sch.set_scope(handle, 0, "shared")
    store = sch.cache_write(handle, 0, "wmma.accumulator")
    row_axis = ctx.block(handle).axes[-3].var
    roles = {load.buffer: "a" if row_axis in load.vars else "b" for load in block_loads(ctx.block(handle))}

    *batch, rows, columns, depth = sch.get_loops(handle)
    i_block, i_warp, i_fragment, i = sch.split(rows, [None, _WARPS, height // _WARPS // SIDE, SIDE])
    j_block, j_warp, j_fragment, j = sch.split(columns, [None, _WARPS, width // _WARPS // SIDE, SIDE])
    steps, k_fragment, k = sch.split(depth, [None, _STEP // SIDE, SIDE])
    sch.reorder(i_block, j_block, i_warp, j_warp, steps, k_fragment, i_fragment, j_fragment, i, j, k)
    sch.bind(i_warp, "threadIdx.z")
    sch.bind(j_warp, "threadIdx.y")
    sch.reverse_compute_at(store, j_warp)
    for result in results:
        sch.reverse_compute_at(result, j_block)
    threads = {"threadIdx.z": _WARPS, "threadIdx.y": _WARPS, "threadIdx.x": 32}
    for result in results:
        fill_together(sch, result, threads=threads)
    loads = {}
    for copy in copies:
        (shared,) = ctx.outputs(copy)
        role = roles[shared]
        loads[role] = sch.cache_read(handle, ctx.read_index(handle, shared), f"wmma.matrix_{role}", [handle])
        sch.compute_at(loads[role], k_fragment)
        sch.compute_at(copy, steps)
        fill_together(sch, copy, threads=threads)
        sch.storage_align(copy, 0, len(shared.shape) - 2, 2 * _PADDING, _PADDING)
    init = sch.decompose_reduction(handle, steps)
    bind_blocks(sch, [*batch, i_block, j_block], ctx.target)

    for loop in (k_fragment, i_fragment, j_fragment):
        sch.unroll(loop)
    for role, load in loads.items():
        _tensorize_copy(ctx, load, f"wmma_load_16x16x16_f16_{role}_shared")
    _tensorize_copy(ctx, store, "wmma_store_16x16x16_f32_shared")
    sch.tensorize(sch.get_loops(init)[-2], "wmma_fill_16x16x16_f32")
    sch.tensorize(i, "wmma_sync_16x16x16_f16f16f32")
    sch.annotate(steps, PREFETCH_SHARED, 1)


def _with_rows_first(block: Block) -> Flattening:
    """The intrinsic's first factor has the rows. The result is rearranged in shared memory, so either way will do."""
    shape, fold = flattening_of(block), accumulation(block)
    assert shape is not None and fold is not None
    first, second = fold.term.operands
    row, column = (block.axes[digits[-1].position].var for digits in (shape.rows, shape.columns))
    return (
        shape if row in first.vars and column in second.vars else replace(shape, rows=shape.columns, columns=shape.rows)
    )


def _tensorize_copy(ctx: Context, copy: BlockRV, intrinsic: str) -> None:
    sch = ctx.sch
    row, column, i, _ = sch.tile(sch.get_loops(copy)[-2:], [SIDE, SIDE])
    sch.unroll(row)
    sch.unroll(column)
    sch.tensorize(i, intrinsic)


def _tiles(ctx: Context) -> list[tuple[int, int]]:
    """Those that the target's limits allow, the largest first."""
    gpu = gpu_of(ctx)

    def shared_bytes(height: int, width: int) -> int:
        return 4 * height * width + 2 * (height * (_STEP + _PADDING) + _STEP * (width + _PADDING))

    has_threads = gpu.max_threads_per_block >= _WARPS * _WARPS * 32
    return [tile for tile in _TILES if has_threads and shared_bytes(*tile) <= gpu.max_shared_bytes]


def _choose_tile(ctx: Context, shape: Flattening) -> tuple[int, int, int]:
    """The largest that gives each multiprocessor a block. If none does, a long sum is cut into parts."""
    batch, rows, columns, _ = shape.sizes
    blocks = {tile: batch * -(-rows // tile[0]) * -(-columns // tile[1]) for tile in _tiles(ctx)}
    fitting = (
        tile
        for tile in blocks
        if blocks[tile] >= gpu_of(ctx).costs.multiprocessors and tile[0] < 2 * rows and tile[1] < 2 * columns
    )
    tile = ctx.choose("tile", next(fitting, list(blocks)[-1]), blocks)
    depth = shape.known_depth or 0
    parts = [n for n in (2, 3, 4, 8, 16) if depth % (n * _STEP) == 0 and depth >= n * 8 * _STEP]
    usual = max((n for n in parts if n * blocks[tile] <= 2 * gpu_of(ctx).costs.multiprocessors), default=1)
    return (*tile, ctx.choose("splits", usual, [1, *parts]))
