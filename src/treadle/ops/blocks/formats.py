"""A weight format is a formula for the values in a block of bytes. All else about it is derived from that."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.arith.value_ranges import value_range
from treadle.errors import ScriptError
from treadle.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Var, as_expr, as_index, reinterpret
from treadle.ir.visit import bottom_up, substitute
from treadle.ops.operator import result_types
from treadle.target.registered import FORMATS

LEAST_GROUP = 16
"""How many neighbouring values share a scale, at least."""
_MOST_VALUES = 4096
_FIELD_TYPES = ("uint8", "int8", "uint16", "int16")
_NOTHING, _ONE = Const(0, "float32"), Const(1, "float32")


@dataclass(frozen=True)
class Bytes:
    """One block, as a format's formula reads it. `block[at]` is a byte, as an int32."""

    buffer: Buffer

    def __getitem__(self, at: Any) -> Expr:
        return self.buffer[at].astype("int32")

    def bits(self, at: Any, first: Any, count: int) -> Expr:
        """`count` bits of a byte, from bit `first` up."""
        return self[at] >> as_index(first).astype("int32") & (1 << count) - 1

    def number(self, at: Any, dtype: str) -> Expr:
        """The little-endian number of this type that starts at a byte. A float is given as float32."""
        unsigned = f"uint{dt.BITS[dtype]}"
        first, *others = (self.buffer[at + n].astype(unsigned) for n in range(dt.itemsize(dtype)))
        for n, byte in enumerate(others, 1):
            first |= byte << 8 * n
        return reinterpret(first, dtype).astype("float32" if dtype in dt.FLOATS else "int32")


@dataclass(frozen=True, eq=False)
class Field:
    """A part of a formula that is the same for each `group` of neighbouring values, and a type that holds it."""

    formula: Expr
    group: int
    dtype: str


