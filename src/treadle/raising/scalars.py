"""Finding the elementwise operator that an expression applies, by matching each operator's own definition."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from treadle import te
from treadle.analysis.structure import COMMUTATIVE
from treadle.errors import ScriptError
from treadle.ir.expr import Binary, Call, Cast, Const, Expr, Load
from treadle.ir.visit import subexpressions
from treadle.ops.operator import OPERATORS

_OPERATORS = {
    1: """abs negative sign square ceil floor round trunc exp expm1 log log1p erf sqrt rsqrt sin cos tan asin acos atan
          sinh cosh tanh asinh acosh atanh isnan isinf isfinite logical_not bitwise_not sigmoid
          nn.relu nn.silu nn.gelu nn.gelu_tanh nn.hardswish""",
    2: """add subtract multiply divide mod floor_divide floor_mod power logical_and logical_or maximum minimum equal
          not_equal less less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift""",
}
"""By their number of operands."""


class Application(NamedTuple):
    op: str
    operands: tuple[Expr, ...]
    attrs: dict[str, Any]


def application(expr: Expr) -> Application | None:
    """The operator that accounts for most of the top of the expression."""
    for dtype in dict.fromkeys((expr.dtype, *(operand.dtype for operand in expr.operands[:1]))):
        for op, holes, pattern in _patterns(dtype):
            for found in _matches(pattern, expr, {}):
                return Application(op, tuple(found[hole] for hole in holes), {})
    match expr:
        case Cast(value):
            return Application("astype", (value,), {"dtype": expr.dtype})
        case Call("reinterpret", (value,)):
            return Application("bitcast", (value,), {"dtype": expr.dtype})
        case Call("fmuladd", (a, b, c)):
            return Application("add", (a * b, c), {})
        case Call("exp2", (value,)):
            return Application("power", (Const(2, expr.dtype), value), {})
        case Call("log2" | "log10" as op, (value,)):
            return Application("divide", (te.log(value), Const(math.log(int(op[3:])), expr.dtype)), {})
    return None


@cache
def _patterns(dtype: str) -> list[tuple[str, tuple[Expr, ...], Expr]]:
    """What each operator computes from scalars of this type, the longest formula first."""
    patterns: list[tuple[str, tuple[Expr, ...], Expr]] = []
    for count, names in _OPERATORS.items():
        operands = [te.placeholder((), dtype) for _ in range(count)]
        for name in names.split():
            try:
                (result,) = OPERATORS[name].define(operands, {})
            except ScriptError:  # not an operator on this type
                continue
            if isinstance(result.op, te.ComputeOp) and result.op.body[0].operands:
                patterns.append((name, tuple(operand[()] for operand in operands), result.op.body[0]))
    return sorted(patterns, key=lambda pattern: (-len(subexpressions(pattern[2])) + len(pattern[1]), len(pattern[1])))


def _matches(pattern: Expr, expr: Expr, found: dict[Expr, Expr]) -> Iterator[dict[Expr, Expr]]:
    """Each way to fill the pattern's loads so that it is the expression, up to the order of commuting operands."""
    if pattern.dtype != expr.dtype:
        return
    if isinstance(pattern, Load):
        if found.get(pattern, expr) is expr:
            yield found | {pattern: expr}
    elif isinstance(pattern, Const):
        if pattern is expr:
            yield found
    elif type(pattern) is type(expr) and getattr(pattern, "op", "") == getattr(expr, "op", ""):
        commutes = isinstance(expr, Binary) and expr.op in COMMUTATIVE
        for operands in (expr.operands, expr.operands[::-1]) if commutes else (expr.operands,):
            ways = [found]
            for part, operand in zip(pattern.operands, operands):
                ways = [way for so_far in ways for way in _matches(part, operand, so_far)]
            yield from ways
