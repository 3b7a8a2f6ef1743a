"""Host functions: a graph as one function that calls its kernels, and the arithmetic on sizes that comes before a call.

They have no blocks and need no bounds checks, so they go straight to a back end.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from treadle import dtype as dt
from treadle.analysis.accesses import written_buffers
from treadle.errors import UnsupportedError
from treadle.ir.expr import ZERO, Buffer, Const, Expr, SizeVar, Var
from treadle.ir.graph import LARGEST_SIZE, UPDATES, Constant, Graph, KernelCall
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Assert, Let, PrimFunc, Stmt, Store
from treadle.lowering.graph.launches import Launch, Place, products_in
from treadle.lowering.graph.sequencing import Sequencer
from treadle.runtime.signature import Dimension, Parameter, Signature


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
        Assert(condition, f"{size.name} is {{0}}, but cannot be {fault}", (size,))
        for size in sizes
        if isinstance(size, SizeVar)
        for condition, fault in ((size >= 0, "negative"), (size <= LARGEST_SIZE, f"more than {LARGEST_SIZE}"))
    ]
    written = set(written_buffers(func.body))
    return _host(name, func, func.params, written, checks, func.attrs["workspace"], f"{name}_measure")


def host_for_graph(
    graph: Graph, launches: Sequence[Launch], weights: Mapping[Constant, Place], segment_bytes: Sequence[int]
) -> Host:
    """The function takes the graph's inputs, its outputs, any seed, the arrays of weights and then the sizes.

    For an output whose shape depends on data it takes an array in which to report it, as `Parameter` describes.
    """
    inputs = [Buffer(value.name, value.shape, value.dtype) for value in graph.params]
    outputs = [Buffer(name, value.shape, value.dtype) for name, value in zip(graph.output_names, graph.outputs)]
    segments = [Buffer(f"weights{index}", (Const(size),), "uint8") for index, size in enumerate(segment_bytes)]
    _require_known_sizes(graph, {*PrimFunc(tuple(inputs), ()).implicit_sizes, *graph.data_sizes})
    reports = {
        output: Buffer(output.name, (Const(1 + len(output.shape)),), dt.INDEX)
        for output in outputs
        if graph.last_size(output.shape) is not None
    }
    arrays = zip((*graph.params, *graph.outputs), (*inputs, *outputs))
    given = {value: array for value, array in arrays if array not in reports}
    sequencer = Sequencer(graph, launches, given, weights, segments)
    checks, body = sequencer.lower(graph)
    for value, output in zip(graph.outputs, outputs):
        if output in reports:
            facts = enumerate((sequencer.offset(value), *value.shape))
            body += (Store(reports[output], (Const(index),), fact) for index, fact in facts)

    lets, passed = sequencer.plans[None].lets, (reports.get(output, output) for output in outputs)
    seeds = [inputs.pop()] if graph.seed else []
    sources = enumerate(map(sequencer.source_of, graph.outputs), len(inputs))
    updates = tuple((graph.params.index(source), output) for output, source in sources if source is not None)
    main = PrimFunc((*inputs, *passed, *seeds, *segments), (*lets, Allocate(sequencer.arena, ZERO), *body))
    main = main.with_attr(UPDATES, updates) if updates else main
    measure_name = NameSupply(launch.name for launch in launches).fresh("main_measure")
    workspace = sequencer.arena_bytes(None)
    params = (*inputs, *outputs)
    host = _host("main", main, params, set(outputs), [*checks, *lets], workspace, measure_name, graph.data_sizes)
    return Host(host.functions, replace(host.signature, takes_seed=bool(seeds), updates=updates))


def _require_known_sizes(graph: Graph, known: set[Var]) -> None:
    def require(what: str, exprs: Iterable[Expr]) -> None:
        if unknown := {var for expr in exprs for var in expr.vars} - known:
            names = ", ".join(sorted(var.name for var in unknown))
            raise UnsupportedError(f"{what} depends on {names}, which is no dimension of an input")

    for each in (graph, *(region for binding in graph.all_bindings for region in binding.regions)):
        for value in (*each.params, *each.producers):
            require(f"the shape of {value.name}", value.shape)
        for requirement in each.requirements:
            require("an assertion", (requirement.condition, *requirement.values))
    for binding in graph.all_bindings:
        if isinstance(binding.call, KernelCall):
            require(f"the call of {binding.call.kernel}", binding.call.sizes)


def _host(
    name: str,
    func: PrimFunc,
    params: Sequence[Buffer | Var],
    written: set[Buffer],
    checks: Sequence[Stmt],
    workspace: Expr,
    measure_name: str,
    data_sizes: Collection[Var] = (),
) -> Host:
    """Describes the `params` that a caller passes, and adds the function that works out the rest of their sizes."""
    supply = NameSupply()
    computed: list[Expr] = []

    def is_from_data(size: Expr) -> bool:
        return any(var in data_sizes for var in size.vars)

    @cache
    def size_name(size: Expr) -> str:
        if not isinstance(size, Var) and not is_from_data(size):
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
            is_from_data=any(map(is_from_data, param.shape)),
            strides=tuple(map(dimension, param.strides)) if param.strides else None,
            elem_offset=0 if param.elem_offset is None else dimension(param.elem_offset),
        )

    parameters = tuple(map(describe, params))
    implicit = tuple(map(size_name, func.implicit_sizes))
    signature = Signature(name, measure_name, parameters, implicit, tuple(map(size_name, computed)), len(data_sizes))

    results = Buffer("results", (Const(1 + len(computed)),), dt.INDEX)
    stores = [Store(results, (Const(index),), size) for index, size in enumerate((workspace, *computed))]
    integers = [param for param in params if isinstance(param, Var) and param.dtype in dt.INTEGERS]
    sizes = (workspace, *(check.value for check in checks if isinstance(check, Let)))
    too_much = "this call needs too much working memory: the product of the sizes {0} and {1} is too large"
    bounds = [Assert(fits, too_much, (expr.a, expr.b)) for expr, fits in products_in(sizes)]
    measure = PrimFunc((results, *func.implicit_sizes, *integers), (*checks, *bounds, *stores))
    return Host({name: func, measure_name: measure}, signature)
