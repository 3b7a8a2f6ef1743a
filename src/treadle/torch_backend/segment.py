"""One run of compiled nodes, which is compiled at its first call."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.driver import compile
from treadle.driver.shared_units import SharedUnits
from treadle.errors import UnsupportedError
from treadle.frontend.torch.complex_numbers import Complex, weight_of
from treadle.frontend.torch.inputs import open_scope
from treadle.frontend.torch.outputs import finish
from treadle.frontend.torch.scope import RefusedNodeError
from treadle.frontend.torch.support import nodes_in
from treadle.frontend.torch.symbols import formula_of
from treadle.frontend.torch.tensors import memory_order
from treadle.ir.graph import Value
from treadle.torch_backend.calling import Caller, Order
from treadle.torch_backend.foreign import log_left_to_torch
from treadle.torch_backend.partition import STORAGE, copy_viewed_results, split

IS_FROZEN = "treadle_is_frozen"
"""In the `meta` of a placeholder: it is a parameter or a buffer, and the user has promised that it does not change."""
_UNITS = SharedUnits()


def _is_constant(node: fx.Node) -> bool:
    example = node.meta.get("val")
    is_frozen = node.meta.get(IS_FROZEN, False) and isinstance(example, torch.Tensor)
    return is_frozen and all(isinstance(formula_of(size), int) for size in example.shape)  # type: ignore[union-attr]


def _order(node: fx.Node) -> Order:
    example = node.meta.get("val")
    order = memory_order(example) if isinstance(example, torch.Tensor) else []
    return None if order == sorted(order) else order


class Segment(torch.nn.Module):
    """Torch runs one graph for all the layers of a class, so there is a model for each set of frozen weights."""

    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._module, self._options = module, options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._frozen = [position for position, node in enumerate(self._placeholders) if _is_constant(node)]
        self._has_one_result = isinstance(module.graph.output_node().args[0], fx.Node)
        self._callers: dict[tuple[int, ...], Caller] = {}
        self._parts: fx.GraphModule | None = None
        self._lock = threading.Lock()

    def forward(self, *args: Any) -> Any:
        key = tuple([id(args[position]) for position in self._frozen])
        with self._lock:
            if key not in self._callers and self._parts is None:
                self._prepare(key, args)
        if self._parts is not None:
            return self._parts(*args)
        results = self._callers[key](args)
        return results[0] if self._has_one_result else results

    def _prepare(self, key: tuple[int, ...], args: Sequence[Any]) -> None:
        if devices := {str(x.device) for x in args if isinstance(x, torch.Tensor) and not x.is_cpu}:
            raise UnsupportedError(f"the backend takes tensors in the CPU's memory, not on {min(devices)}")
        try:
            self._callers[key] = self._compile(args)
        except UnsupportedError as error:
            self._parts = self._without(error.node if isinstance(error, RefusedNodeError) else None, error)
        for position in self._frozen:  # once a weight is gone, another may have its id
            weakref.finalize(args[position], _forget, weakref.ref(self), key)

    def _without(self, refused: fx.Node | None, reason: Exception) -> fx.GraphModule:
        """What runs in its place, with that node left to torch, or with all if no one node is at fault."""
        graph = self._module.graph
        copy_viewed_results(graph)
        if refused is None:
            log_left_to_torch("a part of a graph", reason)
            self._module.recompile()
            return self._module
        log_left_to_torch("a node", reason)
        olds = {node.meta[STORAGE]: node for node in self._placeholders if STORAGE in node.meta}
        changes = {olds[x.meta[STORAGE]]: x for x in graph.output_node().all_input_nodes if x.meta.get(STORAGE) in olds}
        return split(self._module, changes, partial(Segment, options=self._options), [refused])

    def _compile(self, args: Sequence[Any]) -> Caller:
        nodes = self._placeholders
        results = nodes_in(self._module.graph.output_node().args)
        constants = {nodes[n]: weight_of(args[n], nodes[n].name) for n in self._frozen}
        scope, values = open_scope(self._module, constants, {node: order for node in nodes if (order := _order(node))})
        outputs = []
        for node, x in zip(results, scope.convert(self._module, list(values.values()))):
            scope.graph.builder.sources, order = (node.name,), _order(node)
            is_permuted = order and isinstance(x, Value) and not isinstance(x, Complex)
            outputs.append((node.name, scope.graph.emit("permute_dims", x, order) if is_permuted else x))
        with _UNITS.in_use():
            model = compile(finish(scope.graph, outputs or [("nothing", 0)]), **self._options)
        sources = {node.name: (position, _order(node)) for position, node in enumerate(nodes)}
        kinds = [(isinstance(node.meta["val"], torch.Tensor), _order(node)) for node in results]
        storages = {node.name: (node.meta[STORAGE], _order(node)) for node in nodes if STORAGE in node.meta}
        names = [each.name for each in model.inputs]
        updates = {
            number: names.index(model.state[node.name])
            for number, node in enumerate(results)
            if storages.get(model.state.get(node.name)) == (node.meta.get(STORAGE), _order(node))
        }
        return Caller(model, [sources[name] for name in names], kinds, updates)


def _forget(reference: weakref.ref[Segment], key: tuple[int, ...]) -> None:
    if (segment := reference()) is not None:
        segment._callers.pop(key, None)
