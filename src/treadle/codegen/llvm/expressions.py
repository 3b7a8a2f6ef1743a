"""Expressions and memory accesses, in a loop body that may be one copy of many, or many lanes at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer
from treadle.arith.linear import Linear, constant
from treadle.codegen.llvm import arithmetic
from treadle.codegen.llvm.arithmetic import memory_type, scalar_type
from treadle.codegen.llvm.builder import Builder, Value, integer, mangled, vector_type
from treadle.ir.expr import (
    COMPARISONS,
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
    Var,
    binary,
)
from treadle.ir.visit import substitute

_ALL = Value("true", "i1")


@dataclass(frozen=True)
class Place:
    """Where an element is in each lane: `stride` elements apart from one `pointer`, or at a vector of pointers."""

    pointer: Value
    stride: int = 0


class Expressions:
    """`special` emits the expressions that need more than a function's own values: text, and calls that do things."""

    def __init__(self, out: Builder, special: Callable[[Expr], Value]) -> None:
        self.out, self._special = out, special
        self.values: dict[Var | Buffer, Value] = {}
        self.unrolled: dict[Var, Linear] = {}
        """What the variables of unrolled and vectorised loops are in this copy of the body."""
        self.lane, self.lanes, self.mask = Var("lane"), 1, _ALL
        self.per_lane: set[Buffer] = set()
        """Buffers allocated inside a vectorised loop. Each element holds one value for each lane."""
        self._analyzer = Analyzer()
        self._flat: dict[Element, Expr] = {}
        self._done: dict[Expr, Value] = {}

    def begin_statement(self) -> None:
        self._done = {}

    @contextmanager
    def in_lanes(self, lanes: int) -> Iterator[None]:
        numbers = f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>" if lanes > 1 else "0"
        self.lanes, self.values[self.lane] = lanes, Value(numbers, "i64", lanes)
        yield
        self.lanes = 1

    @contextmanager
    def masked(self, condition: Value) -> Iterator[None]:
        """Only the lanes where `condition` holds touch memory."""
        mask, done = self.mask, dict(self._done)
        self.mask = condition if mask is _ALL else self.out.select(mask, condition, Value("false", "i1"))
        yield
        self.mask, self._done = mask, done

    def index(self, expr: Expr) -> Linear:
        """The normal form of an index in this copy of the body."""
        whole = self._analyzer.linear(expr)
        if expr.vars.isdisjoint(self.unrolled):
            return whole
        result = constant(whole.constant)
        for atom, coefficient in whole.terms.items():
            if atom in self.unrolled:
                part = self.unrolled[atom]
            elif atom.pure and not atom.vars.isdisjoint(self.unrolled):
                known = {var: self.unrolled[var].expr() for var in atom.vars if var in self.unrolled}
                part = self._analyzer.linear(substitute(atom, known))
            else:
                part = Linear({atom: 1})
            result = result.plus(part, coefficient)
        return result

    def _terms(self, x: Linear) -> list[Value]:
        """The scaled atoms, those that vary least first, so that the partial sums can be hoisted."""
        scaled = []
        for atom, coefficient in x.sorted_terms():
            value = self._operation(atom) if atom.pure else self.value(atom)
            scaled.append(value if coefficient == 1 else self.out.binary("mul", value, integer(coefficient)))
        return sorted(scaled, key=lambda value: (value.lanes, value.depth))

    def value(self, expr: Expr) -> Value:
        result = self._done.get(expr)
        if result is None:
            if expr.pure and expr.dtype == dt.INDEX:
                x = self.index(expr)
                result, *rest = self._terms(x) + ([integer(x.constant)] if x.constant or not x.terms else [])
                for value in rest:
                    result = self.out.binary("add", result, value)
            else:
                result = self._operation(expr)
            self._done[expr] = result
        return result

    def _operation(self, expr: Expr) -> Value:
        match expr:
            case Load():
                return self.load(expr)
            case Binary(op, a, b):
                return self._binary(op, a.dtype, self.value(a), self.value(b))
            case Const():
                return arithmetic.literal(expr)
            case Var():
                return self.values[expr]
            case Cast(value):
                return arithmetic.cast(self.out, self.value(value), value.dtype, expr.dtype)
            case Select():
                return self._select(expr)
            case Address():
                return self.place(expr).pointer
            case Call(op, operands) if operands and op not in ("call_extern", "call_kernel", "prefetch"):
                return arithmetic.function(self.out, op, expr.dtype, *map(self.value, operands))
        return self._special(expr)

    def _binary(self, op: str, dtype: str, a: Value, b: Value) -> Value:
        """Conditions that unrolling has settled are folded, so that no code is written for the other case."""
        if op in ("and", "or"):
            for this, that in ((a, b), (b, a)):
                if this.name in ("true", "false"):
                    return that if (this.name == "true") == (op == "and") else this
        elif op in COMPARISONS and dtype == dt.INDEX:
            x, y = arithmetic.constant_of(a), arithmetic.constant_of(b)
            if x is not None and y is not None:
                return self.value(binary(op, x, y))
        return arithmetic.binary(self.out, op, dtype, a, b)

    def _is_safe(self, expr: Expr, seen: set[Expr]) -> bool:
        """Whether evaluating `expr` touches no memory that this statement has not touched already."""
        if expr.pure or expr in self._done or expr in seen:
            return True
        seen.add(expr)
        touches = isinstance(expr, Load) or (isinstance(expr, Call) and expr.op == "call_extern")
        return not touches and all(self._is_safe(operand, seen) for operand in expr.operands)

    def _select(self, expr: Select) -> Value:
        out, condition = self.out, self.value(expr.condition)
        if condition.name in ("true", "false"):
            return self.value(expr.then if condition.name == "true" else expr.otherwise)
        if self._is_safe(expr.then, set()) and self._is_safe(expr.otherwise, set()):
            return out.select(condition, self.value(expr.then), self.value(expr.otherwise))
        if condition.lanes > 1:
            with self.masked(condition):
                then = self.value(expr.then)
            with self.masked(arithmetic.function(out, "not", "bool", condition)):
                otherwise = self.value(expr.otherwise)
            return out.select(condition, then, otherwise)
        label, incoming = out.fresh("select"), []
        lanes = self.lanes if self.varies(expr) else 1
        out.line(f"br {condition}, label %{label}.0, label %{label}.1")
        for number, arm in enumerate((expr.then, expr.otherwise)):
            done = dict(self._done)
            with out.block(f"{label}.{number}", label):
                incoming.append(f"[{out.widen(self.value(arm), lanes).name}, %{label}.{number}.end]")
            self._done = done
        out.line(f"{label}:")
        scalar = scalar_type(expr.dtype)
        return out.effect(f"phi {vector_type(scalar, lanes)} {', '.join(incoming)}", scalar, lanes)

    def varies(self, expr: Expr) -> bool:
        """Whether `expr` may be held as a vector."""
        if not expr.pure and (self.per_lane or self.mask is not _ALL):
            return True
        return any(
            self.lane in self.unrolled[var].terms if var in self.unrolled else self.values[var].lanes > 1
            for var in expr.vars
        )

    def place(self, element: Element) -> Place:
        buffer, scalar = element.buffer, memory_type(element.buffer.dtype)
        if element not in self._flat:
            origin = ZERO if buffer.elem_offset is None else buffer.elem_offset
            self._flat[element] = sum((i * s for i, s in zip(element.indices, buffer.element_strides)), origin)
        x = self.index(self._flat[element])
        if buffer in self.per_lane:
            x = x * self.lanes + Linear({self.lane: 1})
        stride = x.terms.get(self.lane, 0) if self.lanes > 1 else 0
        pointer = self.values[buffer]
        for value in self._terms(x.without(self.lane)):
            pointer = self.out.offset(pointer, scalar, value)
        place = Place(self.out.offset(pointer, scalar, integer(x.constant)), stride)
        return Place(self._pointers(place, scalar)) if place.pointer.lanes > 1 else place

    def _pointers(self, place: Place, scalar: str) -> Value:
        if place.stride:
            return self.out.offset(
                place.pointer, scalar, self.out.binary("mul", self.values[self.lane], integer(place.stride))
            )
        return self.out.widen(place.pointer, self.lanes)

    def load(self, element: Load) -> Value:
        out, place, scalar = self.out, self.place(element), memory_type(element.dtype)

        def read(pointer: Value, lanes: int) -> Value:
            text = f"load {vector_type(scalar, lanes)}, {pointer}, align {dt.itemsize(element.dtype)}"
            return out.load(element.buffer, text, scalar, lanes)

        if self.mask is not _ALL or place.pointer.lanes > 1:
            result = Value("zeroinitializer", scalar, self.lanes)
            kind, where = ("load", place.pointer) if place.stride == 1 else ("gather", self._pointers(place, scalar))
            text = self._masked_call(kind, result, result.type, where, [], [result])
            value = out.load(element.buffer, text, scalar, self.lanes)
        elif place.stride in (0, 1):
            value = read(place.pointer, self.lanes if place.stride else 1)
        else:
            value = Value("poison", scalar, self.lanes)
            for lane in range(self.lanes):
                value = out.insert(
                    value, read(out.offset(place.pointer, scalar, integer(lane * place.stride)), 1), lane
                )
        return out.binary("icmp ne", value, integer(0, "i8")) if element.dtype == "bool" else value

    def store(self, element: Load, value: Value) -> None:
        out, place, scalar = self.out, self.place(element), memory_type(element.dtype)
        value = out.widen(out.convert("zext", value, "i8") if element.dtype == "bool" else value, self.lanes)
        align = f"align {dt.itemsize(element.dtype)}"
        if self.mask is not _ALL or place.pointer.lanes > 1:
            kind, where = ("store", place.pointer) if place.stride == 1 else ("scatter", self._pointers(place, scalar))
            out.line(self._masked_call(kind, value, "void", where, [value], []))
        elif place.stride == 1 or self.lanes == 1:
            out.line(f"store {value}, {place.pointer}, {align}")
        else:
            for lane in range(self.lanes):
                pointer = out.offset(place.pointer, scalar, integer(lane * place.stride))
                out.line(f"store {out.extract(value, integer(lane))}, {pointer}, {align}")
        out.forget(element.buffer)

    def _masked_call(
        self, kind: str, data: Value, result: str, where: Value, before: list[Value], after: list[Value]
    ) -> str:
        """In the spelling with an alignment operand, which LLVM 22 upgrades to its own."""
        name = f"llvm.masked.{kind}.{mangled(data)}.{mangled(where)}"
        alignment = integer(1 if data.scalar == "i8" else 2 if data.scalar == "i16" else 4, "i32")
        return self.out.call_text(
            name, result, *before, where, alignment, self.out.widen(self.mask, self.lanes), *after
        )
