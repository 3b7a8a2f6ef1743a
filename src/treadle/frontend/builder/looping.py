"""Building a loop that stacks its results, and may change its shapes, from the graph's kind of loop.

That needs its shapes before it starts. What cannot be known is found by running the loop once more beforehand: the
number of iterations, the shape of what each one gives, and the room that tensors need which change shape.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from treadle.arith.analyzer import equal
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.containers import Container, Listed, Stacked
from treadle.frontend.builder.emitter import Emitter, NotConstant
from treadle.frontend.builder.folding import tensor_of
from treadle.frontend.builder.movement import rows_of, stack
from treadle.ir.closures import loop
from treadle.ir.expr import FALSE, TRUE, Expr, as_index, maximum, select, static
from treadle.ir.graph import Value

MOST_UNROLLED = 256
_SPARE_ROOM = 8

Axis = tuple[int, int]
"""A carried tensor's position, and one of its axes."""


class Iteration(NamedTuple):
    """What one iteration gives: whether to go on, the next state, and a row of each stacked result."""

    again: Expr
    state: Sequence[Value]
    rows: Sequence[Value]


Step = Callable[[Emitter, Value, list[Value]], Iteration]
"""From the region to build in, the iteration's number and the state."""
Results = tuple[list[Value], list[Value]]
"""The last state, and the rows of all iterations stacked."""


def repeat(
    graph: Emitter,
    count: Expr | int,
    initial: Sequence[Value],
    step: Callable[[Emitter, Value, list[Value]], tuple[Sequence[Value], Sequence[Value]]],
) -> Results:
    """A loop of `count` iterations, whose `step` gives the next state and its rows."""
    return iterate(graph, as_index(count), TRUE, initial, lambda *args: Iteration(TRUE, *step(*args)))


def iterate(graph: Emitter, limit: Expr | None, start: Expr, initial: Sequence[Value], step: Step) -> Results:
    """A loop that runs if `start` holds, for at most `limit` iterations. Both may hold data."""
    plan = _Loop(limit, start, tuple(initial), step)
    if any(isinstance(value, Container) for value in initial):
        return plan.unrolled(graph) or _with_sequences(graph, plan)
    while True:
        try:
            return plan.build(graph)
        except (NotConstant, _ShapeChanges) as obstacle:
            if not plan.changing and (results := plan.unrolled(graph)):
                return results
            if not isinstance(obstacle, _ShapeChanges):
                raise
            plan = replace(plan, changing=(*plan.changing, *obstacle.args))


class _ShapeChanges(Exception):
    """Its arguments are the axes whose sizes an iteration may change."""


class _While:
    """A loop of the graph while its body is being built."""

    def __init__(self, graph: Emitter, condition: Value) -> None:
        self.body, self._graph = graph.region(), graph
        self._initial: list[Value] = []
        self.condition = self.carry(condition)

    def carry(self, initial: Value) -> Value:
        """The tensor that the body sees in place of `initial`."""
        self._initial.append(self._graph.materialize(initial))
        self.body.builder.params.append(Value(initial.name, initial.type))
        return self.body.builder.params[-1]

    def close(self, updates: Mapping[Value, Value]) -> dict[Value, Value]:
        """From each carried tensor's value after an iteration, its value after the last."""
        params = self.body.builder.params
        body = self.body.finish([self.body.shaped(updates[param], param.shape) for param in params])
        results = tuple(Value(param.name, param.type) for param in params)
        return dict(zip(params, self._graph.builder.add(loop(self._initial, body), results)))


class _Run(NamedTuple):
    """How a loop ended. It has `stacks`, or else the `row_shapes` that a further run needs to make them."""

    iterations: Value
    state: list[Value]
    lengths: dict[Axis, Value]
    stacks: list[Value]
    row_shapes: list[Value]


