"""The schedule for matrix products, plain or batched, and for convolutions, ordinary or grouped.

A tile of the result stays in registers while a packed panel of the right operand streams past it. The epilogue takes
the tile straight from the registers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from treadle import dtype as dt
from treadle.analysis.structure import Contraction, contraction, loads_in, sole_store
from treadle.arith.division import by_constant
from treadle.ir.expr import ONE, Expr, Load, product, static
from treadle.ir.stmt import Axis, AxisKind, Block
from treadle.ir.visit import subexpressions, substitute
from treadle.schedule.trace import BlockRV, LoopRV
from treadle.schedules.elementwise import elementwise
from treadle.schedules.inlining import is_free
from treadle.schedules.kernel import Kernel, block_loads, size, stride, volume
from treadle.schedules.packing import can_pack, fill_panels, pack
from treadle.schedules.steps import epilogue_of, fused, is_worth_threads, run_on_threads, unroll_tile
from treadle.schedules.tiles import Tile, even_tile, register_tile

_ENOUGH_TASKS = 8
"""Fewer tasks than this share out badly among threads."""


def _columns(block: Block, found: Contraction) -> tuple[Axis, int | None] | None:
    """The axis that goes across the vector lanes, and in a grouped convolution how many columns a group has."""
    last = block.axes_of(AxisKind.SPATIAL)[-1:]
    if not last or last[0] in found.rows or last[0].extent is ONE:
        return None
    if last[0] in found.columns:
        return last[0], None
    parts = (by_constant(expr, "//") for expr in subexpressions(found.left))
    return next(((last[0], part[1]) for part in parts if part and part[0] is last[0].var and part[1] >= 4), None)


def is_matmul(kernel: Kernel, handle: BlockRV) -> bool:
    block = kernel.block(handle)
    found = contraction(block)
    return found is not None and bool(block.init) and _columns(block, found) is not None


@dataclass(frozen=True)
class _Plan:
    tile: Tile
    chunk: int
    """How many row tiles use a panel before the next panel is started."""
    chunks_outside: bool
    """Whether threads take chunks of rows and share the right operand, or take panels and share the left."""
    by_batch: bool
    """Whether the batch alone gives enough tasks."""


def matmul(kernel: Kernel, handle: BlockRV) -> None:
    sch = kernel.sch
    staged = _stage_left(kernel, handle)
    epilogue = epilogue_of(kernel, handle)
    _flatten_rows(kernel, handle, epilogue)
    block = kernel.block(handle)
    found = contraction(block)
    assert found is not None and (columns := _columns(block, found))
    column, group = columns
    row = next((axis for axis in reversed(found.rows) if axis.extent is not ONE), None)
    plan = _plan(kernel, handle, found, row, group or size(column.extent))
    threaded = is_worth_threads(kernel, handle)

    right = next(iter(loads_in(found.right)))
    constant = kernel.is_constant(right.buffer)
    reused = volume(found.rows) > plan.tile.rows or stride(right, column.var) != 1
    packer = None
    if len(loads_in(found.right)) == 1 and can_pack(right, column.var) and (constant or reused):
        packer = pack(kernel, handle, right, column.var, plan.tile.columns, found.reduction, group)

    loop_of = dict(zip(block.axes, sch.get_loops(handle)))
    batch = [loop_of[axis] for axis in block.axes_of(AxisKind.SPATIAL) if axis not in (row, column)]
    *groups, across = sch.split(loop_of[column], [None, group]) if group else [loop_of[column]]
    panel, tile_column = sch.split(across, [None, plan.tile.columns])
    chunks, tiles, tile_rows = [], [], []
    if row is not None:
        all_tiles, *tile_rows = sch.split(loop_of[row], [None, plan.tile.rows])
        *chunks, tiles = ([each] for each in sch.split(all_tiles, [None, plan.chunk])) if plan.chunk else ([all_tiles],)
        chunks = [loop for each in chunks for loop in each]
    summed = [loop_of[axis] for axis in found.reduction]
    unrolled = _unroll_reduction(kernel, summed)
    outer = [*batch, *chunks, *groups, panel] if plan.chunks_outside else [*batch, *groups, panel, *chunks]
    sch.reorder(*outer, *tiles, *summed, *unrolled, *tile_rows, tile_column)
    sch.reverse_compute_at(epilogue, (outer + tiles)[-1])

    # A task ends where an operand is staged for it, so that each thread stages its own.
    owns_rows = plan.by_batch or (plan.chunks_outside and staged is not None)
    count = len(batch) if plan.by_batch else len(batch + chunks) if owns_rows else len(outer)
    prefetching = constant and packer is not None and not plan.chunks_outside and not plan.by_batch and not chunks
    task = fused(kernel, outer[:count])
    below = [task, *outer[count:], *tiles]
    if staged is not None and owns_rows:
        sch.compute_at(staged, task)
    packed_in_task = not constant and (plan.by_batch or not (plan.chunks_outside or chunks))
    if packer is not None and packed_in_task:
        sch.compute_at(packer, task, preserve_unit_loops=True)
    init = sch.decompose_reduction(handle, summed[0])

    if staged is not None:
        elementwise(kernel, staged, outer=int(owns_rows))
    if packer is not None:
        position = next(axis for axis, index in enumerate(right.indices) if index is column.var)
        fill_panels(kernel, packer, position, plan.tile.columns, outer=int(packed_in_task))
    for each, inside in ((init, below[-1]), (epilogue, below[-1]), (handle, summed[-1])):
        unroll_tile(kernel, each, inside)
    if threaded:
        run_on_threads(kernel, task)
    if prefetching and packer is not None and all(axis.extent is ONE for axis in found.batch):
        sch.prefetch(handle, kernel.read_index(handle, kernel.outputs(packer)[0]), task, at=summed[-1])


def _stage_left(kernel: Kernel, handle: BlockRV) -> BlockRV | None:
    """The left operand is read one element at a time, so any layout will do. Returns a stage that must be kept."""
    found = contraction(kernel.block(handle))
    assert found is not None
    producer = next(filter(None, (kernel.producer(load.buffer, handle) for load in loads_in(found.left))), None)
    if producer is None or any(load.buffer in kernel.outputs(producer) for load in loads_in(found.right)):
        return None
    kernel.take(producer)
    if is_free(kernel.block(producer)) and _keeps_reduction_affine(kernel.block(producer), found):
        kernel.sch.compute_inline(producer)
        return None
    return producer


def _keeps_reduction_affine(producer: Block, found: Contraction) -> bool:
    """Whether inlining would leave the inner loops free of divisions."""
    (source,), (read,) = block_loads(producer), loads_in(found.left)[:1]
    inlined = substitute(source, {axis.var: index for axis, index in zip(producer.axes, read.indices)})
    return isinstance(inlined, Load) and all(stride(inlined, axis.var) is not None for axis in found.reduction)


def _flatten_rows(kernel: Kernel, handle: BlockRV, epilogue: BlockRV) -> None:
    """Numbers an image's pixels as one axis, so that a tile may run over the end of a row of them."""
    block = kernel.block(handle)
    found, store = contraction(block), sole_store(block)
    assert found is not None and store is not None
    end = len(store.indices) - 1
    start = end
    while start and block.axes[start - 1] in found.rows and static(block.axes[start - 1].extent):
        start -= 1
        if volume(block.axes[start:end]) >= 1024 and end - start > 1:
            break
    sizes = [size(axis.extent) for axis in block.axes[start:end]]
    if sum(extent > 1 for extent in sizes) < 2 or any(index is not axis.var for index, axis in zip(store.indices, block.axes)):
        return

    def flat(*old: Expr) -> list[Expr]:
        pixel = sum(old[start + axis] * math.prod(sizes[axis + 1 :]) for axis, n in enumerate(sizes) if n > 1)
        return [*old[:start], pixel, *old[end:]]  # type: ignore[list-item]

    reader = kernel.block(epilogue)
    (read,) = (load for load in block_loads(reader) if load.buffer is store.buffer)

    def as_read(*old: Expr) -> list[Expr]:
        return flat(*(substitute(index, {axis.var: x for axis, x in zip(reader.axes, old)}) for index in read.indices))

    kernel.sch.transform_layout(handle, ("write", 0), flat)
    kernel.sch.transform_block_layout(handle, flat)
    kernel.sch.transform_block_layout(epilogue, as_read)


