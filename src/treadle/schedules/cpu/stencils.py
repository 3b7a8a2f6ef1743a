"""The rule for pipelines of stencils: every stage is computed for one tile of the result at a time, in the cache.

Neighbouring tiles compute their overlap twice. A stage for which that would cost too much is left to be the last of
another group.
"""

from treadle import dtype as dt
from treadle.analysis.structure import sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import Buffer, static
from treadle.ir.stmt import AxisKind, Block
from treadle.schedules.context import Context, block_loads, is_injective, moving_axes, size, volume
from treadle.schedules.cpu.rows import row_stages
from treadle.schedules.inlining import only_rearranges
from treadle.schedules.steps import run_in_lanes, sum_in_lanes
from treadle.schedules.steps.loops import by_kind, fused
from treadle.schedules.steps.outline import section, split
from treadle.schedules.threads import even_part, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.notes import Size

_MOST_TAPS = 121
_MOST_STAGES = 16
_MOST_REPEATED = 1.3
"""How many times its own size a stage may come to, over all the tiles."""
_NARROW = 8
"""An axis shorter than this, such as an image's colours, is not tiled."""


def is_stencil(ctx: Context, handle: BlockRV) -> bool:
    """Whether a stage that does some work is read at several places for each result."""
    block = ctx.block(handle)
    is_large = volume(block.axes_of(AxisKind.SPATIAL)) * 4 > ctx.target.l2_bytes // 8
    if not (is_large or any(axis.extent.vars for axis in block.axes)) or not _is_local(block):
        return False
    stages = _stages(ctx, handle)
    made = {buffer for stage in stages if not only_rearranges(ctx.block(stage)) for buffer in ctx.outputs(stage)}
    return any(_overlaps(ctx.block(reader), buffer) for reader in (*stages, handle) for buffer in made)


def stencil(ctx: Context, handle: BlockRV) -> None:
    sch, stages = ctx.sch, _stages(ctx, handle)
    threaded = is_worth_threads(ctx, handle, ctx.target.costs.memory_work * len(stages))
    with section(sch, "Compute each stage for one tile at a time."):
        tiles = _tile(ctx, handle, len(stages))
        placed, spare = [handle], size(*map(ctx.extent, sch.get_loops(handle))) / volume(ctx.block(handle).axes)
        for stage in reversed(stages):
            if all(ctx.handle(reader) is None for reader in ctx.readers(stage)) and _place(ctx, stage, tiles, spare):
                placed.append(stage)
    with section(sch, "Run the rows of each in vector lanes."):
        for stage in placed:
            width = Size.named("width", 2 * ctx.lanes(stage))
            (run_in_lanes if is_injective(ctx.block(stage)) else sum_in_lanes)(sch, stage, width, outer=len(tiles))
        run_on_threads(ctx, fused(sch, tiles) if threaded else None)


def _is_local(block: Block) -> bool:
    """Whether it is one formula, or a sum over a small window, at places that no data chooses."""
    summed = block.axes_of(AxisKind.REDUCE)
    is_window = bool(block.init) and all(static(axis.extent) for axis in summed) and volume(summed) <= _MOST_TAPS
    has_rows = bool(moving_axes(block, AxisKind.SPATIAL))
    return has_rows and sole_store(block) is not None and (is_injective(block) or is_window)


def _stages(ctx: Context, last: BlockRV) -> list[BlockRV]:
    """The nearest of those that only it needs, in the order in which they run."""
    return [stage for stage in row_stages(ctx, last, _MOST_STAGES)[:-1] if _is_local(ctx.block(stage))]


def _overlaps(reader: Block, buffer: Buffer) -> bool:
    loads = [load for load in block_loads(reader) if load.buffer is buffer]
    spatial, summed = ({axis.var for axis in reader.axes_of(kind)} for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    slides = any(index.vars & spatial and index.vars & summed for load in loads for index in load.indices)
    return (len(loads) > 1 or slides) and all(index.pure for load in loads for index in load.indices)


def _tile(ctx: Context, handle: BlockRV, stages: int) -> list[LoopRV]:
    """Returns the loops over the tiles. All of a tile's stages together take half of the second-level cache."""
    sch = ctx.sch
    spatial, summed = by_kind(sch, handle)
    inner = [spatial.pop()] if len(spatial) > 1 and size(ctx.extent(spatial[-1])) < _NARROW else []
    planes = [loop for loop in spatial[:-2] if size(ctx.extent(loop)) < _NARROW]  # which may share stages
    spatial = [loop for loop in spatial if loop not in planes]
    item = dt.itemsize(ctx.outputs(handle)[0].dtype) * size(*map(ctx.extent, inner))
    elements = ctx.target.l2_bytes // 2 // (max(item, 4) * (stages + 2))
    *outer, across = spatial
    lanes, length = 2 * ctx.lanes(handle), static(ctx.extent(across)) or 1 << 20
    usual = 32 if outer and size(ctx.extent(outer[-1])) > 1 else 1
    height = ctx.choose("rows", even_part(size(ctx.extent(outer[-1])), usual), (8, 16, 32, 64)) if usual > 1 else 1
    most = max(min(elements // height, 4096) // lanes, 4)
    width = lanes * ctx.choose("vectors", even_part(-(-length // lanes), most), (8, 16, 32, 64, 128))
    columns, column = split(sch, across, Size.named("tile_columns", width), "x_tile", "x")
    rows = split(sch, outer.pop(), Size.named("tile_rows", height), "y_tile", "y") if height > 1 else []
    tiles = [*outer, *rows[:1], columns]
    sch.reorder(*tiles, *rows[1:], *planes, column, *inner, *summed)
    return tiles


def _place(ctx: Context, stage: BlockRV, tiles: list[LoopRV], spare: float) -> bool:
    """`spare` is how much more than the result its tiles cover."""
    most = _MOST_REPEATED * volume(ctx.block(stage).axes) * spare
    is_known = not any(axis.extent.vars for axis in ctx.block(stage).axes)
    try:
        with ctx.atomically():
            ctx.sch.compute_at(stage, tiles[-1])
            extents = list(map(ctx.extent, ctx.sch.get_loops(stage)))
            if any(extent.vars for extent in extents[len(tiles) :][-2:]) or (is_known and size(*extents) > most):
                raise ScheduleError("the tiles overlap too much")
            ctx.take(stage)
    except ScheduleError:
        return False
    return True