@dataclass(frozen=True)
class _Loop:
    """A tensor with `changing` axes is carried at the front of a larger one, beside its sizes along them."""

    limit: Expr | None
    start: Expr
    initial: tuple[Value, ...]
    step: Step
    changing: tuple[Axis, ...] = ()

    def unrolled(self, graph: Emitter) -> Results | None:
        """None unless the iterations are few, and their number is known."""
        count = None if self.limit is None else static(self.limit)
        if count is None or not 0 < count <= MOST_UNROLLED or self.start is not TRUE:
            return None
        state, rows = list(self.initial), []
        for number in range(count):
            again, new, row = self.step(graph, graph.scalar(number), state)
            state = list(new)
            rows.append(row)
            if again is FALSE:
                break
            if again is not TRUE:
                return None
        return state, [stack(graph, column) for column in zip(*rows)]

    def build(self, graph: Emitter) -> Results:
        room, run = self._make_room(graph) if self.changing else ({}, self._run(graph, {}, None))
        if self.changing or run.row_shapes:
            shapes = [list(map(graph.size, graph.integers(shape) or ())) for shape in run.row_shapes]
            run = self._run(graph, room, (graph.size_from(run.iterations), shapes))
        return _trimmed(graph, run.state, run.lengths), run.stacks

    def _make_room(self, graph: Emitter) -> tuple[dict[Axis, Expr], _Run]:
        """Starts the loop again with twice the room whenever a tensor outgrows its own."""
        attempts = _While(graph, graph.scalar(True))
        body, sizes = attempts.body, self._initial_sizes()
        tried = {axis: attempts.carry(graph.scalar(size * 2 + _SPARE_ROOM)) for axis, size in sizes.items()}
        run = self._run(body, {axis: body.size_from(value) for axis, value in tried.items()}, None)
        too_small = [body.emit("greater", run.lengths[axis], value) for axis, value in tried.items()]
        updates = {attempts.condition: reduce(partial(body.emit, "logical_or"), too_small)}
        for (axis, value), overflows in zip(tried.items(), too_small):
            updates[value] = body.emit("where", overflows, body.emit("add", *[run.lengths[axis]] * 2), value)
        found = [run.iterations, *run.row_shapes]
        carried = [attempts.carry(_zeros_like(graph, value)) for value in found]
        final = attempts.close(updates | dict(zip(carried, found)))
        count, *shapes = (final[value] for value in carried)
        return {axis: graph.size_from(final[value]) for axis, value in tried.items()}, _Run(count, [], {}, [], shapes)

    def _initial_sizes(self) -> dict[Axis, Expr]:
        return {(position, axis): self.initial[position].shape[axis] for position, axis in self.changing}

    def _run(self, graph: Emitter, room: Mapping[Axis, Expr], stacks: tuple[Expr, list[list[Expr]]] | None) -> _Run:
        """`stacks` are the number of rows and their shapes, if an earlier run has found them."""
        limit = self.limit
        looping = _While(graph, graph.scalar(self.start if limit is None else self.start & (limit > 0)))
        body, number = looping.body, looping.carry(graph.scalar(0))
        state = list(map(looping.carry, _padded(graph, self.initial, room)))
        lengths = {axis: looping.carry(graph.scalar(size)) for axis, size in self._initial_sizes().items()}
        again, new, rows = self.step(body, number, _trimmed(body, state, lengths))
        self._require_steady(new)
        if stacks is None and rows and again is TRUE and limit is not None and not room:
            inner = body.own_sizes()
            if all(size.vars.isdisjoint(inner) for row in rows for size in row.shape):
                stacks = graph.size(select(self.start, maximum(limit, 0), 0)), [list(row.shape) for row in rows]

        updates = {number: body.emit("add", number, body.scalar(1)), **dict(zip(state, _padded(body, new, room)))}
        for (position, axis), length in lengths.items():
            updates[length] = body.scalar(new[position].shape[axis])
            again &= new[position].shape[axis] <= room[position, axis]
        within = body.scalar(True) if limit is None else body.emit("less", updates[number], graph.scalar(limit))
        updates[looping.condition] = within if again is TRUE else body.emit("logical_and", within, body.scalar(again))

        records = []
        for position, row in enumerate(rows):
            if stacks is None:
                shape = tensor_of(row.shape, [len(row.shape)])
                records.append(looping.carry(_zeros_like(graph, shape)))
                updates[records[-1]] = shape
            else:
                count, sizes = stacks[0], stacks[1][position]
                records.append(looping.carry(graph.emit("zeros", shape=[count, *sizes], dtype=row.dtype)))
                updates[records[-1]] = body.emit("put_row", records[-1], number, body.shaped(row, sizes))
        final = looping.close(updates)
        kept, sizes_left = [final[each] for each in records], {axis: final[each] for axis, each in lengths.items()}
        return _Run(final[number], [final[each] for each in state], sizes_left, *([kept, []] if stacks else [[], kept]))

    def _require_steady(self, new: Sequence[Value]) -> None:
        changed: list[Axis] = []
        for position, (before, after) in enumerate(zip(self.initial, new)):
            if before.dtype != after.dtype or isinstance(after, Container):
                raise ModelError(f"an iteration changes the type of {before.name!r}")
            if len(before.shape) != len(after.shape):
                raise NotConstant(f"an iteration changes the rank of {before.name!r}, so their number must be constant")
            changed += (
                (position, axis) for axis, pair in enumerate(zip(before.shape, after.shape)) if not equal(*pair)
            )
        if news := [axis for axis in changed if axis not in self.changing]:
            raise _ShapeChanges(*news)


