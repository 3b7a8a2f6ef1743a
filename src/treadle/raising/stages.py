"""Raising `te` tensors stage by stage. Each stage is first put in a normal form, in which its indices are plainest."""

from collections.abc import Iterable
from typing import NamedTuple

from treadle import te
from treadle.analysis.structure import identity_of, loads_in, store_accumulation
from treadle.arith.division import by_constant
from treadle.ir.expr import Buffer, Const, Expr, Load, Var, binary, select, static
from treadle.ir.graph import Value
from treadle.ir.stmt import Store
from treadle.ir.visit import bottom_up, subexpressions, substitute, substitution
from treadle.raising.emitter import Emitter
from treadle.raising.expressions import Scope
from treadle.raising.fields import Field, arrange, axes_in, new_axis, one_each
from treadle.raising.reductions import as_quotient, average, fold
from treadle.raising.refusal import NotRaisable
from treadle.raising.scalars import application
from treadle.raising.winograd import WINOGRAD, winograd_call
from treadle.te.tensor import IterVar, Reduce


class _Sum(NamedTuple):
    """A tensor that is a sum and no more, which a later division may show to be part of a mean."""

    scope: Scope
    term: Expr


class Stages:
    """The graph's value for each tensor raised so far."""

    def __init__(self, graph: Emitter) -> None:
        self.graph = graph
        self.values: dict[Buffer, Value] = {}
        self._sums: dict[Buffer, _Sum] = {}

    def value(self, tensor: te.Tensor) -> Value:
        """Raises the tensor, after any that it reads."""
        if tensor not in self.values:
            assert isinstance(tensor.op, te.ComputeOp)
            for source in tensor.op.input_tensors:
                self.value(source)
            if found := winograd_call(tensor):
                data, weight, *guard = map(self.value, (found.data, found.weight, *found.guard))
                self.values[tensor] = self.graph.call(WINOGRAD.name, data, weight, found.padding, *guard)
                return self.values[tensor]
            body = tensor.op.body[tensor.value_index]
            scope = Scope(self.graph, self.values, tensor.op.axis)
            if isinstance(body, Reduce):
                scope, field = self._reduction(tensor, scope, body)
            else:
                scope, (expr,) = _normalized(scope, [bottom_up(self._mean)(body)])
                field = scope.field(expr)
            self.values[tensor] = _as_tensor(scope, field, tensor)
        return self.values[tensor]

    def _reduction(self, tensor: te.Tensor, scope: Scope, reduction: Reduce) -> tuple[Scope, Field]:
        op, term = _step(reduction)
        if axes_in(*(axis.dom.extent for axis in reduction.axis)):
            raise NotRaisable("the length of its reduction differs from element to element")
        summed = [new_axis(axis.name, axis.dom.extent) for axis in reduction.axis]
        identity = identity_of(op, term.dtype)
        term = select(reduction.condition, term, identity)
        for old, new in reversed(list(zip(reduction.axis, summed))):
            term = substitute(term, {old: new + old.dom.min})
        scope = Scope(self.graph, self.values, scope.spatial, summed)
        exprs = map(bottom_up(self._mean), (term, reduction.identity[reduction.value_index]))
        scope, (term, start) = _normalized(scope, exprs)
        field = fold(scope, op, term, start)
        if start is identity:
            if op == "+":
                self._sums[tensor] = _Sum(scope, term)
            return scope, field
        last_step = application(binary(op, Var("x", term.dtype), Var("y", term.dtype)))
        assert last_step is not None
        return scope, scope.apply(last_step.op, [field, scope.field(start)])

    def _mean(self, expr: Expr) -> Expr:
        """An element of a sum over the number of its terms is an element of a mean, or of an average pool."""
        if (quotient := as_quotient(expr)) is None:
            return expr
        total, divisor = quotient
        if not (isinstance(total, Load) and total.buffer in self._sums):
            return expr
        tensor, (scope, term) = total.buffer, self._sums[total.buffer]
        assert isinstance(tensor, te.Tensor) and isinstance(tensor.op, te.ComputeOp)
        own: dict[Var, Expr] = {i: axis for i, axis in zip(total.indices, tensor.op.axis) if isinstance(i, IterVar)}
        if not axes_in(divisor) <= own.keys():
            return expr
        field = average(scope, term, scope.analyzer.simplify(substitute(divisor, own)))
        if field is None:
            return expr
        mean = te.placeholder(tensor.shape, tensor.dtype)
        self.values[mean] = _as_tensor(scope, field, mean)
        return mean[total.indices]


def _as_tensor(scope: Scope, field: Field, tensor: te.Tensor) -> Value:
    return scope.graph.reshape(arrange(scope.graph, field, one_each(scope.spatial)), tensor.shape)


def _step(reduction: Reduce) -> tuple[str, Expr]:
    """The commutative operation by which one of the results grows, and the term that it takes."""
    results = [Buffer("result", (), term.dtype) for term in reduction.source]
    step = reduction.combine([result[()] for result in results], reduction.source)[reduction.value_index]
    found = store_accumulation(Store(results[reduction.value_index], (), step))
    if found is None or any(load.buffer in results for load in loads_in(found.term)):
        raise NotRaisable("its reduction is none of sum, product, maximum and minimum")
    return found.op, found.term


def _normalized(scope: Scope, exprs: Iterable[Expr]) -> tuple[Scope, list[Expr]]:
    """Simplifies, and splits each axis that an index divides evenly into the quotient and the remainder."""
    exprs = list(map(scope.analyzer.simplify, exprs))
    while found := _divided_axis(exprs):
        axis, divisor = found
        outer, inner = new_axis(axis.name, axis.dom.extent // divisor), new_axis(axis.name, Const(divisor))
        scope, split = scope.replacing(axis, outer, inner), substitution({axis: outer * divisor + inner})
        exprs = [scope.analyzer.simplify(split(expr)) for expr in exprs]
    return scope, exprs


def _divided_axis(exprs: Iterable[Expr]) -> tuple[IterVar, int] | None:
    for part in subexpressions(*(index for load in loads_in(*exprs) for index in load.indices)):
        axis, divisor = by_constant(part, "//") or by_constant(part, "%") or (part, 1)
        if isinstance(axis, IterVar):
            extent = static(axis.dom.extent) or 0
            if 1 < divisor < extent and extent % divisor == 0:
                return axis, divisor
    return None
