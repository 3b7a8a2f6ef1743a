"""Integers that only the running model has, and the sizes that follow from them.

A converter does its arithmetic on expressions, in which each such integer is a `DataVar`. An expression that is to be a
size is then computed by scalar operators and bound as one new variable, so that shapes stay simple.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.frontend.builder.folding import elements_of, fold, tensor_of
from treadle.ir.expr import Binary, Call, Cast, DataVar, Expr, Select, SizeVar, Var
from treadle.ir.graph import Constant, OpCall, SizeCall, Value
from treadle.ir.names import NameSupply
from treadle.ir.visit import substitute
from treadle.ops.operator import OPERATORS

if TYPE_CHECKING:
    from treadle.frontend.builder.emitter import Emitter

MOST_INTEGERS = 256
_DEEPEST_TRACE = 24
_MOVES = ("concat", "reshape", "take", "strided_slice")
_OPERATORS = {
    "+": "add", "-": "subtract", "*": "multiply", "//": "floor_divide", "%": "floor_mod",
    "truncdiv": "divide", "truncmod": "mod", "min": "minimum", "max": "maximum",
    "==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal",
    "and": "logical_and", "or": "logical_or", "not": "logical_not", "neg": "negative", "abs": "abs",
}  # fmt: skip


def is_from_data(expr: Expr) -> bool:
    return any(isinstance(var, DataVar) for var in expr.vars)


def _is_traced(call: OpCall, result: Value) -> bool:
    """Whether some elements of a result may be known though others are data, and no arithmetic on them is narrow."""
    wide = all(each.dtype in (dt.INDEX, "bool") for each in (*call.args, result))
    widens = call.op.name == "astype" and result.dtype == dt.INDEX
    return call.op.name in _MOVES or widens or (wide and call.op.name in ("where", *_OPERATORS.values()))


class Data:
    """What one graph or region knows of its integers. A size that a region binds is not known outside it."""

    def __init__(self, graph: Emitter, outer: Data | None) -> None:
        self._graph = graph
        self.producers: dict[Value, OpCall] = outer.producers if outer else {}
        self._elements: dict[Value, Sequence[Expr]] = outer._elements if outer else {}
        self._places: dict[Expr, tuple[Value, int]] = outer._places if outer else {}
        self._names: NameSupply = outer._names if outer else NameSupply(var.name for var in graph.input_sizes)
        self._scalars: ChainMap[Expr, Value] = outer._scalars.new_child() if outer else ChainMap()
        self._sizes: ChainMap[Expr, Expr] = outer._sizes.new_child() if outer else ChainMap()

    def integers(self, value: Value) -> list[Expr] | None:
        """The elements of an integer or boolean tensor. None unless it is known that they are few."""
        if (known := elements_of(value)) is not None:
            return list(known)
        if (shape := value.type.static_shape) is None or math.prod(shape) > MOST_INTEGERS:
            return None
        elements = self._traced(value, _DEEPEST_TRACE)
        bound = {var: self._sizes[var] for element in elements for var in element.vars if var in self._sizes}
        return [substitute(element, bound) for element in elements]

    def _traced(self, value: Value, depth: int) -> Sequence[Expr]:
        if value not in self._elements:
            elements, call = elements_of(value), self.producers.get(value)
            if elements is None and depth and call and _is_traced(call, value) and all(map(_is_small, call.args)):
                args = (tensor_of(self._traced(x, depth - 1), x.type.static_shape or (), x.dtype) for x in call.args)
                folded = fold(OPERATORS[call.op.name], OpCall(call.op, tuple(args), call.attrs))
                elements = None if folded is None else elements_of(folded)
            if elements is None:
                count, dtype = math.prod(value.type.static_shape or ()), "bool" if value.dtype == "bool" else dt.INDEX
                elements = [DataVar(f"{value.name}[{i}]" if count > 1 else value.name, dtype) for i in range(count)]
                self._places.update({var: (value, i) for i, var in enumerate(elements)})
            self._elements[value] = elements
        return self._elements[value]

    def scalar(self, expr: Expr) -> Value:
        """An integer or boolean expression as a tensor with no dimensions."""
        if not is_from_data(expr):
            return tensor_of([simplify(expr)], (), expr.dtype)
        if expr not in self._scalars:
            self._scalars[expr] = self._computed(expr)
        return self._scalars[expr]

    def _computed(self, expr: Expr) -> Value:
        graph, operands = self._graph, list(map(self.scalar, expr.operands))
        match expr:
            case Var():
                value, place = self._places[expr]
                if value.type.size != 1:
                    value = graph.emit("take", graph.reshape(value, [-1]), Constant.of(np.int64(place)))
                return graph.cast(graph.reshape(value, ()), expr.dtype)
            case Select():
                return graph.emit("where", *operands)
            case Cast():
                return graph.cast(operands[0], expr.dtype)
        assert isinstance(expr, Binary | Call)
        return graph.emit(_OPERATORS[expr.op], *operands)

    def size(self, expr: Expr, name: str) -> Expr:
        if not is_from_data(expr):
            return expr
        if expr not in self._sizes:
            self._sizes[expr] = self.bind(self.scalar(expr), name)
        return self._sizes[expr]

    def bind(self, scalar: Value, name: str) -> Expr:
        """A new size, which the running model takes from an integer tensor with no dimensions."""
        size = SizeVar(self._names.fresh("".join(c if c.isalnum() else "_" for c in name).strip("_") or "size"))
        self._graph.builder.add(SizeCall((self._graph.materialize(scalar),), size), ())
        return size


def _is_small(value: Value) -> bool:
    shape = value.type.static_shape
    return value.dtype in (dt.INDEX, "int32", "bool") and shape is not None and math.prod(shape) <= MOST_INTEGERS
