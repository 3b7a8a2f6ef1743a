"""Finding the kernel in what a task is made from: a function, `te` tensors or a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import te
from treadle.analysis.verifier import verify
from treadle.driver.assembler import kernel_calls
from treadle.driver.function import only_function
from treadle.errors import InputError, UnsupportedError
from treadle.ir.equality import structural_digest
from treadle.ir.expr import Buffer
from treadle.ir.graph import Binding, Graph
from treadle.ir.module import Module
from treadle.ir.names import NameSupply
from treadle.ir.specializing import with_buffers
from treadle.ir.stmt import PrimFunc
from treadle.ir.visit import blocks_in
from treadle.lowering.graph.memory import constant_positions, storage_owners
from treadle.tune.definitions import OPTIMIZED, Definition, fused_whole, legalized


class Source(NamedTuple):
    """`constants` are the positions of the parameters that are known to be constant."""

    name: str
    func: PrimFunc
    constants: tuple[int, ...] = ()
    definition: Definition | None = None


def as_kernel(source: Any, pipeline: Callable[[Module], Module]) -> Source:
    if isinstance(source, te.Tensor):
        source = [source]
    if isinstance(source, Graph):
        source = Module({"main": source})
    if isinstance(source, list | tuple):
        source = te.create_prim_func(_with_placeholders(source))
    if not isinstance(source, Module | PrimFunc):
        raise InputError(
            f"a task is made from a PrimFunc, te tensors or a graph Module, not {type(source).__name__}; "
            "use extract_tasks for a model"
        )
    verify(source)
    if isinstance(source, Module) and isinstance(graph := source.functions.get("main"), Graph):
        if OPTIMIZED in source.attrs and source.attrs[OPTIMIZED] == structural_digest(graph):
            return _only_kernel(fused_whole(graph), lambda _: Definition.of(graph))  # a second run could change it
        return _only_kernel(*legalized(source, pipeline))
    name, func = only_function(source)
    if name == "main":
        name = str(func.attrs.get("global_symbol", next((b.name for b in reversed(blocks_in(func.body))), name)))
    return Source(name, func)


def _with_placeholders(tensors: Sequence[Any]) -> list[Any]:
    """Those that the tensors read and that are not among them go first."""
    seen: dict[te.Tensor, None] = {}
    pending = [tensor for tensor in reversed(tensors) if isinstance(tensor, te.Tensor)]
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen[tensor] = None
            pending += reversed(tensor.op.input_tensors)
    given = {tensor for tensor in tensors if isinstance(tensor, te.Tensor)}
    return [*(each for each in seen if isinstance(each.op, te.PlaceholderOp) and each not in given), *tensors]


def _only_kernel(mod: Module, definition: Callable[[Binding], Definition | None]) -> Source:
    """Its parameters take the names of the graph's."""
    graph = mod["main"]
    calls, owners = kernel_calls(graph), storage_owners(graph)
    if len(calls) != 1:
        raise UnsupportedError(
            f"a task is one kernel, but this graph makes {len(calls)}: {', '.join(call.kernel for _, call in calls)}; "
            "use extract_tasks for a task for each"
        )
    (binding, call), names = calls[0], NameSupply(param.name for param in graph.params)
    func = mod[call.kernel]
    sources = dict(zip(func.buffers, (owners.get(arg, arg) for arg in call.args)))
    given = {b: sources[b].name if sources.get(b) in graph.params else names.fresh(b.name) for b in func.buffers}
    return Source(call.kernel, renamed(func, given), constant_positions(func, call, owners), definition(binding))


def renamed(func: PrimFunc, names: Mapping[Buffer, str]) -> PrimFunc:
    return with_buffers(func, {buffer: replace(buffer, name=name) for buffer, name in names.items()})
