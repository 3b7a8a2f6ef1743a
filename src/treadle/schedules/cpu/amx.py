"""The schedule for a matmul or a convolution of whole tiles of low-precision numbers, on a CPU with tile instructions.

One intrinsic makes a strip of the result, a panel wide and a chunk of rows tall, in the first-level cache. The epilogue
then takes the strip from there.
"""

from contextlib import suppress
from dataclasses import replace

from treadle import dtype as dt
from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import Analyzer, equal
from treadle.arith.division import by_constant
from treadle.errors import ScheduleError
from treadle.ir.expr import Const, Expr, Load, static
from treadle.ir.instructions import MOST_SQUARES, STRIP_SIDE, tile_instruction
from treadle.ir.stmt import AxisKind, Block, Store
from treadle.ir.visit import same, subexpressions
from treadle.schedules.context import Context, block_loads, read_at, size
from treadle.schedules.cpu.dots import widened_factors
from treadle.schedules.cpu.packing import fill_operand, pack_operand
from treadle.schedules.steps.gemm import Gemm, gemm_of
from treadle.schedules.steps.loops import fused
from treadle.schedules.threads import is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.intrinsics.amx import Strip

_ENOUGH_TASKS = 16


def _whole_strip(ctx: Context, handle: BlockRV) -> Strip | None:
    """The strip that is as tall as the block's result, or one square tall if that is symbolic."""
    block = ctx.block(handle)
    factors, store, summed = widened_factors(block), sole_store(block), block.axes_of(AxisKind.REDUCE)
    if not (factors and store and len(summed) in (1, 3) and ctx.target.kind == "cpu" and _starts_at_zero(block)):
        return None
    (left, right), (*taps, depth), count = factors, summed, 1 if len(summed) == 1 else 2
    instruction, spatial = tile_instruction(left.dtype, right.dtype, ctx.target.features), block.axes[: -len(summed)]
    if instruction is None or len(spatial) <= count or store.buffer.dtype != instruction.result:
        return None
    leading, rows, column = [axis.var for axis in spatial[: -count - 1]], spatial[-count - 1 : -1], spatial[-1]
    stride = Analyzer().linear(left.indices[-2]).terms.get(rows[-1].var, 0) if len(left.indices) > 1 else 0
    under = [row.var * stride + tap.var for row, tap in zip(rows, taps)] or [rows[0].var]
    wanted: dict[Load, list[Expr]] = {
        left: [*leading, *under, depth.var],
        right: [*(tap.var for tap in taps), depth.var, column.var],
        Load(store.buffer, store.indices): [axis.var for axis in spatial],
    }
    for found, indices in wanted.items():
        if len(found.indices) != len(indices) or not all(map(equal, found.indices, indices)) or found.buffer.strides:
            return None
    *window, length, width = (static(axis.extent) or 0 for axis in (*summed, column))
    symbolic = STRIP_SIDE if not taps and equal(rows[0].extent % STRIP_SIDE, 0) else 0
    sizes = tuple(static(row.extent) or symbolic for row in rows)
    strip = Strip(instruction, sizes, length, tuple(window), stride)
    is_filled = min(*sizes, *window, length, width, stride) > 0 and width % STRIP_SIDE == 0
    return strip if is_filled and strip.is_whole and left.buffer is not right.buffer else None


def _starts_at_zero(block: Block) -> bool:
    first = block.init[0] if len(block.init) == 1 else None
    return isinstance(first, Store) and first.value is Const(0, first.buffer.dtype)


def fits_amx(ctx: Context, handle: BlockRV) -> bool:
    return _whole_strip(ctx, handle) is not None


def strips(ctx: Context, handle: BlockRV) -> None:
    sch, whole, gemm = ctx.sch, _whole_strip(ctx, handle), gemm_of(ctx.block(handle))
    assert whole is not None and gemm is not None
    staged, epilogue = _stage_left(ctx, handle, gemm), _epilogue(ctx, handle)
    strip, by_rows = _plan(ctx, gemm, whole)
    threaded, word = is_worth_threads(ctx, handle), strip.instruction.depth
    packer = pack_operand(ctx, handle, gemm.b, STRIP_SIDE, depth=word)

    *leading, across = sch.get_loops(handle)[: -len(gemm.k)]
    images, count = leading[: -len(strip.rows)], len(strip.rows)
    chunks, rows = zip(*(sch.split(loop, [None, height]) for loop, height in zip(leading[-count:], strip.rows)))
    panels, columns = sch.split(across, [None, STRIP_SIDE])
    # A panel meets every row in turn if they all stay in the cache. Otherwise a chunk of them meets every panel.
    by_panels = not by_rows and _bytes(gemm.a) * 2 <= ctx.target.l2_bytes
    outer = [panels, *images, *chunks] if by_panels else [*images, *chunks, panels]
    sch.reorder(*outer, *rows, columns)
    sch.reverse_compute_at(epilogue, outer[-1], preserve_unit_loops=True)
    task = fused(sch, outer[:-1] if by_rows else outer)
    if staged is not None:
        if by_rows:
            sch.compute_at(staged, task, preserve_unit_loops=True)
        _copy_rows(ctx, staged, outer=int(by_rows))
    fill_operand(ctx, packer, gemm.b, depth=word)
    sch.vectorize(sch.get_loops(epilogue)[-1])
    sch.tensorize(rows[0], strip.name)
    if threaded:
        run_on_threads(ctx, task)