def _plan(kernel: Kernel, handle: BlockRV, found: Contraction, row: Axis | None, columns: int) -> _Plan:
    target, block = kernel.target, kernel.block(handle)
    rows, depth = size(row.extent) if row else 1, volume(found.reduction)
    tile = register_tile(rows, columns, kernel.lanes(handle), target.vector_registers)
    tiles, panels = -(-rows // tile.rows), -(-columns // tile.columns)
    others = block.axes_of(AxisKind.SPATIAL)[:-1]
    batch = volume(axis for axis in others if axis is not row)
    left, right = (loads_in(operand)[0].buffer for operand in (found.left, found.right))
    if volume(axis for axis in found.batch if axis in others) >= _ENOUGH_TASKS and static(product(a.extent for a in found.batch)) != 1:
        return _Plan(tile, 0, False, True)
    item = dt.itemsize(left.dtype)
    if size(*right.shape) < size(*left.shape) // batch and tiles >= _ENOUGH_TASKS:
        # A chunk's rows of the left operand and of the result stay in the second-level cache for all panels.
        row_bytes = (size(*left.shape) // batch // rows + columns) * item
        most = max(1, min(target.l2_bytes // 4 // (row_bytes * tile.rows), tiles * batch // (2 * _ENOUGH_TASKS)))
        return _Plan(tile, even_tile(tiles, most), True, False)
    pieces = min(tiles, -(-_ENOUGH_TASKS // (panels * batch)))
    return _Plan(tile, -(-tiles // pieces) if pieces > 1 else 0, False, False)


def _unroll_reduction(kernel: Kernel, summed: list[LoopRV]) -> list[LoopRV]:
    """Splits a few steps off the innermost reduce loop, which stays last in `summed`."""
    extent = static(kernel.extent(summed[-1]))
    steps = next((steps for steps in UNROLL if extent and extent % steps == 0), 1)
    if extent is not None and extent <= 3 and len(summed) > 1:
        return [summed.pop()]
    if steps == 1:
        return []
    summed[-1], inner = kernel.sch.split(summed[-1], [None, steps])
    return [inner]


UNROLL = (2,)
