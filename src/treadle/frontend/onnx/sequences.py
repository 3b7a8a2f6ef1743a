"""Converters of the operators on sequences and optionals, which are all resolved at import."""

from treadle.arith.analyzer import simplify
from treadle.errors import ModelError
from treadle.frontend.builder.containers import Listed, Nothing, Stacked
from treadle.frontend.builder.movement import rows_of, split
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, Expr, as_index, select, static
from treadle.ir.graph import Value
from treadle.ops.axes import position, without_item

_LONGEST_LIST = 4096


@converts("Identity")
def _identity(node: Node) -> Value:
    return node.anything()


@converts("Optional")
def _optional(node: Node) -> Value:
    node.ignore("type")
    return node.anything() if node.has_input(0) else Nothing()


@converts("OptionalHasElement")
def _optional_has_element(node: Node) -> Value:
    return node.graph.scalar(node.has_input(0) and not isinstance(node.anything(), Nothing))


@converts("OptionalGetElement")
def _optional_get_element(node: Node) -> Value:
    if isinstance(node.anything(), Nothing):
        raise ModelError("its optional is empty")
    return node.anything()


def _sequence(node: Node) -> Listed | Stacked:
    if not isinstance(sequence := node.anything(), Listed | Stacked):
        raise ModelError("its first input must be a sequence")
    return sequence


def _length(sequence: Listed | Stacked) -> Expr:
    return as_index(len(sequence.items)) if isinstance(sequence, Listed) else sequence.rows.shape[0]


def _place(node: Node, given: int, default: Expr, last: Expr) -> Expr:
    """A position counted from the front, which may be up to `last`."""
    place, length = node.integer(given) if node.has_input(given) else default, _length(_sequence(node))
    node.graph.require((-length <= place) & (place <= last), "a sequence of {0} has no position {1}", length, place)
    return node.graph.size(simplify(select(place < 0, place + length, place)))


@converts("SequenceEmpty")
def _sequence_empty(node: Node) -> Value:
    return Listed((), dtype_of(node.attribute("dtype", 1), "its result"))


@converts("SequenceConstruct")
def _sequence_construct(node: Node) -> Value:
    return Listed(node.inputs, node.input().dtype)


@converts("SequenceLength")
def _sequence_length(node: Node) -> Value:
    return node.graph.scalar(_length(_sequence(node)))


@converts("SequenceAt")
def _sequence_at(node: Node) -> Value:
    sequence = _sequence(node)
    if isinstance(sequence, Listed) and static(node.integer(1)) is not None:
        return sequence.items[_place(node, 1, ONE, _length(sequence) - 1)]  # type: ignore[call-overload]
    return node.emit("take", rows_of(node.graph, sequence), node.graph.reshape(node.input(1), ()), axis=0)


def _spliced(node: Node, place: Expr, removed: int, added: list[Value]) -> Value:
    graph, sequence = node.graph, _sequence(node)
    if isinstance(sequence, Listed) and (at := static(place) if sequence.items else 0) is not None:
        return Listed([*sequence.items[:at], *added, *sequence.items[at + removed :]], sequence.dtype)
    rows = rows_of(graph, sequence)
    before, after = graph.cut(rows, 0, 0, place), graph.cut(rows, 0, place + removed, rows.shape[0])
    return Stacked(graph.concat([before, *(graph.respell(x, (1, *x.shape)) for x in added), after], 0))


@converts("SequenceInsert")
def _sequence_insert(node: Node) -> Value:
    length = _length(_sequence(node))
    return _spliced(node, _place(node, 2, length, length), 0, [node.input(1)])


@converts("SequenceErase")
def _sequence_erase(node: Node) -> Value:
    last = _length(_sequence(node)) - 1
    return _spliced(node, _place(node, 1, last, last), 1, [])


@converts("SplitToSequence")
def _split_to_sequence(node: Node) -> Value:
    graph, x = node.graph, node.input()
    axis, keeps_axis = position(node.attribute("axis"), len(x.shape)), node.attribute("keepdims") or node.has_input(1)
    size, lengths = x.shape[axis], node.sizes(1) if node.has_input(1) else [ONE]
    if not node.has_input(1) or not node.input(1).shape:
        total, length = static(size), static(lengths[0])
        graph.require(lengths[0] > 0, "it cannot make parts of length {0}", lengths[0])
        if total is None or length is None or total > _LONGEST_LIST * length:
            return _equal_parts(node, axis, lengths[0], bool(keeps_axis))
        lengths = [as_index(min(length, total - start)) for start in range(0, total, length)]
    parts, squeezed = split(graph, x, axis, lengths), without_item(x.shape, axis)
    return Listed(parts if keeps_axis else [graph.respell(part, squeezed) for part in parts], x.dtype)


def _equal_parts(node: Node, axis: int, length: Expr, keeps_axis: bool) -> Value:
    graph, x = node.graph, node.input()
    size = x.shape[axis]
    graph.require(size % length == 0, "a symbolic size, {0}, must split evenly into parts of {1}", size, length)
    parts = graph.respell(x, [*x.shape[:axis], size // length, *[length] * keeps_axis, *x.shape[axis + 1 :]])
    return Stacked(graph.moved(parts, axis, 0))


@converts("ConcatFromSequence")
def _concat_from_sequence(node: Node) -> Value:
    graph, sequence, axis, new_axis = node.graph, _sequence(node), node.attribute("axis"), node.attribute("new_axis")
    if isinstance(sequence, Listed) and sequence.items and not new_axis:
        return graph.concat(sequence.items, position(axis, len(sequence.items[0].shape)))
    rows = rows_of(graph, sequence)
    axis = position(axis, len(rows.shape) - (not new_axis))
    x = graph.moved(rows, 0, axis)
    if new_axis:
        return x
    return graph.respell(x, [*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]])