def _bytes(load: Load) -> int:
    return size(*load.buffer.shape) * dt.itemsize(load.dtype)


def _plan(ctx: Context, gemm: Gemm, whole: Strip) -> tuple[Strip, bool]:
    """The strip, and whether threads share out chunks of rows, each of which they stage for themselves.

    They do if there are enough rows, and the weights stay in the cache from one chunk to the next.
    """
    squares, cache = max(gemm.rows // STRIP_SIDE, 1), ctx.target.l2_bytes
    by_rows = squares >= _ENOUGH_TASKS and _bytes(gemm.b) * 2 <= cache
    by_rows = ctx.choose("by_rows", by_rows or size(gemm.n.extent) == STRIP_SIDE, (False, True))
    most = MOST_SQUARES
    if by_rows:
        most = min(most, cache // 4 * squares // max(_bytes(gemm.a), 1), squares * 2 // _ENOUGH_TASKS)
    most = ctx.choose("chunk", max(most, 1), (1, 2, 4, MOST_SQUARES))
    rows: list[int] = []
    for extent, part in zip(reversed(whole.rows), reversed(whole.square)):
        count = max(count for count in range(1, most + 1) if extent // part % count == 0)
        rows.insert(0, count * part)
        most //= count
    # A strip of one square would make as many requests as it has loads.
    prefetch = ctx.is_constant(gemm.b.buffer) and not by_rows and tuple(rows) != whole.square
    return replace(whole, rows=tuple(rows), prefetch=ctx.choose("prefetch", prefetch, (False, True))), by_rows


def _stage_left(ctx: Context, handle: BlockRV, gemm: Gemm) -> BlockRV | None:
    """The stage that makes A, unless it only copies one that is laid out alike."""
    producer = ctx.producer(gemm.a.buffer, handle)
    if producer is None:
        return None
    ctx.take(producer)
    store = sole_store(ctx.block(producer))
    assert store is not None
    if isinstance(store.value, Load) and same(store.value.indices, store.indices) and not store.value.buffer.strides:
        ctx.sch.compute_inline(producer)
        return None
    return producer


def _copy_rows(ctx: Context, stage: BlockRV, outer: int) -> None:
    """A row of a convolution's operand is a run of channels for each tap."""
    sch, block = ctx.sch, ctx.block(stage)
    parts = subexpressions(*(index for load in block_loads(block) for index in load.indices))
    runs = [found[1] for part in parts if (found := by_constant(part, "%")) and found[0] is block.axes[-1].var]
    *rows, along = sch.get_loops(stage)[outer:]
    if runs:
        along = sch.split(along, [None, min(runs)])[1]
    sch.vectorize(along)
    if not outer and is_worth_threads(ctx, stage, cost=4):
        run_on_threads(ctx, fused(sch, rows))


def _epilogue(ctx: Context, handle: BlockRV) -> BlockRV:
    """The sole consumer, with its axes numbered as the matmul's are, or else a new copy."""
    if (consumer := ctx.consumer(handle)) is not None:
        block, (result,) = ctx.block(consumer), ctx.outputs(handle)
        loads = [load for load in block_loads(block) if load.buffer not in ctx.func.buffers]
        if len(loads) == 1 and loads[0].buffer is result and loads[0].indices[-1] is block.axes[-1].var:
            with suppress(ScheduleError):  # it reads a sum more than once
                if not same(loads[0].indices, [axis.var for axis in block.axes]):
                    ctx.sch.transform_block_layout(consumer, lambda *old: read_at(block, loads[0], old))
                ctx.take(consumer)
                return consumer
    return ctx.sch.cache_write(handle, 0, "local")
