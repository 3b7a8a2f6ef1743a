"""The Python numbers of a traced program, and its arithmetic on them.

A symbolic integer or boolean is an expression, and a symbolic float is a float64 tensor with no dimensions.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from treadle import dtype as dt
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.ir.expr import FALSE, Expr, as_expr, maximum, minimum, product, select
from treadle.ir.graph import Value

Scalar = bool | int | float | Expr | Value

_ON_INTEGERS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "and_", "or_", "xor")
    },
    **{getattr(operator, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys((operator.pos, math.floor, math.ceil, math.trunc, round, torch.sym_int), lambda x: x),
    operator.not_: operator.invert,
    operator.lshift: lambda x, bits: x << bits if bits.vars else x * 2 ** int(bits),
    operator.rshift: lambda x, bits: x >> bits if bits.vars else x // 2 ** int(bits),
    torch.sym_not: operator.invert,
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    torch.sym_ite: select,
}
_ON_FLOATS: dict[Any, str] = {
    operator.add: "add", operator.sub: "subtract", operator.mul: "multiply", operator.truediv: "divide",
    operator.floordiv: "floor_divide", operator.mod: "floor_mod", operator.pow: "power", math.pow: "power",
    operator.neg: "negative", operator.abs: "abs", operator.eq: "equal", operator.ne: "not_equal",
    operator.lt: "less", operator.le: "less_equal", operator.gt: "greater", operator.ge: "greater_equal",
    torch.sym_max: "maximum", torch.sym_min: "minimum", torch.sym_sqrt: "sqrt",
    **{
        function: name
        for name in ("sqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "log2")
        for function in (getattr(math, name), getattr(torch, f"_sym_{name}"))
    },
}  # fmt: skip
_ROUNDINGS: dict[Any, str] = {
    math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc", torch.sym_int: "trunc", round: "round",
}  # fmt: skip

FUNCTIONS = {*_ON_INTEGERS, *_ON_FLOATS, torch.sym_float, torch.sym_sum}
DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
ZERO_DIVISION = "ZeroDivisionError: a divisor is zero"


def as_tensor(graph: Emitter, number: Scalar, dtype: str) -> Value:
    """A tensor of `dtype` for a tensor or a number."""
    if isinstance(number, Expr):
        number = graph.scalar(number)
    return graph.cast(number, dtype) if isinstance(number, Value) else scalar(number, dtype)


def item(graph: Emitter, tensor: Value) -> Scalar:
    """The one element of a tensor."""
    tensor = graph.reshape(tensor, ())
    if tensor.dtype in dt.FLOATS:
        return graph.cast(tensor, "float64")
    return next(iter(graph.integers(tensor) or ()))


def require_all(graph: Emitter, conditions: Value, message: str, unless: Expr = FALSE) -> None:
    """Ends the call with an `InputError` if any of the conditions is false."""
    holds: Any = item(graph, graph.emit("min", conditions) if conditions.shape else conditions)
    graph.require(holds | unless, message)


def apply(graph: Emitter, function: Any, *operands: Any) -> Scalar:
    """One of `FUNCTIONS`, with Python's meaning."""
    if function is torch.sym_sum:
        terms = operands[0] if isinstance(operands[0], tuple | list) else operands
        return reduce(lambda a, b: apply(graph, operator.add, a, b), terms)
    if not any(isinstance(x, float | Value) for x in operands):
        if function in _ON_INTEGERS:
            return _ON_INTEGERS[function](*map(as_expr, operands))
        if function is operator.pow and isinstance(operands[1], int) and 0 <= operands[1] < dt.BITS[dt.INDEX]:
            return product([operands[0]] * operands[1])
    tensors = [as_tensor(graph, x, "float64") for x in operands]
    if function in (torch.sym_float, operator.pos):
        return tensors[0]
    if function is torch.sym_ite:
        return graph.emit("where", graph.cast(tensors[0], "bool"), *tensors[1:])
    if function is round and len(tensors) == 2:
        factor = graph.emit("power", scalar(10, "float64"), tensors[1])
        return graph.emit("divide", graph.emit("round", graph.emit("multiply", tensors[0], factor)), factor)
    if function in _ROUNDINGS:
        return item(graph, graph.cast(graph.emit(_ROUNDINGS[function], *tensors), dt.INDEX))
    return item(graph, graph.emit(_ON_FLOATS[function], *tensors))
