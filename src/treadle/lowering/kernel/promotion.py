"""Holding in registers a tile of a large buffer that a loop keeps adding to."""

from __future__ import annotations

from dataclasses import replace

from treadle.analysis.structure import identity_of, is_hint, store_accumulation
from treadle.arith.analyzer import Analyzer
from treadle.arith.inverse import left_inverse
from treadle.ir.expr import TRUE, ZERO, Buffer, Expr, Load, binary, conjunction, product, static
from treadle.ir.stmt import Allocate, Body, For, If, LoopKind, Stmt, Store
from treadle.ir.visit import bottom_up, map_bodies, with_fresh_definitions
from treadle.lowering.kernel.versioning import is_tile

MOST_ELEMENTS = 512
"""As many as the largest register file holds."""


def promote_accumulators(body: Body) -> Body:
    """The loop accumulates in a small buffer, which back ends keep in registers. That then joins the large one."""
    return tuple(new for stmt in body for new in _promote(stmt) or (map_bodies(stmt, promote_accumulators),))


def _promote(stmt: Stmt) -> Body:
    loops: list[For] = []
    inner = stmt
    while isinstance(inner, For) and inner.body and all(map(is_hint, inner.body[:-1])):
        loops.append(inner)
        inner = inner.body[-1]
    if not (loops and isinstance(inner, Store) and (fold := store_accumulation(inner))):
        return ()
    element = Load(inner.buffer, inner.indices)
    tile = [loop for loop in loops if loop.var in element.vars]
    if (
        loops[0].kind is not LoopKind.SERIAL
        or loops[0] in tile
        or not all(is_tile(loop) and loop.start is ZERO for loop in tile)
    ):
        return ()
    shape, variables = tuple(loop.extent for loop in tile), [loop.var for loop in tile]
    is_held_already = _fits(inner.buffer.shape) and element.vars <= set(variables)
    if is_held_already or not _fits(shape):
        return ()
    analyzer = Analyzer().within(*((loop.var, ZERO, loop.extent) for loop in tile))
    ranges = [x for loop in loops for x in (loop.start, loop.extent)]
    if not all(x.pure for x in (*inner.indices, *ranges)) or any(x.vars & {loop.var for loop in loops} for x in ranges):
        return ()
    if left_inverse(analyzer, inner.indices, variables, inner.indices) is None:
        return ()
    held = Load(Buffer(f"{inner.buffer.name}_tile", shape, inner.buffer.dtype, "local"), variables)
    step = Store(held.buffer, held.indices, bottom_up(lambda expr: held if expr is element else expr)(inner.value))
    clear, join = (
        _copy(tile, held, identity_of(fold.op, held.dtype)),
        _copy(tile, element, binary(fold.op, element, held)),
    )
    body = (Allocate(held.buffer), *clear, *_nest(loops, step), *join)
    # The element was checked, or proved, to be in bounds only if the loops run at all.
    runs = Analyzer().simplify(conjunction(loop.extent > 0 for loop in loops))
    return body if runs is TRUE else (If(runs, body),)


def _fits(shape: tuple[Expr, ...]) -> bool:
    count = static(product(shape))
    return count is not None and count <= MOST_ELEMENTS


def _nest(loops: list[For], store: Store) -> Body:
    """The loops, with `store` in place of the last statement of the innermost."""
    body: Body = (store,)
    for loop in reversed(loops):
        body = (replace(loop, body=(*loop.body[:-1], *body)),)
    return body


def _copy(tile: list[For], target: Load, source: Expr) -> Body:
    bare = [replace(loop, body=()) for loop in tile]
    return with_fresh_definitions(_nest(bare, Store(target.buffer, target.indices, source)))
