"""What is known about indices at one point of a program: simplification, bounds and proofs.

Arithmetic that is `exact` is taken not to overflow, which `analysis.wrapping` sees to. Any other may wrap, so only its
sums and products are rearranged, which wrapping does not change, and comparisons of it are left as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from treadle import dtype as dt
from treadle.arith.counterexamples import Sample
from treadle.arith.division import divide, recombine
from treadle.arith.linear import Linear, constant, factors, order, term
from treadle.arith.proofs import MOST_STEPS, search_for_proof
from treadle.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    ZERO,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Select,
    SizeVar,
    Var,
    as_index,
    binary,
    call,
    conjunction,
    conjuncts,
    select,
)
from treadle.ir.visit import map_operands

Interval = tuple[float, float]
"""The least and the greatest value: integers, or infinities."""

_UNBOUNDED: Interval = (-math.inf, math.inf)
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def negate(condition: Expr) -> Expr:
    """The opposite of a condition, with the negation pushed into integer comparisons."""
    match condition:
        case Binary("and" | "or" as op, a, b):
            return binary("or" if op == "and" else "and", negate(a), negate(b))
        case Binary(op, a, b) if op in COMPARISONS and a.dtype in dt.INTEGERS:
            return binary(_OPPOSITE[op], a, b)
        case Call("not", (operand,)):
            return operand
    return call("not", condition)


def _compares_indices(condition: Expr) -> bool:
    if not isinstance(condition, Binary):
        return False
    return condition.exact and condition.op in COMPARISONS and condition.a.dtype == dt.INDEX


class Analyzer:
    """A set of ranges and facts. It never changes: `within` and `assuming` give a new one that knows more."""

    def __init__(self) -> None:
        self._intervals: dict[Expr, Interval] = {}
        self.symbolic_ranges: dict[Expr, tuple[Linear, Linear]] = {}
        """The first and the last value of each variable for which one of them is not constant."""
        self._facts: tuple[Linear, ...] = ()  # each is at least 0
        self._known: dict[Expr, Linear] = {}
        self._linears: dict[Expr, Linear] = {}
        self._atom_bounds: dict[Expr, Interval] = {}
        self._proved: dict[tuple[Linear, int], bool] = {}
        self._sample: Sample | None = None
        self._simplified: dict[Expr, Expr] = {}
        self._assumed: dict[Expr, Analyzer] = {}
        self._narrowed: dict[tuple, Analyzer] = {}
        # An expression with none of the `_newer` variables is left to `_outer`, which may have worked it out already.
        self._outer: Analyzer | None = None
        self._newer: frozenset[Var] = frozenset()

    def _child(self) -> Analyzer:
        child = Analyzer()
        child._intervals, child.symbolic_ranges = dict(self._intervals), dict(self.symbolic_ranges)
        child._known, child._facts = dict(self._known), self._facts
        return child

    def within(self, *ranges: tuple[Var, Expr, Expr]) -> Analyzer:
        """Knows, for each (variable, start, extent), that the variable is in [start, start + extent)."""
        if ranges not in self._narrowed:
            self._narrowed[ranges] = self._within(ranges)
        return self._narrowed[ranges]

    def _within(self, ranges: tuple[tuple[Var, Expr, Expr], ...]) -> Analyzer:
        child = self._child()
        for var, start, extent in ranges:
            if isinstance(start, Const) and isinstance(extent, Const):
                child._intervals[var] = start.value, start.value + extent.value - 1
                if extent.value == 1:
                    child._known[var] = constant(start.value)
                continue
            if start.pure and extent.pure and child.cannot_wrap(start) and child.cannot_wrap(extent):
                first, count = child.linear(start), child.linear(extent)
                last = first + count - 1
                child.symbolic_ranges[var] = first, last
                child._learn(count - 1)
            else:
                child._intervals[var] = child._value_bounds(start, child.bounds)[0], math.inf
                continue
            child._intervals[var] = child.interval(first)[0], child.interval(last)[1]
            if first == last:
                child._known[var] = first
        if all(isinstance(extent, Const) for _, _, extent in ranges):  # other extents tell of their own variables too
            child._outer, child._newer = self, frozenset(var for var, _, _ in ranges)
        return child

    def assuming(self, condition: Expr) -> Analyzer:
        """Knows that `condition` holds. Only comparisons of exact indices teach it anything."""
        if condition not in self._assumed:
            comparisons = [part for part in conjuncts(condition) if _compares_indices(part)]
            if not comparisons:
                return self
            child = self._assumed[condition] = self._child()
            for comparison in comparisons:
                for fact in child.inequalities(comparison):
                    child._learn(fact)
        return self._assumed[condition]

    def inequalities(self, condition: Expr) -> list[Linear]:
        """Forms that are all non-negative exactly where a comparison of indices holds; none for anything else."""
        if not _compares_indices(condition):
            return []
        assert isinstance(condition, Binary)
        gap = recombine(self, self.linear(condition.b) - self.linear(condition.a))
        return {"<": [gap - 1], "<=": [gap], ">": [-gap - 1], ">=": [-gap], "==": [gap, -gap], "!=": []}[condition.op]

    def _learn(self, fact: Linear) -> None:
        fact = fact.reduced()
        if not fact.terms:
            return
        if len(fact.terms) == 1:
            self._learn_bound(fact)
        else:
            self._learn_relation(fact)
        self._linears, self._atom_bounds, self._proved, self._sample = {}, {}, {}, None

    def _learn_bound(self, fact: Linear) -> None:
        """A fact about one atom narrows its interval, and may tell of its operands."""
        ((atom, sign),) = fact.terms.items()
        low, high = self.atom_bounds(atom)
        low, high = (max(low, -fact.constant), high) if sign > 0 else (low, min(high, fact.constant))
        self._intervals[atom] = low, high
        if low == high:
            self._known[atom] = constant(int(low))
        parts = factors(atom)
        if low > 0 and len(parts) > 1 and all(self.atom_bounds(part)[0] >= 0 for part in parts):
            for part in parts:
                self._learn(term(part) - 1)
        elif isinstance(atom, Binary) and atom.op == "max" and isinstance(atom.b, Const) and atom.b.value < low:
            self._learn(self.linear(atom.a) - int(low))

    def _learn_relation(self, fact: Linear) -> None:
        """A fact that cannot be above 0 either is an equation, and gives the value of its youngest variable."""
        tight = self.bounds(fact)[1] == 0
        self._facts += (fact,)
        units = [atom for atom, c in fact.terms.items() if tight and abs(c) == 1 and isinstance(atom, Var)]
        for var in sorted(units, key=order, reverse=True):
            rest = fact.without(var)
            if not any(var in atom.vars for atom in rest.terms):
                self._known[var] = rest * -fact.terms[var]
                break

    def atom(self, atom: Expr) -> Linear:
        """An atom as a sum: its value if that is known, and otherwise itself."""
        known = self._known.get(atom)
        if known is None:
            return term(atom)
        return self.linear(known.expr()) if known.terms else known

    def linear(self, expr: Expr) -> Linear:
        """The normal form of an index expression."""
        result = self._linears.get(expr)
        if result is None:
            outer = self._outer if self._newer.isdisjoint(expr.vars) else None
            result = self._linears[expr] = outer.linear(expr) if outer else self._normalize(expr)
        return result

    def _normalize(self, expr: Expr) -> Linear:
        if isinstance(expr, Const):
            return constant(expr.value)
        if isinstance(expr, Var):
            return self.atom(expr)
        if isinstance(expr, Binary) and expr.op in ("+", "-", "*"):
            x, y = self.linear(expr.a), self.linear(expr.b)
            if expr.op == "*":
                return x * y
            total = x.plus(y, 1 if expr.op == "+" else -1)
            return recombine(self, total) if x.terms and y.terms else total
        match expr:
            case Call("neg", (a,)):
                return -self.linear(a)
            case Binary("//" | "%" as op, a, b) if expr.exact:
                return divide(self, op, self.linear(a), self.linear(b))
            case Binary("truncdiv" | "truncmod" as op, a, b) if expr.exact:
                x, y = self.linear(a), self.linear(b)
                if self.nonnegative(x) and self.nonnegative(y):
                    return divide(self, "//" if op == "truncdiv" else "%", x, y)
            case Binary("min" | "max" as op, a, b) if expr.exact:
                x, y = self.linear(a), self.linear(b)
                for larger, smaller in ((x, y), (y, x)):
                    if self.nonnegative(larger - smaller):
                        return larger if op == "max" else smaller
        simpler = self._simplify_parts(expr)
        same_operation = type(simpler) is type(expr) and getattr(simpler, "op", "") == getattr(expr, "op", "")
        return self.atom(simpler) if same_operation else self.linear(simpler)

    def interval(self, x: Linear) -> Interval:
        """Constant bounds, from those of each atom alone."""
        low: float = x.constant
        high: float = x.constant
        for atom, coefficient in x.terms.items():
            least, most = self._atom_bounds.get(atom) or self.atom_bounds(atom)
            low += coefficient * (least if coefficient > 0 else most)
            high += coefficient * (most if coefficient > 0 else least)
        return low, high

    def bounds(self, x: Linear) -> Interval:
        """Constant bounds, each tightened by at most one fact."""
        low, high = self.interval(x)
        for fact in self._facts:
            for ratio in {c // fact.terms[a] for a, c in x.terms.items() if a in fact.terms and c % fact.terms[a] == 0}:
                least, most = self.interval(x.plus(fact, -ratio))
                low, high = (max(low, least), high) if ratio > 0 else (low, min(high, most))
        return low, high

    def atom_bounds(self, atom: Expr) -> Interval:
        result = self._atom_bounds.get(atom)
        if result is None:
            if self._outer and self._newer.isdisjoint(atom.vars):
                return self._atom_bounds.setdefault(atom, self._outer.atom_bounds(atom))
            low, high = self._intervals.get(atom, _UNBOUNDED)
            if type(atom) is Var:
                return self._atom_bounds.setdefault(atom, (low, high))
            self._atom_bounds[atom] = low, high  # a fact about this atom may be consulted for its operands
            # Whatever is derived meanwhile is kept, so this atom first gets the bounds that need no facts.
            for bounds in (self.interval, self.bounds) if self._facts else (self.interval,):
                least, most = self._derive_bounds(atom, bounds)
                low, high = self._atom_bounds[atom] = max(low, least), min(high, most)
            return low, high
        return result

    def cannot_wrap(self, expr: Expr) -> bool:
        """Whether the value of an index is that of its normal form, as a sum of unbounded integers."""
        if expr.exact:
            return True
        x = self.linear(expr)
        if not x.constant and list(x.terms.values()) == [1] and len(factors(*x.terms)) == 1:
            return True
        low, high = self.bounds(x)
        return low >= -(2**63) and high < 2**63

    def _value_bounds(self, expr: Expr, bounds: Callable[[Linear], Interval]) -> Interval:
        return bounds(self.linear(expr)) if self.cannot_wrap(expr) else _UNBOUNDED

    def _derive_bounds(self, atom: Expr, bounds: Callable[[Linear], Interval]) -> Interval:
        of = partial(self._value_bounds, bounds=bounds)
        match atom:
            case SizeVar():
                return 0, math.inf
            case Binary("*", a, b):
                corners = [x * y if x and y else 0 for x in self.atom_bounds(a) for y in self.atom_bounds(b)]
                return min(corners), max(corners)
            case Binary("//", a, b) if (divisor := of(b))[0] >= 0:
                low, high = of(a)
                if divisor[0] == divisor[1] != 0:
                    low, high = (x // divisor[0] if math.isfinite(x) else x for x in (low, high))
                    return low, high
                return min(low, 0), max(min(high, self._fused_count(a, b) - 1), 0)
            case Binary("%", a, b) if (divisor := of(b))[0] >= 0:
                low, high = of(a)
                return 0, min(max(divisor[1] - 1, 0), high if low >= 0 else math.inf)
            case Binary("min" | "max" as op, a, b):
                pick = min if op == "min" else max
                return pick(of(a)[0], of(b)[0]), pick(of(a)[1], of(b)[1])
            case Select(_, a, b):
                return min(of(a)[0], of(b)[0]), max(of(a)[1], of(b)[1])
            case Cast(value) if value.dtype not in dt.FLOATS and dt.BITS[value.dtype] < 64:
                return int(dt.limits(value.dtype)[0]), int(dt.limits(value.dtype)[1])
        return _UNBOUNDED

    def _fused_count(self, a: Expr, b: Expr) -> float:
        """c, if `a` is a variable whose range ends at `c * b`, as that of a fused loop does. Otherwise infinity."""
        if a not in self.symbolic_ranges or not b.exact:
            return math.inf
        end, step = self.symbolic_ranges[a][1] + 1, self.linear(b)
        counts = (end.terms.get(atom, 0) // coefficient for atom, coefficient in step.terms.items())
        return next((count for count in counts if step * count == end), math.inf)

    def nonnegative(self, x: Linear, steps: int = MOST_STEPS) -> bool:
        """Whether `x >= 0` can be proved, by a search of so many steps."""
        low, high = self.interval(x)
        if low >= 0 or high < 0:
            return low >= 0
        if self._outer and all(self._newer.isdisjoint(atom.vars) for atom in x.terms):
            return self._outer.nonnegative(x, steps)
        proved = self._proved.get((x, steps))
        if proved is None:
            self._proved[x, steps] = False  # the search normalises atoms of the facts, which may ask this again
            proved = self._proved[x, steps] = search_for_proof(self, x, self._facts, steps)
        return proved

    def refutes(self, x: Linear) -> bool:
        """Whether values are found for which `x < 0`, though all that is known holds."""
        if self._sample is None:
            self._sample = Sample(self._intervals, self.symbolic_ranges, self._facts)
        return self._sample.refutes(x)

    def prove(self, condition: Expr) -> bool:
        """Whether `condition` can be shown always to hold."""
        if isinstance(condition, Binary) and condition.op == "and":
            return self.prove(condition.a) and self.prove(condition.b)
        if forms := self.inequalities(condition):
            return all(map(self.nonnegative, forms))
        return self.simplify(condition) is TRUE

    def equal(self, a: Expr | int, b: Expr | int) -> bool:
        """Whether two indices can be shown always to be equal."""
        a, b = as_index(a), as_index(b)
        return a is b or (a.pure and b.pure and self.linear(a) == self.linear(b)) or self.prove(Binary("==", a, b))

    def simplify(self, expr: Expr) -> Expr:
        """An expression with the same value, whose indices are in normal form and whose settled conditions are gone."""
        result = self._simplified.get(expr)
        if result is None:
            if isinstance(expr, Const):
                return expr
            if self._outer and self._newer.isdisjoint(expr.vars):
                result = self._outer.simplify(expr)
            elif expr.pure and expr.dtype == dt.INDEX:
                result = self.linear(expr).expr()
            elif _compares_indices(expr):
                result = self._simplify_comparison(expr)
            else:
                result = self._simplify_parts(expr)
            self._simplified[expr] = result
        return result

    def _simplify_parts(self, expr: Expr) -> Expr:
        match expr:
            case Select(condition, then, otherwise):
                condition = self.simplify(condition)
                if isinstance(condition, Const):
                    return self.simplify(then if condition is TRUE else otherwise)
                then = self.assuming(condition).simplify(then)
                return select(condition, then, self.assuming(negate(condition)).simplify(otherwise))
            case Binary("and", _, _):
                return conjunction(dict.fromkeys(map(self.simplify, conjuncts(expr))))
            case Call("not", (operand,)) if operand.dtype == "bool":
                return negate(self.simplify(operand))
        return map_operands(expr, self.simplify)

    def _simplify_comparison(self, comparison: Expr) -> Expr:
        assert isinstance(comparison, Binary)
        if comparison.op == "!=":
            return negate(self._simplify_comparison(Binary("==", comparison.a, comparison.b)))
        forms = self.inequalities(comparison)
        if all(map(self.nonnegative, forms)):
            return TRUE
        if any(self.nonnegative(-form - 1) for form in forms):
            return FALSE
        if comparison.op == "==":
            return Binary("==", self.simplify(comparison.a), self.simplify(comparison.b))
        return at_least_zero(forms[0])


def at_least_zero(x: Linear) -> Expr:
    """The condition `x >= 0`, written with no negative term."""
    x = x.reduced()
    larger, smaller = x.partition(lambda _, coefficient: coefficient > 0)
    if not smaller.terms:
        return binary("<=", Const(-x.constant), larger.expr())
    return binary("<", Linear((-smaller).terms).expr(), (larger + x.constant + 1).expr())


def simplify(expr: Expr) -> Expr:
    """Simplifies with nothing known but that sizes are not negative."""
    return expr if not expr.operands else Analyzer().simplify(expr)


def equal(a: Expr | int, b: Expr | int) -> bool:
    return Analyzer().equal(a, b)


def prove(condition: Expr) -> bool:
    return Analyzer().prove(condition)


def in_range(index: Expr, extent: Expr, start: Expr = ZERO) -> Expr:
    """The condition that `index` is in [start, start + extent)."""
    return conjunction((start <= index, index < start + extent))
