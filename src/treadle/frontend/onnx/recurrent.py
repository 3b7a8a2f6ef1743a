"""Converters of recurrent layers.

Each direction is one matrix product for the inputs of all the steps, and a loop that holds the product for the state.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.recurrence import Activation, Cell, Matmul, plain_matmul, sweep, take_late_bias
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, Expr, as_index
from treadle.ir.graph import Value
from treadle.ops.axes import with_new_item

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""For each pass over the sequence, whether it runs backward."""


def _affine(graph: Emitter, x: Value, alpha: float, beta: float = 0.0) -> Value:
    return graph.emit("add", graph.emit("multiply", x, scalar(alpha, x.dtype)), scalar(beta, x.dtype))


def _scaled_tanh(graph: Emitter, x: Value, alpha: float, beta: float) -> Value:
    return _affine(graph, graph.emit("tanh", _affine(graph, x, beta)), alpha)


def _operator(name: str) -> Callable[..., Value]:
    return lambda graph, x, *parameters: graph.emit(name, x, **dict(zip(("alpha", "beta"), parameters)))


_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (_operator("nn.relu"), ()),
    "tanh": (_operator("tanh"), ()),
    "sigmoid": (_operator("sigmoid"), ()),
    "softsign": (_operator("nn.softsign"), ()),
    "softplus": (_operator("nn.softplus"), ()),
    "leakyrelu": (_operator("nn.leakyrelu"), (0.01,)),
    "thresholdedrelu": (_operator("nn.thresholded_relu"), (1.0,)),
    "elu": (_operator("nn.elu"), (1.0,)),
    "hardsigmoid": (_operator("nn.hardsigmoid"), (0.2, 0.5)),
    "affine": (_affine, (1.0, 0.0)),
    "scaledtanh": (_scaled_tanh, (1.0, 1.0)),
}
"""Each function, and the defaults of the alpha and the beta that it takes."""


def _activations(node: Node, kind: str, directions: int) -> Iterator[Activation]:
    usual = _USUAL_ACTIVATIONS[kind] * directions
    names = [name.decode(errors="replace") for name in node.attribute("activations") or ()] or usual
    if len(names) != len(usual) and (kind, len(names)) != ("RNN", 2):  # the default of RNN names two
        raise ModelError(f"it needs {len(usual)} activations, not {len(names)}")
    supplies = [iter(node.attribute(f"activation_{name}") or ()) for name in ("alpha", "beta")]
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(_activate, function, list(map(next, supplies, defaults)))


def _activate(function: Callable[..., Value], parameters: Sequence[float], graph: Emitter, x: Value) -> Value:
    return function(graph, x, *parameters)


Weights = Callable[[Node, int, int, tuple[Expr, ...]], tuple[Value, Matmul]]
"""From an input's position, a direction's number and (directions, depth, width): a matmul's B, and that matmul."""


def _float_weights(node: Node, position: int, number: int, shape: tuple[Expr, ...]) -> tuple[Value, Matmul]:
    graph, (count, depth, width) = node.graph, shape
    own = graph.cut(graph.shaped(node.input(position), (count, width, depth)), 0, number, number + 1)
    matrix = graph.cast(graph.respell(own, (width, depth)), dt.accumulator(node.input().dtype))
    return node.emit("permute_dims", matrix), plain_matmul


@converts(*_GATES)
def _recurrent(node: Node) -> list[Value]:
    if len(node.input().shape) != 3 or len(node.input(2).shape) != 3:
        raise ModelError("it needs an input and weights of rank 3")
    return recurrent_layer(node, node.op_type, node.input(), node.input(2).shape[2], _float_weights)


def recurrent_layer(node: Node, kind: str, x: Value, hidden: Expr, weights: Weights) -> list[Value]:
    """The outputs of a node that has the inputs and attributes of the operator `kind`, but for `x` and its weights."""
    emit, graph, dtype = node.emit, node.graph, x.dtype
    passes, batch_first = _DIRECTIONS[node.choice("direction", _DIRECTIONS)], node.choice("layout", (0, 1))
    if not any(node.outputs):
        raise ModelError("it needs an output")
    limit, couples, resets_last = map(node.attribute, ("clip", "input_forget", "linear_before_reset"))
    hidden = graph.agree(hidden, as_index(node.attribute("hidden_size", hidden)))
    x = graph.cast(emit("permute_dims", x, (1, 0, 2)) if batch_first else x, dt.accumulator(dtype))
    (steps, batch, features), width = x.shape, hidden * _GATES[kind]
    lengths = node.optional(4)
    lengths = lengths and graph.reshape(emit("checked_lengths", lengths, longest=steps), (batch, ONE))
    activations, each = list(_activations(node, kind, len(passes))), len(_USUAL_ACTIVATIONS[kind])

    def direction(number: int, backward: bool) -> list[Value]:
        def part(position: int, *shape: Any, axis: int = 0) -> Value:
            whole = graph.shaped(node.input(position), with_new_item(shape, axis, as_index(len(passes))))
            return graph.cast(graph.respell(graph.cut(whole, axis, number, number + 1), shape), x.dtype)

        matrix, matmul = weights(node, 1, number, (as_index(len(passes)), features, width))
        inputs, late_bias = matmul(graph, graph.respell(x, (steps * batch, features)), matrix), None
        if node.optional(3) is not None:
            early, late = (graph.cut(part(3, width * 2), 0, n, n + width) for n in (0, width))
            if resets_last:
                late, late_bias = take_late_bias(graph, late, hidden)
            inputs = emit("add", inputs, emit("add", early, late))
        state = [
            part(position, batch, hidden, axis=batch_first)
            if node.optional(position)
            else emit("zeros", (batch, hidden), x.dtype)
            for position in ((5, 6) if kind == "LSTM" else (5,))
        ]
        recurrence, matmul = weights(node, 2, number, (as_index(len(passes)), hidden, width))
        own, peepholes = activations[number * each :], node.optional(7) and part(7, hidden * 3)
        cell = Cell(hidden, recurrence, own, late_bias, resets_last, peepholes, couples, limit, matmul)
        step = getattr(cell, kind.lower())
        inputs = graph.respell(inputs, (steps, batch, width))
        return sweep(graph, step, inputs, state, lengths, backward, bool(node.outputs[0]))

    def joined(parts: Sequence[Value]) -> Value:
        """The directions along an axis before the batch, which then moves to the front if the layout says so."""
        whole = graph.concat([emit("expand_dims", part, -3) for part in parts], len(parts[0].shape) - 2)
        order = (2, 0, 1, 3) if len(whole.shape) == 4 else (1, 0, 2)
        return graph.cast(emit("permute_dims", whole, order) if batch_first else whole, dtype)

    results = list(map(joined, zip(*(direction(*each) for each in enumerate(passes)))))
    return results if node.outputs[0] else [results[0], *results]  # an output with no name is never read
