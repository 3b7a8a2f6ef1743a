"""Vectorised loops, in the vector types of GCC and Clang.

A loop becomes whole vectors if it touches only neighbouring elements and every lane takes the same path. Any other
stays a plain loop, for the C compiler to do what it can with. Vectors never pass through functions, whose calling
convention would depend on the compiler's flags. A condition is a vector of 32-bit masks.
"""

from __future__ import annotations

from dataclasses import replace

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer, in_range
from treadle.codegen.addressing import flat_index
from treadle.codegen.c.dialect import Dialect, short_name
from treadle.codegen.c.expressions import has_effect
from treadle.codegen.c.names import Names
from treadle.codegen.c.statements import Statements
from treadle.codegen.c.syntax import Code, called, converted, infix, prefix
from treadle.ir.expr import (
    COMPARISONS,
    Binary,
    Call,
    Cast,
    Const,
    Element,
    Expr,
    Load,
    Select,
    Var,
    reinterpret,
    static,
)
from treadle.ir.stmt import Body, For, If, Let, LoopKind, Stmt, Store
from treadle.ir.visit import expressions_in, subexpressions, substitute_body, walk

_BITWISE = {"and": "&", "or": "|", "&": "&", "|": "|", "^": "^"}
_FEWEST_LANES = 4
_HAS_FMA = "(defined(__FMA__) || defined(__ARM_FEATURE_FMA))"
_HAS_BUILTIN = """\
#ifdef __has_builtin
#define td_has(builtin) __has_builtin(builtin)
#else
#define td_has(builtin) 0
#endif"""


def vector_body(loop: For, known: Analyzer) -> Body | None:
    """The loop's body with its named indices written out, if it can run in lanes."""
    body = _inline_indices(loop.body)
    if not loop.start.pure or any(map(has_effect, expressions_in(body))):
        return None
    check = _Check(loop.var, known.within((loop.var, loop.start, loop.extent)))
    return body if all(map(check.statement, walk(body))) else None


def _inline_indices(body: Body) -> Body:
    for position, stmt in enumerate(body):
        if isinstance(stmt, Let) and stmt.var.exact and stmt.value.exact and stmt.var.dtype == dt.INDEX:
            return body[:position] + _inline_indices(substitute_body(body[position + 1 :], {stmt.var: stmt.value}))
    return body


class _Check:
    """Decides, for each statement in order, whether it has a vector form."""

    def __init__(self, lane: Var, known: Analyzer) -> None:
        self._lane, self._known, self._varying = lane, known, {lane}

    def statement(self, stmt: Stmt) -> bool:
        match stmt:
            case Store(buffer, indices, value):
                return self._is_contiguous(Load(buffer, indices)) and self._has_form(value, set())
            case Let(var, value):
                self._varying |= {var} if value.vars & self._varying else set()
                return self._has_form(value, set())
            case If(condition):
                return condition.vars.isdisjoint(self._varying)
            case For(kind=LoopKind.SERIAL | LoopKind.UNROLLED):
                return (stmt.start.vars | stmt.extent.vars).isdisjoint(self._varying)
        return False

    def _is_contiguous(self, element: Element) -> bool:
        flat = flat_index(Analyzer(), element)
        others = (atom for atom in flat.terms if atom is not self._lane)
        is_alone = all(atom.vars.isdisjoint(self._varying) for atom in others)
        return element.buffer.dtype != "bool" and flat.terms.get(self._lane) == 1 and is_alone

    def _has_form(self, expr: Expr, seen: set[Expr]) -> bool:
        if expr in seen or expr.vars.isdisjoint(self._varying):
            return True
        seen.add(expr)
        if isinstance(expr, Load):
            return self._is_contiguous(expr)
        return self._is_supported(expr) and all(self._has_form(operand, seen) for operand in expr.operands)

    def _is_supported(self, expr: Expr) -> bool:
        match expr:
            case Var():
                return expr is not self._lane and expr.dtype != dt.HANDLE
            case Binary("<<" | ">>", a, b):
                return isinstance(b, Const) and 0 <= b.value < dt.BITS[a.dtype]
            case Binary(op, a, _):
                return op in _BITWISE or (a.dtype != "bool" and op in (*COMPARISONS, "+", "-", "*", "/", "min", "max"))
            case Cast(value):
                return not (value.dtype in dt.FLOATS and expr.dtype in dt.INTEGERS)
            case Select(condition, then, otherwise):
                return condition.vars.isdisjoint(self._varying) or self._reads_safely(then, otherwise)
            case Call(op):
                is_on_floats = op in ("abs", "copysign", "fmuladd") and expr.dtype in dt.FLOATS
                return is_on_floats or op in ("neg", "not", "reinterpret")
        return False

    def _reads_safely(self, *arms: Expr) -> bool:
        """Both arms are evaluated in every lane."""
        loads = (part for part in subexpressions(*arms) if isinstance(part, Load))
        return all(
            self._known.prove(in_range(*pair)) for load in loads for pair in zip(load.indices, load.buffer.shape)
        )


