"""exp, erf and tanh of float32 as plain arithmetic, which vectorises where a call to the C library would not.

The coefficients are minimax fits of the relative error. With rounding, that stays under 5e-7 for normal results.
"""

from collections.abc import Sequence

from treadle.ir.expr import Call, Const, Expr, call, minimum, reinterpret, select
from treadle.ir.stmt import Body
from treadle.ir.visit import bottom_up, map_expressions

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.001381456)  # on [-ln 2 / 2, ln 2 / 2]
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1.4426950408889634, 0.693359375, -2.1219444005469057e-4
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the lowest bits

# Each is x * P(x * x) / Q(x * x) up to a limit, from which the function rounds to 1.
_SATURATING = {
    "erf": (
        3.92,
        (1.1283791, 0.19040728, 0.052748837, 0.0037656531, 0.00028488375, 2.0500834e-06),
        (1.0, 0.5020768, 0.11410945, 0.014969288, 0.0011625447, 3.809173e-05),
    ),
    "tanh": (
        9.02,
        (1.0, 0.13379718, 0.0034940345, 2.058348e-05, 1.331907e-08),
        (1.0, 0.46713033, 0.025871074, 0.00032830928, 7.762019e-07),
    ),
}


def approximate_functions(body: Body) -> Body:
    return map_expressions(body, bottom_up(_expand))


def _expand(expr: Expr) -> Expr:
    if isinstance(expr, Call) and expr.dtype == "float32":
        if expr.op == "exp":
            return _exp(expr.operands[0])
        if expr.op in _SATURATING:
            return _saturating(expr.operands[0], *_SATURATING[expr.op])
    return expr


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = Const(coefficients[-1], "float32")
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp(x: Expr) -> Expr:
    """exp(r) * 2**n, where x = n ln 2 + r. The power comes in two halves, to reach subnormals and infinity."""
    vanishes = x < -104  # masked attention scores do; computing their underflow is very slow on some CPUs
    x = select(vanishes, 0, minimum(x, 89))
    shifted = x * _LOG2_E + _ROUNDER
    n = shifted - _ROUNDER
    exponents = reinterpret(shifted, "int32") - (0x4B400000 - 2 * 127)
    half = exponents >> 1
    scaled = _polynomial(x - n * _LN2_HIGH - n * _LN2_LOW, _EXP) * reinterpret(half << 23, "float32")
    return select(vanishes, 0, scaled * reinterpret((exponents - half) << 23, "float32"))


def _saturating(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    square = x * x
    ratio = minimum(_polynomial(square, numerator) * abs(x) / _polynomial(square, denominator), 1)
    return call("copysign", select(square > limit * limit, 1, ratio), x)
