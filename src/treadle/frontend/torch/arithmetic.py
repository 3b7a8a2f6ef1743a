"""Converters of elementwise arithmetic, comparisons and logic, with torch's promotion of types."""

import math
from typing import Any

import torch

from treadle import dtype as dt
from treadle.frontend.builder.composites import general_power, simple_power
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.scalars import ZERO_DIVISION, Scalar, require_all
from treadle.frontend.torch.tensors import dtype_of
from treadle.ir.expr import product
from treadle.ir.graph import Constant, Value

_UNARY = {name: name for name in (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1",
    "floor", "log", "log10", "log1p", "log2", "round", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh",
    "trunc",
)} | {"neg": "negative", "_neg_view": "negative"}  # fmt: skip
_BINARY = {
    "mul": "multiply", "fmod": "mod", "remainder": "floor_mod", "maximum": "maximum", "minimum": "minimum",
    "atan2": "atan2", "copysign": "copysign", "bitwise_and": "bitwise_and", "bitwise_or": "bitwise_or",
    "bitwise_xor": "bitwise_xor", "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift",
    "__lshift__": "left_shift", "__rshift__": "right_shift",
}  # fmt: skip
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
_VARIANTS = ("Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar")
_ERFC_TAIL, _ERFC_TERMS = 3.0, 30
"""From here on, this many terms of the continued fraction are as exact as float64."""


def _require_divisor(node: Node, dividend: Value, divisor: Value) -> None:
    """Torch refuses to divide an integer by zero. With no elements nothing is divided."""
    if isinstance(divisor, Constant) and divisor.numpy().all():
        return
    is_empty = product(node.graph.common_shape(dividend.shape, divisor.shape)) == 0
    require_all(node.graph, node.compute("not_equal", divisor, 0), ZERO_DIVISION, unless=is_empty)


@converts(*_UNARY)
def _unary(node: Node, x: Value) -> Value:
    return node.emit(_UNARY[node.name], node.operand(x))


@converts("maximum minimum atan2", *(f"{name}.{variant}" for name in _BINARY for variant in _VARIANTS))
def _binary(node: Node, a: Scalar, b: Scalar) -> Value:
    operands = (a, b) if node.name == "mul" else map(node.tensor, (a, b))
    if node.name in ("fmod", "remainder") and node.dtype not in dt.FLOATS:
        _require_divisor(node, node.tensor(a), node.tensor(b))
    return node.emit(_BINARY[node.name], *map(node.operand, operands))


