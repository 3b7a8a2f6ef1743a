"""The schedules for a reduction by itself: depthwise convolution, pools, and sums over any axes."""

from treadle.analysis.structure import accumulation, sole_store
from treadle.ir.expr import static
from treadle.ir.stmt import Axis, AxisKind
from treadle.schedules.context import Context, block_loads, moving_axes, size, volume
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.gpu.elementwise import elementwise
from treadle.schedules.gpu.hardware import (
    gpu_of,
    symbolic_length,
    threads_for,
    threads_to_spread,
)
from treadle.schedules.inlining import inline_rearrangement
from treadle.schedules.steps import unroll_tile
from treadle.schedules.steps.coalescing import first_step, has_whole_vectors, main_load, sums_along_memory
from treadle.schedules.steps.gpu import bind_threads, spatial_and_summed, sum_across_threads
from treadle.schedules.steps.loops import fused
from treadle.scheduling.handles import BlockRV

_UNROLLED_TERMS = 32
_TERMS_FOR_A_BLOCK = 8192
_SECTOR = 8
"""This many neighbouring floats make the smallest read of memory."""


def is_reduction(ctx: Context, handle: BlockRV) -> bool:
    return bool(ctx.block(handle).init) and sole_store(ctx.block(handle)) is not None


def reduction(ctx: Context, handle: BlockRV) -> None:
    for load in block_loads(ctx.block(handle)):
        if producer := ctx.producer(load.buffer, handle):
            inline_rearrangement(ctx, producer)
    block = ctx.block(handle)
    results, terms = (volume(block.axes_of(kind)) for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    blocks = results if sums_along_memory(block) else -(-results // _SECTOR)
    if accumulation(block) and 0 < blocks < gpu_of(ctx).costs.multiprocessors and terms >= 2 * _TERMS_FOR_A_BLOCK:
        parts = min(4 * gpu_of(ctx).costs.multiprocessors // blocks, terms // _TERMS_FOR_A_BLOCK * 2)
        partial = _split_sum(ctx, handle, 1 << (terms // parts - 1).bit_length())
        finish_sum(ctx, partial, epilogue_of(ctx, partial))
    finish_sum(ctx, handle, epilogue_of(ctx, handle))


def finish_sum(ctx: Context, handle: BlockRV, epilogue: BlockRV) -> None:
    """Sums in registers, which `epilogue` empties. Threads share each sum if it is long and the results are few."""
    block = ctx.block(handle)
    results, terms = (volume(block.axes_of(kind)) for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    is_along = sums_along_memory(block)
    if any(axis.extent.vars for axis in block.axes_of(AxisKind.REDUCE)):
        terms = max(terms, symbolic_length(ctx, results))
    is_shared = terms >= 64 and (is_along or results < gpu_of(ctx).costs.busy_threads // 2)
    ctx.sch.set_scope(handle, 0, "local")
    if accumulation(block) and ctx.choose("share_sum", is_shared, [False, True] if terms >= 16 else []):
        _share_each_sum(ctx, handle, epilogue, 1 if is_along else _columns(ctx, results), terms)
    else:
        _give_each_thread_sums(ctx, handle, epilogue)


def _split_sum(ctx: Context, handle: BlockRV, chunk: int) -> BlockRV:
    """Returns the block that sums each chunk of the terms, in a launch of its own."""
    sch, (spatial, summed) = ctx.sch, spatial_and_summed(ctx.sch, handle)
    parts, within = sch.split(fused(ctx.sch, summed), [None, chunk])
    sch.reorder(parts, *spatial, within)
    return sch.rfactor(parts, 0)


def _columns(ctx: Context, results: int) -> int:
    """How many neighbouring results a block takes."""
    return min(32 if results >= 32 * gpu_of(ctx).costs.multiprocessors else _SECTOR, threads_for(ctx, 32))


def _share_each_sum(ctx: Context, handle: BlockRV, epilogue: BlockRV, columns: int, terms: int) -> None:
    sch = ctx.sch
    spatial, summed = spatial_and_summed(sch, handle)
    spatial = spatial or [sch.add_unit_loop(summed[0])]
    sch.reorder(*spatial, *summed)
    threads = threads_for(ctx, columns * terms // 4, 512 if columns > 1 else 256) // columns
    sum_across_threads(sch, handle, threads, "threadIdx.y")
    sch.reverse_compute_at(epilogue, spatial[-1])
    bind_threads(sch, spatial, columns)


def _give_each_thread_sums(ctx: Context, handle: BlockRV, epilogue: BlockRV) -> None:
    """If there are results to spare, a thread takes a vector of channels, for a few pixels whose windows overlap."""
    sch, block = ctx.sch, ctx.block(handle)
    sizes = _thread_tile(ctx, handle)
    spatial, summed = spatial_and_summed(sch, handle)
    tile, count = [], volume(block.axes_of(AxisKind.SPATIAL))
    for axis, factor in sizes.items():
        position = next(n for n, loop in enumerate(spatial) if loop.var is axis.value)
        spatial[position], inner = sch.split(spatial[position], [None, factor])
        tile.append(inner)
        count //= factor
    spatial = spatial or [sch.add_unit_loop(summed[0])]
    sch.reorder(*spatial, *summed, *tile)
    if tile:
        _pack_weights(ctx, handle, list(sizes)[-1])
    sch.reverse_compute_at(epilogue, spatial[-1])
    init = sch.decompose_reduction(handle, summed[0])
    bind_threads(sch, spatial, threads_to_spread(ctx, count))
    for each in (init, epilogue, handle) if tile else ():
        unroll_tile(sch, each, len(tile))
    terms = 1
    for loop in reversed(summed):
        terms *= static(ctx.extent(loop)) or 2 * _UNROLLED_TERMS
        if terms <= _UNROLLED_TERMS:
            sch.unroll(loop)


def _thread_tile(ctx: Context, handle: BlockRV) -> dict[Axis, int]:
    block, sizes = ctx.block(handle), {}
    load, moving = main_load(block), moving_axes(block, AxisKind.SPATIAL)
    taps = {axis.var for axis in moving_axes(block, AxisKind.REDUCE)}
    if load is None or not moving:
        return {}
    slid = {var for index in load.indices if index.vars & taps for var in index.vars}
    spare = volume(moving) // (gpu_of(ctx).costs.busy_threads // 2)
    is_channel = moving[-1].var not in slid and (static(moving[-1].extent) or 1) % 4 == 0
    lanes = 4 if is_channel and spare >= 4 and has_whole_vectors(load, moving[-1].var, 4) else 1
    along = next((axis for axis in reversed(moving[:-1]) if axis.var in slid and static(axis.extent)), None)
    if along is not None:
        fitting = [n for n in (4, 2, 1) if size(along.extent) % n == 0]
        sizes[along] = ctx.choose("pixels", next((n for n in fitting if n * lanes <= spare), 1), fitting)
    sizes[moving[-1]] = lanes
    return {axis: factor for axis, factor in sizes.items() if factor > 1}


def _pack_weights(ctx: Context, handle: BlockRV, channel: Axis) -> None:
    """Constant weights get their channels last, as the image has them."""
    sch = ctx.sch
    for load in block_loads(ctx.block(handle)):
        places = [number for number, index in enumerate(load.indices) if index is channel.var]
        if load.buffer in ctx.constants and len(places) == 1 and first_step(load, channel.var) > 1:
            order = sorted(range(len(load.indices)), key=places.__contains__)
            copy = sch.cache_read(handle, ctx.read_index(handle, load.buffer), "global", [handle])
            sch.transform_layout(copy, ("write", 0), lambda *old, order=order: [old[number] for number in order])
            elementwise(ctx, copy)
