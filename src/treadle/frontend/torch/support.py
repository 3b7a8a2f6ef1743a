"""Which operators can be imported, which torch is to spell out in those, and refusing a graph that has others."""

import operator
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions

from treadle.frontend import torch as package
from treadle.frontend.missing import missing_operators
from treadle.frontend.torch import scalars
from treadle.frontend.torch.fast_paths import SPELLINGS
from treadle.frontend.torch.node import CONVERTERS, overload

_BEYOND_THE_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit_functional
    addmv as_strided_copy dist narrow_copy native_batch_norm permute_copy unbind_copy.int view_copy
"""
"""Operators that torch can decompose, but does not by default."""


@cache
def converters() -> dict[Any, Callable[..., Any]]:
    """Each module of converters registers its own when it is imported."""
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return CONVERTERS


def decompositions(table: Any) -> Any:
    """Torch's table of decompositions to the core operators, changed to keep every operator that has a converter."""
    table.update(get_decompositions(list(filter(None, map(overload, _BEYOND_THE_CORE.split())))) | SPELLINGS)
    for op in converters():
        if isinstance(op, torch._ops.OpOverload) and op in table:
            del table[op]
    return table


def is_supported(node: fx.Node) -> bool:
    target = node.target
    return (
        node.op != "call_function"
        or target is operator.getitem
        or target in scalars.FUNCTIONS
        or target in converters()
    )


def is_random(node: fx.Node) -> bool:
    return not is_supported(node) and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def nodes_in(x: Any) -> list[fx.Node]:
    """Those among nested arguments, in order and with repeats."""
    nodes: list[fx.Node] = []
    fx.map_arg(x, nodes.append)
    return nodes


def nodes_of(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those of its branches and loops."""
    return (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def require_supported(module: fx.GraphModule) -> None:
    nodes = [node for node in nodes_of(module) if not is_supported(node)]
    missing: dict[str, list[str]] = {}
    for node in nodes:
        missing.setdefault(str(node.target), []).append(node.name)
    advice = ["Write them in other operators, or use torch.compile, which leaves them to torch."]
    if any(map(is_random, nodes)):
        advice.insert(
            0, "A compiled model draws no random numbers: pass them in, or call eval() if they are dropout's."
        )
    if missing:
        raise missing_operators(missing, *advice)
