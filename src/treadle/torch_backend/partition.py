"""Cutting a functional graph around the nodes that torch runs.

Besides the foreign ones, those are the views that leave the compiled code, which must share their memory as in torch.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from treadle.frontend.torch.views import viewed_by
from treadle.torch_backend.foreign import foreign_nodes, is_complex

STORAGE = "treadle_storage"
"""In the `meta` of an input and of its new value, if no later part reads the old one: a name that they share."""


def _apply(op: Any, source: fx.Node, before: fx.Node) -> fx.Node:
    with source.graph.inserting_before(before):
        node = source.graph.call_function(op, (source,))
    node.meta["val"] = op(source.meta["val"])
    return node


def _pass_as_real(source: fx.Node, foreign: Collection[fx.Node]) -> set[fx.Node]:
    """Has a complex tensor, such as a table of rotations, enter as pairs of reals. Returns the nodes for torch."""
    if not (readers := [node for node in source.users if node.op != "output" and node not in foreign]):
        return set()
    first = source.next
    while first.op == "placeholder" or (first.target is operator.getitem and first in foreign):
        first = first.next
    resolved = _apply(torch.ops.aten.resolve_conj.default, source, first)
    pairs = _apply(torch.ops.aten.view_as_real.default, resolved, first)
    for reader in readers:
        reader.replace_input_with(source, _apply(torch.ops.aten.view_as_complex.default, pairs, reader))
    return {resolved, pairs}


def _repeat_views(graph: fx.Graph, reader: fx.Node, kept: Collection[fx.Node]) -> set[fx.Node]:
    """Gives `reader` its own copies of the views that it reads, right before it, but for those that are `kept`."""
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if (viewed := viewed_by(node)) and node not in copies and node not in kept and not is_complex(viewed):
            base = copy(viewed)
            with graph.inserting_before(reader):
                copies[node] = graph.node_copy(node, lambda arg: base if arg is viewed else arg)
        return copies.get(node, node)

    reader.args, reader.kwargs = fx.map_arg(reader.args, copy), fx.map_arg(reader.kwargs, copy)
    return set(copies.values())


def _readers(node: fx.Node, foreign: Collection[fx.Node]) -> Iterator[fx.Node]:
    """Of its memory, which a view that torch makes shares."""
    for user in node.users:
        yield user
        if user in foreign and viewed_by(user) is node:
            yield from _readers(user, foreign)


def copy_viewed_results(graph: fx.Graph) -> None:
    """So that a part which torch runs gives new tensors, as a compiled one does."""
    output = graph.output_node()
    for node in filter(viewed_by, output.all_input_nodes):
        output.replace_input_with(node, _apply(torch.ops.aten.clone.default, node, output))


def split(
    module: fx.GraphModule,
    changes: Mapping[fx.Node, fx.Node],
    compile_part: Callable[[fx.GraphModule], torch.nn.Module],
    refused: Collection[fx.Node] = (),
) -> fx.GraphModule:
    """The graph with each run of nodes that can be compiled replaced by a call of what `compile_part` makes of it.

    `changes` has the new value of each input that the graph changes. The nodes `refused` could not be converted.
    """
    graph, changes = module.graph, {old: new for old, new in changes.items() if not is_complex(old)}
    foreign = foreign_nodes(module, refused)
    for source in [node for node in graph.nodes if (node in foreign or node.op == "placeholder") and is_complex(node)]:
        foreign |= _pass_as_real(source, foreign)
    for reader in [node for node in graph.nodes if node in foreign or node.op == "output"]:
        foreign |= _repeat_views(graph, reader, set(changes.values()))
    graph.eliminate_dead_code()
    runs = [list(run) for _, run in groupby((x for x in graph.nodes if x.op == "call_function"), foreign.__contains__)]
    numbers = {node: number for number, run in enumerate(runs) for node in run}
    for node in graph.nodes:
        node.meta.pop(STORAGE, None)
    for old, new in changes.items():
        if new in numbers and all(numbers.get(reader, len(runs)) <= numbers[new] for reader in _readers(old, foreign)):
            old.meta[STORAGE] = new.meta[STORAGE] = old.name
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for number, run in enumerate(runs):
        if run[0] not in foreign:
            setattr(whole, f"submod_{number}", compile_part(getattr(whole, f"submod_{number}")))
    return whole
