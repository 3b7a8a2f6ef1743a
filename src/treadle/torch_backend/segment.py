"""One run of compiled nodes, which is compiled at its first call."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from treadle.driver import compile
from treadle.errors import UnsupportedError
from treadle.frontend.torch.complex_numbers import Complex, weight_of
from treadle.frontend.torch.inputs import open_scope
from treadle.frontend.torch.outputs import finish
from treadle.frontend.torch.symbols import formula_of
from treadle.frontend.torch.tensors import memory_order
from treadle.ir.graph import Value
from treadle.torch_backend.calling import Caller, Order
from treadle.torch_backend.partition import STORAGE

IS_FROZEN = "treadle_is_frozen"
"""In the `meta` of a placeholder: it is a parameter or a buffer, and the user has promised that it does not change."""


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
        self._callers: dict[tuple[int, ...], Caller] = {}
        self._lock = threading.Lock()

    def forward(self, *args: Any) -> tuple[Any, ...]:
        key = tuple([id(args[position]) for position in self._frozen])
        with self._lock:
            if key not in self._callers:
                self._callers[key] = self._compile(args)
                for position in self._frozen:  # once a weight is gone, another may have its id
                    weakref.finalize(args[position], _forget, weakref.ref(self), key)
        return self._callers[key](args)

    def _compile(self, args: Sequence[Any]) -> Caller:
        if devices := {str(x.device) for x in args if isinstance(x, torch.Tensor) and not x.is_cpu}:
            raise UnsupportedError(f"the backend takes tensors in the CPU's memory, not on {min(devices)}")
        nodes = self._placeholders
        results: list[fx.Node] = list(self._module.graph.output_node().args[0] or ())  # type: ignore[arg-type]
        constants = {nodes[n]: weight_of(args[n], nodes[n].name) for n in self._frozen}
        scope, values = open_scope(self._module, constants, {node: order for node in nodes if (order := _order(node))})
        outputs = []
        for node, x in zip(results, scope.convert(self._module, list(values.values()))):
            scope.graph.builder.sources, order = (node.name,), _order(node)
            is_permuted = order and isinstance(x, Value) and not isinstance(x, Complex)
            outputs.append((node.name, scope.graph.emit("permute_dims", x, order) if is_permuted else x))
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
