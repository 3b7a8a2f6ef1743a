"""Host functions: a graph as one function that calls its kernels, and the arithmetic on sizes that comes before a call.

They have no blocks and need no bounds checks, so they go straight to a back end.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from treadle import dtype as dt
from treadle.analysis.accesses import written_buffers
from treadle.arith.analyzer import prove
from treadle.errors import UnsupportedError
from treadle.ir.expr import ZERO, Address, Buffer, Call, Const, Expr, SizeVar, Text, Var, cast
from treadle.ir.graph import Binding, Graph, KernelCall, Value
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Assert, Evaluate, PrimFunc, Stmt, Store
from treadle.ir.visit import substitution
from treadle.lowering.memory import greatest, plan_memory, storage_owners
from treadle.runtime.signature import Dimension, Parameter, Signature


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


@dataclass(frozen=True)
class Host:
    """The functions that the runtime calls, by name, and how it calls them."""

    functions: Mapping[str, PrimFunc]
    signature: Signature


def host_for_func(func: PrimFunc, name: str) -> Host:
    """For a lowered function that is called on its own."""
    integers = [param for param in func.params if isinstance(param, Var) and param.dtype in dt.INTEGERS]
    sizes = [*func.implicit_sizes, *integers]
    checks = [
        Assert(size >= 0, f"{size.name} is {{0}}, but cannot be negative", (size,))
        for size in sizes
        if isinstance(size, SizeVar)
    ]
    written = set(written_buffers(func.body))
    return _host(name, func, func.params, written, checks, func.attrs["workspace"], f"{name}_measure")


def host_for_graph(graph: Graph, launches: Sequence[Launch], segment_bytes: Sequence[int]) -> Host:
    """The function takes the graph's inputs, its outputs, the arrays of weights and then the sizes.

    Its workspace holds the intermediate tensors, and after them the scratch that each kernel uses in turn.
    """
    inputs = [Buffer(value.name, value.shape, value.dtype) for value in graph.params]
    outputs = [Buffer(name, value.shape, value.dtype) for name, value in zip(graph.output_names, graph.outputs)]
    segments = [Buffer(f"weights{index}", (Const(size),), "uint8") for index, size in enumerate(segment_bytes)]
    _require_known_sizes(graph, PrimFunc(tuple(inputs), ()).implicit_sizes)

    owners, plan = storage_owners(graph), plan_memory(graph)
    arena = Buffer("arena", (plan.size,), "uint8")
    addresses = {value: Address(arena, (offset,)) for value, offset in plan.offsets.items()}
    for value, buffer in zip((*graph.params, *graph.outputs), (*inputs, *outputs)):
        addresses[owners.get(value, value)] = Address(buffer, (ZERO,) * len(buffer.shape))

    def address(arg: Value | Place) -> Expr:
        if isinstance(arg, Place):
            return Address(segments[arg.segment], (Const(arg.offset),))
        return addresses[owners.get(arg, arg)]

    calls: list[Stmt] = []
    checks = [*graph.requirements, *_sign_checks(graph)]
    for view, owner in owners.items():
        counts = owner.type.size, view.type.size
        checks.append(Assert(counts[0] == counts[1], "a tensor of {0} elements cannot be reshaped to {1}", counts))
    scratch = []
    for launch in launches:
        func, args = launch.func, (*launch.args, *launch.binding.results)
        sizes = bind_sizes(func, launch.binding, args)
        checks += _shape_checks(launch, args, sizes)
        scratch.append(substitution(sizes)(func.attrs["workspace"]))
        operands: dict[Buffer | Var, Expr] = dict([*zip(func.buffers, map(address, args)), *sizes.items()])
        passed = [operands[param] for param in (*func.params, *func.implicit_sizes)]
        calls.append(Evaluate(Call("call_kernel", (Text(launch.name), Address(arena, (plan.size,)), *passed), "int32")))

    main = PrimFunc((*inputs, *outputs, *segments), (*plan.lets, Allocate(arena, ZERO), *calls))
    measuring = [*_unproved(checks), *plan.lets]
    measure_name = NameSupply(launch.name for launch in launches).fresh("main_measure")
    workspace = plan.size + greatest(scratch)
    return _host("main", main, (*inputs, *outputs), set(outputs), measuring, workspace, measure_name)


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


def _shape_checks(launch: Launch, args: Sequence[Value | Place], sizes: Mapping[Var, Expr]) -> Iterator[Assert]:
    in_graph = substitution(sizes)
    for buffer, declared, given in _dimensions(launch.func, args):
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


def _require_known_sizes(graph: Graph, known: Sequence[Var]) -> None:
    for value in (*graph.params, *graph.producers):
        if unknown := {var for size in value.shape for var in size.vars}.difference(known):
            names = ", ".join(sorted(var.name for var in unknown))
            raise UnsupportedError(f"the shape of {value.name} depends on {names}, which is no dimension of an input")


def _host(
    name: str,
    func: PrimFunc,
    params: Sequence[Buffer | Var],
    written: set[Buffer],
    checks: Sequence[Stmt],
    workspace: Expr,
    measure_name: str,
) -> Host:
    """Describes the `params` that a caller passes, and adds the function that works out the rest of their sizes."""
    supply = NameSupply()
    computed: list[Expr] = []

    @cache
    def size_name(size: Expr) -> str:
        if not isinstance(size, Var):
            computed.append(size)
        return supply.fresh(size.name if isinstance(size, Var) else str(size))

    def dimension(size: Expr) -> Dimension:
        return size.value if isinstance(size, Const) else size_name(size)

    def describe(param: Buffer | Var) -> Parameter:
        if isinstance(param, Var):
            return Parameter(size_name(param), (), param.dtype, is_scalar=True)
        return Parameter(
            param.name,
            tuple(map(dimension, param.shape)),
            param.dtype,
            is_written=param in written,
            strides=tuple(map(dimension, param.strides)) if param.strides else None,
            elem_offset=0 if param.elem_offset is None else dimension(param.elem_offset),
        )

    parameters = tuple(map(describe, params))
    implicit = tuple(map(size_name, func.implicit_sizes))
    signature = Signature(name, measure_name, parameters, implicit, tuple(map(size_name, computed)))

    results = Buffer("results", (Const(1 + len(computed)),), dt.INDEX)
    stores = [Store(results, (Const(index),), size) for index, size in enumerate((workspace, *computed))]
    integers = [param for param in params if isinstance(param, Var) and param.dtype in dt.INTEGERS]
    measure = PrimFunc((results, *func.implicit_sizes, *integers), (*checks, *stores))
    return Host({name: func, measure_name: measure}, signature)
