"""Finding a GEMM among the statements of a nest, giving it loops of its own, and tiling it."""

from treadle.analysis.structure import accumulation
from treadle.errors import ScheduleError
from treadle.ir.expr import ZERO
from treadle.ir.stmt import AxisKind, Block, For
from treadle.ir.visit import blocks_in
from treadle.schedules.context import Context, block_loads, size, volume
from treadle.schedules.cpu.blocking import choose_tile, most_rows, plan_unrolling
from treadle.schedules.cpu.nests.loop_handles import block_handle
from treadle.schedules.steps import multiply
from treadle.schedules.steps.gemm import require_gemm
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.threads import fine_part, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.notes import Size
from treadle.scheduling.tree import own_loops, path_to

_LEAST_SIDE, _LEAST_DEPTH = 12, 16


def schedule_buried_gemm(ctx: Context, loop: LoopRV) -> list[LoopRV] | None:
    """Returns the nests that were distributed away from it, which are still to be scheduled. None if there is none."""
    for block in blocks_in([ctx.sch.get(loop)]):
        if _is_like_gemm(ctx, block, ctx.sch.get(loop)):
            try:
                with ctx.atomically():
                    others = _isolate(ctx, handle := block_handle(ctx, block), loop)
                    _multiply(ctx, handle)
                    return others
            except ScheduleError:
                continue
    return None


def _loops_from(ctx: Context, block: Block, top: For | None) -> list[For]:
    loops = [stmt for stmt in path_to(ctx.func, block) if isinstance(stmt, For)]
    return loops[loops.index(top) :] if top else loops


def _is_like_gemm(ctx: Context, block: Block, top: For) -> bool:
    """A long sum over a box, in which one read ignores the rows of the result and another its columns."""
    fold, loops = accumulation(block), _loops_from(ctx, block, top)
    axes = [axis for axis in block.axes if any(axis.value is each.var for each in loops)]
    sizes = {*ctx.func.sizes}
    is_box = len(axes) == len(loops) and all(each.start is ZERO and each.extent.vars <= sizes for each in loops)
    if fold is None or block.init or not is_box or any(axis.kind is AxisKind.OPAQUE for axis in axes):
        return False
    long = [axis.var for axis in axes if axis.kind is AxisKind.SPATIAL and size(axis.extent) >= _LEAST_SIDE]
    used = [load.vars.intersection(long) for load in block_loads(block)]
    is_deep = volume(axis for axis in axes if axis.kind is AxisKind.REDUCE) >= _LEAST_DEPTH
    return is_deep and any(a - b and b - a for a in used for b in used)


def _isolate(ctx: Context, handle: BlockRV, top: LoopRV) -> list[LoopRV]:
    """Distributes each loop around the block, from the inside out."""
    depth = len(_loops_from(ctx, ctx.block(handle), None)) - len(_loops_from(ctx, ctx.block(handle), ctx.sch.get(top)))
    parts: list[LoopRV] = []
    for level in reversed(range(depth, len(ctx.sch.get_loops(handle)))):
        loop = ctx.sch.get_loops(handle)[level]
        parts = ctx.sch.distribute(loop) if len(ctx.sch.get(loop).body) > 1 else [loop]
    return [part for part in parts if ctx.block(handle) not in blocks_in([ctx.sch.get(part)])]


def _multiply(ctx: Context, handle: BlockRV) -> None:
    """The axes are put in the order of the result's dimensions, with the sum last."""
    sch, block = ctx.sch, ctx.block(handle)
    fold, outer = accumulation(block), len(block.axes) - len(own_loops(ctx.func, block))
    assert fold is not None
    places = {var: n for n, index in enumerate(fold.store.indices) for var in index.vars}
    own = sorted(block.axes[outer:], key=lambda axis: (axis.kind is AxisKind.REDUCE, places.get(axis.var, 0)))
    loop_of = dict(zip(block.axes, sch.get_loops(handle)))
    sch.reorder(*map(loop_of.__getitem__, own))
    sch.reorder_block_iter_var(handle, [*range(outer), *map(block.axes.index, own)])
    gemm, threaded = require_gemm(sch, handle), is_worth_threads(ctx, handle)
    rows, columns = size(gemm.m.extent) if gemm.m else 1, size(gemm.n.extent)
    tile = choose_tile(ctx, rows, columns, ctx.lanes(handle), most_rows(gemm), volume(gemm.batch + gemm.images))
    piece = fine_part(ctx, volume(gemm.batch + gemm.images) * -(-columns // tile.columns), -(-rows // tile.rows))
    unroll, pack_b = (
        Size.named("unroll", 1 if gemm.k[-1].extent.vars else plan_unrolling(ctx)),
        can_pack(gemm.b, gemm.n.var),
    )
    tasks = multiply(
        sch, handle, *tile.named, unroll=unroll, pack_b=pack_b, tiles_in_task=Size.named("tiles_in_task", piece)
    )
    run_on_threads(ctx, tasks if threaded else None)