@converts("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def _add(node: Node, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Value:
    return node.emit("add" if node.name == "add" else "subtract", node.operand(a), node.scaled(node.operand(b), alpha))


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")
def _divide(node: Node, dividend: Scalar, divisor: Scalar, rounding_mode: str | None = None) -> Value:
    compute, a, b = node.compute, node.operand(dividend), node.operand(divisor)
    if a.dtype not in dt.FLOATS:
        _require_divisor(node, a, node.tensor(divisor))
        return compute("floor_divide" if rounding_mode == "floor" else "divide", a, b)
    quotient = compute("divide", a, b)
    if rounding_mode != "floor":
        return compute("trunc", node.tensor(quotient)) if rounding_mode else quotient
    # As in Python: the rounded quotient may be a whole number that the true one is just short of.
    remainder = compute("mod", a, b)
    differ = compute("logical_xor", compute("less", remainder, 0), compute("less", b, 0))
    crosses_zero = node.tensor(compute("logical_and", compute("not_equal", remainder, 0), differ), a.dtype)
    whole = compute("round", compute("subtract", compute("divide", compute("subtract", a, remainder), b), crosses_zero))
    return compute("where", compute("equal", b, 0), quotient, compute("copysign", whole, quotient))


@converts("reciprocal")
def _reciprocal(node: Node, x: Value) -> Value:
    return node.compute("divide", 1, node.operand(x))


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(node: Node, base: Scalar, exponent: Scalar) -> Value:
    return power(node, node.operand(base), node.operand(exponent) if isinstance(exponent, Value) else exponent)


def power(node: Node, x: Value, exponent: Scalar) -> Value:
    if isinstance(exponent, int | float):
        if result := simple_power(node.graph, x, exponent):
            return result
        if result := simple_power(node.graph, x, -exponent):
            return node.compute("divide", 1, result)
    return general_power(node.graph, x, node.tensor(exponent, x.dtype))


@converts("sign")
def _sign(node: Node, x: Value) -> Value:
    """Torch gives 0 for NaN."""
    above, below = (node.tensor(node.compute(op, node.operand(x), 0), node.wide) for op in ("greater", "less"))
    return node.emit("subtract", above, below)


@converts("signbit")
def _sign_bit(node: Node, x: Value) -> Value:
    return node.compute("less", node.compute("copysign", 1, node.tensor(x, "float64")), 0)


@converts("round.decimals")
def _round(node: Node, x: Value, decimals: int) -> Value:
    there, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    factor = 10.0 ** abs(decimals)
    return node.compute(back, node.emit("round", node.compute(there, node.operand(x), factor)), factor)


@converts("erfc")
def _erfc(node: Node, x: Value) -> Value:
    """Far out, `1 - erf(x)` has no right digit left. Laplace's continued fraction takes over there."""
    compute, x = node.compute, node.tensor(x, "float64")
    fraction = x
    for term in range(_ERFC_TERMS, 0, -1):
        fraction = compute("add", compute("divide", term / 2, fraction), x)
    bell = compute("exp", compute("negative", compute("square", x)))
    tail = compute("divide", bell, compute("multiply", fraction, math.sqrt(math.pi)))
    return compute("where", compute("greater", x, _ERFC_TAIL), tail, compute("subtract", 1, compute("erf", x)))


@converts("hypot")
def hypotenuse(node: Node, a: Value, b: Value) -> Value:
    compute, sides = node.compute, [node.emit("abs", node.operand(x)) for x in (a, b)]
    long, short = compute("maximum", *sides), compute("minimum", *sides)
    ratio = compute("where", compute("equal", long, 0), 0, compute("divide", short, long))
    length = compute("multiply", long, compute("sqrt", compute("add", compute("square", ratio), 1)))
    return compute("where", compute("logical_or", *(compute("isinf", x) for x in sides)), math.inf, length)


@converts("ldexp.Tensor")
def _ldexp(node: Node, x: Value, exponent: Value) -> Value:
    """Only a float with an integer exponent is scaled exactly. Otherwise torch's power of two may overflow."""
    if x.dtype not in dt.FLOATS or exponent.dtype in dt.FLOATS:
        dtype = exponent.dtype if exponent.dtype in dt.FLOATS and exponent.shape else node.dtype
        return node.emit("multiply", node.operand(x), node.operand(node.emit("exp2", node.tensor(exponent, dtype))))
    rest, steps = node.tensor(node.tensor(exponent, "int32"), "float64"), []
    for _ in range(3):  # which reach from the least float64 to the greatest
        steps.append(node.emit("clip", rest, min=-1022.0, max=1023.0))
        rest = node.emit("subtract", rest, steps[-1])
    x = node.tensor(x, "float64")
    for step in reversed(steps):  # the largest last, so that only it rounds
        x = node.emit("multiply", x, node.emit("exp2", step))
    return x


@converts("fmax fmin")
def _extreme_number(node: Node, a: Value, b: Value) -> Value:
    a, b = node.operand(a), node.operand(b)
    extreme = node.emit("maximum" if node.name == "fmax" else "minimum", a, b)
    return node.emit("where", node.emit("isnan", a), b, node.emit("where", node.emit("isnan", b), a, extreme))


@converts("clamp clamp.Tensor hardtanh")
def _clamp(node: Node, x: Value, low: Scalar | None, high: Scalar | None) -> Value:
    x = node.operand(x)
    if all(bound is None or (isinstance(bound, int | float) and bound == bound) for bound in (low, high)):
        low, high = (None if bound is None else dt.represent(bound, x.dtype) for bound in (low, high))
        return node.emit("clip", x, min=low, max=high)
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else node.emit(op, x, node.operand(bound))
    return x


def common_type(node: Node) -> str:
    """The type in which torch compares the first two arguments."""

    def stand_in(argument: Any) -> Any:
        example = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
        if isinstance(example, torch.Tensor):
            return torch.empty([1] * bool(example.ndim), dtype=example.dtype, device="meta")
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(example), example)

    dtype = dtype_of(torch.result_type(*map(stand_in, node.source.args[:2])), "what it compares")
    return "uint8" if dtype == "bool" else dtype


@converts(*(f"{name}.Tensor {name}.Scalar" for name in _COMPARISONS))
def _compare(node: Node, a: Value, b: Scalar) -> Value:
    dtype = common_type(node)
    return node.emit(_COMPARISONS[node.name], node.tensor(a, dtype), node.tensor(b, dtype))


@converts("isnan isinf")
def _classify(node: Node, x: Value) -> Value:
    return node.emit(node.name, x) if x.dtype in dt.FLOATS else node.emit("zeros", x.shape, "bool")


@converts("logical_and logical_or logical_xor logical_not bitwise_not")
def _logic(node: Node, *operands: Value) -> Value:
    return node.emit(node.name, *map(node.tensor, operands))


@converts("where.self")
def _where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return node.emit("where", node.tensor(condition, "bool"), node.tensor(a), node.tensor(b))
