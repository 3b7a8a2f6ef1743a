"""The schedule for reductions whose neighbouring results read neighbouring elements.

Depthwise convolution, pooling and sums over leading axes are such: each vector lane has its own sum, and a few
pixels are summed at once, so that they share what they load and hide each other's latency.
"""

from treadle.analysis.structure import accumulation, contraction, loads_in
from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import Load, static
from treadle.ir.stmt import Axis, AxisKind, Block
from treadle.schedules.context import Context, block_loads, moving_axes, size, stride, volume
from treadle.schedules.cpu.packing import fill_operand, pack_operand
from treadle.schedules.cpu.rows import is_one_long_sum, streams_down_columns
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.inlining import inline_rearrangement, transposes
from treadle.schedules.steps import unroll_tile
from treadle.schedules.steps.loops import fused
from treadle.schedules.steps.outline import split
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.threads import even_part, is_worth_threads, run_on_threads, spreads_well
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.notes import Size

_UNROLLED_TAPS = 9
_MOST_SUMS = 8
"""Enough independent sums to keep the multiply-add units busy."""


def is_window(ctx: Context, handle: BlockRV) -> bool:
    block = ctx.block(handle)
    spatial, summed = moving_axes(block, AxisKind.SPATIAL), moving_axes(block, AxisKind.REDUCE)
    loads = block_loads(block)
    if not (block.init and spatial and loads and accumulation(block)):
        return False
    data = max(loads, key=lambda load: len(load.vars))
    if streams_down_columns(ctx, block):
        return False
    if volume(summed) > 4096 and is_one_long_sum(ctx, block, _MOST_SUMS * ctx.lanes(handle)):
        return False
    is_long = summed and stride(data, summed[-1].var) == 1 and size(summed[-1].extent) >= ctx.lanes(handle)
    if is_long and stride(data, spatial[-1].var) != 1:
        return False  # long rows, which are better summed along their length
    return stride(data, spatial[-1].var) == 1 or volume(summed) <= 64


def window(ctx: Context, handle: BlockRV) -> None:
    sch = ctx.sch
    weights = _inline_padding(ctx, handle)
    epilogue = epilogue_of(ctx, handle)
    block, threaded = ctx.block(handle), is_worth_threads(ctx, handle, cost=4)
    across = moving_axes(block, AxisKind.SPATIAL)[-1]
    tap = (moving_axes(block, AxisKind.REDUCE) or block.axes_of(AxisKind.REDUCE))[-1]
    along = _sliding_axis(block, tap, across)
    pixels, width = _tile(ctx, handle, across, along)
    packer, width = None, Size.named("width", width)
    pays = weights is not None and (ctx.is_constant(weights.buffer) or stride(weights, across.var) != 1)
    if weights is not None and pays and can_pack(weights, across.var):
        packer = pack_operand(ctx, handle, weights, width)

    loop_of = dict(zip(block.axes, sch.get_loops(handle)))
    outer = [loop_of[axis] for axis in block.axes_of(AxisKind.SPATIAL) if axis not in (across, along)]
    summed = [loop_of[axis] for axis in block.axes_of(AxisKind.REDUCE) if axis is not tap]
    vectors, lane = split(sch, loop_of[across], width, "vectors", "lane")
    # One row of the window is unrolled. All of it would take a copy of the code for each corner and edge.
    short = static(tap.extent) is not None and size(tap.extent) <= _UNROLLED_TAPS
    tiles, tile = [vectors], [loop_of[tap], lane]
    if along is not None:
        stretch, pixel = split(sch, loop_of[along], Size.named("pixels", pixels), "stretch", "pixel")
        tiles, tile = [stretch, vectors], [pixel, *tile] if short else [loop_of[tap], pixel, lane]
    while tiles and (not outer or (threaded and not spreads_well(ctx, size(*map(ctx.extent, outer))))):
        outer.append(tiles.pop(0))
    sch.reorder(*outer, *tiles, *summed, *tile)
    sch.reverse_compute_at(epilogue, (outer + tiles)[-1])
    task = fused(sch, outer)
    init = sch.decompose_reduction(handle, (summed + tile)[0])

    if packer is not None and weights is not None:
        fill_operand(ctx, packer, weights)
    for each in (init, epilogue):
        unroll_tile(sch, each, len(sch.get_loops(each)) - len([task, *tiles]))
    unroll_tile(sch, handle, len(tile) - (not short))
    if threaded:
        run_on_threads(ctx, task)


def _sliding_axis(block: Block, tap: Axis, across: Axis) -> Axis | None:
    """The spatial axis that `tap` is added to, unless that is the one in the lanes."""
    indices = [index for load in block_loads(block) for index in load.indices if tap.var in index.vars]
    others = (axis for axis in moving_axes(block, AxisKind.SPATIAL) if axis is not across)
    return next((axis for axis in others if any(axis.var in index.vars for index in indices)), None)


def _tile(ctx: Context, handle: BlockRV, across: Axis, along: Axis | None) -> tuple[int, int]:
    """How many pixels, and how many lanes of each. Their sums take half the registers, and their operands the rest.

    Windows that move by more than a pixel share little, and gain more from reading memory in order.
    """
    lanes, sums = ctx.lanes(handle), ctx.target.vector_registers // 2
    indices = [index for load in block_loads(ctx.block(handle)) for index in load.indices]
    strided = along is not None and any(Analyzer().linear(index).terms.get(along.var, 0) > 1 for index in indices)
    vectors = even_part(-(-size(across.extent) // lanes), _MOST_SUMS if along is None else 4 if strided else 2)
    vectors = ctx.choose("vectors", vectors, (n for n in (1, 2, 3, 4) if n * lanes <= size(across.extent)))
    length = size(along.extent) if along else 1
    pixels = even_part(length, min(max(sums // vectors, 1), _MOST_SUMS))
    pixels = ctx.choose("pixels", pixels, (even_part(length, n) for n in range(1, sums * 3 // 2 // vectors + 1)))
    return pixels, min(vectors * lanes, static(across.extent) or vectors * lanes)


def _inline_padding(ctx: Context, handle: BlockRV) -> Load | None:
    """Returns the weights, if there are any."""
    found = contraction(ctx.block(handle))
    weights = next(iter(loads_in(found.right)), None) if found else None
    for load in block_loads(ctx.block(handle)):
        producer = ctx.producer(load.buffer, handle) if load is not weights else None
        if producer and not transposes(ctx.block(producer)):
            inline_rearrangement(ctx, producer)
    return weights
