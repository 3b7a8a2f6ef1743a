"""The rule for pipelines of stencils: each stage runs just ahead of those that read it, so its rows stay in the cache.

A task is a strip of the result. It slides down that, and each stage keeps its last few rows in a ring. Strips compute
their overlap twice, so a stage whose window has grown too large is left to be the last of another group.
"""

from contextlib import suppress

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
_MOST_STAGES = 12
_MOST_COLUMNS = 4096
_MOST_REPEATED = 1.3
"""How many times its own size a stage may come to, over all the strips."""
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
    threaded = is_worth_threads(ctx, handle, ctx.target.costs.memory_work * len(stages), is_open_ended=True)
    with section(sch, "Slide down each strip, with each stage a few rows ahead of its readers."):
        strips, rows = _cut_into_strips(ctx, handle, len(stages))
        spare = size(*map(ctx.extent, sch.get_loops(handle))) / volume(ctx.block(handle).axes)
        placed = [stage for stage in reversed(stages) if ctx.attempt(_place_stage, stage, strips, rows, spare)][::-1]
        for stage in placed if rows else []:
            sch.store_at(stage, 0, strips[-1])
        for stage in placed if rows else []:
            with suppress(ScheduleError):  # no two rows of its readers need the same one of it
                sch.rolling_buffer(stage, 0)
    with section(sch, "Run each row in vector lanes."):
        for stage in (*placed, handle):
            width = Size.named("width", ctx.lanes(stage) * (2 if len(block_loads(ctx.block(stage))) > 4 else 4))
            step = run_in_lanes if is_injective(ctx.block(stage)) else sum_in_lanes
            step(sch, stage, width, outer=len(strips + rows))
        run_on_threads(ctx, fused(sch, strips) if threaded else None)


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


def _cut_into_strips(ctx: Context, handle: BlockRV, stages: int) -> tuple[list[LoopRV], list[LoopRV]]:
    """The loops over the strips, and the one down a strip, if there are rows. All the rings fit in the cache."""
    sch, lanes = ctx.sch, 4 * ctx.lanes(handle)
    spatial, summed = by_kind(sch, handle)
    inner = [spatial.pop()] if len(spatial) > 1 and size(ctx.extent(spatial[-1])) < _NARROW else []
    planes = [loop for loop in spatial[:-2] if size(ctx.extent(loop)) < _NARROW]  # which may share stages
    *outer, across = (loop for loop in spatial if loop not in planes)
    most = min(ctx.target.l2_bytes // (stages * 4 * 4 * size(*map(ctx.extent, inner))), _MOST_COLUMNS)
    length = static(ctx.extent(across)) or _MOST_COLUMNS // 4
    vectors = ctx.choose("vectors", even_part(-(-length // lanes), max(most // lanes, 4)), (8, 16, 32, 64))
    width = Size.named("strip_columns", min(vectors * lanes, static(ctx.extent(across)) or vectors * lanes))
    columns, column = split(sch, across, width, "x_strip", "x")
    rows = []
    if outer and size(ctx.extent(outer[-1])) > 1:
        height = ctx.choose("rows", even_part(size(ctx.extent(outer[-1])), 32 if stages < 4 else 64), (16, 32, 64, 128))
        outer[-1], *rows = split(sch, outer[-1], Size.named("strip_rows", height), "y_strip", "y")
    sch.reorder(*outer, columns, *rows, *planes, column, *inner, *summed)
    return [*outer, columns], rows


def _place_stage(ctx: Context, stage: BlockRV, strips: list[LoopRV], rows: list[LoopRV], spare: float) -> bool:
    """Moves it in if its readers are in, and the strips, which cover `spare` times the result, repeat little of it."""
    if any(map(ctx.handle, ctx.readers(stage))):
        return False
    axes = ctx.block(stage).axes
    ctx.sch.compute_at(stage, strips[-1])
    extents = list(map(ctx.extent, ctx.sch.get_loops(stage)))
    is_repeated = size(*extents) > _MOST_REPEATED * spare * volume(axes) and all(static(a.extent) for a in axes)
    if is_repeated or any(extent.vars for extent in extents[len(strips) :][-2:]):
        return False
    for row in rows:
        ctx.sch.compute_at(stage, row)
    ctx.take(stage)
    return True
