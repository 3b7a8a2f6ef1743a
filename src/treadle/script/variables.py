"""Names that a kernel updates inside a loop or a branch. Each stands for a buffer with no dimensions."""

from dataclasses import dataclass
from typing import Any

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import Buffer, Expr, as_expr


@dataclass(frozen=True)
class Variable:
    """One that started as a bare number `is_open`: it takes the type of what is later assigned to it."""

    buffer: Buffer
    is_open: bool


class ParseAgain(BaseException):
    """Only an update shows that a name is a variable, and by then its definition has been parsed. It is no error."""

    def __init__(self, name: str, dtype: str | None) -> None:
        self.name, self.dtype = name, dtype


def is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float | Expr)


def require_room(name: str, variable: Variable, value: Any) -> None:
    """An assignment never rounds or cuts a value in silence."""
    own, given = variable.buffer.dtype, as_expr(value).dtype
    is_narrower = _rank(given) < _rank(own) if isinstance(value, Expr) else _rank(given)[0] <= _rank(own)[0]
    fits = given == own or is_narrower
    if not fits and variable.is_open and _rank(given) > _rank(own):
        raise ParseAgain(name, given if given in dt.FLOATS else dt.INDEX)
    if not fits:
        raise ScriptError(f"{name} is {own}, and cannot hold a {given}. Start it as T.{given}(...), or cast the value")


def _rank(dtype: str) -> tuple[int, int]:
    return 2 if dtype in dt.FLOATS else int(dtype in dt.INTEGERS), dt.itemsize(dtype)