class VectorStatements(Statements):
    """In a vector loop, an expression is a vector if it depends on one of the `_varying` variables."""

    def __init__(self, dialect: Dialect, names: Names) -> None:
        super().__init__(dialect, names)
        self._lanes = 1
        self._varying: set[Var] = set()

    def vector_loop(self, loop: For, body: Body, vector_bits: int) -> For | None:
        """Prints the whole vectors, and then narrower ones. Returns the loop over what is left."""
        stored = [stmt.buffer.dtype for stmt in walk(body) if isinstance(stmt, Store)]
        lanes = vector_bits // max(dt.BITS[dtype] for dtype in ("float32", *stored))
        start, left, fewest = loop.start, static(loop.extent) or 0, min(max(lanes, 2), _FEWEST_LANES)
        while lanes >= fewest:
            if count := left // lanes * lanes:
                part = replace(loop, start=start, extent=Const(count))
                self._lanes = lanes
                with self.counting(part, self.unrolling(count // lanes, is_vector=True), lanes):
                    self._varying = {loop.var}
                    self.body(body)
                    self._varying = set()
                start, left = start + count, left - count
            lanes //= 2
        return replace(loop, start=start, extent=Const(left)) if left else None

    def unrolling(self, count: int, is_vector: bool) -> str | None:
        """The pragma for a loop of `count` iterations that is meant to be unrolled."""
        return None

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and self._varies(stmt.value):
            self._varying.add(stmt.var)
        super().statement(stmt)

    def _varies(self, expr: Expr) -> bool:
        return not expr.vars.isdisjoint(self._varying)

    def _vector(self, dtype: str) -> str:
        """It may lie at any element's address. Both compilers let it alias its elements' type."""
        dtype = "int32" if dtype == "bool" else "uint16" if dt.is_half(dtype) else dtype
        name, size = f"{short_name(dtype)}x{self._lanes}", dt.itemsize(dtype)
        attributes = f"vector_size({size * self._lanes}), aligned({size})"
        return self.dialect.define(name, f"typedef {self.dialect.scalar(dtype)} {name} __attribute__(({attributes}));")

    def _integers(self, dtype: str, sign: str = "") -> str:
        return self._vector(f"{sign}int{32 if dtype == 'bool' else dt.BITS[dtype]}")

    def type_of(self, expr: Expr) -> str:
        return self._vector(expr.dtype) if self._varies(expr) else super().type_of(expr)

    def element(self, element: Element) -> Code:
        """Indices are those of the first lane."""
        varying, self._varying = self._varying, set()
        code = super().element(element)
        self._varying = varying
        return code

    def _lanes_at(self, element: Element, qualifier: str = "") -> Code:
        pointer = f"{qualifier}{self._vector(element.buffer.dtype)} *"
        return prefix("*", converted(pointer, prefix("&", self.element(element))))

    def destination(self, element: Load) -> Code:
        return self._lanes_at(element) if self._varying else super().destination(element)

    def stored(self, value: Expr) -> Code:
        return self._spread(value) if self._varying else super().stored(value)

    def is_compound(self, update: Binary) -> bool:
        return super().is_compound(update) and not (self._varying and update.dtype in dt.SIGNED)

    def arm(self, select: Select, value: Expr) -> Code:
        return self._spread(value) if self._varies(select) else super().arm(select, value)

    def _spread(self, expr: Expr) -> Code:
        """A vector, even if the value is the same in every lane."""
        code = self.value(expr)
        if self._varies(expr):
            return code
        if expr.dtype == "bool":
            code = prefix("-", converted(self.dialect.scalar("int32"), code))
        elif expr.dtype not in ("float32", "float64"):
            code = converted(self.dialect.scalar(expr.dtype), code)
        self.dialect.define("td_splat", "#define td_splat(type, x) ((x) - (type){0})")
        return called("td_splat", self._vector(expr.dtype), code)

    def operation(self, expr: Expr) -> Code:
        if not self._varies(expr):
            return super().operation(expr)
        match expr:
            case Load():
                return self._lanes_at(expr, "const ")
            case Binary():
                return self._vector_binary(expr)
            case Cast(value) if expr.dtype == "bool":
                return self._vector_binary(Binary("!=", value, Const(0, value.dtype)))
            case Cast(value):
                code = prefix("-", self.value(value)) if value.dtype == "bool" else self.value(value)
                return called("__builtin_convertvector", code, self._vector(expr.dtype))
            case Select(condition, then, otherwise) if self._varies(condition):
                mask = self.named(condition)
                if dt.BITS[expr.dtype] != 32 and expr.dtype != "bool":
                    mask = called("__builtin_convertvector", mask, self._integers(expr.dtype))
                return self._blend(expr.dtype, mask, self._spread(then), self._spread(otherwise))
            case Call():
                return self._vector_function(expr)
        return super().operation(expr)

    def _blend(self, dtype: str, mask: Code, then: Code, otherwise: Code) -> Code:
        vector, bits = self._vector(dtype), self._integers(dtype)
        name = f"td_select_{vector}"
        text = f"#define {name}(mask, a, b) (({vector})((({bits})(a) & (mask)) | (({bits})(b) & ~(mask))))"
        return called(self.dialect.define(name, text), converted(bits, mask) if mask.op else mask, then, otherwise)

    def _vector_binary(self, expr: Binary) -> Code:
        op, dtype = expr.op, expr.a.dtype
        if op in ("min", "max"):
            first, second = (expr.b, expr.a) if isinstance(expr.b, Const) else (expr.a, expr.b)
            for each in (first, second):  # the blend repeats them
                self.named(each)
            a, b = self._spread(first), self._spread(second)
            wins = infix("<" if op == "min" else ">", a, b)
            is_number = dtype not in dt.FLOATS or (isinstance(first, Const) and first.value == first.value)
            return self._blend(dtype, wins if is_number else infix("|", wins, infix("!=", a, a)), a, b)
        operand = self.value if dtype in dt.FLOATS else self._spread
        a, b = operand(expr.a), self.value(expr.b) if op in ("<<", ">>") else operand(expr.b)
        if op in COMPARISONS:
            if expr.a is expr.b and dtype not in dt.FLOATS:
                return self._spread(Const(op in ("==", "<=", ">="), "bool"))
            return called("__builtin_convertvector", infix(op, a, b), self._vector("bool"))
        if dtype in dt.SIGNED and op in ("+", "-", "*", "<<"):
            unsigned = self._integers(dtype, "u")
            b = b if op == "<<" else converted(unsigned, b)
            return converted(self._vector(dtype), infix(op, converted(unsigned, a), b))
        return infix(_BITWISE.get(op, op), a, b)

    def _fmuladd(self, dtype: str) -> str:
        """Vector types have no portable spelling for it, so each compiler gets its builtin."""
        name, bits = f"td_fmuladd_{self._vector(dtype)}", self._lanes * dt.BITS[dtype]
        x86, arm = ("ps", "sf") if dtype == "float32" else ("pd", "df")
        spellings = {f"{_HAS_FMA} && td_has(__builtin_elementwise_fma)": "__builtin_elementwise_fma(a, b, c)"}
        if bits == 128:
            spellings["defined(__FMA__)"] = f"__builtin_ia32_vfmadd{x86}(a, b, c)"
            neon = f"__builtin_aarch64_fmav{self._lanes}{arm}"
            spellings[f"td_has({neon})"] = f"(({self._vector(dtype)}){neon}(a, b, c))"  # its own type is NEON's
        elif bits == 256:
            spellings["defined(__FMA__)"] = f"__builtin_ia32_vfmadd{x86}256(a, b, c)"
        elif bits == 512:  # in every lane, with the current rounding mode
            spellings["defined(__AVX512F__)"] = f"__builtin_ia32_vfmadd{x86}512_mask(a, b, c, -1, 4)"
        cases = "#el".join(f"if {test}\n#define {name}(a, b, c) {text}\n" for test, text in spellings.items())
        self.dialect.define("td_has", _HAS_BUILTIN)
        return self.dialect.define(name, f"#{cases}#else\n#define {name}(a, b, c) ((a) * (b) + (c))\n#endif")

    def _vector_function(self, call: Call) -> Code:
        op, dtype, x = call.op, call.dtype, call.operands[0]
        if op == "fmuladd":
            return called(self._fmuladd(dtype), *map(self._spread, call.operands))
        if op == "reinterpret":
            return converted(self._vector(dtype), self.value(x))
        if op == "not" or (op == "neg" and dtype in dt.FLOATS):
            return prefix("~" if op == "not" else "-", self.value(x))
        if op == "neg":
            return self._vector_binary(Binary("-", Const(0, dtype), x))
        unsigned = f"uint{dt.BITS[dtype]}"
        sign = Const(1 << dt.BITS[dtype] - 1, unsigned)
        bits = reinterpret(x, unsigned) & Const(sign.value - 1, unsigned)
        bits = bits if op == "abs" else bits | reinterpret(call.operands[1], unsigned) & sign
        return self.value(reinterpret(bits, dtype))
