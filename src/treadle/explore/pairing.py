"""Which tensors of the source model each step of a compiled model gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from onnx import NodeProto

from treadle.frontend.onnx.ordering import label, names_read
from treadle.ir.graph import Binding, Graph, KernelCall, OpCall, Value, WhileCall
from treadle.lowering.graph.memory import storage_owners

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


@dataclass(frozen=True)
class Pair:
    """A result of `binding` that should be one of `tensors`, though perhaps reshaped or with its channels last.

    Unless it `is_certain`, a later step works on the same node, so it may be a stage that the source has no name for.
    Where `nodes` holds the tensors of several last nodes, it may be all of their results side by side.
    """

    binding: Binding
    result: Value
    tensors: tuple[str, ...]
    is_certain: bool
    nodes: tuple[tuple[str, ...], ...] = ()


class SourceGraph:
    """The source's nodes, known by their positions."""

    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        self.nodes = nodes
        self._by_label: dict[str, list[int]] = {}
        self._ancestors: list[int] = []  # sets of positions, as bits
        self._views: dict[str, list[str]] = {}  # tensors that hold the same elements in the same order share a list
        lineage: dict[str, int] = {}
        for position, node in enumerate(nodes):
            self._by_label.setdefault(label(node), []).append(position)
            self._ancestors.append(reduce(or_, (lineage.get(name, 0) for name in names_read(node)), 0))
            for name in filter(None, node.output):
                lineage[name] = self._ancestors[position] | 1 << position
                self._views[name] = self._views.get(node.input[0], []) if node.op_type in _VIEWS else []
                self._views[name].append(name)

    def credited(self, binding: Binding) -> set[int]:
        """The nodes that a step came from. One inside a function counts as the node that calls the function."""
        inner = (each for region in binding.regions for each in region.all_bindings)
        found: set[int] = set()
        for source in (source for each in (binding, *inner) for source in each.sources):
            while source and source not in self._by_label:
                source = source.rpartition("/")[0]
            found.update(self._by_label.get(source, ()))
        return found

    def last_of(self, positions: set[int]) -> list[int]:
        """Those that lead to none of the others."""
        earlier = reduce(or_, (self._ancestors[position] for position in positions), 0)
        return [position for position in sorted(positions) if not earlier >> position & 1]

    def results_of(self, positions: Iterable[int]) -> tuple[str, ...]:
        """The nodes' outputs, and then the views of those, whose shapes may be the ones that a layout was chosen by."""
        outputs = [name for position in positions for name in self.nodes[position].output if name]
        return tuple(dict.fromkeys((*outputs, *(view for name in outputs for view in self._views[name]))))


def pair_results(graph: Graph, source: SourceGraph) -> list[Pair]:
    """In the order of the steps. It leaves out what a loop overwrites, and whatever is inside a region."""
    steps = [binding for binding in graph.bindings if not isinstance(binding.call, OpCall)]
    credited = {binding: source.credited(binding) for binding in steps}
    last_step = {position: binding for binding in steps for position in credited[binding]}
    owners = storage_owners(graph)
    loops = [binding for binding in steps if isinstance(binding.call, WhileCall)]
    overwritten = {owners.get(x, x) for b in loops for x in (*b.results, *b.call.args[: len(b.results)])}
    pairs: list[Pair] = []
    for binding in steps:
        last = source.last_of(credited[binding])
        is_certain = all(last_step[position] is binding for position in last)
        results = (result for result in binding.results if result not in overwritten)
        nodes = tuple(source.results_of([position]) for position in last)
        pairs += (Pair(binding, result, source.results_of(last), is_certain, nodes) for result in results)
    return pairs


def kernels_of(binding: Binding) -> list[Binding]:
    """The step itself if it calls a kernel, and else those in its regions that do."""
    inner = (each for region in binding.regions for each in region.all_bindings)
    return [each for each in (binding, *inner) if isinstance(each.call, KernelCall)]