@dataclass(frozen=True, eq=False)
class WeightFormat:
    """A `block` of bytes holds so many `values`, and `formula` gives the one at `index`.

    That is linear in its `code`, the one integer that differs between neighbours, which is `low` plus a number of so
    many `bits`. All else that it reads is in its `fields`.
    """

    name: str
    values: int
    block: Buffer
    index: Var
    formula: Expr
    code: Expr
    low: int
    bits: int
    fields: tuple[Field, ...]

    @property
    def size(self) -> int:
        """The bytes of a block."""
        return int(self.block.shape[0])  # type: ignore[call-overload]

    def read(self, part: Expr, byte: Callable[[Expr], Expr], column: Expr) -> Expr:
        """A part of the formula at one column of a row of blocks, whose bytes `byte` gives."""
        start, index = simplify(column // self.values) * self.size, simplify(column % self.values)

        def placed(expr: Expr) -> Expr:
            if isinstance(expr, Load):
                return byte(simplify(start + expr.indices[0]))
            return index if expr is self.index else expr

        return bottom_up(placed)(part)

    def evaluate(self, code: Expr, fields: list[Expr]) -> Expr:
        """The value, from its code less `low`, and its fields as they are stored."""
        parts = {self.code: code.astype(self.code.dtype) + self.low, **self._stored(fields)}
        return _replaced(self.formula, parts)

    def coefficients(self, fields: list[Expr]) -> tuple[Expr, Expr | None, Expr | None]:
        """A scale, an offset and a rest, such that the value is `scale * (code less low + offset) + rest`."""
        linear = _linear(self.formula, self)
        assert linear is not None
        scale, offset, rest = (_replaced(each, self._stored(fields)) for each in linear)
        return scale, None if offset is _NOTHING else offset, None if rest is _NOTHING else rest

    def _stored(self, fields: list[Expr]) -> dict[Expr, Expr]:
        return {field.formula: value.astype(field.formula.dtype) for field, value in zip(self.fields, fields)}


Formula = Callable[[Bytes, Expr], Any]
_BUILT_IN: dict[re.Pattern[str], Callable[..., tuple[int, int, Formula]]] = {}


def weight_format(name: str, values: int, size: int) -> Callable[[Formula], Formula]:
    """Registers `formula(block, i)`, the `i`th of the `values` in a block of `size` bytes, for `R.dequantize_blocks`.

    It must be linear in one integer of at most 8 bits. All else in it must be the same for each 16 neighbours.
    """

    def register(formula: Formula) -> Formula:
        if not isinstance(name, str) or _built_in(name):
            raise ScriptError(f"a new weight format needs a string that is not a built-in one's name, not {name!r}")
        FORMATS[name] = _derive(name, values, size, formula)
        result_types.cache_clear()  # the name may have had another formula
        return formula

    return register


def built_in(name: str, values: int, size: int) -> Callable[[Formula], Formula]:
    """As `weight_format`, but it is analysed on first use."""

    def register(formula: Formula) -> Formula:
        family(re.escape(name))(lambda: (values, size, formula))
        return formula

    return register


def family(pattern: str) -> Callable[[Callable[..., tuple[int, int, Formula]]], None]:
    """Registers a function from the groups of a name to the values, the size and the formula of that format."""
    return partial(_BUILT_IN.__setitem__, re.compile(pattern))


def format_named(name: str) -> WeightFormat:
    found = isinstance(name, str) and (FORMATS.get(name) or _built_in(name))
    if not found:
        raise ScriptError(f"there is no weight format {name!r}; add it with treadle.ops.weight_format")
    return found


@cache
def _built_in(name: str) -> WeightFormat | None:
    matches = ((pattern.fullmatch(name), define) for pattern, define in _BUILT_IN.items())
    return next((_derive(name, *define(*match.groups())) for match, define in matches if match), None)


def _derive(name: str, values: int, size: int, define: Formula) -> WeightFormat:
    is_sensible = isinstance(values, int) and isinstance(size, int) and 0 < values <= _MOST_VALUES and size > 0
    if not is_sensible or values % LEAST_GROUP:
        wanted = f"a multiple of {LEAST_GROUP} values, up to {_MOST_VALUES}"
        raise ScriptError(f"a block of {name!r} must hold {wanted}, in some bytes; not {values!r} in {size!r}")
    block, index = Buffer("block", (Const(size),), "uint8"), Var("i")
    formula = as_expr(define(Bytes(block), index)).astype("float32")
    leaves = _leaves(formula, cache(partial(_group, index=index, values=values)))
    codes = [leaf for leaf, group in leaves.items() if group < LEAST_GROUP]
    if len(codes) != 1 or codes[0].dtype not in dt.INTEGERS:
        reason = f"all of it but one integer must be the same for each {LEAST_GROUP} neighbouring values"
        raise ScriptError(f"the formula of {name!r} cannot be packed: {reason}")
    low, high = value_range(codes[0])
    if high - low > 255:
        raise ScriptError(f"the integer in the formula of {name!r} may be {low} to {high}, which is over 8 bits")
    fields = tuple(Field(leaf, group, _narrowest(leaf)) for leaf, group in leaves.items() if leaf is not codes[0])
    found = WeightFormat(name, values, block, index, formula, codes[0], low, max(high - low, 1).bit_length(), fields)
    if _linear(formula, found) is None:
        raise ScriptError(f"the formula of {name!r} cannot be packed: it is not linear in its integer")
    return found


def _group(part: Expr, index: Var, values: int) -> int:
    """How many neighbouring values a part of a formula is the same for, if that is at least `LEAST_GROUP`."""

    def at(i: int) -> Expr:
        return simplify(substitute(part, {index: Const(i)}))

    if index not in part.vars:
        return values
    if at(0) is not at(1):
        return 1
    each = list(map(at, range(values)))
    groups = (group for group in range(values, 0, -LEAST_GROUP) if values % group == 0)
    return next((group for group in groups if all(x is each[i - i % group] for i, x in enumerate(each))), 1)


def _leaves(part: Expr, group: Callable[[Expr], int]) -> dict[Expr, int]:
    """What the arithmetic of a formula starts from, each with its group. Integers are opened only to part groups."""
    match part:
        case Const():
            return {}
        case Binary("+" | "-" | "*") | Call("neg") | Cast() if part.dtype == "float32":
            pass
        case Binary("+" | "-" | "*", a, b) if _joins_groups(part, a, b, group):
            pass
        case _:
            return {part: group(part)}
    return {leaf: size for operand in part.operands for leaf, size in _leaves(operand, group).items()}


def _joins_groups(part: Expr, a: Expr, b: Expr, group: Callable[[Expr], int]) -> bool:
    """Whether an integer operation, which cannot wrap, takes a code and a field, such as a zero point."""
    if part.dtype not in dt.INTEGERS or isinstance(a, Const) or isinstance(b, Const):
        return False
    return (group(a) < LEAST_GROUP) != (group(b) < LEAST_GROUP) and value_range(part) != dt.limits(part.dtype)


def _narrowest(leaf: Expr) -> str:
    if leaf.dtype not in dt.INTEGERS:
        return leaf.dtype
    low, high = value_range(leaf)
    return next((each for each in _FIELD_TYPES if dt.limits(each)[0] <= low and high <= dt.limits(each)[1]), leaf.dtype)


def _linear(part: Expr, format: WeightFormat) -> tuple[Expr, Expr, Expr] | None:
    """As `WeightFormat.coefficients` has them, or a scale of 0 if the part does not depend on the code."""
    if part is format.code:
        return _ONE, Const(format.low, "float32"), _NOTHING
    if isinstance(part, Const) or any(part is field.formula for field in format.fields):
        return _NOTHING, _NOTHING, part.astype("float32")
    operands = [found for operand in part.operands if (found := _linear(operand, format))]
    if len(operands) < len(part.operands):
        return None
    if isinstance(part, Cast):
        return operands[0]
    op = getattr(part, "op", None)
    if op in ("-", "neg"):
        operands[-1] = _scaled(operands[-1], -_ONE)
    if op == "neg":
        return operands[0]
    varying, (other_scale, _, constant) = sorted(operands, key=lambda operand: operand[0] is _NOTHING)
    if other_scale is not _NOTHING:
        return None
    if op == "*":
        return _scaled(varying, constant)
    scale, offset, rest = varying
    return (scale, _plus(offset, constant), rest) if scale is _ONE else (scale, offset, _plus(rest, constant))


def _scaled(linear: tuple[Expr, Expr, Expr], factor: Expr) -> tuple[Expr, Expr, Expr]:
    def times(x: Expr) -> Expr:
        return x if x is _NOTHING else factor if x is _ONE else -x if factor is -_ONE else x * factor

    return times(linear[0]), linear[1], times(linear[2])


def _plus(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const) and isinstance(b, Const):
        return Const(a.value + b.value, "float32")
    return b if a is _NOTHING else a + b


def _replaced(expr: Expr, parts: dict[Expr, Expr]) -> Expr:
    if expr in parts:
        return parts[expr]
    return expr.with_operands([_replaced(operand, parts) for operand in expr.operands]) if expr.operands else expr
