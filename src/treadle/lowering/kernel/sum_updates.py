"""Fusing the multiplication and the addition in the update of a sum. No back end fuses any by itself.

Anywhere else that would change answers: `a * a - b * b` would not be 0 where `a` is `b`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from treadle.analysis.structure import store_accumulation
from treadle.ir.expr import Binary, Buffer, Expr, Load, Select, Var, select
from treadle.ir.math import fmuladd
from treadle.ir.stmt import Allocate, Body, For, Let, Stmt, Store
from treadle.ir.visit import map_bodies, subexpressions, updated


def is_sum_update(store: Store) -> bool:
    fold = store_accumulation(store) if store.buffer.dtype in ("float32", "float64") else None
    return fold is not None and fold.op == "+"


def restarted_by(stmt: Stmt) -> set[Buffer]:
    """The buffers that a statement allocates or overwrites, under no condition of its own. No sum spans it."""
    match stmt:
        case For():
            return {buffer for inner in stmt.body for buffer in restarted_by(inner)}
        case Allocate() | Store() if not (isinstance(stmt, Store) and is_sum_update(stmt)):
            return {stmt.buffer}
    return set()


def fuse_sum_updates(body: Body) -> Body:
    return _fuse((), {}, body)


def _fuse(loops: tuple[Var, ...], outer_depths: Mapping[Buffer | Var, int], body: Body) -> Body:
    """A buffer's depth is how many of the `loops` are around its last restart, and a name's, around its definition."""
    depths = dict(outer_depths)
    depths.update((stmt.var, len(loops)) for stmt in body if isinstance(stmt, Let))
    depths.update((buffer, len(loops)) for stmt in body for buffer in restarted_by(stmt))

    def fused(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Store):
            return map_bodies(stmt, partial(_fuse, (*loops, stmt.var) if isinstance(stmt, For) else loops, depths))
        element = Load(stmt.buffer, stmt.indices)
        depth = max(depths.get(each, 0) for each in (stmt.buffer, *element.vars))
        is_summed = is_sum_update(stmt) and not element.vars.issuperset(loops[depth:])
        return updated(stmt, value=_contracted(stmt.value, element)) if is_summed else stmt

    return tuple(map(fused, body))


def _contracted(value: Expr, total: Load) -> Expr:
    """Only the products that are added straight to the running `total`."""
    match value:
        case Select(condition, then, otherwise):
            return select(condition, _contracted(then, total), otherwise)
        case Binary("+" | "-" as op, so_far, term):
            if total not in set(subexpressions(so_far)):
                so_far, term = term, so_far
            so_far = _contracted(so_far, total)
            if isinstance(term, Binary) and term.op == "*":
                return fmuladd(term.a if op == "+" else -term.a, term.b, so_far)
            return Binary(op, so_far, term)
    return value
