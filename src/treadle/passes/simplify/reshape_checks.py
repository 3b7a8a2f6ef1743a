"""Making a requirement of each reshape whose symbolic counts of elements may differ, before a pass can lose it."""

from dataclasses import replace

from treadle.arith.analyzer import equal
from treadle.ir.graph import Graph, OpCall, OpKind, Value
from treadle.ir.stmt import Assert
from treadle.lowering.graph.launches import same_count
from treadle.passes.fusion.regions import kind_of


def require_reshape_counts(graph: Graph) -> Graph:
    """A reshape with no operator beside it is left alone: it stays a view, which the host function checks."""
    requirements: dict[object, Assert] = {requirement.condition: requirement for requirement in graph.requirements}
    count = len(requirements)
    for binding in graph.bindings:
        if kind_of(binding) is OpKind.RESHAPE:
            source, view = binding.call.args[0], binding.result
            counts = source.type.size, view.type.size
            if counts[0] is not counts[1] and _meets_operator(graph, source, view) and not equal(*counts):
                check = same_count(source, view)
                requirements.setdefault(check.condition, check)
    return graph if len(requirements) == count else replace(graph, requirements=tuple(requirements.values()))


def _meets_operator(graph: Graph, source: Value, view: Value) -> bool:
    neighbours = (graph.producers.get(source), *graph.consumers.get(view, ()))
    return any(neighbour is not None and isinstance(neighbour.call, OpCall) for neighbour in neighbours)
