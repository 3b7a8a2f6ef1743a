"""Letting the lanes past the edge of a register tile compute. A guard would cost a blend for each multiply-add."""

from collections import Counter

from treadle.analysis.structure import has_effects
from treadle.arith.analyzer import Analyzer, negate
from treadle.ir.expr import ZERO, Buffer, Const, Expr, Load, Var, select, static
from treadle.ir.stmt import Allocate, Body, For, If, Let, LoopKind, Stmt, Store
from treadle.ir.visit import always_evaluated, bottom_up, expressions_in, map_bodies, same, substitute, updated, walk

_LANE = Var("lane")


def unguard_idle_lanes(body: Body, analyzer: Analyzer, tiles: frozenset[Buffer] = frozenset()) -> Body:
    """If every store to a tile skips the same lanes, nothing can read those, so only the inputs need the guard."""
    tiles |= _with_idle_lanes(body)
    return tuple(_unguarded(stmt, analyzer, tiles) for stmt in body)


def _unguarded(stmt: Stmt, analyzer: Analyzer, tiles: frozenset[Buffer]) -> Stmt:
    match stmt:
        case For() if (found := _guarded_store(stmt)) and found[1].buffer in tiles:
            return updated(stmt, body=(_with_guarded_inputs(stmt, *found, analyzer),))
        case For():
            analyzer = analyzer.within((stmt.var, stmt.start, stmt.extent))
        case If(condition, body, otherwise):
            body = unguard_idle_lanes(body, analyzer.assuming(condition), tiles)
            otherwise = otherwise and unguard_idle_lanes(otherwise, analyzer.assuming(negate(condition)), tiles)
            return updated(stmt, body=body, otherwise=otherwise)
    return map_bodies(stmt, lambda body: unguard_idle_lanes(body, analyzer, tiles))


def _with_idle_lanes(body: Body) -> set[Buffer]:
    """The body's own tiles whose stores are all under one guard, which picks the same lanes while the tile lives."""
    allocated = (stmt.buffer for stmt in body if isinstance(stmt, Allocate) and stmt.buffer.shape)
    guards: dict[Buffer, list[Expr]] = {tile: [] for tile in allocated if (static(tile.shape[-1]) or 0) >= 2}
    inside = list(walk(body)) if guards else []
    for loop in inside:
        if isinstance(loop, For) and (found := _guarded_store(loop)) and found[1].buffer in guards:
            guards[found[1].buffer].append(substitute(found[0], {loop.var: _LANE}))
    stores = Counter(stmt.buffer for stmt in inside if isinstance(stmt, Store))
    varying = {stmt.var for stmt in inside if isinstance(stmt, For | Let)}
    return {
        tile
        for tile, own in guards.items()
        if len(set(own)) == 1 and len(own) == stores[tile] and own[0].vars.isdisjoint(varying)
    }


def _guarded_store(loop: For) -> tuple[Expr, Store] | None:
    """Of a vectorised loop along a whole row, whose arithmetic cannot fail whatever it is given."""
    match loop.kind, loop.body:
        case LoopKind.VECTORIZED, (If(guard, (Store() as store,), ()),) if guard.pure and loop.var in guard.vars:
            is_float = all(x.pure or x.dtype in ("float32", "float64") for x in expressions_in((store,)))
            if is_float and _is_whole_row(Load(store.buffer, store.indices), loop) and not has_effects((store,)):
                return guard, store
    return None


def _is_whole_row(load: Load, loop: For) -> bool:
    is_along = same((*load.indices[-1:], *load.buffer.shape[-1:], loop.start), (loop.var, loop.extent, ZERO))
    return is_along and not any(loop.var in index.vars for index in load.indices[:-1])


def _with_guarded_inputs(loop: For, guard: Expr, store: Store, analyzer: Analyzer) -> Store:
    """If the first lane runs, the row that it reads exists, as in a packed panel."""
    entered = always_evaluated(store.value) if analyzer.prove(substitute(guard, {loop.var: ZERO})) else []

    def masked(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr is Load(store.buffer, store.indices):
            return expr
        exists = any(expr is each for each in entered) and (loop.var not in expr.vars or _is_whole_row(expr, loop))
        return expr if exists else select(guard, expr, Const(0, expr.dtype))

    return updated(store, value=bottom_up(masked)(store.value))
