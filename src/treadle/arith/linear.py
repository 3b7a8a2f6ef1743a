"""The affine normal form: an index as a sum of integer multiples of atoms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

from treadle.ir.expr import ZERO, Binary, Call, Const, Element, Expr, Var


class Linear:
    """`sum(coefficient * atom) + constant`. An atom is a variable or any other expression that is not a sum."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Expr, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + coefficient * times:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Linear(terms, self.constant + other.constant * times)

    def __add__(self, other: Linear | int) -> Linear:
        return Linear(self.terms, self.constant + other) if isinstance(other, int) else self.plus(other)

    def __sub__(self, other: Linear | int) -> Linear:
        return Linear(self.terms, self.constant - other) if isinstance(other, int) else self.plus(other, -1)

    def __neg__(self) -> Linear:
        return self * -1

    def __mul__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            terms = {atom: coefficient * other for atom, coefficient in self.terms.items()} if other else {}
            return Linear(terms, self.constant * other)
        if not (self.terms and other.terms):
            return self * other.constant if self.terms else other * self.constant
        result = self * other.constant + Linear(other.terms) * self.constant
        for a, m in self.terms.items():
            for b, n in other.terms.items():
                result += Linear({monomial(factors(a) + factors(b)): m * n})
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __repr__(self) -> str:
        return repr(self.expr())

    @property
    def value(self) -> int | None:
        """The constant, if that is all there is."""
        return None if self.terms else self.constant

    def partition(self, chosen: Callable[[Expr, int], object]) -> tuple[Linear, Linear]:
        """The terms for which `chosen(atom, coefficient)` is true; and the others, with the constant."""
        yes: dict[Expr, int] = {}
        no: dict[Expr, int] = {}
        for atom, coefficient in self.terms.items():
            (yes if chosen(atom, coefficient) else no)[atom] = coefficient
        return Linear(yes), Linear(no, self.constant)

    def without(self, atom: Expr) -> Linear:
        terms = dict(self.terms)
        terms.pop(atom, None)
        return Linear(terms, self.constant)

    def divided(self, divisor: int) -> Linear:
        """The floor of the quotient, where `divisor` divides every coefficient."""
        return Linear({atom: c // divisor for atom, c in self.terms.items()}, self.constant // divisor)

    def reduced(self) -> Linear:
        """The form with the least coefficients that is non-negative exactly where this one is."""
        divisor = math.gcd(*self.terms.values())
        return self.divided(divisor) if divisor > 1 else self

    def sorted_terms(self) -> list[tuple[Expr, int]]:
        """Positive terms first, then the larger coefficients, then the older variables."""
        if len(self.terms) < 2:
            return list(self.terms.items())
        return sorted(self.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]), order(term[0])))

    def expr(self) -> Expr:
        total: Expr | None = None
        constant = self.constant
        for atom, coefficient in self.sorted_terms():
            term = atom if abs(coefficient) == 1 else Binary("*", atom, Const(abs(coefficient)))
            if total is None and coefficient < 0:
                total, constant = Const(constant), 0
            total = term if total is None else Binary("+" if coefficient > 0 else "-", total, term)
        if total is None:
            return Const(constant) if constant else ZERO
        return Binary("+" if constant > 0 else "-", total, Const(abs(constant))) if constant else total


def constant(value: int) -> Linear:
    return Linear({}, value)


def term(atom: Expr) -> Linear:
    return Linear({atom: 1})


@lru_cache(maxsize=1024)
def order(expr: Expr) -> tuple:
    """A key that orders expressions the same way in every process."""
    if isinstance(expr, Var):
        return (expr.serial, "", ())
    if isinstance(expr, Const):
        return (-1, str(expr.value), ())
    operands = tuple(map(order, expr.operands))
    label = expr.op if isinstance(expr, Binary | Call) else expr.buffer.name if isinstance(expr, Element) else "?"
    return (max((key[0] for key in operands), default=-1), label, operands)


def factors(atom: Expr) -> list[Expr]:
    """The atoms that an atom is the product of."""
    return [*factors(atom.a), atom.b] if isinstance(atom, Binary) and atom.op == "*" else [atom]


def monomial(atoms: list[Expr]) -> Expr:
    """The atom that is the product of one or more atoms."""
    result, *rest = sorted(atoms, key=order)
    for atom in rest:
        result = Binary("*", result, atom)
    return result
