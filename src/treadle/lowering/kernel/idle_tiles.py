"""Ending a loop over tiles at the last one that symbolic sizes leave any work in."""

from collections.abc import Mapping
from dataclasses import replace

from treadle.analysis.structure import is_hint, iterations_passing
from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import ZERO, Expr, SizeVar, Var, conjuncts, minimum, static
from treadle.ir.stmt import Allocate, Body, For, If, LoopKind, Stmt
from treadle.ir.visit import map_statements, substitute, walk


def drop_idle_tiles(body: Body) -> Body:
    return map_statements(body, _shortened)


def _shortened(loop: Stmt) -> Stmt:
    """A loop of fixed length, around loops that take long even if they only test their guards."""
    if not (isinstance(loop, For) and loop.kind is LoopKind.SERIAL and static(loop.extent) and loop.start is ZERO):
        return loop
    if not any(isinstance(inner, For) and inner.kind is LoopKind.SERIAL for inner in walk(loop.body)):
        return loop
    limits = [limit for limit in _limits(loop.body, loop, {}) or () if any(isinstance(x, SizeVar) for x in limit.vars)]
    simplest = min(limits, key=lambda limit: (limit.depth, str(limit)), default=None)
    return loop if simplest is None else replace(loop, extent=minimum(simplest, loop.extent))


def _limits(body: Body, loop: For, starts: Mapping[Var, Expr]) -> set[Expr] | None:
    """Numbers of the loop's iterations after which `body` does nothing. None if it never does anything.

    `starts` are those of the loops in between.
    """
    common: set[Expr] | None = None
    for stmt in body:
        match stmt:
            case _ if isinstance(stmt, Allocate) or is_hint(stmt):
                continue
            case For(var, extent, inner) if stmt.start.pure and extent.pure:
                found = _limits(inner, loop, {**starts, var: substitute(stmt.start, starts)})
            case If(condition, inner, ()) if condition.pure:
                found = _limits(inner, loop, starts)
                own = (_limit(part, loop, starts) for part in conjuncts(condition))
                found = None if found is None else found | {limit for limit in own if limit is not None}
            case _:
                return set()
        common = found if common is None else common if found is None else common & found
    return common


def _limit(condition: Expr, loop: For, starts: Mapping[Var, Expr]) -> Expr | None:
    """Only of a condition that the loops in between make harder to meet as they go on."""
    analyzer = Analyzer()
    forms = analyzer.inequalities(condition)
    if len(forms) != 1 or not condition.exact:
        return None
    moving = ((atom, scale) for atom, scale in forms[0].terms.items() if not atom.vars.isdisjoint(starts))
    if not all(atom in starts and scale < 0 for atom, scale in moving):
        return None
    return iterations_passing(analyzer, substitute(condition, starts), loop)
