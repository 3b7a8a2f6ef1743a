"""The primitive that asks for memory before it is needed. A hint changes no result, wherever it points."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from treadle import dtype as dt
from treadle.analysis.accesses import Access, footprint
from treadle.analysis.regions import swept_region
from treadle.analysis.sites import lies_within
from treadle.analysis.structure import iterations_passing, load_at
from treadle.arith.analyzer import Analyzer, simplify
from treadle.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Address,
    Call,
    DataVar,
    Expr,
    Load,
    SizeVar,
    Var,
    ceildiv,
    conjunction,
    conjuncts,
    maximum,
    minimum,
    product,
    static,
)
from treadle.ir.indexing import flat_index, strided_length
from treadle.ir.stmt import Block, Body, Evaluate, For, If, Let, LoopKind, PrimFunc, Region
from treadle.ir.visit import substitute
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.legality.dataflow import scope_footprint
from treadle.scheduling.primitives.buffers import nth_buffer
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, plain_position, replaced, replaced_in

_LINE_BYTES = 64
_MOST_LINES = 16
_EVEN_REQUESTS = 4
"""How many are spread over an iteration's share when its size is symbolic."""
_LEAST_USES = 3
"""What meets fewer rows than this is read at the speed of memory, and streams faster with no requests ahead of it."""


def prefetch(
    state: ScheduleState,
    block: BlockLike,
    read_buffer_index: int,
    loop: LoopRV,
    at: LoopRV | None = None,
    offset: int = 1,
) -> None:
    """While one iteration of `loop` runs, fetches what the block reads of its n-th input `offset` iterations on.

    That must be contiguous. The requests are made in the body of `at`, a loop further in, spread evenly over its
    iterations and those of the loops between; at most 16 cache lines each time. Where a symbolic size leaves an
    unrolled tile fewer than three rows, that tile makes none.

    Before::

        @T.prim_func
        def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
            for i, j in T.grid(4, 6):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj] * 2.0

    Step::

        sch.prefetch("B", 0, sch.get_loops("B")[0])

    After::

        @T.prim_func
        def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
            for i in range(4):
                T.evaluate(T.prefetch(T.address_of(A[i + 1, 0]), 0))
                for j in range(6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0
    """
    function, found = state.block(block)
    outer, inner = state.loop(loop, function), state.loop(at or loop, function)
    func = _prefetch(state.mod[function], found, read_buffer_index, outer, inner, offset)
    state.commit(function, func, moves_work=False)


def _prefetch(func: PrimFunc, block: Block, index: int, loop: For, at: For, offset: int) -> PrimFunc:
    buffer, position = nth_buffer(block, index, write=False), plain_position(func, block)
    _require_nested(block, position.loops, loop, at)
    if abs(offset) >= 2**31:
        raise Refusal(f"the offset {offset} is too large", loop, "Give a small number of iterations.")
    depth = position.loops.index(loop) + 1
    spread = position.loops[depth : position.loops.index(at) + 1]
    reads = [read for read in scope_footprint(func, position.scope).under(block) if read.buffer is buffer]
    region = _with_fixed_data(func, swept_region(reads, depth), reads, depth)
    extents = [_busy_iterations(block, reads[0], each, position.loops) for each in spread]
    step = simplify(ceildiv(_contiguous_bytes(region, loop), product(extents)))
    turn = flat_index([each.var - each.start for each in spread], extents)
    ahead = Address(buffer, [simplify(substitute(start, {loop.var: loop.var + offset})) for start in region.starts])
    if (known := static(step)) is not None:
        lines = range(min(math.ceil((known or 1) / _LINE_BYTES), _MOST_LINES))
        hints = _hints(ahead, (simplify(turn * step + line * _LINE_BYTES) for line in lines))
        return replaced(func, {at: (replace(at, body=(*hints, *at.body)),)})

    gap = DataVar("gap", dt.INDEX)  # named, so that its division is not made again for each request
    hints = _hints(ahead, (simplify(turn * _EVEN_REQUESTS + n) * gap for n in range(_EVEN_REQUESTS)))
    busy = conjunction(_busy_conditions(block, reads[0], position.loops[position.loops.index(at) + 1 :]))
    hinted = replace(at, body=(*(hints if busy is TRUE else (If(busy, hints),)), *at.body))
    (around,) = replaced_in(loop, {at: (hinted,)})
    assert isinstance(around, For)
    named = Let(gap, simplify(ceildiv(step, _EVEN_REQUESTS)))
    return replaced(func, {loop: (replace(around, body=(named, *around.body)),)})


