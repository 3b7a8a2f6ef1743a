"""Statements: one LLVM function for a kernel, and one more for the body of each parallel loop."""

from __future__ import annotations

import re
from contextlib import nullcontext
from typing import TYPE_CHECKING

from treadle import dtype as dt
from treadle.analysis.structure import Accumulation, store_accumulation
from treadle.arith.linear import constant, term
from treadle.codegen.llvm import arithmetic
from treadle.codegen.llvm.builder import Builder, Value, integer
from treadle.codegen.llvm.expressions import Expressions
from treadle.errors import TargetError, UnsupportedError
from treadle.ir.expr import EFFECTS, Buffer, Call, Element, Expr, Load, Text, Var, static
from treadle.ir.stmt import Allocate, Assert, Body, Evaluate, For, If, Let, LoopKind, Stmt, Store, While
from treadle.ir.visit import expressions_in, walk
from treadle.lowering.workspace import allocated_bytes
from treadle.runtime.abi import CONTEXT_FIELDS, symbol

if TYPE_CHECKING:
    from treadle.codegen.llvm.module import ModuleText

CONTEXT = Value("%context", "ptr")
_MOST_COPIES = 1024
"""Past this many copies of a body, an unrolled loop stays a loop."""
_MOST_VECTORS = 16
"""Past this many vectors, a vectorised loop is a loop over vectors."""


