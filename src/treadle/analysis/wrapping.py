"""Making it explicit where arithmetic on indices may wrap, so that nothing is proved as if it could not.

`Expr.exact` goes by an expression alone, and knows no loop's range. Here each sum or product gets a bound on its
magnitude, as a polynomial in the function's sizes. One that may not fit is spelled in uint64, which is not exact.

No buffer has more than `LARGEST_SIZE` elements, and no loop ends after more iterations. That limits the products of
sizes that ordinary kernels use, so those stay as they are.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from treadle import dtype as dt
from treadle.ir.expr import COMPARISONS, Binary, Call, Cast, Const, Element, Expr, Select, SizeVar, Var, product
from treadle.ir.graph import LARGEST_SIZE
from treadle.ir.stmt import Allocate, Block, Body, For, Let, PrimFunc, Stmt, Store
from treadle.ir.visit import map_bodies, map_operands, map_own_expressions, updated, walk

_Factors: TypeAlias = frozenset[tuple[Expr, int]]
"""Sizes, each with its power."""
_Bound: TypeAlias = dict[_Factors, float]
_Count: TypeAlias = tuple[float, Counter[Expr]]
"""A coefficient and sizes, whose product is at most `LARGEST_SIZE`."""

_ANY = 2.0**63
_ROOMY = 2.0**62
"""A comparison moves terms from side to side, so each side keeps to half of the range."""
_CONSTANT: _Factors = frozenset()
_MOST_TERMS = 64


def mark_wrapping(func: PrimFunc) -> PrimFunc:
    """The function itself, if none of its exact arithmetic can wrap."""
    stmts = list(walk(func.body))
    buffers = (*func.buffers, *(stmt.buffer for stmt in stmts if isinstance(stmt, Allocate)))
    counts = [product(buffer.shape) for buffer in buffers]
    lengths = (*counts, *(stmt.extent for stmt in stmts if isinstance(stmt, For)))
    counting = {var for length in lengths for var in length.vars}
    data = {var for var in func.sizes if var not in counting and not isinstance(var, SizeVar)}
    return updated(func, body=_Marker(frozenset(func.sizes), {}, data, ()).knowing(counts).body(func.body))


def _is_ring(expr: Expr) -> bool:
    """Whether it is an operation on indices that wrapping lets one rearrange."""
    return expr.dtype == dt.INDEX and isinstance(expr, Binary | Call) and expr.op in ("+", "-", "*", "neg")


def _unsigned(expr: Expr) -> Expr:
    return expr.with_operands(list(map(_unsigned, expr.operands))) if _is_ring(expr) else expr.astype("uint64")


def _sum(*bounds: _Bound) -> _Bound:
    total: _Bound = {}
    for bound in bounds:
        for factors, coefficient in bound.items():
            total[factors] = total.get(factors, 0) + coefficient
    return total if len(total) <= _MOST_TERMS else {_CONSTANT: _ANY}


def _product(a: _Bound, b: _Bound) -> _Bound:
    def joined(x: _Factors, y: _Factors) -> _Factors:
        return frozenset((Counter(dict(x)) + Counter(dict(y))).items()) if x and y else x or y

    return _sum(*({joined(x, y): min(m * n, _ANY)} for x, m in a.items() for y, n in b.items()))


class _Marker:
    """`bounds` are those of the variables. Lowering takes nothing on trust about `data`, so that is left alone."""

    def __init__(self, sizes: frozenset[Var], bounds: dict[Var, _Bound], data: set[Var], counts: tuple[_Count, ...]):
        self._sizes, self._bounds, self._data, self._counts = sizes, bounds, data, counts
        self._counted = {factor for _, factors in counts for factor in factors}
        self._found: dict[Expr, _Bound] = {}
        self._marked: dict[Expr, Expr] = {}

    def knowing(self, lengths: Iterable[Expr]) -> _Marker:
        new = [count for count in map(self._as_count, lengths) if count[1] and count not in self._counts]
        return _Marker(self._sizes, self._bounds, self._data, (*self._counts, *new)) if new else self

    def _as_count(self, length: Expr) -> _Count:
        match length:
            case Const(value):
                return max(value, 1), Counter()
            case Binary("*", a, b):
                (m, x), (n, y) = self._as_count(a), self._as_count(b)
                return m * n, x + y
            case Binary("+" | "-" | "max", a, Const(value)) if abs(value) < LARGEST_SIZE:
                return self._as_count(a)
            case Binary("//", a, Const(divisor)) if divisor > 0:
                coefficient, factors = self._as_count(a)
                return coefficient / divisor, factors
        return 1, Counter([length] if length.exact and length.vars <= self._sizes else [])

    def body(self, body: Body) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, stmt: Stmt) -> Stmt:
        inner = self.knowing([stmt.extent]) if isinstance(stmt, For) else self
        match stmt:
            case For(var, extent):
                steps = inner._bound(extent)
                if (most := inner._most(steps)) > _ROOMY or not self._is_trusted(extent):
                    steps = {_CONSTANT: min(most, LARGEST_SIZE)}
                self._bounds[var] = _sum(inner._bound(stmt.start), steps)
            case Let(var, value):
                self._define(var, value, self._bound(value))
            case Block():
                for axis in stmt.axes:  # after a fuse, the domain says more than the value does
                    bound = self._bound(axis.value)
                    is_loose = bound.keys() != {_CONSTANT} and self._most(bound) <= _ROOMY
                    domain = _sum(self._bound(axis.start), self._bound(axis.extent)) if is_loose else bound
                    self._define(axis.var, axis.value, domain)
        # A sum that is an index or a range is only ever compared with limits in ways that allow for its wrapping.
        new = map_own_expressions(stmt, inner._mark)
        if isinstance(new, Store | Let):
            new = updated(new, value=inner._settled(new.value))
        return map_bodies(new, inner.body)

    def _define(self, var: Var, value: Expr, bound: _Bound) -> None:
        self._bounds[var] = bound
        if not self._is_trusted(value):
            self._data.add(var)

    def _is_trusted(self, expr: Expr) -> bool:
        return expr.exact and expr.vars.isdisjoint(self._data)

    def _mark(self, expr: Expr) -> Expr:
        if not expr.operands:
            return expr
        if expr not in self._marked:
            new = map_operands(expr, self._mark)
            if not (_is_ring(new) or isinstance(new, Element)):
                is_comparison = isinstance(new, Binary) and new.op in COMPARISONS
                new = map_operands(new, lambda operand: self._settled(operand, is_comparison))
            self._marked[expr] = new
        return self._marked[expr]

    def _settled(self, expr: Expr, is_compared: bool = False) -> Expr:
        """For where the value itself matters. Even a parameter may wrap as a comparison is rearranged."""
        may_wrap = _is_ring(expr) or (is_compared and expr.dtype == dt.INDEX and bool(expr.vars & self._sizes))
        if may_wrap and self._is_trusted(expr) and self._most(self._bound(expr)) > _ROOMY:
            return Cast(_unsigned(expr), dt.INDEX)
        return expr

    def _bound(self, expr: Expr) -> _Bound:
        if expr not in self._found:
            bound = self._derive(expr)
            is_size = expr in self._sizes or (expr in self._counted and bound.keys() != {_CONSTANT})
            self._found[expr] = {frozenset({(expr, 1)}): 1} if is_size else bound
        return self._found[expr]

    def _derive(self, expr: Expr) -> _Bound:
        of = self._bound
        if expr.dtype != dt.INDEX:
            return {_CONSTANT: min(2.0 ** dt.BITS.get(expr.dtype, 64), _ANY) if expr.dtype != "bool" else 1}
        match expr:
            case Const(value):
                return {_CONSTANT: abs(value)}
            case Var() if expr in self._bounds:
                return self._bounds[expr]
            case Binary("*", a, b):
                return _product(of(a), of(b))
            case Binary("<<", a, Const(shift)) if 0 <= shift < 64:
                return _product(of(a), {_CONSTANT: 2.0**shift})
            case Binary("//" | "truncdiv", a, Const(divisor)) if divisor:
                return _sum(_product(of(a), {_CONSTANT: 1 / abs(divisor)}), {_CONSTANT: 1})
            case Binary("//" | "truncdiv" | ">>", a, _) | Binary("%" | "truncmod", _, a) | Call("neg" | "abs", (a,)):
                return of(a)
            case Binary("+" | "-" | "min" | "max", a, b) | Select(_, a, b):
                return _sum(of(a), of(b))
            case Binary("&", _, Const(mask)) if mask >= 0:
                return {_CONSTANT: mask}
            case Binary("&" | "|" | "^") | Call("not"):
                return _product(_sum(*map(of, expr.operands), {_CONSTANT: 1}), {_CONSTANT: 2})
            case Cast(value) if value.dtype not in dt.FLOATS:
                return of(value)
            case Call("thread_index" | "thread_count") | Var():  # a variable that is left is a view's stride or offset
                return {_CONSTANT: 2.0**24}
        return {_CONSTANT: _ANY}

    def _most(self, bound: _Bound) -> float:
        return sum(coefficient * self._largest(Counter(dict(factors))) for factors, coefficient in bound.items())

    def _largest(self, factors: Counter[Expr]) -> float:
        """A count limits those of the factors that it has."""
        if not factors:
            return 1
        alone = math.prod(float(LARGEST_SIZE) if isinstance(size, SizeVar) else _ANY for size in factors.elements())
        shared = ((coefficient, factors - own) for coefficient, own in self._counts if factors & own)
        return min([alone, *(LARGEST_SIZE / coefficient * self._largest(rest) for coefficient, rest in shared)])
