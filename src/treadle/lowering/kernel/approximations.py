"""The common functions as plain arithmetic, which vectorises where a call to the C library would not.

The coefficients are minimax fits or Taylor's. With rounding, the relative error of normal results stays under 5e-7 in
float32, and 1e-15 in float64.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from treadle.ir.expr import Binary, Call, Const, Expr, as_expr, call, maximum, minimum, reinterpret, select
from treadle.ir.math import fmuladd
from treadle.ir.stmt import Body
from treadle.ir.visit import bottom_up, map_expressions

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.001381456)  # on [-ln 2 / 2, ln 2 / 2]
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1.4426950408889634, 0.693359375, -2.1219444005469057e-4
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the lowest bits
_WIDE_ROUNDER = 1.5 * 2**52
_WIDE_LN2_HIGH, _WIDE_LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 32 bits
_WIDE_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 14))  # on [-ln 2 / 2, ln 2 / 2]
_EXPM1 = _WIDE_EXPM1[:9]  # on [-1/2, 1/2]
_ATANH = tuple(1 / n for n in range(1, 14, 2))
_SINE = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7))  # of half turns
_ROOT_HALF_BITS = 0x3F3504F3

_INVERSE_PI = tuple(
    math.ldexp(digits, -28 * place)
    for place, digits in enumerate((0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F), 1)
)
"""In pieces of 28 bits, so that the product of each with a float32 is exact in float64."""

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
    if isinstance(expr, Call) and (formula := _FORMULAS.get(expr.dtype, {}).get(expr.op)):
        return formula(*expr.operands)
    return expr


def _polynomial(x: Expr, coefficients: Sequence[float | Expr]) -> Expr:
    result = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fmuladd(result, x, coefficient)
    return result


def _exp(x: Expr) -> Expr:
    """exp(r) * 2**n, where x = n ln 2 + r. The power comes in two halves, to reach subnormals and infinity."""
    if isinstance(x, Binary) and x.op == "min" and x.b is Const(0, x.dtype):
        return _exp_up_to_one(x)
    vanishes = x < -104  # masked attention scores do; computing their underflow is very slow on some CPUs
    x = select(vanishes, 0, minimum(x, 89))
    shifted = fmuladd(x, _LOG2_E, _ROUNDER)
    n = shifted - _ROUNDER
    exponents = reinterpret(shifted, "int32") - (0x4B400000 - 2 * 127)
    half = exponents >> 1
    rest = fmuladd(n, -_LN2_LOW, fmuladd(n, -_LN2_HIGH, x))
    scaled = _polynomial(rest, _EXP) * reinterpret(half << 23, "float32")
    return select(vanishes, 0, scaled * reinterpret((exponents - half) << 23, "float32"))


def _exp_up_to_one(x: Expr) -> Expr:
    """The same in two thirds of the operations, where x is not positive: one half of the power can be a constant.

    At the lower limit, the other half's bits are those of 0.
    """
    headroom, x = 24, maximum(x, -104.7)
    rounder = _ROUNDER + 127 + headroom
    shifted = fmuladd(x, _LOG2_E, rounder)
    n = shifted - rounder
    rest = fmuladd(n, -math.log(2), x)  # in float32, ln 2 happens to be right to 2e-9
    one, *others = (math.ldexp(coefficient, -headroom) for coefficient in _EXP)
    pairs = [fmuladd(rest, high, low) for low, high in zip(others[::2], others[1::2])]  # a shorter chain than Horner's
    scaled = fmuladd(rest, _polynomial(rest * rest, pairs), one)
    return scaled * reinterpret(reinterpret(shifted, "int32") << 23, "float32")


def _wide_parts(x: Expr) -> tuple[Expr, Expr]:
    """exp(r) - 1 and n, where x = n ln 2 + r is a float64."""
    shifted = fmuladd(x, _LOG2_E, _WIDE_ROUNDER)
    n = shifted - _WIDE_ROUNDER
    rest = fmuladd(n, -_WIDE_LN2_LOW, fmuladd(n, -_WIDE_LN2_HIGH, x))
    return fmuladd(rest * rest, _polynomial(rest, _WIDE_EXPM1[1:]), rest), n


def _wide_power_of_two(n: Expr) -> Expr:
    return reinterpret(reinterpret(n + (_WIDE_ROUNDER + 1023), "int64") << 52, "float64")


def _wide_exp(x: Expr) -> Expr:
    vanishes = x < -746
    excess, n = _wide_parts(select(vanishes, 0, minimum(x, 710)))
    half = call("floor", n * 0.5)
    return select(vanishes, 0, (excess + 1) * _wide_power_of_two(half) * _wide_power_of_two(n - half))


def _wide_tanh(x: Expr) -> Expr:
    excess, n = _wide_parts(minimum(abs(x) * 2, 40))
    scale = _wide_power_of_two(n)
    grown = fmuladd(scale, excess, scale - 1)
    return call("copysign", grown / (grown + 2), x)


def _saturating(limit: float, numerator: Sequence[float], denominator: Sequence[float], x: Expr) -> Expr:
    square = x * x
    ratio = minimum(_polynomial(square, numerator) * abs(x) / _polynomial(square, denominator), 1)
    return call("copysign", select(square > limit * limit, 1, ratio), x)


def _expm1(x: Expr) -> Expr:
    return select(abs(x) < 0.5, x * _polynomial(x, _EXPM1), _exp(x) - 1)


def _log(x: Expr, dtype: str) -> Expr:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = m * 2**n and m is near 1. It is computed in `dtype`."""
    is_subnormal = x < 2.0**-126
    bits = reinterpret(select(is_subnormal, x * 2.0**23, x), "int32") - _ROOT_HALF_BITS
    m = reinterpret((bits & 0x7FFFFF) + _ROOT_HALF_BITS, "float32").astype(dtype)
    n = select(is_subnormal, (bits >> 23) - 23, bits >> 23).astype(dtype)
    ratio = (m - 1) / (m + 1)
    series = _polynomial(ratio * ratio, _ATANH[:5] if dtype == "float32" else _ATANH)
    result = fmuladd(ratio * 2, series, n * math.log(2))
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special.astype(dtype))


