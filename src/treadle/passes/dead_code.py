"""Removing the bindings that no output needs."""

from dataclasses import replace

from treadle.ir.graph import Graph


def eliminate_dead_code(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept = []
    for binding in reversed(graph.bindings):
        if not needed.isdisjoint(binding.results):
            needed.update(binding.call.args)
            kept.append(binding)
    return graph if len(kept) == len(graph.bindings) else replace(graph, bindings=tuple(reversed(kept)))
