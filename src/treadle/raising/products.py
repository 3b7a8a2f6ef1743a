"""Raising a sum of products to a convolution or a matrix product."""

import operator
from functools import reduce

from treadle import dtype as dt
from treadle.analysis.structure import loads_in
from treadle.arith.analyzer import negate
from treadle.ir.expr import Binary, Cast, Const, Expr, Select, select
from treadle.raising.expressions import Scope
from treadle.raising.fields import Axes, Field, align, among, axes_in, moving, one_each, without
from treadle.raising.guards import padding
from treadle.raising.windows import convolution
from treadle.te.tensor import IterVar


def contraction(scope: Scope, term: Expr) -> Field | None:
    """The sum of `term`, if it is a product of two parts that both run along all the summed axes."""
    sides = _sides(scope, _factors(scope, term))
    if sides is None:
        return None
    (left, right), out_dtype = sides, None
    if isinstance(left, Cast) and isinstance(right, Cast) and left.value.dtype == right.value.dtype != "bool":
        left, right, out_dtype = left.value, right.value, term.dtype
    if _skips(scope, term) and term.dtype in dt.FLOATS:  # a matmul would make NaN of an infinity by the padding
        return convolution(scope, left, right, out_dtype, skips_padding=True)
    return convolution(scope, left, right, out_dtype) or _matmul(scope, left, right, out_dtype)


def _skips(scope: Scope, term: Expr) -> bool:
    """Whether `_factors` has moved a condition from around a product onto one of its factors."""
    if isinstance(term, Binary) and term.op == "*":
        return _skips(scope, term.a) or _skips(scope, term.b)
    return isinstance(term, Select) and len(_factors(scope, term)) > 1


def _factors(scope: Scope, term: Expr) -> list[Expr]:
    if isinstance(term, Binary) and term.op == "*" and not term.pure:
        return _factors(scope, term.a) + _factors(scope, term.b)
    if isinstance(term, Select):  # a product that is skipped outside an image is one with the padded image
        for condition, inside, zero in (term.operands, (negate(term.condition), term.otherwise, term.then)):
            factors = _factors(scope, inside) if zero is Const(0, term.dtype) else []
            for place, factor in enumerate(factors):
                others, padded = factors[:place] + factors[place + 1 :], _or_zero(condition, factor)
                is_padding = padding(scope.analyzer, padded.value if isinstance(padded, Cast) else padded)
                if is_padding and all(scope.source(load) for load in loads_in(*others)):
                    return [padded, *others]
    return [term]


def _or_zero(condition: Expr, factor: Expr) -> Expr:
    if isinstance(factor, Cast):
        return _or_zero(condition, factor.value).astype(factor.dtype)
    return select(condition, factor, Const(0, factor.dtype))


def _sides(scope: Scope, factors: list[Expr]) -> tuple[Expr, Expr] | None:
    """Of more than two factors, those that vary along the last column go together."""
    if len(factors) > 2:
        summed = [factor for factor in factors if not factor.vars.isdisjoint(scope.summed)]
        telling = [axis for axis in scope.spatial if 0 < sum(axis in factor.vars for factor in summed) < len(summed)]
        if not telling:
            return None
        factors = [
            reduce(operator.mul, (x for x in factors if (telling[-1] in x.vars) == side)) for side in (False, True)
        ]
    return (factors[0], factors[1]) if len(factors) == 2 else None


def _matmul(scope: Scope, a: Expr, b: Expr, out_dtype: str | None) -> Field | None:
    if not (scope.summed and set(moving(scope.summed)) <= axes_in(a) & axes_in(b)) or a is b:
        return None
    is_batch_of_dots = axes_in(a) == axes_in(b) and among(scope.spatial, axes_in(a))
    if is_batch_of_dots or not (_runs_evenly(scope, a) and _runs_evenly(scope, b)):
        return None
    graph, fields = scope.graph, (scope.field(a), scope.field(b))
    if not all(set(moving(scope.summed)) <= set(field.axes) for field in fields):
        return None
    for left, right in (fields, fields[::-1]) if len(scope.spatial) > 1 else ():
        *leading, row, column = one_each(scope.spatial)
        if not among(column, left.axes) and not among(row, right.axes):
            inner = among(left.axes, scope.summed)
            x = graph.unpadded(align(graph, left, [*leading, row, inner]), least_rank=2)
            y = graph.unpadded(align(graph, right, [*leading, inner, column]), least_rank=2)
            return Field(graph.call("matmul", x, y, out_dtype=out_dtype), among(scope.spatial, left.axes + right.axes))
    left, right = sorted(fields, key=lambda field: _is_right(scope, field))
    batch, inner = among(among(scope.spatial, left.axes), right.axes), among(left.axes, scope.summed)
    rows, columns = (without(field.axes, (*batch, *inner)) for field in (left, right))

    def kept(dimension: Axes) -> list[Axes]:
        """Without a batch, an operand may be a vector."""
        return [dimension] if batch or dimension else []

    x = align(graph, left, [*one_each(batch), *kept(rows), inner])
    y = align(graph, right, [*one_each(batch), inner, *kept(columns)])
    return Field(graph.call("matmul", x, y, out_dtype=out_dtype), (*batch, *rows, *columns))


def _is_right(scope: Scope, field: Field) -> tuple[bool, bool]:
    """How well an operand's layout suits the right side: its summed axes come first, or at least not last."""
    return bool(among(field.axes[:1], scope.summed)), not among(field.axes[-1:], scope.summed)


def _runs_evenly(scope: Scope, factor: Expr) -> bool:
    """Whether the sum takes even steps through what the factor reads. One that wraps round is no matrix product."""
    indices = (index for load in loads_in(factor) for index in load.indices if index.exact)
    atoms = (atom for index in indices for atom in scope.analyzer.linear(index).terms)
    return all(isinstance(atom, IterVar) or atom.vars.isdisjoint(scope.summed) or _is_scaled(atom) for atom in atoms)


def _is_scaled(atom: Expr) -> bool:
    return isinstance(atom, Binary) and atom.op == "*"
