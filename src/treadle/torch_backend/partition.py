"""Cutting a functional graph around the few nodes that only torch can run.

Those are a user's own operators, random numbers, which come from torch's generator, and views that leave the compiled
code, which must share their memory as they do in torch.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from treadle.frontend.torch.support import is_random, is_supported, require_supported
from treadle.frontend.torch.views import viewed_by

STORAGE = "treadle_storage"
"""In the `meta` of an input and of its new value, if no later part reads the old one: a name that they share."""

_TORCHS_OWN = ("aten", "prims", "higher_order")


def _is_foreign(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_foreign(node.all_input_nodes[0])
    if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name().startswith("auto_functionalized"):
        return True  # a user's operator that writes in place
    return is_random(node) or not (is_supported(node) or getattr(node.target, "namespace", "aten") in _TORCHS_OWN)


def _is_complex(node: fx.Node) -> bool:
    """Such a tensor cannot leave the compiled code, but a real view of it can."""
    return isinstance(example := node.meta.get("val"), torch.Tensor) and example.is_complex()


def _pass_as_real(graph: fx.Graph, placeholder: fx.Node) -> set[fx.Node]:
    """Has a complex input, such as a table of rotations, enter as pairs of reals. Returns the nodes for torch."""

    def apply(op: Any, source: fx.Node, before: fx.Node) -> fx.Node:
        with graph.inserting_before(before):
            node = graph.call_function(op, (source,))
        node.meta["val"] = op(source.meta["val"])
        return node

    readers = [node for node in placeholder.users if node.op != "output" and not _is_foreign(node)]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    resolved = apply(torch.ops.aten.resolve_conj.default, placeholder, first)
    pairs = apply(torch.ops.aten.view_as_real.default, resolved, first)
    for reader in readers:
        reader.replace_input_with(placeholder, apply(torch.ops.aten.view_as_complex.default, pairs, reader))
    return {resolved, pairs}


def _repeat_views(graph: fx.Graph, reader: fx.Node, kept: Collection[fx.Node]) -> set[fx.Node]:
    """Gives `reader` its own copies of the views that it reads, right before it, but for those that are `kept`."""
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if (viewed := viewed_by(node)) and node not in copies and node not in kept and not _is_complex(viewed):
            base = copy(viewed)
            with graph.inserting_before(reader):
                copies[node] = graph.node_copy(node, lambda arg: base if arg is viewed else arg)
        return copies.get(node, node)

    reader.args, reader.kwargs = fx.map_arg(reader.args, copy), fx.map_arg(reader.kwargs, copy)
    return set(copies.values())


def split(
    module: fx.GraphModule,
    changes: Mapping[fx.Node, fx.Node],
    compile_part: Callable[[fx.GraphModule], torch.nn.Module],
) -> fx.GraphModule:
    """The graph with each run of nodes that can be compiled replaced by a call of what `compile_part` makes of it.

    `changes` has the new value of each input that the graph changes.
    """
    graph, changes = module.graph, {old: new for old, new in changes.items() if not _is_complex(old)}
    foreign = set(filter(_is_foreign, graph.nodes))
    for placeholder in filter(_is_complex, graph.find_nodes(op="placeholder")):
        foreign |= _pass_as_real(graph, placeholder)
    for reader in [node for node in graph.nodes if node in foreign or node.op == "output"]:
        foreign |= _repeat_views(graph, reader, set(changes.values()))
    graph.eliminate_dead_code()
    require_supported(module, foreign.__contains__)
    runs = [list(run) for _, run in groupby((x for x in graph.nodes if x.op == "call_function"), foreign.__contains__)]
    numbers = {node: number for number, run in enumerate(runs) for node in run}
    for old, new in changes.items():
        if new in numbers and all(numbers.get(reader, len(runs)) <= numbers[new] for reader in old.users):
            old.meta[STORAGE] = new.meta[STORAGE] = old.name
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True, tuple_return=True)
    for number, run in enumerate(runs):
        if run[0] not in foreign:
            setattr(whole, f"submod_{number}", compile_part(getattr(whole, f"submod_{number}")))
    return whole
