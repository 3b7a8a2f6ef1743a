"""Finding runs of calls that can become one kernel: they have one result, and no other value is seen outside."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence

from treadle.ir.graph import Binding, Graph, OpCall, OpKind, SizeCall, Value
from treadle.ops.operator import TensorOperator

MAX_CALLS = 40
MAX_EXPRESSION = 1000
"""The most calls that inlining a region may write out, where a value that is read twice counts twice."""

_READS = {OpKind.RESHAPE: 2, OpKind.INJECTIVE: 4, OpKind.GATHER: 2}
"""How many times over an operator may repeat the expression for an argument, or for an index of it."""


def kind_of(binding: Binding) -> OpKind:
    """How a binding fuses. Only an operator with one result and a `te` definition does at all."""
    call = binding.call
    if isinstance(call, OpCall) and isinstance(call.op, TensorOperator) and len(binding.results) == 1:
        return call.op.kind
    return OpKind.OPAQUE


def call_of(binding: Binding) -> OpCall:
    """The call of a binding that is known to apply an operator."""
    assert isinstance(binding.call, OpCall)
    return binding.call


def fits_one_kernel(bindings: Sequence[Binding]) -> bool:
    """Whether these bindings, producers first, are few enough and inline to small enough expressions."""
    if len(bindings) > MAX_CALLS:
        return False
    sizes: dict[Value, int] = {}
    for binding in bindings:
        kind = kind_of(binding)
        size = 1 + _READS.get(kind, 1) * sum(sizes.get(arg, 0) for arg in binding.call.args)
        if size > MAX_EXPRESSION:
            return False
        sizes[binding.result] = 1 if kind in (OpKind.REDUCTION, OpKind.CONTRACTION) else size
    return True


def _read_past_a_size(graph: Graph) -> Iterator[Value]:
    """The values that are made before the binding of a size and read after it. No kernel spans such a binding."""
    recent: set[Value] = set()
    for binding in graph.bindings:
        yield from (arg for arg in binding.call.args if arg not in recent)
        recent.update(binding.results)
        if isinstance(binding.call, SizeCall):
            recent.clear()


class Dataflow:
    """A graph, indexed for growing regions in it. Its `outputs` are the values that no region may hide."""

    def __init__(self, graph: Graph) -> None:
        self.outputs = frozenset((*graph.outputs, *_read_past_a_size(graph)))
        self.position = {binding: position for position, binding in enumerate(graph.bindings)}
        self._graph = graph

    def consumers(self, binding: Binding) -> Sequence[Binding]:
        return self._graph.consumers.get(binding.result, ())

    def grow(self, seed: Binding, admits: Callable[[Binding, Mapping[Value, Binding]], bool]) -> list[Binding]:
        """The largest region that starts at `seed` and goes on through consumers that `admits` accepts.

        `admits` is also given the region so far. Consumers are taken in the order in which they run, so the first
        that is refused ends the search: it reads a value that would be inside every larger region.
        """
        members = {seed.result: seed}
        waiting: list[int] = []
        region, last = [seed], seed
        while last.result not in self.outputs:
            for position in {self.position[consumer] for consumer in self.consumers(last)}.difference(waiting):
                heapq.heappush(waiting, position)
            if not waiting or len(waiting) > MAX_CALLS:
                break
            last = self._graph.bindings[heapq.heappop(waiting)]
            if not admits(last, members) or not fits_one_kernel([*members.values(), last]):
                break
            members[last.result] = last
            if not waiting:
                region = list(members.values())
        return region
