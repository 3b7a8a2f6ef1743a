"""What each scalar operation means, as a function of NumPy scalars or arrays of the operands' types.

NumPy rounds and wraps to the type at each step, divides integers by 0 to 0, and shifts every bit out when asked to.
Callers silence its warnings about those.
"""

import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.errors import ScriptError, UnsupportedError
from treadle.ir.expr import FLOAT_FUNCTIONS, Binary, Call, Cast, Const, Expr, Select, Var
from treadle.ir.instructions import DOT_INSTRUCTIONS, NARROW_DOT, WORD_DOTS, halves, word_dot

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "%": operator.mod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b, "truncmod": np.fmod,
    "min": np.minimum, "max": np.maximum,
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "and": operator.and_, "or": operator.or_,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
    "fmuladd": lambda a, b, c: a * b + c, "neg": operator.neg, "abs": operator.abs, "not": operator.invert,
    "thread_index": lambda: np.int64(0), "thread_count": lambda: np.int64(1),
}  # fmt: skip

_NOT_NUMPYS: dict[str, Any] = {"round": np.rint, "erf": np.vectorize(math.erf, otypes=[np.float64])}


def scalar(value: Any, dtype: str) -> Any:
    return dt.to_numpy(dtype).type(value)


def operation(expr: Expr) -> Callable[..., Any]:
    """The function that gives the value of a `Binary`, `Cast` or `Call` from those of its operands."""
    result = dt.to_numpy(expr.dtype) if expr.dtype != dt.HANDLE else None
    match expr:
        case Cast():
            return lambda x: x.astype(result)
        case Binary(op) | Call(op) if op in _OPERATIONS:
            return _OPERATIONS[op]
        case Call("reinterpret"):
            return lambda x: x.view(result)
        case Call("normal_bfloat16"):
            return lambda x: (x * (abs(x) >= np.finfo("float32").tiny)).astype(result)
        case Call("same_address"):
            return np.equal
        case Call(op) if op in WORD_DOTS:
            return partial(word_dot, op)
        case Call(NARROW_DOT.name):
            return _narrow_dot
        case Call(op) if op in DOT_INSTRUCTIONS:
            return lambda *args: sum(a.astype(result) * b.astype(result) for a, b in zip(*halves(args)))
        case Call("fma"):
            fma = np.vectorize(partial(_fma, is_final=expr.dtype == "float64"), otypes=[np.float64])
            return lambda *args: fma(*(x.astype(np.float64) for x in args)).astype(result)[()]
        case Call(op) if op in FLOAT_FUNCTIONS:
            # Computed in float64 and rounded once, which is as near to the true value as the type allows.
            function = _NOT_NUMPYS.get(op) or getattr(np, op)
            return lambda *args: function(*(x.astype(np.float64) for x in args)).astype(result)[()]
    raise UnsupportedError(f"the interpreter cannot evaluate {expr}; compile the function with build instead")


def _narrow_dot(*operands: Any) -> Any:
    products = [a.astype("int32") * b for a, b in zip(*halves(operands))]
    return sum(np.clip(products[n] + products[n + 1], *dt.limits("int16")) for n in (0, 2))


def _fma(a: float, b: float, c: float, is_final: bool) -> float:
    """Unless float64 `is_final`, it is rounded to odd, so that rounding it again gives the nearest narrower float."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        nearest = float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if is_final or nearest == exact or np.float64(nearest).view(np.int64) & 1:
        return nearest
    return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)


def size_of(expr: Expr, sizes: Mapping[Var, Any]) -> Any:
    """The value, as a Python number, of an expression that reads only `sizes`."""

    def value(part: Expr) -> Any:
        if isinstance(part, Const):
            return scalar(part.value, part.dtype)
        if isinstance(part, Var):
            if part not in sizes:
                raise ScriptError(f"no argument gives the size {part.name}")
            return scalar(sizes[part], part.dtype)
        if isinstance(part, Select):
            return value(part.then if value(part.condition) else part.otherwise)
        return operation(part)(*map(value, part.operands))

    if isinstance(expr, Const):
        return expr.value
    with np.errstate(all="ignore"):  # a division by a size of 0 gives 0, as it does in compiled code
        return value(expr).item()


def undefined(shape: Any, dtype: str) -> np.ndarray:
    """Memory that nothing has written, filled so that a result which depends on it is plainly wrong."""
    poison = math.nan if dtype in dt.FLOATS else dt.represent(0x5B5B5B5B5B5B5B5B, dtype)
    return np.full(shape, poison, dt.to_numpy(dtype))
