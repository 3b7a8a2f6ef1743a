"""Which nodes of a functional graph torch runs, and the log line that says so."""

import logging
import operator
from collections.abc import Collection, Iterable

import torch
from torch import fx
from torch.utils import _pytree as pytree

from treadle.frontend.torch.support import is_random, is_supported, nodes_of
from treadle.frontend.torch.tensors import is_representable

_LOG = logging.getLogger("treadle")
_TORCHS_OWN = ("aten", "prims", "higher_order")


def log_left_to_torch(what: str, reason: object) -> None:
    _LOG.warning("Treadle leaves %s to torch: %s", what, reason)


def is_complex(node: fx.Node) -> bool:
    """Such a tensor cannot leave the compiled code, but a real view of it can."""
    return any(x.is_complex() for x in _tensors([node]))


def foreign_nodes(module: fx.GraphModule, refused: Collection[fx.Node]) -> set[fx.Node]:
    """The `refused` ones, and a user's own operators, random numbers and what has no converter or an unknown type."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    lacking = [node for node in calls if node.target is not operator.getitem and not _is_convertible(node, module)]
    if names := sorted({str(node.target) for node in lacking if not _is_torchs_to_run(node)}):
        log_left_to_torch(", ".join(names), "it has no such operator, or none for these types")
    foreign = {*lacking, *(node.all_input_nodes[0] if node.target is operator.getitem else node for node in refused)}
    for node in reversed(calls):
        if is_complex(node) and any(user in foreign or user.op == "output" for user in node.users):
            foreign.add(node)
    return foreign | {user for node in foreign for user in node.users if user.target is operator.getitem}


def _is_torchs_to_run(node: fx.Node) -> bool:
    """Random numbers come from its generator, and it alone can call a user's operator, which may write in place."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name().startswith("auto_functionalized")
    return is_random(node) or getattr(node.target, "namespace", "aten") not in _TORCHS_OWN


def _is_convertible(node: fx.Node, module: fx.GraphModule) -> bool:
    parts = [operator.attrgetter(str(arg.target))(module) for arg in node.all_input_nodes if arg.op == "get_attr"]
    inner = [each for part in parts if isinstance(part, fx.GraphModule) for each in nodes_of(part)]
    tensors = _tensors([node, *node.all_input_nodes])
    return all(map(is_supported, [node, *inner])) and all(map(is_representable, tensors))


def _tensors(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves([node.meta.get("val") for node in nodes]) if isinstance(x, torch.Tensor)]
