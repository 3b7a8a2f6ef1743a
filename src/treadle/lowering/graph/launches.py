"""How a graph calls a kernel, and what must be true of the sizes for its bindings to run safely."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from treadle.arith.analyzer import prove
from treadle.ir.expr import ZERO, Binary, Buffer, Const, Expr, Var, cast
from treadle.ir.graph import LARGEST_SIZE, Binding, Graph, KernelCall, OpCall, Value
from treadle.ir.stmt import Assert, PrimFunc
from treadle.ir.visit import subexpressions, substitute, substitution


class Place(NamedTuple):
    """Where a weight is: in which of the host function's arrays of weights, and how many bytes in."""

    segment: int
    offset: int


@dataclass(frozen=True)
class Launch:
    """How a binding is run: by the lowered function `func`, compiled as `name`, on `args` and then its results."""

    binding: Binding
    name: str
    func: PrimFunc
    args: tuple[Value | Place, ...]

    @property
    def tensors(self) -> tuple[Value | Place, ...]:
        return (*self.args, *self.binding.results)

    @cached_property
    def sizes(self) -> dict[Var, Expr]:
        return bind_sizes(self.func, self.binding, self.tensors)

    @cached_property
    def scratch(self) -> Expr:
        """The bytes of workspace that it needs."""
        return substitute(self.func.attrs["workspace"], self.sizes)


def bind_sizes(func: PrimFunc, binding: Binding, args: Sequence[Value | Place]) -> dict[Var, Expr]:
    """A kernel's scalars and implicit sizes in terms of the graph's sizes, given a tensor for each of its buffers."""
    assert isinstance(binding.call, KernelCall)
    scalars = [param for param in func.params if isinstance(param, Var)]
    sizes = {var: cast(value, var.dtype) for var, value in zip(scalars, binding.call.sizes)}
    for _, declared, given in _dimensions(func, args):
        if isinstance(declared, Var):
            sizes.setdefault(declared, given)
    return sizes


def _dimensions(func: PrimFunc, args: Sequence[Value | Place]) -> Iterator[tuple[Buffer, Expr, Expr]]:
    """Each size, stride and offset that a buffer declares, beside that of the dense tensor passed for it."""
    for buffer, arg in zip(func.buffers, args):
        shape = buffer.shape if isinstance(arg, Place) else arg.shape
        pairs = list(zip(buffer.shape, shape))
        if buffer.strides:
            pairs += zip(buffer.strides, Buffer("dense", shape).element_strides)
        if buffer.elem_offset is not None:
            pairs.append((buffer.elem_offset, ZERO))
        yield from ((buffer, declared, given) for declared, given in pairs)


def size_checks(graph: Graph, launches: Mapping[Binding, Launch], owners: Mapping[Value, Value]) -> list[Assert]:
    """All that is not proved for the graph's own bindings. A region's checks are made only if it runs."""
    checks = [*graph.requirements, *_sign_checks(graph)]
    views = (binding.result for binding in graph.bindings if isinstance(binding.call, OpCall))
    checks += (same_count(owners[view], view) for view in views)
    checks += (check for binding in graph.bindings if binding in launches for check in _shape_checks(launches[binding]))
    return _unproved(checks)


def same_count(source: Value, view: Value) -> Assert:
    counts = source.type.size, view.type.size
    return Assert(counts[0] == counts[1], "a tensor of {0} elements cannot be reshaped to {1}", counts)


def overflow_checks(graph: Graph, exprs: Iterable[Expr]) -> Iterator[Assert]:
    """Data can make a size so large that its products wrap, and then too little memory would seem enough."""
    for expr, fits in products_in(exprs):
        if (size := graph.last_size([expr])) is not None:
            yield Assert(fits, f"the size {size.name} is {{0}}, which makes a tensor too large", (size,))


def products_in(exprs: Iterable[Expr]) -> Iterator[tuple[Binary, Expr]]:
    """Each product of integers, and the condition that it is far from wrapping."""
    for expr in subexpressions(*exprs):
        if isinstance(expr, Binary) and expr.op == "*":
            yield expr, abs(cast(expr.a, "float64") * cast(expr.b, "float64")) <= LARGEST_SIZE


def _shape_checks(launch: Launch) -> Iterator[Assert]:
    in_graph = substitution(launch.sizes)
    for buffer, declared, given in _dimensions(launch.func, launch.tensors):
        if (wanted := in_graph(declared)) is not given:
            message = f"kernel {launch.name} needs {declared} in {buffer.name} to be {{0}}, but its tensor has {{1}}"
            yield Assert(wanted == given, message, (wanted, given))


def _sign_checks(graph: Graph) -> Iterator[Assert]:
    first_users = {size: value for binding in graph.bindings[::-1] for value in binding.results for size in value.shape}
    for size, value in first_users.items():
        if not isinstance(size, Const):
            yield Assert(
                size >= 0, f"the inputs are too small: dimension {size} of {value.name} would be {{0}}", (size,)
            )


def _unproved(checks: Iterable[Assert]) -> list[Assert]:
    first: dict[Expr, Assert] = {}
    for check in checks:
        first.setdefault(check.condition, check)
    return [check for condition, check in first.items() if not prove(condition)]
