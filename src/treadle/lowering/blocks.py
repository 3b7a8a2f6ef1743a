"""Replacing each block by plain statements."""

from __future__ import annotations

from treadle.analysis.accesses import resolve_match
from treadle.ir.expr import TRUE, Expr, conjunction
from treadle.ir.stmt import Allocate, AxisKind, Block, Body, If, Let, Stmt
from treadle.ir.visit import map_statements, redirect_accesses, substitute_body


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
    if matches := {match.buffer: match for match in stmt.matches}:
        body = redirect_accesses(body, lambda buffer, indices: resolve_match(matches, buffer, indices))
    # A binding that reads memory is evaluated once, before the body can change what it reads.
    lets = tuple(Let(axis.var, axis.value) for axis in stmt.axes if not axis.value.pure)
    body = substitute_body(body, {axis.var: axis.value for axis in stmt.axes if axis.value.pure})
    return _guarded(stmt.predicate, lets + body)


def _guarded(condition: Expr, body: Body) -> Body:
    return body if condition is TRUE else (If(condition, body),)
