"""Writing an operator as plain loops, where no formula for each element would be quick: sorts, scans, scatters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from treadle.arith.analyzer import simplify
from treadle.ir.expr import ZERO, Buffer, Expr, Load, Var, as_index, as_indices, cast
from treadle.ir.stmt import Allocate, Assert, Body, Bounds, For, If, Let, LoopKind, Stmt, Store, While
from treadle.ops.axes import Index, stage
from treadle.te.tensor import IterVar, LoopsOp, Tensor


class Loops:
    """Collects the statements of one opaque block. They run once for each `row`, and no row may depend on another.

    Reading a tensor or a buffer is an expression like any other, so it sees later stores: `let` takes a value now.
    """

    def __init__(self, name: str, rows: Sequence[Any] = ()) -> None:
        self.name = name
        self.row = tuple(IterVar(f"ax{axis}", Bounds(ZERO, size)) for axis, size in enumerate(as_indices(rows)))
        self._results: list[Buffer] = []
        self._initial: dict[Buffer, Tensor] = {}
        self._body: list[Stmt] = []

    def result(self, shape: Sequence[Any], dtype: str, initial: Callable[[Index], Any] | None = None) -> Buffer:
        """The next result. Unless `initial` gives a formula to start from, the statements must fill all of it."""
        name = f"{self.name}_v{len(self._results)}" if self._results else self.name
        result = Buffer(name, tuple(map(simplify, as_indices(shape))), dtype)
        self._results.append(result)
        if initial is not None:
            self._initial[result] = stage(shape, lambda index: cast(initial(index), dtype), f"{name}_init")
        return result

    def finish(self) -> tuple[Tensor, ...]:
        """The results, as tensors."""
        return LoopsOp(self.name, self.row, tuple(self._results), tuple(self._body), self._initial).outputs

    def scratch(self, name: str, shape: Sequence[Any], dtype: str) -> Buffer:
        buffer = Buffer(name, as_indices(shape), dtype)
        self._body.append(Allocate(buffer))
        return buffer

    def local(self, name: str, value: Expr) -> Load:
        """A scalar that `store` may change."""
        element = self.scratch(name, (), value.dtype)[()]
        self.store(element, value)
        return element

    def let(self, name: str, value: Expr) -> Var:
        variable = Var(name, value.dtype)
        self._body.append(Let(variable, value))
        return variable

    def store(self, element: Load, value: Any) -> None:
        self._body.append(Store(element.buffer, element.indices, cast(value, element.dtype)))

    def require(self, condition: Expr, message: str, *values: Expr) -> None:
        """Ends the call with an `InputError` unless the condition holds."""
        self._body.append(Assert(condition, message, values))

    @contextmanager
    def range(self, name: str, extent: Any) -> Iterator[Var]:
        variable = Var(name)
        with self._nested(lambda body: For(variable, simplify(as_index(extent)), body)):
            yield variable

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Var]:
        variable = Var(name)
        with self._nested(lambda body: For(variable, as_index(count), body, LoopKind.UNROLLED)):
            yield variable

    @contextmanager
    def grid(self, shape: Sequence[Any], name: str = "i") -> Iterator[Index]:
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self.range(f"{name}{axis}", size)) for axis, size in enumerate(shape))

    @contextmanager
    def repeat(self, condition: Expr) -> Iterator[None]:
        """Runs its statements for as long as the condition holds."""
        with self._nested(lambda body: While(condition, body)):
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested(lambda body: If(condition, body)):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when`."""
        branch = self._body.pop()
        assert isinstance(branch, If)
        with self._nested(lambda body: replace(branch, otherwise=body)):
            yield

    @contextmanager
    def _nested(self, statement: Callable[[Body], Stmt]) -> Iterator[None]:
        outer, self._body = self._body, []
        yield
        outer.append(statement(tuple(self._body)))
        self._body = outer
