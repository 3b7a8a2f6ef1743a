"""Floor division and modulo on the normal form."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.arith.linear import Linear, constant, factors, monomial, term
from treadle.ir.expr import Binary, Const, Expr

if TYPE_CHECKING:
    from treadle.arith.analyzer import Analyzer

_FEW_STEPS = 16
"""Every quotient asks whether it is 0. Where it is, the proof is short, and where not, a long search is costly."""


def by_constant(atom: Expr, op: str) -> tuple[Expr, int] | None:
    """The operands of `atom`, if it is exact, and is `op` with a positive constant on the right."""
    if isinstance(atom, Binary) and atom.op == op and atom.exact and isinstance(atom.b, Const) and atom.b.value > 0:
        return atom.a, atom.b.value
    return None


def remainder_range(x: Linear, divisor: Linear) -> tuple[Linear, Linear]:
    """The least and the greatest that `x % divisor` can be, for a positive divisor."""
    step = math.gcd(divisor.constant, *divisor.terms.values(), *x.terms.values())
    return constant(x.constant % step), divisor - step + x.constant % step


def divide(analyzer: Analyzer, op: str, x: Linear, divisor: Linear) -> Linear:
    """`x // divisor` or `x % divisor`."""
    if divisor.value is not None and divisor.value > 0:
        return (floordiv if op == "//" else floormod)(analyzer, x, divisor.value)
    if divisor.terms and analyzer.nonnegative(divisor - 1):
        quotient, rest = _long_division(x, divisor)
        if analyzer.nonnegative(rest) and analyzer.nonnegative(divisor - 1 - rest, _FEW_STEPS):
            return quotient if op == "//" else rest
        if len(divisor.terms) > 1 or divisor.constant:
            quotient, rest = constant(0), x
        if op == "//" and (merged := _merge_quotients(analyzer, rest, divisor)):
            return quotient + merged
        part = analyzer.atom(Binary(op, rest.expr(), divisor.expr()))
        return quotient + part if op == "//" else part
    return constant(0) if divisor.value == 0 else term(Binary(op, x.expr(), divisor.expr()))


def _merge_quotients(analyzer: Analyzer, x: Linear, divisor: Linear) -> Linear | None:
    """`(e // a + k) // divisor` as `(e + k * a) // (a * divisor)`, if x has that form."""
    for atom, coefficient in x.terms.items():
        if coefficient == 1 and isinstance(atom, Binary) and atom.op == "//" and atom.exact:
            inner = analyzer.linear(atom.b)
            if analyzer.nonnegative(inner - 1):
                return divide(analyzer, "//", analyzer.linear(atom.a) + x.without(atom) * inner, inner * divisor)
    return None


def _split_multiples(x: Linear, atom: Expr, coefficient: int) -> tuple[Linear, Linear]:
    """q and r such that x = q * coefficient * atom + r."""
    quotient, rest = constant(0), constant(x.constant)
    for candidate, scale in x.terms.items():
        left = factors(candidate)
        for factor in factors(atom):
            position = next((i for i, other in enumerate(left) if other is factor), None)
            if position is None or scale % coefficient:
                rest += term(candidate) * scale
                break
            del left[position]
        else:
            quotient += (term(monomial(left)) if left else constant(1)) * (scale // coefficient)
    return quotient, rest


def _long_division(x: Linear, divisor: Linear) -> tuple[Linear, Linear]:
    quotient, _ = _split_multiples(x, *max(divisor.sorted_terms(), key=lambda item: len(factors(item[0]))))
    return quotient, x - quotient * divisor


def _multiples(x: Linear, c: int) -> tuple[Linear, Linear]:
    """q and r such that x = q * c + r, where c divides no coefficient of r and r's constant is in [0, c)."""
    whole, rest = x.partition(lambda _, coefficient: coefficient % c == 0)
    return whole.divided(c) + x.constant // c, Linear(rest.terms, x.constant % c)


def _digits(analyzer: Analyzer, x: Linear, c: int) -> tuple[int, Linear, Linear] | None:
    """A factor g of c, with high and low such that x = high * g + low and 0 <= low < g."""
    for g in sorted({c, *(math.gcd(c, coefficient) for coefficient in x.terms.values())} - {1}, reverse=True):
        high, low = _multiples(x, g)
        least, most = analyzer.bounds(low)
        if most - least < g and least // g == most // g:
            carry = int(least // g)
            return g, high + carry, low - carry * g
    return None


def floordiv(analyzer: Analyzer, x: Linear, c: int) -> Linear:
    quotient, rest = _multiples(x, c)
    if not rest.terms:
        return quotient
    if digits := _digits(analyzer, rest, c):
        return quotient + floordiv(analyzer, digits[1], c // digits[0])
    if merged := _merge_quotients(analyzer, rest, constant(c)):
        return quotient + merged
    for atom in rest.terms:
        if rest == term(atom) and (inner := by_constant(atom, "%")) and inner[1] % c == 0:
            return quotient + floormod(analyzer, floordiv(analyzer, analyzer.linear(inner[0]), c), inner[1] // c)
    return quotient + analyzer.atom(Binary("//", rest.expr(), Const(c)))


def floormod(analyzer: Analyzer, x: Linear, c: int) -> Linear:
    _, rest = _multiples(x, c)
    if not rest.terms:
        return rest
    if digits := _digits(analyzer, rest, c):
        g, high, low = digits
        return floormod(analyzer, high, c // g) * g + low
    for atom in rest.terms:  # no more than `floordiv` does, or `recombine` would not find the two together
        if rest == term(atom) and (inner := by_constant(atom, "%")) and inner[1] % c == 0:
            return floormod(analyzer, analyzer.linear(inner[0]), c)
    return analyzer.atom(Binary("%", rest.expr(), Const(c)))


def recombine(analyzer: Analyzer, x: Linear) -> Linear:
    """Joins digits: `e // c * c + e % c` is `e`, and `e // c % b * c + e % c` is `e % (b * c)`."""
    for atom, scale in x.terms.items():
        if not (isinstance(atom, Binary) and atom.op == "%" and atom.exact):
            continue
        if not any(other is not atom and other.operands and other.vars & atom.vars for other in x.terms):
            continue
        whole, divisor = analyzer.linear(atom.a), analyzer.linear(atom.b)
        if not analyzer.nonnegative(divisor - 1):
            continue
        quotient = divide(analyzer, "//", whole, divisor)
        upper = quotient * divisor * scale
        if upper.terms and all(x.terms.get(other) == coefficient for other, coefficient in upper.terms.items()):
            return recombine(analyzer, (x.without(atom) - upper).plus(whole, scale))
        if divisor.value is None:
            continue
        for other, coefficient in x.terms.items():
            digit = by_constant(other, "%") if coefficient == scale * divisor.value and other is not atom else None
            if digit and floormod(analyzer, quotient, digit[1]) == term(other):
                joined = floormod(analyzer, whole, divisor.value * digit[1])
                if len(joined.terms) == 1:
                    return recombine(analyzer, x.without(atom).without(other).plus(joined, scale))
    return x
