"""Running a pass inside branches and loops, and keeping what enters and leaves them to a minimum."""

from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial

from treadle.errors import InputError
from treadle.ir.closures import branch, loop, map_regions, open_regions
from treadle.ir.dead_code import eliminate_dead_code
from treadle.ir.graph import Binding, Graph, IfCall, RegionCall, Value


def transform_with_regions(transform: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """From the outside in, so that a tensor that has just become a constant is one inside the regions too."""
    graph = transform(graph)
    if not any(binding.regions for binding in graph.bindings):
        return graph
    needed, bindings = set(graph.outputs), []
    for binding in reversed(graph.bindings):
        bindings.append(_closed_again(binding, needed))
        needed.update(bindings[-1].call.args)
    graph = eliminate_dead_code(replace(graph, bindings=tuple(reversed(bindings))))
    return map_regions(graph, partial(_transform_region, transform))


def _transform_region(transform: Callable[[Graph], Graph], region: Graph) -> Graph:
    """A region may never run. So one whose constants cannot be computed stays as it is, and fails if it does."""
    try:
        return transform_with_regions(transform, region)
    except InputError:
        return region


def _closed_again(binding: Binding, needed: Set[Value]) -> Binding:
    """Closing anew drops the arguments that are constant, repeated or unread. A branch also drops unread results."""
    call = binding.call
    if not isinstance(call, RegionCall):
        return binding
    if not isinstance(call, IfCall):
        return replace(binding, call=loop(call.args[: call.carried], *open_regions(call)))
    kept = [position for position, result in enumerate(binding.results) if result in needed]

    def trimmed(arm: Graph) -> Graph:
        outputs, names = tuple(arm.outputs[i] for i in kept), tuple(arm.output_names[i] for i in kept)
        return eliminate_dead_code(replace(arm, outputs=outputs, output_names=names))

    results = tuple(binding.results[i] for i in kept)
    return Binding(results, branch(call.args[0], *map(trimmed, open_regions(call))), binding.sources)
