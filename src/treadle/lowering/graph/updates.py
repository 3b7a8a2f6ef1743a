"""Which tensors are updated where they lie, and which outputs may be their inputs' own arrays. That is state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.ir.graph import UPDATES, Graph, KernelCall, TensorType, Value
from treadle.lowering.graph.launches import Launch
from treadle.lowering.graph.memory import storage_owners


class Storage(NamedTuple):
    owners: Mapping[Value, Value]
    """As `storage_owners`, and for each result that takes over the memory of an argument, the first in that memory."""
    sources: Mapping[Value, Value]
    """For each owner that starts as a copy of an input, which nothing reads afterwards: that input."""


def plan_updates(graph: Graph, launches: Sequence[Launch]) -> Storage:
    """Only outside regions. The caller's arrays and the weights are never written."""
    views, updates = storage_owners(graph), {launch.binding: launch for launch in launches}
    last_reader = {views.get(arg, arg): binding for binding in graph.bindings for arg in binding.call.args}
    kept = {views.get(output, output) for output in graph.outputs}
    firsts: dict[Value, Value] = {}
    sources: dict[Value, Value] = {}
    for binding in graph.bindings:
        if binding not in updates or not (positions := updates[binding].func.attrs.get(UPDATES)):
            continue
        argument, result = (updates[binding].tensors[position] for position in positions)
        if not (isinstance(argument, Value) and isinstance(result, Value)):
            continue
        old = views.get(argument, argument)
        is_read_once = [views.get(arg, arg) for arg in binding.call.args].count(old) == 1
        if last_reader[old] is not binding or old in kept or not is_read_once:
            continue
        arena, is_computed = graph.last_size(result.shape), old in graph.producers
        has_room = argument.type == result.type and graph.last_size(old.shape) is arena
        if old in graph.params and arena is None:
            sources[result] = old
        elif is_computed and has_room and isinstance(graph.producers[old].call, KernelCall):
            firsts[result] = firsts.get(old, old)
    return Storage({value: firsts.get(owner, owner) for value, owner in views.items()} | firsts, sources)


def may_be_alike(a: TensorType, b: TensorType) -> bool:
    """Whether one array can be of both types, for some sizes."""
    differs = (x is not y and not (x.vars or y.vars) for x, y in zip(a.shape, b.shape))
    return a.dtype == b.dtype and len(a.shape) == len(b.shape) and not any(differs)
