"""The primitive that keeps what overlapping tiles share in a ring, so that it is computed once."""

from dataclasses import replace
from typing import NamedTuple

from treadle.analysis.accesses import footprint
from treadle.analysis.coverage import reaches
from treadle.analysis.regions import swept_spans
from treadle.analysis.sites import Access, Site
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ONE, Buffer, Const, Expr, conjunction, conjuncts
from treadle.ir.stmt import Block, PrimFunc
from treadle.ir.visit import substitution
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.legality.dataflow import Stretch, require_intermediate, require_sole_writer, scope_footprint
from treadle.scheduling.primitives.buffers import nth_buffer
from treadle.scheduling.primitives.layout import require_plain_accesses, with_layout
from treadle.scheduling.state import Rolled, ScheduleState
from treadle.scheduling.tree import Refusal, current, plain_position, replaced, statements

_TILE_FIRST = "Tile its consumer, and move it under the outer loops with compute_at."


class _Overlap(NamedTuple):
    """Along `axis`, the loop at `level` moves a window of `size` on by less than that. `repeats` is what they share."""

    level: int
    axis: int
    size: int
    repeats: Expr


def rolling_buffer(state: ScheduleState, block: BlockLike, write_buffer_index: int) -> None:
    """Has a producer that computes overlapping tiles skip the overlap, and keep its n-th output in a ring.

    The ring is along the dimension that the outermost of those loops moves over. They can no longer be parallel.

    Before::

        @T.prim_func
        def main(A: T.Buffer((10,), "float32"), C: T.Buffer((8,), "float32")):
            B = T.alloc_buffer((10,), "float32")
            for t in range(2):
                for i in range(6):
                    with T.block("B"):
                        vi = T.axis.spatial(10, t * 4 + i)
                        B[vi] = A[vi] * 2
                for i in range(4):
                    with T.block("C"):
                        vi = T.axis.spatial(8, t * 4 + i)
                        C[vi] = B[vi] + B[vi + 2]

    Step::

        sch.rolling_buffer("B", 0)

    After::

        @T.prim_func
        def main(A: T.Buffer((10,), "float32"), C: T.Buffer((8,), "float32")):
            T.func_attr({"scheduled_blocks": ("B", "C")})
            B = T.alloc_buffer((6,), "float32")
            for t in range(2):
                for i in range(6):
                    with T.block("B"):
                        vi = T.axis.spatial(10, t * 4 + i)
                        T.where(1 > t or i >= 2)
                        B[vi % 6] = A[vi] * T.float32(2.0)
                for i in range(4):
                    with T.block("C"):
                        vi = T.axis.spatial(8, t * 4 + i)
                        C[vi] = B[vi % 6] + B[(vi + 2) % 6]
    """
    function, found = state.block(block)
    func, earlier = state.mod[function], state.rolled
    if earlier is None or earlier.result.body is not func.body:
        earlier = Rolled(func, (), func)
    result = replace(func, body=earlier.original.body)
    order = [stmt.identity for stmt in statements(func.body) if isinstance(stmt, Block)]
    outputs = sorted(
        (*earlier.outputs, (found, write_buffer_index)), key=lambda output: -order.index(output[0].identity)
    )
    for producer, number in outputs:
        result = _roll(result, current(result, producer), number)
    state.commit(function, result)
    state.rolled = Rolled(earlier.original, tuple(outputs), state.mod[function])


def _roll(func: PrimFunc, block: Block, index: int) -> PrimFunc:
    buffer, scope = nth_buffer(block, index, write=True), plain_position(func, block).scope
    found = scope_footprint(func, scope)
    instance, writes = found.instances[block.identity], found.writes(buffer)
    require_intermediate(func, scope, block, buffer)
    require_plain_accesses(func, block, buffer)
    require_sole_writer(writes, block)
    if len(footprint(block).outside(write=True)) > 1:
        raise Refusal(f'block "{block.name}" writes more than {buffer.name}', block, "Give each result its own block.")
    reads = [read for read in found.reads(buffer) if block not in read.site.path]
    sites = [instance.site, *(read.site for read in reads)]
    depth = instance.site.shared_depth(*sites) if reads else 0
    overlaps = _overlaps(writes[0], depth)
    if not overlaps:
        reason = f'no loop around block "{block.name}" and its consumers moves over {buffer.name} in overlapping tiles'
        raise Refusal(reason, block, _TILE_FIRST)
    for read in reads:
        Stretch.around(found, depth, sites).require_recomputed(read)
    # An element that is kept must be what computing it again would give.
    Stretch.around(found, overlaps[0].level, sites).require_settled_inputs(block)
    for overlap in overlaps:
        _require_computed_before(instance, block, overlap, depth)

    predicate = conjunction((*conjuncts(block.predicate), *(simplify(~overlap.repeats) for overlap in overlaps)))
    result = replaced(func, {block: (replace(block, predicate=predicate),)})
    return _with_ring(result, buffer, overlaps[0])


def _overlaps(write: Access, depth: int) -> list[_Overlap]:
    """The outer `depth` loops that each slide one dimension of what is written, the outermost first."""
    spans, loops = swept_spans([write], depth), write.site.loops[:depth]
    variables, found = {var for var, _, _ in loops}, []
    for level, (var, start, extent) in enumerate(loops):
        moved = [axis for axis, span in enumerate(spans) if span is None or var in span.start.vars | span.extent.vars]
        ranges = [part for _, *parts in loops[level:] for part in parts]
        if len(moved) != 1 or extent is ONE or not all(part.vars.isdisjoint(variables) for part in ranges):
            continue
        span = spans[moved[0]]
        if span is None or span.width.value is None:
            continue
        stride, size = span.first.terms.get(var, 0), span.width.value + 1
        inner = {other for other, _, _ in loops[level:]}
        if 0 < stride < size and span.first.without(var).expr().vars.isdisjoint(inner):
            offset = write.site.analyzer.simplify(write.indices[moved[0]] - span.start)
            found.append(_Overlap(level, moved[0], size, (var > start) & (offset < size - stride)))
    return found


def _require_computed_before(instance: Access, block: Block, overlap: _Overlap, depth: int) -> None:
    """Each instance that will be skipped also ran in the previous iteration of the loop."""
    site, var = instance.site, instance.site.loops[overlap.level][0]
    back = substitution({var: var - 1})
    inner = tuple((loop, back(start), back(extent)) for loop, start, extent in site.loops[depth:])
    previous = Site(site.given, site.loops[:depth] + inner, tuple(map(back, site.conditions)))
    earlier = replace(instance, indices=tuple(map(back, instance.indices)), site=previous)
    skipped = replace(instance, site=site.assuming(overlap.repeats))
    settled = overlap.repeats.vars.isdisjoint(footprint(block).loop_sites)
    if not (settled and reaches(earlier, skipped, depth, in_order=False)):
        reason = f'block "{block.name}" may not have computed the overlap in the previous iteration of loop {var.name}'
        raise Refusal(reason, block, _TILE_FIRST)


def _with_ring(func: PrimFunc, buffer: Buffer, overlap: _Overlap) -> PrimFunc:
    """An element is overwritten only by one a whole window further on, when no later window holds it."""
    axis, size = overlap.axis, Const(overlap.size)

    def wrapped(*indices: Expr) -> tuple[Expr, ...]:
        return *indices[:axis], indices[axis] % size, *indices[axis + 1 :]

    ring = replace(buffer, shape=(*buffer.shape[:axis], size, *buffer.shape[axis + 1 :]))
    return with_layout(func, buffer, ring, wrapped)
