"""Refuting a goal by trying values. Most long searches are for a proof of something false, and this ends them early.

A point counts only if all that the analyzer knows holds there, so no proof is lost.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from treadle.arith.linear import Linear
from treadle.ir.expr import Binary, Const, Expr, Select, SizeVar, Var

_POINTS = 256
_LARGEST = 1 << 26
"""Of any value or coefficient, so that no sum of products wraps."""
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "min": np.minimum, "max": np.maximum, "and": operator.and_, "or": operator.or_,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


class _NoValue(Exception):
    """An expression is not arithmetic on small integers."""


class Sample:
    """Values of the variables at some points, drawn as they are needed."""

    def __init__(
        self,
        intervals: Mapping[Expr, tuple[float, float]],
        ranges: Mapping[Expr, tuple[Linear, Linear]],
        facts: Sequence[Linear],
    ) -> None:
        self._intervals, self._ranges = intervals, ranges
        self._values: dict[Expr, Any] = {}
        self._counts = np.ones(_POINTS, bool)
        try:
            for fact in facts:
                self._keep(self._sum(fact) >= 0)
            for atom, (low, high) in intervals.items():
                self._keep((low <= self._value(atom)) & (self._value(atom) <= high))
        except _NoValue:
            self._keep(False)

    def refutes(self, goal: Linear) -> bool:
        """Whether `goal < 0` at one of the points."""
        try:
            return bool(self._counts.any() and ((self._sum(goal) < 0) & self._counts).any())
        except _NoValue:
            return False

    def _keep(self, holds: Any) -> None:
        self._counts &= holds

    def _sum(self, x: Linear) -> Any:
        return sum((_small(c) * self._value(atom) for atom, c in x.terms.items()), _small(x.constant))

    def _value(self, expr: Expr) -> Any:
        if expr not in self._values:
            self._values[expr] = None  # a range may be in terms of its own variable
            self._values[expr] = self._computed(expr)
        if (value := self._values[expr]) is None:
            raise _NoValue
        return value

    def _computed(self, expr: Expr) -> Any:
        match expr:
            case _ if expr.dtype not in ("int64", "bool"):
                raise _NoValue
            case Const(value):
                return _small(value)
            case Var() if expr.dtype == "int64":
                return self._bounded(self._drawn(expr))
            case Select(condition, a, b):
                return np.where(*map(self._value, (condition, a, b)))
            case Binary(op, a, b) if op in _OPERATIONS and (a.dtype == "int64" or op in ("and", "or")):
                x, y = self._value(a), self._value(b)
                if op in ("//", "%"):
                    self._keep(y > 0)
                    y = np.maximum(y, 1)
                result = _OPERATIONS[op](x, y)
                return self._bounded(result) if op in ("+", "-", "*") else result
        raise _NoValue

    def _bounded(self, value: Any) -> Any:
        is_small = np.abs(value) <= _LARGEST
        self._keep(is_small)
        return value * is_small

    def _drawn(self, var: Var) -> Any:
        """Conditions mostly change at the ends of a range, so most values are there."""
        low, high = self._intervals.get(var, (-math.inf, math.inf))
        low, (offsets, is_from_the_end) = max(low, 0) if isinstance(var, SizeVar) else low, _draws(len(self._values))
        if var in self._ranges:
            first, last = map(self._sum, self._ranges[var])
        elif math.isfinite(low) and high <= _LARGEST:
            first, last = _small(low), _small(high)
        else:
            return (_small(low) if math.isfinite(low) else -2) + offsets + _draws(-len(self._values))[0]
        self._keep(first <= last)
        steps = offsets % np.maximum(last - first + 1, 1)
        return np.where(is_from_the_end, last - steps, first + steps)


def _small(number: Any) -> int:
    if abs(number) > _LARGEST:
        raise _NoValue
    return int(number)


@cache
def _draws(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Offsets of which half are 0, and a toss of a coin, for each point."""
    generator = np.random.default_rng(seed % (1 << 32))
    limits = generator.choice([1, 1, 1, 4, 8, 40], _POINTS)
    return generator.integers(limits), generator.random(_POINTS) < 2 / 3
