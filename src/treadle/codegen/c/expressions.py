"""Printing expressions. They are DAGs, so a part that is used twice gets a name, on a line before its statement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.arith.analyzer import Analyzer, negate
from treadle.codegen.addressing import flat_index
from treadle.codegen.c import arithmetic
from treadle.codegen.c.dialect import Dialect
from treadle.codegen.c.names import Names
from treadle.codegen.c.syntax import Code, conditional, converted, declaration, infix, prefix, string
from treadle.ir.expr import (
    EFFECTS,
    FLOAT_FUNCTIONS,
    MULTIPLY_ADDS,
    ZERO,
    Address,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Element,
    Expr,
    Load,
    Select,
    Text,
    Var,
)
from treadle.ir.visit import subexpressions

INDENT = "    "
ARITHMETIC = frozenset({*FLOAT_FUNCTIONS, *MULTIPLY_ADDS, "neg", "abs", "not", "reinterpret"})
_DEEPEST_REPEATED = 6
"""An index that is no deeper than this is written out wherever it is used."""


def has_effect(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.op in EFFECTS


class Expressions:
    """`lines` are the function's so far. `known` has the ranges of the loops around, and the conditions that hold."""

    def __init__(self, dialect: Dialect, names: Names) -> None:
        self.dialect, self.names, self.known = dialect, names, Analyzer()
        self.lines: list[str] = []
        self.used: set[Var | Buffer] = set()
        self.can_fail = self.has_effects = False
        self._margin = INDENT
        self._algebra = Analyzer()
        self._flat: dict[Element, Expr] = {}
        self._done: dict[Expr, Code] = {}
        self._to_name: set[Expr] = set()

    def line(self, text: str) -> None:
        self.lines.append(self._margin + text)

    @contextmanager
    def indented(self, known: Analyzer | None = None) -> Iterator[None]:
        """What is named inside is forgotten afterwards."""
        outer = self._margin, self.known, self._done
        self._margin, self.known, self._done = self._margin + INDENT, known or self.known, dict(self._done)
        yield
        self._margin, self.known, self._done = outer

    def begin_statement(self, *roots: Expr) -> None:
        """Decides which parts of a statement's expressions get names."""
        parts = subexpressions(*roots)
        uses = Counter(roots) + Counter(operand for part in parts for operand in part.operands)
        self._done = {}
        self._to_name = {part for part in parts if uses[part] > 1 and not _is_short(part)}
        effects = set(filter(has_effect, parts))
        self.has_effects = bool(effects)
        if effects and not (len(roots) == 1 and effects == set(roots)):
            # C does not say in which order operands are evaluated, and a call may change what a load gives.
            self._to_name |= effects | {part for part in parts if isinstance(part, Load)}

    def name(self, thing: Var | Buffer) -> str:
        self.used.add(thing)
        return self.names.bound[thing]

    def value(self, expr: Expr) -> Code:
        if expr not in self._done:
            self._done[expr] = self.operation(expr)
            if expr in self._to_name:
                self.named(expr)
        return self._done[expr]

    def named(self, expr: Expr) -> Code:
        """The value, as text that may be repeated."""
        code = self._done.get(expr) or self.value(expr)
        if not (isinstance(expr, Const) or code.text.isidentifier()):
            name = self.names.bind(object(), "tmp")
            self.line(f"{self.constant(self.type_of(expr), name)} = {code};")
            self._done[expr] = Code(name)
        return self._done[expr]

    def constant(self, type_name: str, name: str) -> str:
        return f"{type_name}const {name}" if type_name.endswith("*") else f"const {type_name} {name}"

    def type_of(self, expr: Expr) -> str:
        return self.dialect.scalar(expr.dtype)

    def operation(self, expr: Expr) -> Code:
        dialect = self.dialect
        match expr:
            case Var():
                return Code(self.name(expr))
            case Const():
                return arithmetic.literal(dialect, expr)
            case Text(text):
                return Code(string(text))
            case Load():
                return infix("!=", self.element(expr), Code("0")) if expr.dtype == "bool" else self.element(expr)
            case Address():
                is_first = self.index(expr) is ZERO
                return Code(self.name(expr.buffer)) if is_first else prefix("&", self.element(expr))
            case Call("same_address", (a, b)):
                return infix("==", self.value(a), self.value(b))
            case Binary():
                return self._binary(expr)
            case Cast(value):
                return arithmetic.cast(dialect, self.value(value), value.dtype, expr.dtype)
            case Select():
                return self.select(expr)
            case Call(op, operands) if op in ARITHMETIC:
                return arithmetic.function(dialect, expr, *map(self.value, operands))
        assert isinstance(expr, Call)
        return Code(dialect.call(expr, [self._argument(expr, operand) for operand in expr.operands]))

    def index(self, element: Element) -> Expr:
        if element not in self._flat:
            self._flat[element] = flat_index(self._algebra, element).expr()
        return self._flat[element]

    def element(self, element: Element) -> Code:
        return Code(f"{self.name(element.buffer)}[{self.value(self.index(element))}]")

    def _argument(self, call: Call, operand: Expr) -> str:
        """A function such as printf converts nothing, so its integers must have their very types."""
        code = self.value(operand)
        is_variadic = isinstance(name := call.operands[0], Text) and name.value.endswith("printf")
        return (converted(self.type_of(operand), code) if code.is_narrow and is_variadic else code).text

    def _binary(self, expr: Binary) -> Code:
        if (result := arithmetic.settled(expr)) is not None and not any(map(has_effect, subexpressions(expr))):
            return self.value(Const(result, "bool"))
        a, b = self.value(expr.a), self.value(expr.b)
        is_index = expr.op in ("//", "%") and expr.dtype == "int64" and expr.a.exact
        return arithmetic.binary(self.dialect, expr, a, b, is_index and self.known.prove(expr.a >= 0))

    def is_safe(self, expr: Expr) -> bool:
        """Whether evaluating `expr` touches no memory that this statement has not touched already."""
        touching = (part for part in subexpressions(expr) if isinstance(part, Load) or has_effect(part))
        return expr.pure or all(part in self._done for part in touching)

    def arm(self, select: Select, value: Expr) -> Code:
        return self.value(value)

    def select(self, expr: Select) -> Code:
        """Only the chosen arm is evaluated, and so an arm that needs lines of its own takes an `if`."""
        condition = self.value(expr.condition)
        if self.is_safe(expr.then) and self.is_safe(expr.otherwise):
            return conditional(condition, self.arm(expr, expr.then), self.arm(expr, expr.otherwise))
        lines, arms = self.lines, []
        for arm, holds in ((expr.then, expr.condition), (expr.otherwise, negate(expr.condition))):
            self.lines = []
            with self.indented(self.known.assuming(holds)):
                arms.append((self.arm(expr, arm), self.lines))
        self.lines = lines
        if not any(own for _, own in arms):
            return conditional(condition, *(code for code, _ in arms))
        name = self.names.bind(object(), "chosen")
        self.line(f"{declaration(self.type_of(expr), name)};")
        for opening, (code, own) in zip((f"if ({condition}) {{", "} else {"), arms):
            self.line(opening)
            self.lines += own
            self.line(f"{INDENT}{name} = {code};")
        self.line("}")
        return Code(name)


def _is_short(expr: Expr) -> bool:
    """Whether it reads better written out each time than named."""
    if isinstance(expr, Element):
        return all(index.exact and _is_short(index) for index in expr.indices)
    return not expr.operands or (expr.exact and expr.depth <= _DEEPEST_REPEATED and expr.dtype in ("int64", "bool"))
