"""Closure conversion: between a call's closed regions and open ones, which read the tensors around them directly.

An open region's only parameters are the tensors that a loop carries.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from treadle.ir.graph import Constant, Graph, IfCall, RegionCall, Value, WhileCall


def branch(condition: Value, then: Graph, otherwise: Graph) -> IfCall:
    """The call that chooses between two open regions."""
    args = tuple(dict.fromkeys((condition, *_captured(then), *_captured(otherwise))))
    return IfCall(args, (_closed(then, args), _closed(otherwise, args)))


def loop(initial: Sequence[Value], body: Graph) -> WhileCall:
    """The call that repeats an open region, whose parameters start as `initial`. The first is the condition."""
    invariant = _captured(body)
    return WhileCall((*initial, *invariant), (_closed(body, invariant),))


def open_regions(call: RegionCall) -> list[Graph]:
    count = call.carried
    return [
        _substituted(region, region.params[:count], dict(zip(region.params[count:], call.args[count:])))
        for region in call.regions
    ]


def map_regions(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """The graph with each of its own regions transformed."""
    if not any(binding.regions for binding in graph.bindings):
        return graph
    bindings = (
        replace(binding, call=replace(binding.call, regions=tuple(map(transform, binding.regions))))
        if isinstance(binding.call, RegionCall)
        else binding
        for binding in graph.bindings
    )
    return replace(graph, bindings=tuple(bindings))


def _captured(region: Graph) -> list[Value]:
    """Constants stay where they are used, so that they can be folded and packed there."""
    own = {*region.params, *region.producers}
    read = dict.fromkeys((*region.consumers, *region.outputs))
    return [value for value in read if value not in own and not isinstance(value, Constant)]


def _closed(region: Graph, captured: Sequence[Value]) -> Graph:
    params = {value: Value(value.name, value.type) for value in captured}
    return _substituted(region, (*region.params, *params.values()), params)


def _substituted(region: Graph, params: tuple[Value, ...], values: Mapping[Value, Value]) -> Graph:
    def renamed(old: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(values.get(value, value) for value in old)

    bindings = tuple(replace(each, call=replace(each.call, args=renamed(each.call.args))) for each in region.bindings)
    return replace(region, params=params, bindings=bindings, outputs=renamed(region.outputs))
