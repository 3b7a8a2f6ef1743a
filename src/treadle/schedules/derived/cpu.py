"""A derived schedule for a CPU.

A block gets three levels of tiles: a chunk for a thread, tiles within it, and a register tile of rows by vectors. The
stages before it are computed for each chunk, or whole.
"""

from contextlib import suppress

from treadle.analysis.structure import accumulation, sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import Buffer, Load, static
from treadle.ir.stmt import Axis, AxisKind, Block, LoopKind
from treadle.schedules.context import Context, block_loads, moving_axes, size, stride, volume
from treadle.schedules.cpu.packing import fill_operand, pack_operand
from treadle.schedules.epilogues import epilogue_of
from treadle.schedules.steps import unroll_tile
from treadle.schedules.steps.loops import by_kind, fused
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.threads import even_part, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV

_MOST_UNROLLED_STEPS = 9


def schedule_block(ctx: Context, handle: BlockRV) -> None:
    block, lanes = ctx.block(handle), ctx.lanes(handle)
    spatial, summed = block.axes_of(AxisKind.SPATIAL), block.axes_of(AxisKind.REDUCE)
    if len(spatial) + len(summed) < len(block.axes):
        mark_loops(ctx, handle)
        return
    has_lanes = any(size(axis.extent) > 1 for axis in spatial)
    is_long = block.init and accumulation(block) and size(*(axis.extent for axis in summed[-1:])) >= 2 * lanes
    if is_long and ctx.choose("split_sum", volume(spatial) < lanes, [True, not has_lanes]):
        _split_sum(ctx, handle)
    elif has_lanes:
        _tile(ctx, handle)


def _tile(ctx: Context, handle: BlockRV) -> None:
    sch, block = ctx.sch, ctx.block(handle)
    spatial, summed = block.axes_of(AxisKind.SPATIAL), block.axes_of(AxisKind.REDUCE)
    column, width, row, height = _register_tile(ctx, handle)
    threaded = is_worth_threads(ctx, handle, cost=2 * len(block_loads(block)) + 1)
    epilogue = epilogue_of(ctx, handle) if block.init and sole_store(block) else None
    packers = _pack_operands(ctx, handle, column, width) if summed else {}
    stages = _stages_for_each_chunk(ctx, handle)

    loop_of = dict(zip(block.axes, sch.get_loops(handle)))
    others = [loop_of[axis] for axis in spatial if axis not in (row, column)]
    levels = [_three_levels(ctx, "row", loop_of[row], height, 8)] if row else []
    levels.append(_three_levels(ctx, "column", loop_of[column], width, 1 if summed and not stages else 64))
    chunks, tiles, tile = ([level[n] for level in levels] for n in range(3))
    if row and ctx.choose("columns_outermost", False, [True]):
        chunks.reverse()
    if row and ctx.choose("down_columns", False, [True]):
        tiles.reverse()
    steps, unrolled = _order_sum(ctx, [loop_of[axis] for axis in summed])
    sch.reorder(*others, *chunks, *tiles, *steps, *unrolled, *tile)
    if epilogue is not None:
        sch.reverse_compute_at(epilogue, tiles[-1])
    task = fused(ctx.sch, others + chunks)
    for stage in stages:
        sch.compute_at(stage, task)
        ctx.take(stage)
    init = sch.decompose_reduction(handle, (steps + unrolled)[0]) if block.init and summed else None

    for stage in stages:
        _align_rows(ctx, stage)
        _run_in_lanes(ctx, stage, outer=1)
    for packer, load in packers.items():
        fill_operand(ctx, packer, load)
    for each in filter(None, (init, epilogue)):
        with suppress(ScheduleError):
            unroll_tile(sch, each, len(sch.get_loops(each)) - 1 - len(tiles))
    with suppress(ScheduleError):
        unroll_tile(sch, handle, len(unrolled + tile))
    if threaded:
        run_on_threads(ctx, task)


