"""Converters of `torch.cond`, `while_loop`, `scan` and `map`."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from treadle.frontend.builder.branching import Arm, choose
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.looping import Iteration, iterate, repeat
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.scalars import item
from treadle.frontend.torch.scope import Scope
from treadle.ir.expr import Const, Expr, as_expr
from treadle.ir.graph import Value


def _run(node: Node, body: fx.GraphModule, graph: Emitter, args: Sequence[Any]) -> list[Any]:
    """A number that a region carries is a tensor there, so it is a number again inside."""
    placeholders = body.graph.find_nodes(op="placeholder")
    is_number = [not hasattr(each.meta.get("val"), "shape") for each in placeholders]
    given = [item(graph, x) if number and isinstance(x, Value) else x for x, number in zip(args, is_number)]
    return Scope(graph, node.scope).convert(body, given)


def _tensors(graph: Emitter, values: Sequence[Any]) -> list[Value]:
    return [x if isinstance(x, Value) else graph.scalar(x) for x in values]


def _truth(graph: Emitter, condition: Any) -> Expr:
    return as_expr(item(graph, graph.cast(condition, "bool")) if isinstance(condition, Value) else condition)


@converts("higher_order::cond")
def _cond(node: Node, predicate: Any, then: fx.GraphModule, otherwise: fx.GraphModule, args: Any) -> list[Any]:
    graph, condition = node.graph, _truth(node.graph, predicate)
    if isinstance(condition, Const):
        return _run(node, then if condition.value else otherwise, graph, args)

    def arms() -> list[Arm]:
        return [(arm := graph.region(), _tensors(arm, _run(node, body, arm, args))) for body in (then, otherwise)]

    return list(choose(graph, condition, arms(), arms))


@converts("higher_order::while_loop")
def _while_loop(node: Node, condition: fx.GraphModule, body: fx.GraphModule, initial: Any, fixed: Any) -> list[Value]:
    def holds(graph: Emitter, state: Sequence[Any]) -> Expr:
        return _truth(graph, *_run(node, condition, graph, [*state, *fixed]))

    def step(region: Emitter, _: Value, state: list[Value]) -> Iteration:
        new = _run(node, body, region, [*state, *fixed])
        return Iteration(holds(region, new), _tensors(region, new), [])

    return iterate(node.graph, None, holds(node.graph, initial), _tensors(node.graph, initial), step)[0]


@converts("higher_order::scan")
def _scan(node: Node, body: fx.GraphModule, initial: Any, walked: Sequence[Value], fixed: Any) -> list[Value]:
    def step(region: Emitter, number: Value, state: list[Value]) -> tuple[list[Value], list[Value]]:
        rows = [region.emit("take", x, number, axis=0) for x in walked]
        results = _run(node, body, region, [*state, *rows, *fixed])
        return results[: len(state)], results[len(state) :]

    state, stacks = repeat(node.graph, walked[0].shape[0], initial, step)
    return [*state, *stacks]


@converts("higher_order::map_impl")
def _map(node: Node, body: fx.GraphModule, walked: Sequence[Value], fixed: Any) -> list[Value]:
    return _scan(node, body, [], walked, fixed)
