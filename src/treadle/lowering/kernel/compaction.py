"""Allocating each buffer inside the innermost loop that can own it, and only as large as one iteration needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.analysis.accesses import Footprint, footprint
from treadle.analysis.coverage import private_depth
from treadle.analysis.regions import swept_spans
from treadle.analysis.sites import Access, Site
from treadle.analysis.views import contradicted_stride, exposed_views
from treadle.arith.analyzer import Analyzer
from treadle.arith.spans import Span, sweep
from treadle.ir.expr import ZERO, Address, Buffer, Const, Expr, Var, static
from treadle.ir.stmt import Allocate, Body, Evaluate, For, PrimFunc, Stmt, While
from treadle.ir.visit import bodies, expressions_in, map_bodies, map_statements, redirect_accesses, updated
from treadle.lowering.kernel.alignment import Alignment, aligned, requested_alignments

_LARGEST_TILE = 4096
"""A larger bound on what an iteration touches may be far more than a symbolic size turns out to be."""


class Compaction(NamedTuple):
    """`buffer` holds the old one from `origin` on. It is allocated in the loop of `owner`, or else where it was."""

    buffer: Buffer
    origin: tuple[Expr, ...]
    owner: Var | None


def plan_compaction(func: PrimFunc) -> dict[Buffer, Compaction]:
    found = footprint(func)
    addressed = {expr.buffer for expr in expressions_in(func.body) if isinstance(expr, Address)}
    alignments = requested_alignments(func.body)
    plan = {
        buffer: _plan(found, buffer, depth, buffer in addressed, alignments.get(buffer))
        for buffer, depth in allocation_depths(func.body, 0)
        if buffer in found.by_buffer
    }
    for view, buffer in exposed_views(func):  # foreign code that is not told the strides assumes the old ones
        if buffer in plan and (not view.strides or contradicted_stride(func, view, plan[buffer].buffer)):
            plan[buffer] = Compaction(buffer, (ZERO,) * len(buffer.shape), plan[buffer].owner)
    return plan


def allocation_depths(body: Body, depth: int) -> Iterator[tuple[Buffer, int]]:
    """Each buffer that the statements allocate, with the number of loops around its allocation."""
    for stmt in body:
        if isinstance(stmt, Allocate) and stmt.offset is None:
            yield stmt.buffer, depth
        for inner in bodies(stmt):
            yield from allocation_depths(inner, depth + isinstance(stmt, For | While))


def _plan(found: Footprint, buffer: Buffer, own_depth: int, addressed: bool, alignment: Alignment | None) -> Compaction:
    accesses = found.by_buffer[buffer]
    loops = [var for var, _, _ in accesses[0].site.loops]
    depth = max(own_depth, private_depth(found, buffer))
    while depth > own_depth and loops[depth - 1] not in found.loop_sites:  # a `while`
        depth -= 1
    owner = loops[depth - 1] if depth > own_depth else None
    escapes = addressed and any(access.is_foreign for access in accesses)
    if buffer.strides or escapes or (addressed and depth == 0 and not alignment):
        return Compaction(buffer, (ZERO,) * len(buffer.shape), owner)
    smaller, origin = smallest_box(accesses, depth)
    return Compaction(aligned(smaller, alignment) if alignment else smaller, origin, owner)


def smallest_box(accesses: Sequence[Access], depth: int) -> tuple[Buffer, tuple[Expr, ...]]:
    """A buffer for what the accesses touch in one iteration of their outer `depth` loops, and where it begins."""
    buffer, loops = accesses[0].buffer, [var for var, _, _ in accesses[0].site.loops]
    around, spans = accesses[0].site.outer(depth), swept_spans(accesses, depth)
    boxes = [_smaller(around.analyzer, span, size, loops) for span, size in zip(spans, buffer.shape)]
    shape = tuple(_largest(around, extent) for _, extent in boxes)
    return replace(buffer, shape=shape), tuple(start for start, _ in boxes)


def _smaller(analyzer: Analyzer, span: Span | None, size: Expr, loops: list[Var]) -> tuple[Expr, Expr]:
    if span is None:
        return ZERO, size
    if not span.extent.vars.isdisjoint(loops):  # such as a last tile that is shorter
        most = analyzer.bounds(span.width)[1] + 1
        return (span.start, Const(int(most))) if 0 < most < (static(size) or _LARGEST_TILE) else (ZERO, size)
    if span.width.value is None and not analyzer.prove(span.extent <= size):
        return ZERO, size
    return (ZERO, size) if analyzer.prove(size <= span.extent) else (span.start, span.extent)


def _largest(around: Site, extent: Expr) -> Expr:
    """A size that differs from one iteration of the loops around to the next is reserved at its largest."""
    running = around.running(0)
    span = None if extent.vars.isdisjoint(running) else sweep(around.analyzer, extent, running)
    return extent if span is None else (span.first + span.width).expr()


def compact_buffers(body: Body, plan: dict[Buffer, Compaction]) -> Body:
    def redirect(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        if buffer not in plan:
            return buffer, indices
        return plan[buffer].buffer, tuple(index - start for index, start in zip(indices, plan[buffer].origin))

    def allocate(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Allocate) and stmt.buffer in plan:
            return Allocate(plan[stmt.buffer].buffer) if plan[stmt.buffer].owner is None else ()
        if isinstance(stmt, For):
            owned = (Allocate(each.buffer) for each in plan.values() if each.owner is stmt.var)
            return updated(stmt, body=(*owned, *stmt.body))
        return stmt

    return map_statements(redirect_accesses(_without_stray_hints(body, plan, {None}), redirect), allocate)


def _without_stray_hints(body: Body, plan: dict[Buffer, Compaction], around: set[Var | None]) -> Body:
    """Drops each prefetch of a buffer that exists only inside some other loop."""

    def is_stray(stmt: Stmt) -> bool:
        operands = stmt.value.operands if isinstance(stmt, Evaluate) else ()
        return any(isinstance(x, Address) and x.buffer in plan and plan[x.buffer].owner not in around for x in operands)

    def visit(stmt: Stmt) -> Stmt:
        inside = around | {stmt.var} if isinstance(stmt, For) else around
        return map_bodies(stmt, lambda inner: _without_stray_hints(inner, plan, inside))

    return tuple(visit(stmt) for stmt in body if not is_stray(stmt))