class Function:
    """Emits statements into one LLVM function."""

    def __init__(self, module: ModuleText, name: str, workspace: Value, thread: Value) -> None:
        self.module, self.name, self.workspace, self.thread = module, name, workspace, thread
        self.out = Builder(module.declarations)
        self.exprs = Expressions(self.out, self._special)
        self._copies = 1
        self._launches = 0
        self._arguments: dict[int, Value] = {}

    def slot(self, base: Value, index: int, scalar: str) -> Value:
        """Reads one of an array of 8-byte slots."""
        return self.out.effect(f"load {scalar}, {self.out.offset(base, 'i64', integer(index))}", scalar)

    def _fill(self, values: list[Value]) -> Value:
        """An array of 8-byte slots that holds the values until the next call."""
        if len(values) not in self._arguments:
            self._arguments[len(values)] = self.out.stack(8 * max(len(values), 1))
        base = self._arguments[len(values)]
        for index, value in enumerate(values):
            self.out.line(f"store {value}, {self.out.offset(base, 'i64', integer(index))}")
        return base

    def body(self, body: Body) -> None:
        for stmt in body:
            self.exprs.begin_statement()
            self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        exprs = self.exprs
        match stmt:
            case Store(buffer, indices, value):
                exprs.store(Load(buffer, indices), exprs.value(value))
            case For():
                self._loop(stmt)
            case If():
                self._branch(stmt)
            case Let(var, value):
                exprs.values[var] = exprs.value(value)
            case Allocate(buffer, None):
                exprs.values[buffer] = self.out.stack((static(allocated_bytes(buffer)) or 1) * exprs.lanes)
                exprs.per_lane.update([buffer] * (exprs.lanes > 1))
                self.out.forget(buffer)
            case Allocate(buffer, Expr() as offset):
                exprs.values[buffer] = self.out.offset(self.workspace, "i8", exprs.value(offset))
            case Evaluate(value):
                exprs.value(value)
            case Assert():
                self._check(stmt)
            case While(condition, body):
                label = self.out.fresh("while")
                self.out.line(f"br label %{label}")
                with self.out.block(label, label):
                    self.out.line(f"br {exprs.value(condition)}, label %{label}.body, label %{label}.exit")
                    self.out.line(f"{label}.body:")
                    self.body(body)
                self.out.line(f"{label}.exit:")

    def _branch(self, stmt: If) -> None:
        out, condition = self.out, self.exprs.value(stmt.condition)
        if condition.name in ("true", "false"):
            self.body(stmt.body if condition.name == "true" else stmt.otherwise)
        elif condition.lanes > 1:
            with self.exprs.masked(condition):
                self.body(stmt.body)
            with self.exprs.masked(arithmetic.function(out, "not", "bool", condition)):
                self.body(stmt.otherwise)
        else:
            label = out.fresh("if")
            out.line(f"br {condition}, label %{label}.then, label %{label}.else")
            for arm, body in (("then", stmt.body), ("else", stmt.otherwise)):
                with out.block(f"{label}.{arm}", label):
                    self.body(body)
            out.line(f"{label}:")

    def _check(self, stmt: Assert) -> None:
        out, exprs = self.out, self.exprs
        failed = arithmetic.function(out, "not", "bool", exprs.value(stmt.condition))
        failed = out.select(exprs.mask, failed, Value("false", "i1"))
        bits = out.convert("bitcast", failed, f"i{failed.lanes}", lanes=1)
        with out.when(out.binary("icmp ne", bits, integer(0, bits.scalar))):
            text = out.call_text(f"llvm.cttz.{bits.scalar}", bits.scalar, bits, Value("false", "i1"))
            lane = out.effect(text, bits.scalar)
            fields = {"error_message": self.module.text(stmt.message)}
            with exprs.masked(failed) if failed.lanes > 1 else nullcontext():
                for number, value in enumerate(stmt.values[:3]):
                    fields[f"error_value{number}"] = out.extract(exprs.value(value.astype(dt.INDEX)), lane)
            for name, field in fields.items():
                out.line(f"store {field}, {out.offset(CONTEXT, 'i64', integer(CONTEXT_FIELDS.index(name)))}")
            out.leave(integer(1, "i32"))

    def _loop(self, loop: For) -> None:
        if loop.kind is LoopKind.THREAD:
            raise TargetError(
                f"loop {loop.var.name} is bound to {loop.thread}, which a CPU does not have; use parallel instead"
            )
        count, scalar = static(loop.extent), self.exprs.lanes == 1
        if loop.kind is LoopKind.PARALLEL and scalar and self._copies == 1:
            self._parallel(loop)
        elif loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL) or count is None or not loop.start.pure:
            self._serial(loop)
        elif loop.kind is LoopKind.VECTORIZED and scalar and _runs_in_lanes(loop):
            self._vectorized(loop, count)
        elif scalar and count > 2 and (fold := _horizontal_reduction(loop, count)):
            self._reduce_lanes(loop, count, fold)
        elif 0 < self._copies * count <= _MOST_COPIES:
            self._copies *= count
            for iteration in range(count):
                self.exprs.unrolled[loop.var] = self.exprs.index(loop.start) + iteration
                self.body(loop.body)
            self.exprs.unrolled.pop(loop.var, None)
            self._copies //= count
        else:
            self._serial(loop)

    def _serial(self, loop: For) -> None:
        begin = self.exprs.value(loop.start)
        with self.out.loop(begin, self.exprs.value(loop.start + loop.extent)) as index:
            self.exprs.values[loop.var] = index
            self.body(loop.body)

    def _lanes_for(self, loop: For) -> int:
        """As many as fill a register with the widest type that the loop stores, or with 32 bits."""
        stored = [stmt.buffer.dtype for stmt in walk(loop.body) if isinstance(stmt, Store)]
        return self.module.target.lanes(max(["float32", *stored], key=dt.itemsize))

    def _vectorized(self, loop: For, count: int) -> None:
        """Whole vectors, then one shorter vector for what is left."""
        exprs, lanes, done = self.exprs, self._lanes_for(loop), 0
        first = exprs.index(loop.start)

        def vector(offset: Expr | int, width: int) -> None:
            start = first + (constant(offset) if isinstance(offset, int) else term(offset) * lanes)
            exprs.unrolled[loop.var] = start + term(exprs.lane) if width > 1 else start
            with exprs.in_lanes(width):
                self.body(loop.body)
            exprs.per_lane.clear()

        if count > lanes * _MOST_VECTORS:
            number, done = Var("vector"), count // lanes * lanes
            with self.out.loop(integer(0), integer(count // lanes)) as exprs.values[number]:
                vector(number, lanes)
        for offset in range(done, count, lanes):
            vector(offset, min(lanes, count - offset))
        exprs.unrolled.pop(loop.var, None)

    def _reduce_lanes(self, loop: For, count: int, fold: Accumulation) -> None:
        """Combines the terms of an unrolled reduction as a tree, which has a far shorter chain of latencies."""
        out, exprs, dtype = self.out, self.exprs, fold.term.dtype
        lanes, parts = min(self._lanes_for(loop), count), []
        for offset in range(0, count, lanes):
            exprs.begin_statement()
            exprs.unrolled[loop.var] = exprs.index(loop.start) + offset + term(exprs.lane)
            with exprs.in_lanes(lanes):
                parts.append(out.widen(exprs.value(fold.term), lanes))
        del exprs.unrolled[loop.var]
        while len(parts) > 1 or parts[0].lanes > 1:
            if len(parts) == 1:
                half = parts[0].lanes // 2
                parts = [out.shuffle(parts[0], list(range(start, start + half))) for start in (0, half)]
            parts = [arithmetic.binary(out, fold.op, dtype, a, b) for a, b in zip(parts[::2], parts[1::2])]
        exprs.begin_statement()
        total = Load(fold.store.buffer, fold.store.indices)
        exprs.store(total, arithmetic.binary(out, fold.op, dtype, exprs.value(total), parts[0]))

    def _parallel(self, loop: For) -> None:
        known = self.exprs.values
        captured = [name for name in _names_in(loop) if name in known]
        name = f"{self.name}.{self.out.fresh('task')}"
        task = Function(self.module, name, self.workspace, Value("%thread", "i64"))
        closure, start = Value("%closure", "ptr"), Var("start")
        values = [self.workspace, self.exprs.value(loop.start), *(known[each] for each in captured)]
        task.workspace, *rest = (task.slot(closure, index, value.scalar) for index, value in enumerate(values))
        task.exprs.values.update(zip((start, *captured), rest))
        begin, end = (task.out.binary("add", Value(bound, "i64"), rest[0]) for bound in ("%begin", "%end"))
        with task.out.loop(begin, end) as task.exprs.values[loop.var]:
            task.body(loop.body)
        header = f"define internal i32 @{name}({CONTEXT}, {closure}, i64 %begin, i64 %end, {task.thread}) #0"
        self.module.definitions.append(task.out.finish(header))
        self._call_runtime("parallel", Value(f"@{name}", "ptr"), self._fill(values), self.exprs.value(loop.extent))

    def _call_runtime(self, field: str, *args: Value) -> Value:
        out, function = self.out, self.slot(CONTEXT, CONTEXT_FIELDS.index(field), "ptr")
        status = out.effect(f"call i32 {function.name}({', '.join(map(str, (CONTEXT, *args)))})", "i32")
        out.forget()
        with out.when(out.binary("icmp ne", status, integer(0, "i32"))):
            out.leave(status)
        return status

    def _special(self, expr: Expr) -> Value:
        out, value = self.out, self.exprs.value
        match expr:
            case Text(text):
                return self.module.text(text)
            case Call("thread_index"):
                return self.thread
            case Call("thread_count"):
                return self.slot(CONTEXT, CONTEXT_FIELDS.index("threads"), "i64")
            case Call("prefetch", (address, distance)):
                pointer = out.offset(value(address), "i8", value(distance))
                # For reading, into the second level: the first is too small to hold it until its turn.
                flags = (integer(flag, "i32") for flag in (0, 2, 1))
                out.line(out.call_text("llvm.prefetch.p0", "void", pointer, *flags))
                return integer(0, "i32")
            case Call("call_kernel", (Text(name), workspace, *args)):
                wide = [
                    a.astype("float64" if a.dtype in dt.FLOATS else dt.INDEX) if a.dtype != dt.HANDLE else a
                    for a in args
                ]
                slots, number = self._fill([value(arg) for arg in wide]), integer(self._launches)
                self._launches += 1
                self.module.called.add(name)
                return self._call_runtime("launch", Value(f"@{symbol(name)}", "ptr"), value(workspace), slots, number)
            case Call("call_extern", (Text(name), *args)):
                if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                    raise TargetError(f"call_extern needs the name of a C function, not {name!r}")
                scalar = arithmetic.scalar_type(expr.dtype)
                result = out.effect(out.call_text(name, scalar, *map(value, args)), scalar)
                out.forget()
                return result
        raise UnsupportedError(f"there is no LLVM code for {expr}")


def _names_in(loop: For) -> list[Var | Buffer]:
    """The variables and buffers that the body of a loop needs, its own included."""
    exprs = expressions_in(loop.body)
    buffers = [expr.buffer for expr in exprs if isinstance(expr, Element)]
    buffers += [stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Store)]
    sizes = [size for b in dict.fromkeys(buffers) for size in (*b.element_strides, b.elem_offset) if size is not None]
    variables = {var for expr in (*exprs, *sizes) for var in expr.vars}
    return [*dict.fromkeys(buffers), *sorted(variables, key=lambda var: var.serial)]


def _runs_in_lanes(loop: For) -> bool:
    """Whether all iterations take one path through the inner loops. If not, they run one after another."""
    varying = {loop.var} | {stmt.var for stmt in walk(loop.body) if isinstance(stmt, Let)}
    for stmt in walk(loop.body):
        if isinstance(stmt, While) or (isinstance(stmt, Allocate) and stmt.offset is not None):
            return False
        if isinstance(stmt, For) and any(not x.pure or x.vars & varying for x in (stmt.start, stmt.extent)):
            return False
    return not any(isinstance(expr, Call) and expr.op in EFFECTS for expr in expressions_in(loop.body))


def _horizontal_reduction(loop: For, count: int) -> Accumulation | None:
    """The loop as a reduction of neighbouring elements, a power of two of them, into one."""
    store = loop.body[0] if len(loop.body) == 1 and count & (count - 1) == 0 and count <= 256 else None
    fold = store_accumulation(store) if isinstance(store, Store) else None
    if fold is None or any(loop.var in index.vars for index in fold.store.indices):
        return None
    return fold if isinstance(fold.term, Load) and loop.var in fold.term.vars else None
