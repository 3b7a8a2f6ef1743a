"""Letting the lanes past the edge of a register tile sum zeros. A guard would cost a blend for each multiply-add."""

from treadle.analysis.structure import has_effects
from treadle.ir.expr import Buffer, Const, Expr, Load, Var, select
from treadle.ir.stmt import Allocate, Body, For, If, Let, LoopKind, Stmt, Store
from treadle.ir.visit import bottom_up, expressions_in, map_bodies, map_statements, same, substitute, updated, walk

_LANE = Var("lane")


def unguard_idle_lanes(body: Body) -> Body:
    """If every store to a tile skips the same lanes, nothing can read those, so only the inputs need the guard."""
    body = tuple(map_bodies(stmt, unguard_idle_lanes) for stmt in body)
    for stmt in body:
        if isinstance(stmt, Allocate) and stmt.buffer.dtype in ("float32", "float64"):
            body = _unguarded(body, stmt.buffer)
    return body


def _unguarded(body: Body, tile: Buffer) -> Body:
    inside = list(walk(body))
    stores = [stmt for stmt in inside if isinstance(stmt, Store) and stmt.buffer is tile]
    guards = [found[0] for stmt in inside if (found := _guarded_store(stmt, tile))]
    varying = {stmt.var for stmt in inside if isinstance(stmt, For | Let)}
    if len(guards) != len(stores) or len(set(guards)) != 1 or guards[0].vars & varying:
        return body

    def rewrite(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, For) and (found := _guarded_store(stmt, tile))):
            return stmt
        guard, store = substitute(guards[0], {_LANE: stmt.var}), found[1]

        def masked(expr: Expr) -> Expr:
            is_input = isinstance(expr, Load) and expr is not Load(tile, store.indices)
            return select(guard, expr, Const(0, expr.dtype)) if is_input else expr

        return updated(stmt, body=(updated(store, value=bottom_up(masked)(store.value)),))

    return map_statements(body, rewrite)


def _guarded_store(loop: Stmt, tile: Buffer) -> tuple[Expr, Store] | None:
    """Of a vectorised loop along the tile's rows, whose arithmetic cannot fail on zeros. The guard is of `_LANE`."""
    match loop:
        case For(lane, extent, (If(guard, (Store() as store,), ()),), LoopKind.VECTORIZED, Const(0)):
            is_along = store.buffer is tile and same((*store.indices[-1:], *tile.shape[-1:]), (lane, extent))
            is_float = all(x.pure or x.dtype == tile.dtype for x in expressions_in((store,)))
            if is_along and is_float and guard.pure and lane in guard.vars and not has_effects((store,)):
                return substitute(guard, {lane: _LANE}), store
    return None
