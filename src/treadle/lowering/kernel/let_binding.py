"""Naming parts of an expression that would grow too deep once its functions and half precision are written out."""

from __future__ import annotations

from treadle import dtype as dt
from treadle.arith.analyzer import negate
from treadle.ir.expr import MULTIPLY_ADDS, TRUE, Call, Const, DataVar, Expr, Select, select
from treadle.ir.stmt import Assert, Body, If, Let, Stmt, Store
from treadle.ir.visit import map_own_expressions, map_statements, own_expressions, same

_EXPANDED = 50
"""More levels than any one operation grows to."""
_MOST_LEVELS = 120
"""With one more operation on top, this stays well within what an expression may have."""


def shorten_expressions(body: Body) -> Body:
    return map_statements(body, _shorten)


def _shorten(stmt: Stmt) -> Stmt | Body:
    if not isinstance(stmt, Store | Let | If | Assert) or all(expr.depth <= 4 for expr in own_expressions(stmt)):
        return stmt
    cutter = _Cutter()
    shorter = map_own_expressions(stmt, lambda expr: cutter.cut(expr, TRUE))
    return (*cutter.lets, shorter)


class _Cutter:
    def __init__(self) -> None:
        self.lets: list[Let] = []
        self._done: dict[tuple[Expr, Expr], Expr] = {}
        self._levels: dict[Expr, int] = {}

    def cut(self, expr: Expr, evaluated: Expr) -> Expr:
        """`evaluated` is when the selects around choose `expr`. A part that is named reads memory only then."""
        if not expr.operands or (expr.exact and expr.dtype in (dt.INDEX, "bool")):
            return expr
        known = self._done.get((expr, TRUE), self._done.get((expr, evaluated)))
        if known is not None:
            return known
        operands: list[Expr] = []
        for position, operand in enumerate(expr.operands):
            when = evaluated
            if isinstance(expr, Select) and position and not operand.pure:
                when = select(evaluated, operands[0] if position == 1 else negate(operands[0]), False)
            operands.append(self.cut(operand, when))
        shorter = expr if same(operands, expr.operands) else expr.with_operands(operands)
        self._done[expr, evaluated] = self._named_if_deep(shorter, evaluated)
        return self._done[expr, evaluated]

    def _named_if_deep(self, expr: Expr, evaluated: Expr) -> Expr:
        is_function = isinstance(expr, Call) and expr.op not in MULTIPLY_ADDS
        expands = is_function or any(dt.is_half(part.dtype) for part in (expr, *expr.operands))
        below = max((self._levels.get(operand, operand.depth) for operand in expr.operands), default=0)
        self._levels[expr] = below + (_EXPANDED if expands and expr.operands else 1)
        if self._levels[expr] <= _MOST_LEVELS or expr.dtype == dt.HANDLE:
            return expr
        value = expr if expr.pure else select(evaluated, expr, Const(0, expr.dtype))
        self.lets.append(Let(DataVar("part", expr.dtype), value))
        return self.lets[-1].var