def _zeros_like(graph: Emitter, value: Value) -> Value:
    return graph.emit("zeros", shape=value.shape, dtype=value.dtype)


def _padded(graph: Emitter, state: Sequence[Value], room: Mapping[Axis, Expr]) -> list[Value]:
    padded = list(state)
    for position in dict.fromkeys(position for position, _ in room):
        shape = [room.get((position, axis), size) for axis, size in enumerate(state[position].shape)]
        padded[position] = graph.emit("pad_or_crop", state[position], shape=shape)
    return padded


def _trimmed(graph: Emitter, state: Sequence[Value], lengths: Mapping[Axis, Value]) -> list[Value]:
    trimmed = list(state)
    for (position, axis), length in lengths.items():
        trimmed[position] = graph.cut(trimmed[position], axis, 0, graph.size_from(length))
    return trimmed


def _with_sequences(graph: Emitter, plan: _Loop) -> Results:
    """Carries each sequence as one tensor. A trial of the first iteration shows what an empty one will hold."""
    initial, trial = list(plan.initial), graph.region()
    if any(isinstance(value, Listed) and not value.items for value in initial):
        trial.builder.params.append(number := Value("iteration", graph.scalar(0).type))
        for position, after in enumerate(plan.step(trial, number, initial).state):
            if isinstance(before := initial[position], Listed) and not before.items:
                inner, row = trial.own_sizes(), rows_of(trial, after).shape[1:]
                if not all(size.vars.isdisjoint(inner) for size in row):
                    raise UnsupportedError(f"the shape of the tensors that it adds to {before.name!r} depends on data")
                initial[position] = Stacked(graph.emit("zeros", shape=[0, *row], dtype=after.dtype))

    def tensors(region: Emitter, state: Sequence[Value]) -> list[Value]:
        return [rows_of(region, value) if isinstance(value, Container) else value for value in state]

    def sequences(state: Sequence[Value]) -> list[Value]:
        return [Stacked(value) if isinstance(first, Container) else value for first, value in zip(initial, state)]

    def step(region: Emitter, number: Value, state: list[Value]) -> Iteration:
        again, new, rows = plan.step(region, number, sequences(state))
        return Iteration(again, tensors(region, new), rows)

    state, stacks = iterate(graph, plan.limit, plan.start, tensors(graph, initial), step)
    return sequences(state), stacks
