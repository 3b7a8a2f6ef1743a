"""The rule for a tree ensemble: a block that walks a bundle of trees, and a reduction over the leaves that it finds."""

from treadle import dtype as dt
from treadle.ir.expr import static
from treadle.ir.stmt import AxisKind, Block, While
from treadle.ir.visit import walk
from treadle.schedules.context import Context, block_loads, size
from treadle.schedules.steps.outline import name_result, section, split
from treadle.schedules.threads import is_worth_threads, share_among_threads
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.notes import Size

_FEW_ROWS, _MANY_ROWS = 16, 64
_STATEMENTS_IN_WALK = 30
_MOST_VECTORS = 4


def _is_search(block: Block) -> bool:
    return len(block.axes) == 3 and any(isinstance(stmt, While) for stmt in walk(block.body))


def _walks(ctx: Context, handle: BlockRV) -> BlockRV | None:
    """The searching block whose results, [rows, forests, bundles, trees], this one takes as indices."""
    block = ctx.block(handle)
    spatial, summed = ([axis.var for axis in block.axes_of(kind)] for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    for load in block_loads(block) if (len(spatial), len(summed)) == (3, 2) else ():
        if len(load.indices) == 4 and all(a is b for a, b in zip(load.indices, (*spatial[:2], *summed))):
            writers = (other for other in ctx.pending if load.buffer in ctx.outputs(other))
            return next((other for other in writers if _is_search(ctx.block(other))), None)
    return None


def is_tree_ensemble(ctx: Context, handle: BlockRV) -> bool:
    return _walks(ctx, handle) is not None


def tree_ensemble(ctx: Context, handle: BlockRV) -> None:
    sch, walks = ctx.sch, _walks(ctx, handle)
    assert walks is not None
    ctx.take(walks)
    row, forest, target, bundle, tree = sch.get_loops(handle)
    name_result(sch, "row", "forest", "target", "bundle", "tree")
    cost = size(ctx.extent(tree)) * _STATEMENTS_IN_WALK * ctx.target.costs.scalar_work
    threaded = is_worth_threads(ctx, walks, cost, is_open_ended=True)
    rows_worth_a_task = -(-ctx.target.costs.threaded_work // max(cost * size(ctx.extent(bundle)), 1))
    chunk = _rows_in_block(ctx, ctx.block(walks), rows_worth_a_task)

    with section(sch, "Take a block of rows through one bundle of trees, while those are in the cache."):
        block, row = split(sch, row, chunk, "row_block", "row")
        sch.reorder(block, forest, bundle, row, tree, target)
        sch.compute_at(walks, bundle)

    with section(sch, "Add the leaves in the order of the trees, and share the blocks among threads."):
        if size(ctx.extent(target)) <= _MOST_VECTORS * ctx.lanes(handle):
            sch.unroll(tree)
        sch.decompose_reduction(handle, bundle)
        sch.vectorize(target)
        tasks = [block, forest] if rows_worth_a_task == 1 else [block]  # a call may have only one row
        share_among_threads(ctx, tasks if threaded else [])


def _rows_in_block(ctx: Context, walks: Block, least: int) -> Size:
    """Few, so that a small batch has several tasks; but more where each block fetches the trees from beyond L2."""
    tables = {load.buffer for load in block_loads(walks) if walks.axes[0].var not in load.vars}
    is_cached = sum(size(*table.shape) * dt.itemsize(table.dtype) for table in tables) <= ctx.target.l2_bytes
    usual = max(_FEW_ROWS if is_cached else _MANY_ROWS, least)
    usual = min(usual, static(walks.axes[0].extent) or usual)
    return Size.named("rows_in_block", ctx.choose("chunk", usual, (8, 16, 32, 64, 128, 256)))
