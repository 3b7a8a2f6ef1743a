"""Converters of operators that pick out elements, so that the shapes of their results depend on data."""

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.composites import coordinates, true_places
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import is_scalar_constant, scalar, tensor_of
from treadle.frontend.builder.looping import repeat
from treadle.frontend.builder.movement import flat
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, as_indices, minimum, product
from treadle.ir.graph import LARGEST_SIZE, Value
from treadle.ops.axes import position


@converts("NonZero")
def _non_zero(node: Node) -> Value:
    return coordinates(node.graph, true_places(node.graph, node.input()), node.input())


def _along_axis(node: Node) -> tuple[Value, int]:
    """The first input and the axis; flattened, if no axis is given."""
    x, axis = node.input(), node.attribute("axis")
    return (flat(node.graph, x), 0) if axis is None else (x, position(axis, len(x.shape)))


@converts("Compress")
def _compress(node: Node) -> Value:
    x, axis = _along_axis(node)
    return node.emit("take", x, true_places(node.graph, node.input(1)), axis=axis)


def _argsort(graph: Emitter, vector: Value) -> Value:
    return graph.emit("argsort", vector, dtype=dt.INDEX)


def _row_order(graph: Emitter, rows: Value) -> Value:
    """Sorts the rows of a matrix by one column after another, from the last. Each sort is stable."""
    count, width = rows.shape
    if width is ONE:
        return _argsort(graph, flat(graph, rows))

    def step(region: Emitter, number: Value, state: list[Value]) -> tuple[list[Value], list[Value]]:
        column = region.emit("take", rows, region.emit("subtract", region.scalar(-1), number), axis=1)
        return [region.emit("take", state[0], _argsort(region, region.emit("take", column, state[0])))], []

    return repeat(graph, width, [graph.emit("arange", start=count)], step)[0][0]


@converts("Unique")
def _unique(node: Node) -> tuple[Value, ...]:
    graph, emit, (x, axis) = node.graph, node.emit, _along_axis(node)
    length, moved = x.shape[axis], graph.moved(graph.cast(x, "uint8" if x.dtype == "bool" else x.dtype), axis, 0)
    rows = graph.respell(moved, [length, product(moved.shape[1:])])
    order, places = _row_order(graph, rows), emit("arange", start=length)
    previous = emit("take", order, emit("subtract", places, graph.scalar(1)))
    a, b = emit("take", rows, order, axis=0), emit("take", rows, previous, axis=0)
    differs = emit("logical_and", emit("not_equal", a, b), emit("logical_or", emit("equal", a, a), emit("equal", b, b)))
    is_first = emit("logical_or", emit("max", differs, axis=[1]), emit("equal", places, graph.scalar(0)))
    starts = true_places(graph, is_first)
    stops = graph.cut(graph.concat([starts, tensor_of([length], [1])], 0), 0, 1, starts.shape[0] + 1)
    firsts, counts = emit("take", order, starts), emit("subtract", stops, starts)
    groups = emit("subtract", emit("cumsum", graph.cast(is_first, dt.INDEX), axis=0), graph.scalar(1))
    inverse = emit("take", groups, _argsort(graph, order))
    if not node.attribute("sorted"):
        by_first = _argsort(graph, firsts)
        firsts, counts = emit("take", firsts, by_first), emit("take", counts, by_first)
        inverse = emit("take", _argsort(graph, by_first), inverse)
    return emit("take", x, firsts, axis=axis), firsts, inverse, counts


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Value:
    graph, emit, boxes, scores = node.graph, node.emit, node.input(), node.input(1)
    if len(boxes.shape) != 3 or len(scores.shape) != 3:
        raise ModelError(f"it needs boxes and scores of rank 3, not {list(boxes.shape)} and {list(scores.shape)}")
    boxes = graph.shaped(boxes, as_indices([*scores.shape[::2], 4]))
    if node.choice("center_point_box", (0, 1)):
        centres, halves = graph.cut(boxes, 2, 0, 2), emit("divide", graph.cut(boxes, 2, 2, 4), scalar(2, boxes.dtype))
        boxes = graph.concat([emit("subtract", centres, halves), emit("add", centres, halves)], 2)
    most, overlap, least = (given and graph.reshape(given, ()) for given in map(node.optional, (2, 3, 4)))
    room = scores.shape[2]
    if most is not None and is_scalar_constant(most):
        room = minimum(room, min(max(int(node.number(2)), 0), LARGEST_SIZE))
    limits = most or graph.scalar(0), overlap or scalar(0, boxes.dtype), least
    kept = emit("vision.suppress_overlaps", boxes, scores, *limits, room=room)
    places = true_places(graph, emit("greater_equal", kept, graph.scalar(0)))
    numbers = graph.respell(emit("take", flat(graph, kept), places), [1, *places.shape])
    return graph.moved(graph.concat([graph.cut(coordinates(graph, places, kept), 0, 0, 2), numbers], 0), 0, 1)
