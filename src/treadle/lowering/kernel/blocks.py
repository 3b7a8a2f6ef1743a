"""Replacing each block by plain statements."""

from __future__ import annotations

from dataclasses import replace

from treadle.analysis.accesses import resolve_match
from treadle.ir.expr import TRUE, Expr, Var, conjunction
from treadle.ir.stmt import Allocate, AxisKind, Block, Body, If, Let, Match, PrimFunc, Stmt
from treadle.ir.visit import (
    map_statements,
    redirect_accesses,
    replace_buffers,
    substitute_body,
    substitution,
    updated,
    walk,
)


def shapes_in_loops(func: PrimFunc) -> PrimFunc:
    """Writes the shapes of a block's buffers in terms of the loops around it, since its axes are about to go."""

    def rewrite(stmt: Stmt) -> Stmt | Body:
        if not isinstance(stmt, Block):
            return stmt
        expand = substitution({axis.var: axis.value for axis in stmt.axes if axis.value.pure})
        buffers = [each.buffer for each in walk((stmt,)) if isinstance(each, Allocate)]
        changed = {old: new for old in buffers if (new := updated(old, shape=tuple(map(expand, old.shape)))) is not old}
        return replace_buffers((stmt,), changed) if changed else stmt

    return updated(func, body=map_statements(func.body, rewrite))


def remove_blocks(body: Body) -> Body:
    return map_statements(body, _open)


def _open(stmt: Stmt) -> Stmt | Body:
    if not isinstance(stmt, Block):
        return stmt
    body = stmt.body
    if stmt.init:
        first = conjunction(axis.var == axis.start for axis in stmt.axes_of(AxisKind.REDUCE))
        allocations = tuple(each for each in body if isinstance(each, Allocate))  # init sees the block's buffers too
        rest = tuple(each for each in body if not isinstance(each, Allocate))
        body = (*allocations, *_guarded(first, stmt.init), *rest)
    # What reads memory is evaluated once, before the body can change what it reads.
    lets = tuple(Let(axis.var, axis.value) for axis in stmt.axes if not axis.value.pure)
    if stmt.matches:
        named = {x: Var("corner") for match in stmt.matches for x in match.source.starts if not x.pure}
        matches = {m.buffer: _with_named_starts(m, named) for m in stmt.matches}
        body = (*(Let(var, start) for start, var in named.items()), *body)
        body = redirect_accesses(body, lambda buffer, indices: resolve_match(matches, buffer, indices))
    body = substitute_body(body, {axis.var: axis.value for axis in stmt.axes if axis.value.pure})
    return _guarded(stmt.predicate, lets + body)


def _with_named_starts(match: Match, named: dict[Expr, Var]) -> Match:
    return replace(match, source=replace(match.source, starts=tuple(named.get(x, x) for x in match.source.starts)))


def _guarded(condition: Expr, body: Body) -> Body:
    return body if condition is TRUE else (If(condition, body),)