def _log1p(x: Expr) -> Expr:
    """The factor makes up for the rounding of the sum."""
    total = x + 1
    return select((total == 1) | (x == math.inf), x, _log(total, "float32") * (x / (total - 1)))


def _power(x: Expr, y: Expr) -> Expr:
    """exp(y log x) in float64, so that a power which float32 can hold is exact."""
    exponent = minimum(maximum(_log(abs(x), "float64") * y.astype("float64"), -110), 90)
    shifted = fmuladd(exponent, _LOG2_E, _WIDE_ROUNDER)
    scale = reinterpret((reinterpret(shifted, "int64") + 1023) << 52, "float64")
    rest = fmuladd(shifted - _WIDE_ROUNDER, -math.log(2), exponent)
    size = (_polynomial(rest, (1, *_EXPM1)) * scale).astype("float32")
    size = select((y == 0) | (abs(x) == 1), 1, size)
    is_whole = call("floor", y) == y
    is_odd = is_whole & (call("floor", y * 0.5) != y * 0.5)
    has_value = is_whole | (x >= 0) | (x == -math.inf)
    return select(is_odd, call("copysign", size, x), select(has_value, size, math.nan))


def _fraction(x: Expr) -> Expr:
    """The distance from the nearest integer, of a float64 with at most 52 significant bits."""
    return select(abs(x) < 2.0**51, x - (x + _WIDE_ROUNDER - _WIDE_ROUNDER), 0)


def _sine(shift: float, x: Expr) -> Expr:
    """sin(x + shift * pi). Whole turns are taken off exactly, so that it is as accurate at 1e38 as at 1."""
    wide = x.astype("float64")
    turns = [wide * (piece / 2) for piece in _INVERSE_PI]
    total = _fraction(turns[0])
    for part in turns[1:-2]:  # the last two are below one turn
        total = total + _fraction(part)
    total = (total + turns[-2] + turns[-1]) * 2 + shift
    shifted = total + _WIDE_ROUNDER
    rest = (total - (shifted - _WIDE_ROUNDER)).astype("float32")
    sign = reinterpret(shifted, "int64").astype("int32") << 31
    result = reinterpret(reinterpret(rest * _polynomial(rest * rest, _SINE), "int32") ^ sign, "float32")
    result = minimum(maximum(result, -1), 1)
    return select(abs(x) < math.inf, result if shift else select(abs(x) < 2.0**-12, x, result), math.nan)


_SINGLE: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    # Models round quotients of logarithms down, to choose a bucket or a level, and then the last bit counts.
    "log": lambda x: _log(x, "float64").astype("float32"),
    "log1p": _log1p,
    "pow": _power,
    "sin": partial(_sine, 0),
    "cos": partial(_sine, 0.5),
    **{name: partial(_saturating, *fit) for name, fit in _SATURATING.items()},
}
_FORMULAS: dict[str, dict[str, Callable[..., Expr]]] = {
    "float32": _SINGLE,
    "float64": {"exp": _wide_exp, "tanh": _wide_tanh},
}
