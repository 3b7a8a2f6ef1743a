"""Converters of `If`, `Loop` and `Scan`."""

from collections.abc import Iterable, Sequence
from functools import reduce

from treadle.errors import InputError, ModelError, UnsupportedError
from treadle.frontend.builder.branching import Arm, choose
from treadle.frontend.builder.containers import Listed
from treadle.frontend.builder.data import is_from_data
from treadle.frontend.builder.emitter import Emitter, NotConstant, as_text
from treadle.frontend.builder.looping import Iteration, iterate, repeat
from treadle.frontend.builder.movement import flipped
from treadle.frontend.onnx.node import InvalidOperands, Node, converts
from treadle.interpreter.scalars import size_of
from treadle.ir.expr import TRUE, Const, Expr
from treadle.ir.graph import Value
from treadle.ops.axes import position

_ARMS = ("then_branch", "else_branch")
_USUAL_SIZE = 64


def _truth(graph: Emitter, value: Value) -> Expr:
    if value.dtype != "bool":
        raise ModelError(f"its condition must be a bool, not {value.dtype}")
    return (graph.integers(graph.reshape(value, ())) or [])[0]


def _run(node: Node, name: str, graph: Emitter, args: Sequence[Value], count: int, *iteration: Value) -> list[Value]:
    outputs = node.scope.inline(node.attribute(name), args, graph, *iteration)
    if len(outputs) < count:
        raise ModelError(f"its {name} must have {count} outputs, not {len(outputs)}")
    return outputs


@converts("If")
def _if(node: Node) -> Sequence[Value]:
    graph, count, condition = node.graph, len(node.outputs), _truth(node.graph, node.input())
    node.ignore(*_ARMS)

    def only(taken: bool) -> list[Value]:
        return _run(node, _ARMS[not taken], graph, (), count)

    def arm(name: str) -> Arm:
        return (region := graph.region()), _run(node, name, region, (), count)[:count]

    if isinstance(condition, Const):
        return only(condition.value)
    converted: list[Arm] = []
    try:
        converted.extend(map(arm, _ARMS))
    except (InvalidOperands, InputError) as error:
        taken = bool(converted)  # whether it is the else_branch that has failed
        message = f"the call takes its {_ARMS[taken]}, which is invalid at these shapes: {as_text(error)}"
        graph.require(condition if taken else ~condition, message)
        return only(taken)
    (_, then), (_, otherwise) = converted
    if list(map(_form, then)) == list(map(_form, otherwise)):
        tensors = iter(choose(graph, condition, _flattened(converted), lambda: _flattened(map(arm, _ARMS))))
        return [
            Listed([next(tensors) for _ in x.items], x.dtype) if isinstance(x, Listed) else next(tensors) for x in then
        ]
    if [x.dtype for x in then] != [x.dtype for x in otherwise]:
        raise ModelError("its branches give tensors of different types")
    if is_from_data(condition):
        message = "its branches give tensors of different ranks, so its condition must be known at import"
        raise NotConstant(message, graph.inputs_behind(node.input()))
    # This is how a Squeeze of a symbolic size is exported. Ranks are static, so the usual case is the one compiled.
    taken = bool(size_of(condition, dict.fromkeys(condition.vars, _USUAL_SIZE)))
    message = "these sizes take the other branch, whose tensors have another rank; fix them with shapes"
    graph.require(condition if taken else ~condition, message)
    return only(taken)


def _form(value: Value) -> object:
    """What two tensors must share to be the result of one branch."""
    return list(map(_form, value.items)) if isinstance(value, Listed) else (value.dtype, len(value.shape))


def _flattened(arms: Iterable[Arm]) -> list[Arm]:
    return [
        (region, [item for x in values for item in (x.items if isinstance(x, Listed) else [x])])
        for region, values in arms
    ]


@converts("Loop")
def _loop(node: Node) -> list[Value]:
    graph, initial = node.graph, [node.anything(position) for position in range(2, node.input_count)]
    limit, condition = None if node.optional(0) is None else node.integer(0), node.optional(1)

    def step(region: Emitter, number: Value, state: list[Value]) -> Iteration:
        again, *results = _run(node, "body", region, [number, region.scalar(True), *state], 1 + len(state), number)
        is_ignored = condition is None and limit is not None
        return Iteration(TRUE if is_ignored else _truth(region, again), results[: len(state)], results[len(state) :])

    state, stacks = iterate(graph, limit, TRUE if condition is None else _truth(graph, condition), initial, step)
    return [*state, *stacks]


@converts("Scan")
def _scan(node: Node) -> list[Value]:
    if node.opset >= 9:
        return _scanned(node, node.graph, node.inputs, node.attribute("scan_input_directions"))
    if node.optional(0) is not None:
        raise UnsupportedError("sequence_lens is not supported; convert the model to opset 9 or later")
    batches = [node.input(position) for position in range(1, node.input_count)]

    def step(region: Emitter, number: Value, _: list[Value]) -> tuple[list[Value], list[Value]]:
        inputs = [region.emit("take", x, number, axis=0) for x in batches]
        return [], _scanned(node, region, inputs, node.attribute("directions"))

    return repeat(node.graph, _length(node.graph, [(x, 0) for x in batches]), [], step)[1]


def _length(graph: Emitter, walked: Sequence[tuple[Value, int]]) -> Expr:
    return reduce(graph.agree, (x.shape[position(axis, len(x.shape))] for x, axis in walked))


def _for_each(values: Sequence[int] | None, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"it needs {count} axes and directions, not {len(values)}")
    return values or [0] * count


def _scanned(node: Node, graph: Emitter, inputs: Sequence[Value], directions: Sequence[int] | None) -> list[Value]:
    count = node.attribute("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise ModelError(f"it cannot scan {count} of its {len(inputs)} inputs")
    walked = list(zip(inputs[-count:], _for_each(node.attribute("scan_input_axes"), count)))
    length = _length(graph, walked)

    def step(region: Emitter, number: Value, state: list[Value]) -> tuple[list[Value], list[Value]]:
        backward = region.emit("subtract", region.scalar(length - 1), number)
        rows = [
            region.emit("take", x, backward if reverse else number, axis=axis)
            for (x, axis), reverse in zip(walked, _for_each(directions, count))
        ]
        results = _run(node, "body", region, [*state, *rows], len(state), number)
        return results[: len(state)], results[len(state) :]

    results, stacks = repeat(graph, length, inputs[:-count], step)
    axes, reversals = (_for_each(node.attribute(f"scan_output_{key}"), len(stacks)) for key in ("axes", "directions"))
    for x, axis, reverse in zip(stacks, axes, reversals):
        results.append(graph.moved(flipped(graph, x, [0]) if reverse else x, 0, position(axis, len(x.shape))))
    return results
