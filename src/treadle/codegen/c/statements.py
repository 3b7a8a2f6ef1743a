"""Printing statements."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer, negate, simplify
from treadle.codegen.c import arithmetic
from treadle.codegen.c.dialect import Dialect
from treadle.codegen.c.expressions import ARITHMETIC, Expressions
from treadle.codegen.c.names import Names
from treadle.codegen.c.syntax import Code, called, converted, declaration, infix, prefix, string
from treadle.ir.expr import ZERO, Binary, Buffer, Call, Expr, Load, Var, static
from treadle.ir.stmt import Allocate, Assert, Body, Evaluate, For, If, Let, LoopKind, Stmt, Store, While
from treadle.lowering.kernel.workspace import element_count


class Statements(Expressions):
    """Prints the body of one function."""

    def __init__(self, dialect: Dialect, names: Names) -> None:
        super().__init__(dialect, names)
        self.leave = dialect.leave
        """What follows a failure here."""
        self._declared: list[tuple[Var | Buffer, int]] = []

    def body(self, body: Body) -> None:
        """C warns of a name that is never read, unless it is cast to void."""
        outer, self._declared = self._declared, []
        for stmt in body:
            self.statement(stmt)
        for thing, number in self._declared:
            if thing not in self.used:
                self.lines[number] += f" (void){self.names.bound[thing]};"
        self._declared = outer

    @contextmanager
    def block(self, known: Analyzer | None = None) -> Iterator[None]:
        with self.names.scope(), self.indented(known):
            yield

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store():
                self.store(Load(stmt.buffer, stmt.indices), stmt.value)
            case For() if stmt.kind is LoopKind.THREAD:
                self._thread(stmt)
            case For():
                self.loop(stmt)
            case If():
                self._branch(stmt)
            case Let(var, Call("allocate_block", operands)):
                self.begin_statement(*operands)
                block, size = (self.value(operand).text for operand in operands)
                self._declare(var, f"{self.type_of(var)} {self.names.bind(var, var.name)} = 0;")
                self._attempt(self.dialect.allocate_block(block, size, self.name(var)))
            case Let(var, value):
                code, type_name = self._alone(value), self.type_of(value)
                self._declare(var, f"{self.constant(type_name, self.names.bind(var, var.name))} = {code};")
            case Allocate():
                self.allocate(stmt.buffer, stmt.offset)
            case Evaluate(value):
                self._evaluate(value)
            case Assert():
                self._check(stmt)
            case While():
                self._while(stmt)
            case _:
                raise AssertionError(f"a {type(stmt).__name__} is left after lowering")

    def _alone(self, expr: Expr) -> Code:
        self.begin_statement(expr)
        return self.value(expr)

    def _declare(self, thing: Var | Buffer, text: str) -> None:
        self.used.discard(thing)
        self._declared.append((thing, len(self.lines)))
        self.line(text)

    def store(self, element: Load, value: Expr) -> None:
        self.begin_statement(*element.indices, value)
        op = ""
        if isinstance(value, Binary) and value.a is element and self.is_compound(value):
            op, value = value.op, value.b
        code = self.stored(value)
        is_read = element.buffer in self.used
        self.line(f"{self.destination(element)} {op}= {code};")
        if not is_read:
            self.used.discard(element.buffer)

    def is_compound(self, update: Binary) -> bool:
        """Whether an assignment such as `+=` does it."""
        return arithmetic.is_operator(update) and not self.has_effects

    def stored(self, value: Expr) -> Code:
        return self.value(value)

    def destination(self, element: Load) -> Code:
        return self.element(element)

    def allocate(self, buffer: Buffer, offset: Expr | None) -> None:
        if offset is None:
            count = static(simplify(element_count(buffer))) or 1
            self._declare(buffer, self.dialect.array(buffer, self.names.bind(buffer, buffer.name), count))
            return
        start = Code(self.dialect.workspace())
        self.point(buffer, start if offset is ZERO else infix("+", start, self._alone(offset)))

    def point(self, buffer: Buffer, start: Code) -> None:
        """Declares a buffer at an address in bytes."""
        pointer, name = self.dialect.pointer(buffer, True), self.names.bind(buffer, buffer.name)
        self._declare(buffer, f"{self.constant(pointer, name)} = {converted(pointer, start)};")

    def _evaluate(self, value: Expr) -> None:
        match value:
            case Call("prefetch", operands):
                if function := self.dialect.prefetch():
                    self.begin_statement(*operands)
                    self.line(f"{called(function, *map(self.value, operands))};")
            case Call(op) if op not in ARITHMETIC:
                code = self._alone(value).text
                if self.dialect.gives_status(value):
                    self._attempt(code)
                else:
                    self.line(f"{code};")
            case _:
                self.line(f"{converted('void', self._alone(value))};")

    def _attempt(self, status: str) -> None:
        """Makes a call whose result is 0 unless it has recorded a failure."""
        self.can_fail = True
        self.line(f"if ({status}) {self.leave}")

    def _check(self, stmt: Assert) -> None:
        self.can_fail = True
        self.line(f"if ({self._alone(negate(stmt.condition))}) {{")
        with self.block():
            values = [value.astype(dt.INDEX) for value in stmt.values[:3]]
            self.begin_statement(*values)
            self.fail(string(stmt.message), [self.value(value).text for value in values])
        self.line("}")

    def fail(self, message: str, values: list[str]) -> None:
        self.line(self.dialect.failure(message, values))
        self.line(self.leave)

    def _branch(self, stmt: If) -> None:
        self.line(f"if ({self._alone(stmt.condition)}) {{")
        with self.block(self.known.assuming(stmt.condition)):
            self.body(stmt.body)
        if stmt.otherwise:
            self.line("} else {")
            with self.block(self.known.assuming(negate(stmt.condition))):
                self.body(stmt.otherwise)
        self.line("}")

    def _while(self, stmt: While) -> None:
        """A condition that needs lines of its own is tested inside the loop."""
        opening = len(self.lines)
        self.line("for (;;) {")
        with self.block():
            condition = self._alone(stmt.condition)
            if len(self.lines) == opening + 1:
                self.lines[opening] = self.lines[opening].replace("for (;;)", f"while ({condition})")
            else:
                self.line(f"if ({prefix('!', condition)}) break;")
            self.body(stmt.body)
        self.line("}")

    def _thread(self, loop: For) -> None:
        index = converted(self.type_of(loop.var), Code(self.dialect.thread(loop)))
        index = index if loop.start is ZERO else infix("+", index, self._alone(loop.start))
        name = self.names.bind(loop.var, loop.var.name)
        self._declare(loop.var, f"{self.constant(self.type_of(loop.var), name)} = {index};")
        outer, self.known = self.known, self.known.within((loop.var, loop.start, loop.extent))
        self.body(loop.body)
        self.known = outer

    def loop(self, loop: For) -> None:
        with self.counting(loop, self.dialect.pragma(loop)):
            self.body(loop.body)

    @contextmanager
    def counting(self, loop: For, pragma: str | None, step: int = 1) -> Iterator[None]:
        """The inside of a loop. Its bounds are read once, before it starts."""
        end = loop.start + loop.extent
        self.begin_statement(loop.start, end)
        first, last = self.value(loop.start), self.value(end) if end.pure else self.named(end)
        if pragma:
            self.line(pragma)
        with self.names.scope():
            name = self.names.bind(loop.var, loop.var.name)
            test, advance = infix("<", Code(name), last), f"{name}++" if step == 1 else f"{name} += {step}"
            self.line(f"for ({declaration(self.type_of(loop.var), name)} = {first}; {test}; {advance}) {{")
            with self.indented(self.known.within((loop.var, loop.start, loop.extent))):
                yield
        self.line("}")
