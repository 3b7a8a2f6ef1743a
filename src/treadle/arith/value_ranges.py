"""What an integer that comes from data can be, judged by its types, masks and shifts."""

from treadle import dtype as dt
from treadle.ir.expr import Binary, Cast, Const, Expr, Select


def value_range(expr: Expr) -> tuple[int, int]:
    """The least and the greatest value, whatever its variables and loads hold."""
    least, greatest = dt.limits(expr.dtype)
    low, high = _unwrapped_range(expr) or (least, greatest)
    return (low, high) if least <= low and high <= greatest else (int(least), int(greatest))


def possible_bits(expr: Expr) -> int:
    """The bits that may be set. Of a word that holds several numbers, this bounds each."""
    every = (1 << dt.BITS[expr.dtype]) - 1
    match expr:
        case Const(value):
            return value & every
        case Binary("&", a, b):
            return possible_bits(a) & possible_bits(b)
        case Binary("|" | "^", a, b) | Select(_, a, b):
            return possible_bits(a) | possible_bits(b)
        case Binary("<<", a, Const(places)) if 0 <= places < dt.BITS[expr.dtype]:
            return possible_bits(a) << places & every
        case Binary(">>", a, Const(places)) if places >= 0 and expr.dtype in dt.UNSIGNED:
            return possible_bits(a) >> places
        case Cast(value) if value.dtype in dt.UNSIGNED:
            return possible_bits(value) & every
    return every


def _unwrapped_range(expr: Expr) -> tuple[int, int] | None:
    match expr:
        case Const(value):
            return value, value
        case Cast(value) if value.dtype not in dt.FLOATS:
            return value_range(value)
        case Select(_, then, otherwise):
            ends = (*value_range(then), *value_range(otherwise))
            return min(ends), max(ends)
        case Binary(op, a, b) if expr.dtype in dt.INTEGERS:
            return _range_of_operation(op, value_range(a), value_range(b))
    return None


def _range_of_operation(op: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int] | None:
    match op:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "*":
            return min(corners := [x * y for x in a for y in b]), max(corners)
        case "&" if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "|" | "^" if min(a[0], b[0]) >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        case "<<" if min(a[0], b[0]) >= 0 and b[1] < 64:
            return 0, a[1] << b[1]
        case ">>" if a[0] >= 0:
            return 0, a[1] >> max(b[0], 0)
    return None
