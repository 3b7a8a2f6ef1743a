"""The scalar functions that `te` and script both offer, under TVM's names."""

import math
from functools import partial
from typing import Any

from treadle import dtype as dt
from treadle.ir import expr
from treadle.ir.expr import Expr, as_expr, binary, call

exp, exp2, expm1 = partial(call, "exp"), partial(call, "exp2"), partial(call, "expm1")
log, log2, log10, log1p = partial(call, "log"), partial(call, "log2"), partial(call, "log10"), partial(call, "log1p")
sqrt, erf, power, fmod = partial(call, "sqrt"), partial(call, "erf"), partial(call, "pow"), partial(call, "fmod")
sin, cos, tan = partial(call, "sin"), partial(call, "cos"), partial(call, "tan")
asin, acos, atan, atan2 = partial(call, "asin"), partial(call, "acos"), partial(call, "atan"), partial(call, "atan2")
sinh, cosh, tanh = partial(call, "sinh"), partial(call, "cosh"), partial(call, "tanh")
asinh, acosh, atanh = partial(call, "asinh"), partial(call, "acosh"), partial(call, "atanh")
abs, copysign = partial(call, "abs"), partial(call, "copysign")
fma, fmuladd = partial(expr.multiply_add, "fma"), partial(expr.multiply_add, "fmuladd")
floordiv, floormod = partial(binary, "//"), partial(binary, "%")
truncdiv, truncmod, div = partial(binary, "truncdiv"), partial(binary, "truncmod"), partial(binary, "/")
indexdiv, indexmod = floordiv, floormod
if_then_else, ceildiv = expr.select, expr.ceildiv


def _rounding(op: str, x: Any) -> Expr:
    return call(op, x) if as_expr(x).dtype in dt.FLOATS else as_expr(x)


floor, ceil = partial(_rounding, "floor"), partial(_rounding, "ceil")
trunc, round = partial(_rounding, "trunc"), partial(_rounding, "round")
nearbyint = round


def const(value: Any, dtype: Any = None) -> Expr:
    return as_expr(value) if dtype is None else expr.cast(value, dtype)


def rsqrt(x: Any) -> Expr:
    return 1 / sqrt(x)


def sigmoid(x: Any) -> Expr:
    return 1 / (1 + exp(-x))


def isnan(x: Any) -> Expr:
    return binary("!=", x, x)


def isinf(x: Any) -> Expr:
    return binary("==", abs(x), math.inf) if as_expr(x).dtype in dt.FLOATS else expr.FALSE


def isfinite(x: Any) -> Expr:
    return binary("<", abs(x), math.inf) if as_expr(x).dtype in dt.FLOATS else expr.TRUE


def all(*conditions: Any) -> Expr:
    return expr.conjunction(conditions)


def any(*conditions: Any) -> Expr:
    return expr.disjunction(conditions)
