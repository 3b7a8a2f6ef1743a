"""Converters of recurrent layers, which stay loops whatever the length of the sequence."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from treadle.errors import UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.movement import stack
from treadle.frontend.builder.recurrence import Cell, sweep, take_late_bias
from treadle.frontend.torch.node import Node, converts
from treadle.ir.graph import Value

_KINDS = {
    "lstm": ("lstm", (0, 3, 1, 2), ("sigmoid", "tanh", "tanh")),
    "gru": ("gru", (1, 0, 2), ("sigmoid", "tanh")),
    "rnn_tanh": ("rnn", (0,), ("tanh",)),
    "rnn_relu": ("rnn", (0,), ("nn.relu",)),
}
"""The step of a `Cell`, which of torch's gates each of its own is, and its activations."""


@torch.library.custom_op("treadle::recurrent", mutates_args=())
def _recurrent_operator(
    kind: str,
    x: torch.Tensor,
    initial: list[torch.Tensor],
    weights: list[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    options = has_biases, layers, dropout, train, bidirectional, batch_first
    return list(getattr(torch, kind)(x, initial if kind == "lstm" else initial[0], weights, *options))


@_recurrent_operator.register_fake
def _shapes(kind: str, x: torch.Tensor, initial: list[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    directions = 1 + others[-2]
    return [x.new_empty(*x.shape[:2], initial[0].shape[2] * directions), *(x.new_empty(each.shape) for each in initial)]


class WholeLayers(TorchFunctionMode):
    """Has recurrent layers traced as one operator. Torch finds their shapes step by step, which fixes the length."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = next((name for name in _KINDS if function is getattr(torch, name)), None)
        if kind is None or kwargs or not isinstance(args[3], bool):  # a packed sequence has one more tensor first
            return function(*args, **(kwargs or {}))
        x, initial, weights, *options = args
        return tuple(_recurrent_operator(kind, x, list(initial) if kind == "lstm" else [initial], weights, *options))


def _activate(op: str, graph: Emitter, x: Value) -> Value:
    return graph.emit(op, x)


def _direction(
    node: Node, kind: str, x: Value, state: list[Value], parameters: Iterator[Value], has_biases: bool, backward: bool
) -> list[Value]:
    """The output at every step, and the last state. It takes its own weights from `parameters`."""
    graph, (step, gates, activations) = node.graph, _KINDS[kind]
    (steps, batch, features), hidden = x.shape, state[-1].shape[1]

    def by_gate() -> Value:
        whole = next(parameters)
        return graph.concat([graph.cut(whole, 0, hidden * gate, hidden * (gate + 1)) for gate in gates], 0)

    weight, recurrence, late_bias = node.emit("permute_dims", by_gate()), node.emit("permute_dims", by_gate()), None
    inputs = node.emit("matmul", graph.respell(x, [steps * batch, features]), weight)
    if has_biases:
        early, late = by_gate(), by_gate()
        if step == "gru":
            late, late_bias = take_late_bias(graph, late, hidden)
        inputs = node.emit("add", inputs, node.emit("add", early, late))
    cell = Cell(hidden, recurrence, [partial(_activate, op) for op in activations], late_bias, resets_last=True)
    projection = node.emit("permute_dims", next(parameters)) if state[0].shape[1] is not hidden else None

    def advance(region: Emitter, *tensors: Value) -> list[Value]:
        output, *rest = getattr(cell, step)(region, *tensors)
        return [region.emit("matmul", output, projection) if projection else output, *rest]

    return sweep(graph, advance, graph.respell(inputs, [steps, batch, inputs.shape[1]]), state, None, backward, True)


@converts(*(f"{name}.input" for name in _KINDS))
def _torchs_own(node: Node, *args: Any) -> list[Value]:
    return _recurrent(node, node.name, *args)


@converts("treadle::recurrent")
def _recurrent(
    node: Node,
    kind: str,
    x: Value,
    initial: Value | Sequence[Value],
    weights: list[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if train and dropout and layers > 1:
        raise UnsupportedError("dropout is for training; call eval() on the module")
    graph, parameters, finals = node.graph, map(node.operand, weights), []  # type: ignore[var-annotated]
    x, states = graph.moved(node.operand(x), int(batch_first), 0), [initial] if isinstance(initial, Value) else initial
    for _ in range(layers):
        outputs = []
        for backward in (False, True)[: 1 + bidirectional]:
            rows = [graph.cut(node.operand(each), 0, len(finals), len(finals) + 1) for each in states]
            state = [graph.reshape(row, [x.shape[1], row.shape[2]]) for row in rows]
            output, *final = _direction(node, kind, x, state, parameters, has_biases, backward)
            outputs.append(output)
            finals.append(final)
        x = graph.concat(outputs, 2)
    return [graph.moved(x, 0, int(batch_first)), *(stack(graph, column) for column in zip(*finals))]
