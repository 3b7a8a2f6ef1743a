"""Making once, before a tile, a check that each of its iterations would make alike."""

from dataclasses import replace

from treadle.analysis.accesses import written_buffers
from treadle.analysis.structure import has_effects, is_hint, loads_in
from treadle.ir.expr import static
from treadle.ir.stmt import Assert, Body, For, Stmt
from treadle.ir.visit import map_statements, own_expressions


def hoist_checks(body: Body) -> Body:
    return map_statements(body, _hoisted)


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
