"""Torch's symbolic sizes as our own, and the formulas that it writes in them."""

import ast
import math
import operator
from collections.abc import Mapping
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.frontend.builder.data import is_from_data
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.torch import scalars
from treadle.frontend.torch.scalars import Scalar
from treadle.ir.expr import Expr, as_expr, product
from treadle.ir.graph import Value

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_, ast.Not: operator.not_,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
}  # fmt: skip
_FUNCTIONS: dict[str, Any] = {function.__name__: function for function in scalars.FUNCTIONS} | {
    "max": torch.sym_max, "min": torch.sym_min, "float": torch.sym_float, "int": math.trunc,
}  # fmt: skip


class NotUnderstood(Exception):
    """A formula has a name or a function that is not known."""


def formula_of(number: Any) -> Any:
    """The SymPy expression of one of torch's symbolic numbers. A number that is fixed is itself."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    formula = number.node.expr
    return int(formula) if formula.is_Integer else formula


def layout_of(x: torch.Tensor) -> tuple[Any, ...]:
    """All but the elements of a dense tensor, in a form that can be compared without adding a guard."""
    numbers = map(formula_of, (*x.shape, *x.stride(), x.storage_offset()))
    return x.dtype, x.device, x.is_conj(), x.is_neg(), *numbers


def evaluate(graph: Emitter, text: str, names: Mapping[str, Any]) -> Scalar:
    """A formula in Python's syntax. `names` has its variables, and its tensors by the text that stands for each."""

    def value(tree: ast.expr) -> Any:
        def applied(function: Any, *operands: ast.expr) -> Scalar:
            return scalars.apply(graph, function, *map(value, operands))

        match tree:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name() | ast.Subscript() | ast.Attribute() if ast.unparse(tree) in names:
                return names[ast.unparse(tree)]
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size" | "stride" as what)), ast.Constant(int(axis))):
                shape = value(tensor).shape
                return shape[axis] if what == "size" else product(shape[axis + 1 :])
            case ast.Call(ast.Attribute(_, "storage_offset")):
                return 0
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return applied(_OPERATORS[type(op)], a, b)
            case ast.UnaryOp(sign, a) if type(sign) in _OPERATORS:
                return applied(_OPERATORS[type(sign)], a)
            case ast.BoolOp(joint, terms):
                return reduce(partial(scalars.apply, graph, _OPERATORS[type(joint)]), map(value, terms))
            case ast.IfExp(condition, then, otherwise):
                return applied(torch.sym_ite, condition, then, otherwise)
            case ast.Call(ast.Name("max" | "min" as name), terms):
                return reduce(partial(scalars.apply, graph, _FUNCTIONS[name]), map(value, terms))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), terms) if name in _FUNCTIONS:
                return applied(_FUNCTIONS[name], *terms)
        raise NotUnderstood(ast.unparse(tree))

    try:
        return value(_parsed(text))
    except SyntaxError:
        raise NotUnderstood(text) from None


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class Symbols:
    """What each of torch's symbols stands for in one graph or region."""

    def __init__(self, graph: Emitter, outer: "Symbols | None" = None) -> None:
        self._graph = graph
        self.values: dict[str, Expr] = dict(outer.values) if outer else {}
        self._sizes: dict[Any, Expr | None] = {}

    def size(self, number: Any) -> Expr | None:
        """One of torch's sizes. None unless it follows from the sizes that are bound."""
        formula = formula_of(number)
        if isinstance(formula, int):
            return as_expr(formula)
        if self._sizes.get(formula) is None:
            try:
                size = evaluate(self._graph, PythonPrinter().doprint(formula), self.values)
            except NotUnderstood:
                return None
            is_size = isinstance(size, Expr) and size.dtype == dt.INDEX and not is_from_data(size)
            self._sizes[formula] = size if is_size else None  # type: ignore[assignment]
        return self._sizes[formula]

    def shape(self, example: torch.Tensor, value: Value) -> list[Expr]:
        """The shape of `example`, with the size of `value` for each that is not known."""
        return [own if size is None else size for own, size in zip(value.shape, map(self.size, example.shape))]

    def learn(self, number: Any, size: Expr) -> None:
        """Binds the symbol in one of torch's sizes to what makes it `size`, if it is new and that is easy to tell."""
        formula = formula_of(number)
        if isinstance(formula, int) or len(formula.free_symbols) != 1:
            return
        (symbol,) = formula.free_symbols
        offset, term = formula.as_coeff_Add()
        factor, rest = term.as_coeff_Mul()
        if rest == symbol and factor.is_Integer and offset.is_Integer:
            self.values.setdefault(str(symbol), (size - int(offset)) // int(factor) if formula != symbol else size)

    def conformed(self, value: Value, example: torch.Tensor) -> Value:
        """`value` in the shape that torch expects, which each call is checked for.

        Torch's spelling is often shorter, since it uses the ranges of the sizes. Where the two differ in value, the
        program was traced under an assumption that does not hold.
        """
        for number, size in zip(example.shape, value.shape):
            self.learn(number, size)
        expected = self.shape(example, value)
        return self._graph.respell(value, list(map(self._agreed, value.shape, expected)))

    def _agreed(self, own: Expr, expected: Expr) -> Expr:
        return own if own is expected or equal(own, expected) else self._graph.agree(own, expected)
