"""Converters of operators that rearrange, cut, join and gather elements."""

from collections.abc import Sequence
from typing import Any

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.composites import progression
from treadle.frontend.builder.data import is_from_data
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.movement import cropped, split, stretched
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import (
    ONE,
    ZERO,
    Const,
    Expr,
    as_indices,
    ceildiv,
    maximum,
    minimum,
    product,
    select,
    static,
)
from treadle.ir.graph import Constant, Value
from treadle.ops.axes import position, positions, with_item
from treadle.ops.reshaping import expanded_shape

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_SLICE_BOUNDS = ((1, "starts"), (2, "ends"))


@converts("Reshape")
def _reshape(node: Node) -> Value:
    x, shape = node.input(), node.integers(1)
    if not node.attribute("allowzero"):
        if any(size is ZERO for size in shape[len(x.shape) :]):
            raise ModelError(f"a 0 in {shape} copies a size that {list(x.shape)} does not have")
        copied = [
            select(new == 0, old, new) if new is ZERO or is_from_data(new) else new for new, old in zip(shape, x.shape)
        ]
        shape = [*copied, *shape[len(copied) :]]
    if not any(static(size) == -1 for size in shape):
        given = product(select(size == -1, 1, size) if is_from_data(size) else size for size in shape)
        shape = [select(size == -1, x.type.size // given, size) if is_from_data(size) else size for size in shape]
    return node.graph.reshape(x, list(map(node.graph.size, shape)))


@converts("Flatten")
def _flatten(node: Node) -> Value:
    x, axis = node.input(), node.attribute("axis")
    cut = axis if axis == len(x.shape) else position(axis, len(x.shape))
    return node.graph.respell(x, [product(x.shape[:cut]), product(x.shape[cut:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Value:
    x, axes = node.input(), node.axes(1, since=13)
    dropped = positions(axes, len(x.shape)) if axes else [axis for axis, size in enumerate(x.shape) if size is ONE]
    for axis, size in enumerate(x.shape):
        if axis in dropped:
            node.graph.require(size == 1, f"axis {axis} has size {{0}}, so it cannot be squeezed", size)
        elif not axes:
            node.graph.require(size != 1, f"the rank would change when axis {axis} has size 1; fix it with shapes")
    return node.graph.respell(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    if (axes := node.axes(1, since=13)) is None:
        raise ModelError("its axes are missing")
    return node.graph.respell(node.input(), expanded_shape(node.input().shape, axes))


@converts("Transpose")
def _transpose(node: Node) -> Value:
    x = node.input()
    return node.emit("permute_dims", x, axes=node.attribute("perm") or list(range(len(x.shape)))[::-1])


@converts("Expand")
def _expand(node: Node) -> Value:
    return stretched(node.graph, node.input(), node.graph.common_shape(node.input().shape, node.sizes(1)))


@converts("Tile")
def _tile(node: Node) -> Value:
    x, repeats = node.input(), node.sizes(1)
    if len(repeats) != len(x.shape):
        raise ModelError(f"it needs {len(x.shape)} repeats, not {len(repeats)}")
    return node.emit("tile", x, repeats=repeats)


@converts("Concat")
def _concat(node: Node) -> Value:
    return node.graph.concat(node.inputs, position(node.attribute("axis"), len(node.input().shape)))


@converts("Split")
def _split(node: Node) -> list[Value]:
    x, count = node.input(), len(node.outputs)
    axis = position(node.attribute("axis"), len(x.shape))
    size, lengths = x.shape[axis], node.attribute("split") if node.optional(1) is None else node.sizes(1)
    if not lengths:
        length = ceildiv(size, count) if node.opset >= 18 else size // count
        lengths = [length] * (count - 1) + [size - length * (count - 1) if node.opset >= 18 else length]
    if len(lengths) != count or node.attribute("num_outputs", count) != count:
        raise ModelError(f"it has {count} outputs, but is told to make another number of parts")
    return split(node.graph, x, axis, lengths)


@converts("Slice")
def _slice(node: Node) -> Value:
    x, given = node.input(), node.opset >= 10
    starts, ends = (node.integers(i) if given else as_indices(node.attribute(key)) for i, key in _SLICE_BOUNDS)
    axes = positions(node.axes(3, since=10) or range(len(starts)), len(x.shape))
    steps = node.integers(4) if node.has_input(4) else [ONE] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("its starts, ends, axes and steps differ in number")
    fixed = []
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if is_from_data(start) or is_from_data(end) or not isinstance(step, Const):
            x = _slice_by_data(node.graph, x, axis, start, end, step)
            continue
        # Going backward from before the first element, ONNX starts at that element, where Python takes nothing.
        if step.value < 0 and (static(start) is None or start < -1):
            start = maximum(start, -maximum(x.shape[axis], 1))
        fixed.append((axis, start, end, step.value))
    if not fixed:
        return x
    along, begin, stop, strides = zip(*fixed)
    return node.emit("strided_slice", x, axes=along, begin=begin, end=stop, strides=strides)


def _slice_by_data(graph: Emitter, x: Value, axis: int, start: Expr, end: Expr, step: Expr) -> Value:
    size, backward = x.shape[axis], (step < 0).astype(dt.INDEX)
    graph.require(step != 0, "a step cannot be 0")

    def clamped(bound: Expr, least: Expr) -> Expr:
        return minimum(maximum(select(bound < 0, bound + size, bound), least), size - backward)

    first, stop = clamped(start, ZERO), clamped(end, -backward)
    stride = minimum(maximum(step, -size - 1), size + 1) if step.vars else step
    count = graph.size(maximum(-((first - stop) // stride), 0))
    if step is ONE:
        first = graph.size(first)
        return graph.cut(x, axis, first, first + count)
    return graph.emit("take", x, progression(graph, graph.scalar(first), graph.scalar(stride), count), axis=axis)


@converts("Pad")
def _pad(node: Node) -> Value:
    graph, x, mode = node.graph, node.input(), _PAD_MODES[node.choice("mode", _PAD_MODES)]
    pads = node.integers(1) if node.opset >= 11 else as_indices(node.attribute("pads"))
    axes = positions(node.axes(3, since=11), len(x.shape))
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it needs {2 * len(axes)} pads, not {len(pads)}")
    node.ignore("value")  # for when nothing is filled in
    sides = list(zip(axes, pads, pads[len(axes) :]))
    if not any(map(is_from_data, pads)):
        return _padded(node, x, sides, mode)
    for axis, before, after in sides:  # each gets one new size, since a product of many sums is a long expression
        shape = with_item(x.shape, axis, graph.size(x.shape[axis] + before + after))
        x = graph.shaped(_padded(node, x, [(axis, before, after)], mode), shape)
    return x


def _padded(node: Node, x: Value, sides: Sequence[tuple[int, Expr, Expr]], mode: str) -> Value:
    graph = node.graph

    def grown(x: Value) -> Value:
        widths: list[Expr] = [ZERO for _ in range(2 * len(x.shape))]
        for axis, before, after in sides:
            widths[2 * axis : 2 * axis + 2] = (graph.size(maximum(width, 0)) for width in (before, after))
        if all(width is ZERO for width in widths):
            return x
        if mode != "constant":
            for size, before, after in zip(x.shape, widths[::2], widths[1::2]):
                graph.require((size > 0) | (before + after == 0), "an empty axis has no border to copy")
            return node.emit("nn.pad", x, pad_width=widths, pad_mode=mode)
        if (fill := node.optional(2)) is None or isinstance(fill, Constant) or fill.type.size is ZERO:
            given = node.numbers(2) if fill else []
            return node.emit("nn.pad", x, pad_width=widths, pad_value=given[0] if given else node.attribute("value", 0))
        inside = node.emit("nn.pad", node.emit("ones", shape=x.shape, dtype="bool"), pad_width=widths, pad_value=0)
        return node.emit(
            "where", inside, node.emit("nn.pad", x, pad_width=widths, pad_value=0), graph.reshape(fill, ())
        )

    # A negative pad crops. It may eat into a constant border, but other borders are copied from what it leaves.
    return cropped(graph, grown(x), sides) if mode == "constant" else grown(cropped(graph, x, sides))


@converts("Trilu")
def _trilu(node: Node) -> Value:
    x, k, upper = node.input(), node.integer(1) if node.has_input(1) else ZERO, node.attribute("upper")
    if is_from_data(k) and len(x.shape) >= 2:
        rows, columns = x.shape[-2:]
        k = node.graph.size(minimum(maximum(k, -rows), columns) + rows) - rows
    return node.emit("triu" if upper else "tril", x, k=k)


def _image_shape(node: Node) -> tuple[Expr, ...]:
    if len(node.input().shape) != 4 or node.attribute("blocksize") < 1:
        raise ModelError("it needs a tensor of rank 4 and a positive blocksize")
    return node.input().shape


def _regroup(node: Node, blocked: list[Any], order: list[int], merged: list[Any]) -> Value:
    blocks = node.emit("permute_dims", node.graph.reshape(node.input(), blocked), axes=order)
    return node.graph.respell(blocks, merged)


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Value:
    (n, c, h, w), b = _image_shape(node), node.attribute("blocksize")
    depth = c // (b * b)
    if node.choice("mode", ("DCR", "CRD")) == "DCR":
        return _regroup(node, [n, b, b, depth, h, w], [0, 3, 4, 1, 5, 2], [n, depth, h * b, w * b])
    return _regroup(node, [n, depth, b, b, h, w], [0, 1, 4, 2, 5, 3], [n, depth, h * b, w * b])


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    (n, c, h, w), b = _image_shape(node), node.attribute("blocksize")
    order = [0, 3, 5, 1, 2, 4] if node.choice("mode", ("DCR", "CRD")) == "DCR" else [0, 1, 3, 5, 2, 4]
    return _regroup(node, [n, c, h // b, b, w // b, b], order, [n, c * b * b, h // b, w // b])


@converts("Gather", "GatherElements")
def _gather(node: Node) -> Value:
    axis = position(node.attribute("axis"), len(node.input().shape))
    return node.emit("take" if node.op_type == "Gather" else "gather_elements", *node.inputs, axis=axis)


@converts("GatherND")
def _gather_nd(node: Node) -> Value:
    (data, indices), batch_dims = node.inputs, node.attribute("batch_dims", 0)
    batch = list(map(node.graph.agree, data.shape[:batch_dims], indices.shape))
    data, indices = (node.graph.respell(x, [*batch, *x.shape[len(batch) :]]) for x in (data, indices))
    return node.emit("gather_nd", data, indices, batch_dims=batch_dims)
