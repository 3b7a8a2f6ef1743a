"""The steps of recurrent layers, and the loop that takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from treadle import dtype as dt
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.looping import repeat
from treadle.frontend.builder.movement import flipped
from treadle.ir.expr import Expr
from treadle.ir.graph import Value

Activation = Callable[[Emitter, Value], Value]
Matmul = Callable[[Emitter, Value, Value], Value]


def plain_matmul(graph: Emitter, a: Value, b: Value) -> Value:
    return graph.emit("matmul", a, b)


@dataclass(frozen=True)
class Cell:
    """One direction's step. It takes the share that the input has in the gates, and the state; it gives the next.

    The gates of an LSTM are input, output, forget and candidate; those of a GRU are update, reset and candidate.
    """

    hidden: Expr
    recurrence: Value
    activations: Sequence[Activation]
    late_bias: Value | None = None
    """Of a GRU that resets after its product, the bias inside that."""
    resets_last: bool = False
    peepholes: Value | None = None
    couples_gates: bool = False
    limit: float | None = None
    matmul: Matmul = plain_matmul
    """How an LSTM multiplies its state by `recurrence`, which may be quantised."""

    def gates(self, graph: Emitter, x: Value, first: int, count: int = 1) -> Value:
        return graph.cut(x, -1, self.hidden * first, self.hidden * (first + count))

    def activate(self, graph: Emitter, which: int, x: Value) -> Value:
        limit = self.limit
        return self.activations[which](graph, x if limit is None else graph.emit("clip", x, min=-limit, max=limit))

    def rnn(self, graph: Emitter, x: Value, h: Value) -> list[Value]:
        return [self.activate(graph, 0, graph.emit("add", graph.emit("matmul", h, self.recurrence), x))]

    def gru(self, graph: Emitter, x: Value, h: Value) -> list[Value]:
        emit, gates, resets_last = graph.emit, partial(self.gates, graph), self.resets_last
        sums = emit("matmul", h, self.recurrence if resets_last else gates(self.recurrence, 0, 2))
        update, reset = (self.activate(graph, 0, emit("add", gates(x, n), gates(sums, n))) for n in (0, 1))
        if resets_last:
            late = gates(sums, 2) if self.late_bias is None else emit("add", gates(sums, 2), self.late_bias)
            remembered = emit("multiply", reset, late)
        else:
            remembered = emit("matmul", emit("multiply", reset, h), gates(self.recurrence, 2))
        candidate = self.activate(graph, 1, emit("add", remembered, gates(x, 2)))
        fresh = emit("multiply", emit("subtract", scalar(1, h.dtype), update), candidate)
        return [emit("add", fresh, emit("multiply", update, h))]

    def lstm(self, graph: Emitter, x: Value, h: Value, c: Value) -> list[Value]:
        emit, sums = graph.emit, graph.emit("add", self.matmul(graph, h, self.recurrence), x)

        def gate(number: int, cell: Value) -> Value:
            total = self.gates(graph, sums, number)
            if self.peepholes is not None:
                total = emit("add", total, emit("multiply", self.gates(graph, self.peepholes, number), cell))
            return self.activate(graph, 0, total)

        admit, candidate = gate(0, c), self.activate(graph, 1, self.gates(graph, sums, 3))
        keep = emit("subtract", scalar(1, c.dtype), admit) if self.couples_gates else gate(2, c)
        c = emit("add", emit("multiply", keep, c), emit("multiply", admit, candidate))
        return [emit("multiply", gate(1, c), self.activations[2](graph, c)), c]


def take_late_bias(graph: Emitter, bias: Value, hidden: Expr) -> tuple[Value, Value]:
    """The state's bias in a GRU that resets last: what can be added to the input's share, and `Cell.late_bias`."""
    late_bias = graph.cut(bias, 0, hidden * 2, hidden * 3)
    return graph.emit("nn.pad", graph.cut(bias, 0, 0, hidden * 2), pad_width=(0, hidden)), late_bias


def sweep(
    outer: Emitter,
    step: Callable[..., list[Value]],
    inputs: Value,
    state: list[Value],
    lengths: Value | None,
    backward: bool,
    keeps_steps: bool,
) -> list[Value]:
    """The hidden state after every step, if it `keeps_steps`, and the last state. An ended sequence gives zeros."""
    steps, zero = inputs.shape[0], scalar(0, inputs.dtype)
    last = outer.scalar(steps - 1)

    def body(graph: Emitter, count: Value, old: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        time = graph.emit("subtract", last, count) if backward else count
        new = step(graph, graph.emit("take", inputs, time, axis=0), *old)
        if lengths is None:
            return new, new[:keeps_steps]
        running = graph.emit("less", time, lengths)
        shown = [graph.emit("where", running, new[0], zero)] if keeps_steps else []
        return [graph.emit("where", running, *pair) for pair in zip(new, old)], shown

    state, stacked = repeat(outer, steps, state, body)
    if lengths is not None:
        state = [outer.emit("where", outer.emit("greater", lengths, scalar(0, dt.INDEX)), x, zero) for x in state]
    if backward:
        stacked = [flipped(outer, x, [0]) for x in stacked]
    return [*stacked, *state]
