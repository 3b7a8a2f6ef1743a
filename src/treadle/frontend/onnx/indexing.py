"""Converters of operators that find, mark or write at indices."""

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.composites import top_k
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.node import Node, converts
from treadle.frontend.onnx.reductions import as_rows
from treadle.ir.expr import ZERO, as_index, static
from treadle.ir.graph import Value
from treadle.ops.axes import position, with_item

_REDUCTIONS = {"none": 1, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}
"""Those of a scatter, each with the first opset that has it."""


def _reduction(node: Node) -> str:
    reduction = node.choice("reduction", [name for name, since in _REDUCTIONS.items() if node.opset >= since])
    return "update" if reduction == "none" else reduction


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Value:
    data, indices, updates = node.inputs
    updates = node.graph.shaped(updates, indices.shape)
    return node.emit("scatter_elements", data, indices, updates, node.attribute("axis"), _reduction(node))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Value:
    data, indices, updates = node.inputs
    if not indices.shape or (depth := static(indices.shape[-1])) is None:
        raise ModelError(f"its indices need a last axis of a fixed size, but have shape {list(indices.shape)}")
    updates = node.graph.shaped(updates, (*indices.shape[:-1], *data.shape[depth:]))
    return node.emit("scatter_nd", data, indices, updates, _reduction(node))


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Value:
    cache, updates, starts = node.input(0), node.input(1), node.optional(2)
    axis = position(node.attribute("axis"), min(len(cache.shape), len(updates.shape)))
    count, room = updates.shape[axis], cache.shape[axis]
    node.graph.require(count <= room, "{0} positions do not fit in a cache of {1}", count, room)
    starts = (
        node.emit("zeros", cache.shape[:1], dt.INDEX) if starts is None else node.graph.shaped(starts, cache.shape[:1])
    )
    updates = node.graph.shaped(updates, with_item(cache.shape, axis, count))
    circular = node.choice("mode", ("linear", "circular")) == "circular"
    return node.emit("scatter_rows", cache, updates, starts, axis, circular)


@converts("TopK")
def _top_k(node: Node) -> tuple[Value, ...]:
    node.ignore("sorted")  # where any order will do, sorted is one
    x, k = node.input(), as_index(node.attribute("k")) if node.opset < 10 else node.size(1)
    return top_k(node.graph, x, k, position(node.attribute("axis"), len(x.shape)), bool(node.attribute("largest", 1)))


@converts("Hardmax")
def _hardmax(node: Node) -> Value:
    x, axis = as_rows(node)
    if x.type.size is ZERO:
        return node.input()
    marks = node.emit("one_hot", node.emit("argmax", x, axis=axis), 1, 0, depth=x.shape[axis], axis=axis)
    return node.graph.respell(node.graph.cast(marks, x.dtype), node.input().shape)


@converts("OneHot")
def _one_hot(node: Node) -> Value:
    emit, indices, values = node.emit, node.graph.cast(node.input(), dt.INDEX), node.graph.reshape(node.input(2), [2])
    depth = node.graph.size_from(node.graph.cast(node.input(1), dt.INDEX))
    if node.opset >= 11:
        from_the_end = emit("add", indices, node.graph.scalar(depth))
        indices = emit("where", emit("less", indices, scalar(0, dt.INDEX)), from_the_end, indices)
    off, on = (emit("take", values, scalar(place, dt.INDEX)) for place in (0, 1))
    return emit("where", emit("one_hot", indices, True, False, depth=depth, axis=node.attribute("axis")), on, off)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Value:
    x, time, batch = node.input(), node.choice("time_axis", (0, 1)), node.choice("batch_axis", (1, 0))
    lengths = node.graph.shaped(node.input(1), x.shape[batch : batch + 1])
    return node.emit("reverse_sequence", x, lengths, seq_axis=time, batch_axis=batch)
