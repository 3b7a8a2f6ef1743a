"""Rewriting a graph by local rules, in one sweep from its inputs to its outputs.

A rule sees one operator call whose arguments are already rewritten. It returns what replaces the results, or None.
The calls that it emits meet the same rules in turn, so a rule needs to take only one step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from treadle.ir.graph import Binding, Graph, OpCall, Value
from treadle.ops.operator import OPERATORS
from treadle.passes.dead_code import eliminate_dead_code

Replacement: TypeAlias = Value | tuple[Value, ...] | None
Rule: TypeAlias = Callable[["Rewriter", OpCall, tuple[Value, ...]], Replacement]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """The graph after the first rule that applies has replaced each call. Calls of kernels stay as they are."""
    return eliminate_dead_code(Rewriter(graph, rules).run())


def op(name: str, *args: Any, **attrs: Any) -> OpCall:
    """A call of the library's operator `R.<name>`."""
    return OPERATORS[name](*args, **attrs)


class Rewriter:
    """The new graph so far, which rules may look at and add to."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self._graph, self._rules = graph, rules
        self._bindings: list[Binding] = []
        self._producers: dict[Value, Binding] = {}
        self._sources: dict[Binding, dict[str, None]] = {}
        self._readers = Counter(arg for binding in graph.bindings for arg in binding.call.args)
        self._readers.update(graph.outputs)
        self._current_name = ""
        self._current_sources: tuple[str, ...] = ()
        self._unnamed: set[Value] = set()

    def producer(self, value: Value, name: str | None = None) -> OpCall | None:
        """The operator call that gives `value`; with `name`, only if it is a call of that operator."""
        call = self._producers[value].call if value in self._producers else None
        return call if isinstance(call, OpCall) and name in (None, call.op.name) else None

    def readers(self, value: Value) -> int:
        """At most how often `value` is used, apart from by the call that is being rewritten."""
        return self._readers[value]

    def emit(self, call: OpCall, absorbing: Sequence[Value] = (), credited: bool = True) -> Value:
        (result,) = self.emit_all(call, absorbing, credited)
        return result

    def emit_all(self, call: OpCall, absorbing: Sequence[Value] = (), credited: bool = True) -> tuple[Value, ...]:
        """Adds a call, which takes over the work, and so the source nodes, of the producers of `absorbing`.

        Unless `credited` is false, it also comes from the source nodes of the call that is being rewritten.
        """
        sources: list[str] = []
        for value in absorbing:
            absorbed = self._producers[value]
            sources += self._sources[absorbed]
            if not self._readers[value]:
                self._readers.subtract(absorbed.call.args)
        if credited:
            sources += self._current_sources
        name = f"{self._current_name}_{call.op.name.rpartition('.')[2]}"
        results = tuple(Value(name, type) for type in call.op.infer([arg.type for arg in call.args], call.attrs))
        self._unnamed.update(results)
        return self._add(Binding(results, call, tuple(sources)))

    def run(self) -> Graph:
        replaced: dict[Value, Value] = {}
        for binding in self._graph.bindings:
            args = tuple(replaced.get(arg, arg) for arg in binding.call.args)
            self._readers.subtract(args)
            self._current_name, self._unnamed = binding.results[0].name, set()
            results = self._add(replace(binding, call=replace(binding.call, args=args)))
            for old, new in zip(binding.results, results):
                if new is not old:
                    replaced[old] = new
                    self._readers[new] += self._readers.pop(old, 0)
                    if new in self._unnamed:
                        new.name = old.name
        bindings = tuple(replace(binding, sources=tuple(self._sources[binding])) for binding in self._bindings)
        outputs = tuple(replaced.get(output, output) for output in self._graph.outputs)
        return replace(self._graph, bindings=bindings, outputs=outputs)

    def _add(self, binding: Binding) -> tuple[Value, ...]:
        count = len(self._bindings)
        results = self._apply_rules(binding)
        if results is None:
            self._bindings.append(binding)
            self._producers.update(dict.fromkeys(binding.results, binding))
            self._sources[binding] = dict.fromkeys(binding.sources)
            self._readers.update(binding.call.args)
            return binding.results
        if len(self._bindings) == count and results[0] in self._producers:  # an earlier call stands in for this one
            self._sources[self._producers[results[0]]].update(dict.fromkeys(binding.sources))
        return results

    def _apply_rules(self, binding: Binding) -> tuple[Value, ...] | None:
        if not isinstance(binding.call, OpCall):
            return None
        outer_sources, self._current_sources = self._current_sources, binding.sources
        attempts = (rule(self, binding.call, binding.results) for rule in self._rules)
        found = next((replacement for replacement in attempts if replacement is not None), None)
        self._current_sources = outer_sources
        return (found,) if isinstance(found, Value) else found
