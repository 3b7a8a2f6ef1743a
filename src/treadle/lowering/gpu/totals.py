"""Keeping the totals of a large register tile in global memory. In registers they would halve the occupancy."""

from __future__ import annotations

from treadle.ir.expr import Buffer, Expr, only_of_sizes, product, static
from treadle.ir.gpu_builtins import VOLATILE
from treadle.ir.indexing import flat_index
from treadle.ir.stmt import Allocate, Body
from treadle.ir.visit import map_statements, redirect_accesses, walk
from treadle.lowering.gpu.nests import THREAD_AXES, Nest

_MOST_IN_REGISTERS = 32


def spill_totals(blocked: Body, original: Body, nest: Nest) -> tuple[Body, list[Buffer]]:
    """Moves the buffers that `block_long_sums` added to `original`, and returns the intermediates that hold them."""
    earlier = set(_allocated(original))
    added = (buffer for buffer in _allocated(blocked) if buffer not in earlier)
    large = [buffer for buffer in added if (static(product(buffer.shape)) or 0) > _MOST_IN_REGISTERS]
    if not large or not all(map(only_of_sizes, nest.extents.values())):
        return blocked, []
    block, blocks = _numbered(nest, [axis for axis in nest.extents if axis not in THREAD_AXES])
    thread, threads = _numbered(nest, [axis for axis in nest.extents if axis in THREAD_AXES])
    homes = {buffer: Buffer(buffer.name, (blocks, *buffer.shape, threads), buffer.dtype, VOLATILE) for buffer in large}

    def redirect(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        return (homes[buffer], (block, *indices, thread)) if buffer in homes else (buffer, indices)

    body = map_statements(blocked, lambda stmt: () if isinstance(stmt, Allocate) and stmt.buffer in homes else stmt)
    return redirect_accesses(body, redirect), list(homes.values())


def _allocated(body: Body) -> list[Buffer]:
    return [stmt.buffer for stmt in walk(body) if isinstance(stmt, Allocate)]


def _numbered(nest: Nest, axes: list[str]) -> tuple[Expr, Expr]:
    """One index for all these axes, with x the fastest so that a warp's accesses coalesce, and its extent."""
    axes = sorted(axes, reverse=True)
    extents = [nest.extents[axis] for axis in axes]
    return flat_index([nest.indices[axis] for axis in axes], extents), product(extents)