def _with_fixed_data(func: PrimFunc, region: Region, reads: Sequence[Access], depth: int) -> Region:
    """An index that is data is one place, if it is an input's element that the loops from `depth` on leave alone.

    The hints read it too, so it must be there whether or not the block runs.
    """
    site, starts, extents = reads[0].site, list(region.starts), list(region.extents)
    moving, analyzer = site.running(depth - 1), site.outer(depth).analyzer
    for axis, index in enumerate(reads[0].indices):
        if isinstance(index, Load) and all(read.indices[axis] is index for read in reads):
            index = load_at(index, {var: start for var, (start, extent) in moving.items() if extent is ONE})
            is_input = index.buffer in func.buffers and not footprint(func).writes(index.buffer)
            places = zip(index.indices, index.buffer.shape)
            is_there = all(at.pure and lies_within(analyzer, at, ZERO, size) for at, size in places)
            if is_input and is_there and index.vars.isdisjoint(moving):
                starts[axis], extents[axis] = index, ONE
    return Region(region.buffer, tuple(starts), tuple(extents))


def _hints(start: Address, distances: Iterable[Expr]) -> Body:
    return tuple(Evaluate(Call("prefetch", (start, distance), "int32")) for distance in distances)


def _busy_conditions(block: Block, read: Access, inner: Sequence[For]) -> list[Expr]:
    """When symbolic sizes let the `inner` loops use what they read a few times."""
    point: dict[Var, Expr] = {}
    for loop in inner:
        reuses = loop.kind is LoopKind.UNROLLED and not any(loop.var in index.vars for index in read.indices)
        point[loop.var] = loop.start + (minimum(loop.extent, _LEAST_USES) - 1 if reuses else 0)
    conditions = (simplify(each) for each in conjuncts(substitute(block.predicate, point)) if each.pure)
    return [each for each in conditions if any(isinstance(var, SizeVar) for var in each.vars)]


def _busy_iterations(block: Block, read: Access, loop: For, loops: Sequence[For]) -> Expr:
    extent = loop.extent
    for condition in _busy_conditions(block, read, loops[loops.index(loop) + 1 :]):
        if (limit := iterations_passing(Analyzer(), condition, loop)) is not None:
            extent = maximum(minimum(extent, limit), 1)
    return extent


def _require_nested(block: Block, loops: Sequence[For], loop: For, at: For) -> None:
    if loop not in loops or at not in loops[loops.index(loop) :]:
        reason = f'both loops must be around block "{block.name}", the second inside the first'
        raise Refusal(reason, block, "Choose them from get_loops of the block.")
    for each in loops[: loops.index(at) + 1]:
        if each.kind is LoopKind.VECTORIZED or not (each.start.pure and each.extent.pure):
            reason = f"the requests would be made inside loop {each.var.name}, which is vectorised or depends on data"
            raise Refusal(reason, each, "Choose a loop further out.")


def _contiguous_bytes(region: Region, loop: For) -> Expr:
    buffer = region.buffer
    reach = strided_length(region.extents, buffer.element_strides)
    if simplify(reach) is not simplify(product(region.extents)):
        reason = f"what one iteration of loop {loop.var.name} reads of {buffer.name} is not contiguous"
        raise Refusal(reason, loop, "Pack it first, with cache_read and transform_layout.")
    return reach * dt.itemsize(buffer.dtype)
