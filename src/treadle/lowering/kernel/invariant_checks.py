"""Making once, before a tile, a check that each of its iterations would make alike."""

from dataclasses import replace

from treadle.analysis.accesses import written_buffers
from treadle.analysis.structure import has_effects, is_hint, loads_in
from treadle.ir.expr import DataVar, Expr, Load, Var, static
from treadle.ir.stmt import Assert, Body, For, Let, LoopKind, Stmt
from treadle.ir.visit import (
    always_evaluated,
    bottom_up,
    expressions_in,
    map_bodies,
    map_expressions,
    map_statements,
    own_expressions,
)


def hoist_checks(body: Body) -> Body:
    return _with_indices_named(map_statements(body, _hoisted))


def _with_indices_named(body: Body) -> Body:
    """An index that has been read for its check is not read again in each iteration of the loop after that."""
    result: list[Stmt] = []
    checked: list[Load] = []
    for stmt in (map_bodies(each, _with_indices_named) for each in body):
        if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and checked:
            read, written = set(expressions_in(stmt.body)), written_buffers(stmt.body)
            kept = (load for load in checked if load in read and load.buffer not in written)
            names: dict[Expr, Var] = {load: DataVar("index", load.dtype) for load in kept}
            result += (Let(var, load) for load, var in names.items())
            stmt = replace(stmt, body=_renamed(stmt.body, names))
        if isinstance(stmt, Assert):
            reads = (x for x in always_evaluated(stmt.condition) if isinstance(x, Load))
            checked += (load for load in reads if all(index.pure for index in load.indices))
        else:
            checked = []
        result.append(stmt)
    return tuple(result)


def _hoisted(loop: Stmt) -> Stmt | Body:
    """Only what a loop that is sure to run starts with, so the first check to fail is still the same."""
    if not isinstance(loop, For) or (static(loop.extent) or 0) < 1:
        return loop
    checks: list[Stmt] = []
    for stmt in (stmt for stmt in loop.body if not is_hint(stmt)):
        if not (isinstance(stmt, Assert) and _is_invariant(stmt, loop)):
            break
        checks.append(stmt)
    return (*checks, replace(loop, body=tuple(x for x in loop.body if x not in checks))) if checks else loop


def _is_invariant(check: Assert, loop: For) -> bool:
    exprs = own_expressions(check)
    if any(loop.var in expr.vars for expr in exprs) or has_effects((check,)):
        return False
    return {load.buffer for load in loads_in(*exprs)}.isdisjoint(written_buffers(loop.body))


def _renamed(body: Body, names: dict[Expr, Var]) -> Body:
    return map_expressions(body, bottom_up(lambda x: names.get(x, x)))