def _register_tile(ctx: Context, handle: BlockRV) -> tuple[Axis, int, Axis | None, int]:
    """The axis in the lanes and how much of it a tile takes, and likewise the axis of its rows."""
    block, lanes = ctx.block(handle), ctx.lanes(handle)
    moving = [axis for axis in block.axes_of(AxisKind.SPATIAL) if size(axis.extent) > 1]
    is_sum = bool(block.axes_of(AxisKind.REDUCE))
    wide = [n for n, axis in enumerate(moving) if size(axis.extent) >= lanes // 2] or [len(moving) - 1]
    column = moving.pop(ctx.choose("lanes_axis", wide[-1], wide if is_sum else ()))
    most = -(-size(column.extent) // lanes)
    vectors = ctx.choose("vectors", min(2, most), (n for n in (1, 2, 3, 4, 8) if n <= most))
    width = min(vectors * lanes, static(column.extent) or vectors * lanes)
    if not moving:
        return column, width, None, 1
    row = moving[ctx.choose("rows_axis", len(moving) - 1, range(len(moving)))]
    fitting = range(1, min(max((ctx.target.vector_registers - 2) // vectors, 1), 8) + 1)
    heights = [even_part(size(row.extent), rows) for rows in fitting if is_sum or rows in (1, 2, 4)]
    return column, width, row, ctx.choose("rows", heights[:4][-1] if _shares_loads(block) else 1, heights)


def _shares_loads(block: Block) -> bool:
    """Whether neighbouring results are likely to read some of the same elements, as a sum's and a stencil's do."""
    loads = block_loads(block)
    return bool(block.axes_of(AxisKind.REDUCE)) or len({load.buffer for load in loads}) < len(loads)


def _three_levels(ctx: Context, name: str, loop: LoopRV, tile: int, usual: int) -> list[LoopRV]:
    """Chunks, the tiles of a chunk, and one tile."""
    count = -(-size(ctx.extent(loop)) // tile)
    options = (even_part(count, most) for most in (1, 2, 4, 8, 16, 32, 64, 256))
    tiles, inside = ctx.sch.split(loop, [None, tile])
    return [*ctx.sch.split(tiles, [None, ctx.choose(f"{name}_chunk", even_part(count, usual), options)]), inside]


def _order_sum(ctx: Context, loops: list[LoopRV]) -> tuple[list[LoopRV], list[LoopRV]]:
    """The loops of a reduction, and the innermost steps of it that are unrolled."""
    moving = [n for n, loop in enumerate(loops) if size(ctx.extent(loop)) > 1]
    if not moving:
        return loops, []
    last = loops.pop(ctx.choose("innermost_sum", moving[-1], moving))
    extent = static(ctx.extent(last)) or 1
    options = [n for n in (1, 2, 4, extent) if extent % n == 0 and n <= _MOST_UNROLLED_STEPS]
    count = ctx.choose("unroll", extent if extent <= 5 else 1, options)
    if count == 1:
        return [*loops, last], []
    outer, inner = ctx.sch.split(last, [None, count])
    return [*loops, outer], [inner]


def _pack_operands(ctx: Context, handle: BlockRV, column: Axis, width: int) -> dict[BlockRV, Load]:
    """Copies into panels what the lanes read. That is the default if they would read it with gaps, and often."""
    block, packers = ctx.block(handle), dict[BlockRV, Load]()
    for load in block_loads(block):
        is_reused = volume(axis for axis in block.axes if axis.var not in load.vars) > 1
        is_new = all(load.buffer is not other.buffer for other in packers.values())
        may_pay = is_new and can_pack(load, column.var) and (is_reused or ctx.is_constant(load.buffer))
        if may_pay and ctx.choose("pack", stride(load, column.var) != 1, [False, True]):
            axis = moving_axes(block, AxisKind.SPATIAL).index(column)
            packers[pack_operand(ctx, handle, load, width, axis=axis)] = load
    return packers


def _stages_for_each_chunk(ctx: Context, anchor: BlockRV) -> list[BlockRV]:
    """Those whose results only the anchor and the others among them read, the last first."""
    stages = [anchor]
    for handle in reversed(ctx.pending):
        readers, group = ctx.readers(handle), list(map(ctx.block, stages))
        is_private = readers and all(reader in group for reader in readers)
        if is_private and ctx.choose("for_each_chunk", _is_local(ctx.outputs(handle), group), [False, True]):
            stages.append(handle)
    return stages[1:]


def _is_local(buffers: list[Buffer], readers: list[Block]) -> bool:
    """Whether each result of the readers needs a part of the buffers that few others do."""
    return all(
        axis.var in load.vars or size(axis.extent) == 1
        for reader in readers
        for load in block_loads(reader)
        for axis in reader.axes_of(AxisKind.SPATIAL)
        if load.buffer in buffers
    )


def _align_rows(ctx: Context, stage: BlockRV) -> None:
    """Starts each row of a stage on a whole vector: an access that straddles two cache lines costs two."""
    lanes = ctx.lanes(stage)
    for index, buffer in enumerate(ctx.outputs(stage)):
        if len(buffer.shape) > 1 and size(buffer.shape[-1]) > lanes:
            with suppress(ScheduleError):
                ctx.sch.storage_align(stage, index, len(buffer.shape) - 2, 2 * lanes, lanes)


def _run_in_lanes(ctx: Context, handle: BlockRV, outer: int) -> None:
    """Puts a stage's last axis in vector lanes, inside any sum. Neighbouring rows may go together, to share loads."""
    sch, (spatial, summed) = ctx.sch, by_kind(ctx.sch, handle, ctx.sch.get_loops(handle)[outer:])
    if not spatial:
        return
    width = ctx.lanes(handle) * ctx.choose("stage_vectors", 2, (1, 4))
    length = size(ctx.extent(spatial[-2])) if len(spatial) > 1 else 1
    heights = [even_part(length, rows) for rows in (1, 2, 4, 6)]
    height = ctx.choose("stage_rows", heights[2 if _shares_loads(ctx.block(handle)) else 0], heights)
    with suppress(ScheduleError):
        step, *tile = sch.split(spatial[-1], [None, width])
        if height > 1:
            tile.insert(0, sch.split(spatial[-2], [None, height])[1])
        sch.reorder(step, *summed, *tile)
        if summed and ctx.block(handle).init:
            unroll_tile(sch, sch.decompose_reduction(handle, summed[0]), len(tile))
        written_out = [n for n in range(len(summed)) if size(*map(ctx.extent, summed[n:])) <= _MOST_UNROLLED_STEPS]
        unroll_tile(sch, handle, len(tile) + len(written_out))


def _split_sum(ctx: Context, handle: BlockRV) -> None:
    """Gives each lane a partial result, and each thread too if there are few results to share out."""
    sch, (spatial, summed), lanes = ctx.sch, by_kind(ctx.sch, handle), ctx.lanes(handle)
    threaded, length = is_worth_threads(ctx, handle, cost=4), size(ctx.extent(summed[-1]))
    vectors = ctx.choose("accumulators", min(4, length // lanes), (n for n in (1, 2, 4, 8) if n * lanes <= length))
    is_shared = threaded and size(*map(ctx.extent, spatial)) < 16
    partial = sch.rfactor(sch.split(summed[-1], [None, vectors * lanes])[1], factor_axis=-1)
    if is_shared:
        longest = max(by_kind(ctx.sch, partial)[1], key=lambda loop: size(ctx.extent(loop)))
        part = even_part(size(ctx.extent(longest)), -(-size(ctx.extent(longest)) // ctx.choose("parts", 16, (4, 64))))
        partial = sch.rfactor(sch.split(longest, [None, part])[0], factor_axis=0)
    (*around, lane), steps = by_kind(ctx.sch, partial)
    sch.reorder(*around, *steps, lane)
    task = fused(ctx.sch, around) if around else None
    unroll_tile(sch, sch.decompose_reduction(partial, steps[0]), 1)
    sch.vectorize(lane)
    if threaded:
        run_on_threads(ctx, task)


def mark_loops(ctx: Context, handle: BlockRV) -> None:
    """For a block in loops of its author's own: lanes for the innermost, and threads for the first that takes them."""
    sch = ctx.sch
    loops = sch.get_loops(handle)
    if not loops or any(sch.get(loop).kind is not LoopKind.SERIAL for loop in loops):
        return
    if vectors := ctx.choose("vectors", 1, (0, 2, 4)):
        with suppress(ScheduleError):
            loops[-1], lane = sch.split(loops[-1], [None, vectors * ctx.lanes(handle)])
            sch.vectorize(lane)
    for loop in loops if ctx.choose("threads", True, [False]) else ():
        with suppress(ScheduleError):
            if size(ctx.extent(loop)) > 1:
                sch.parallel(loop)
                break
