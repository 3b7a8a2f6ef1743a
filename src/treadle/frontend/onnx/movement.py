"""Converters of operators that rearrange, cut, join and gather elements."""

from itertools import accumulate, pairwise
from typing import Any

from treadle.arith.analyzer import prove
from treadle.errors import ModelError
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, ZERO, Expr, as_index, ceildiv, maximum, minimum, product, static
from treadle.ir.graph import Value
from treadle.ops.axes import position, positions, with_item
from treadle.ops.reshaping import expanded_shape

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@converts("Reshape")
def _reshape(node: Node) -> Value:
    x, shape = node.input(), node.sizes(1)
    if not node.attribute("allowzero"):
        if any(size is ZERO for size in shape[len(x.shape) :]):
            raise ModelError(f"a 0 in {shape} copies a size that {list(x.shape)} does not have")
        shape = [x.shape[axis] if size is ZERO else size for axis, size in enumerate(shape)]
    return node.graph.reshape(x, shape)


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
    shape = node.graph.common_shape(node.input().shape, node.sizes(1))
    x = node.graph.conform(node.input(), shape)
    stretches = any(old is not new for old, new in zip((ONE,) * (len(shape) - len(x.shape)) + x.shape, shape))
    return node.emit("broadcast_to", x, shape=shape) if stretches else node.graph.respell(x, shape)


@converts("Tile")
def _tile(node: Node) -> Value:
    x, repeats = node.input(), node.sizes(1)
    if len(repeats) != len(x.shape):
        raise ModelError(f"it needs {len(x.shape)} repeats, not {len(repeats)}")
    return node.emit("tile", x, repeats=repeats)


@converts("Concat")
def _concat(node: Node) -> Value:
    parts, shape = node.inputs, list(node.input().shape)
    axis = position(node.attribute("axis"), len(shape))
    if any(len(part.shape) != len(shape) for part in parts):
        raise ModelError(f"it cannot join shapes {' and '.join(str(list(part.shape)) for part in parts)}")
    for part in parts:
        shape = [size if each == axis else node.graph.agree(size, part.shape[each]) for each, size in enumerate(shape)]
    parts = [node.graph.respell(part, with_item(shape, axis, part.shape[axis])) for part in parts]
    return parts[0] if len(parts) == 1 else node.emit("concat", parts, axis=axis)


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
    cuts = list(accumulate(lengths, initial=as_index(0)))
    node.graph.require(cuts[-1] == size, "parts that add up to {0} cannot be split from {1}", cuts[-1], size)
    return [
        node.emit("strided_slice", x, axes=[axis], begin=[start], end=[stop], assume_inbound=True)
        for start, stop in pairwise(cuts)
    ]


@converts("Slice")
def _slice(node: Node) -> Value:
    x, starts, ends = node.input(), node.sizes(1), node.sizes(2)
    axes = positions(node.axes(3, since=10) or range(len(starts)), len(x.shape))
    steps = [1] * len(starts) if node.optional(4) is None else node.numbers(4)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("its starts, ends, axes and steps differ in number")
    # Going backward from before the first element, ONNX starts at that element, where Python takes nothing.
    starts = [
        maximum(start, -maximum(x.shape[axis], 1)) if step < 0 and (static(start) is None or start < -1) else start
        for start, axis, step in zip(starts, axes, steps)
    ]
    return node.emit("strided_slice", x, axes=axes, begin=starts, end=ends, strides=steps)


@converts("Pad")
def _pad(node: Node) -> Value:
    x, pads, mode = node.input(), node.sizes(1), _PAD_MODES[node.choice("mode", _PAD_MODES)]
    axes = positions(node.axes(3, since=11), len(x.shape))
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it needs {2 * len(axes)} pads, not {len(pads)}")
    sides = list(zip(axes, pads, pads[len(axes) :]))

    def grown(x: Value) -> Value:
        widths: list[Expr] = [ZERO for _ in range(2 * len(x.shape))]
        for axis, before, after in sides:
            widths[2 * axis : 2 * axis + 2] = maximum(before, 0), maximum(after, 0)
        if all(width is ZERO for width in widths):
            return x
        return node.emit("nn.pad", x, pad_width=widths, pad_mode=mode, pad_value=node.number(2, 0))

    def cropped(x: Value) -> Value:
        for axis, before, after in sides:
            if not prove((before >= 0) & (after >= 0)):
                begin, end = maximum(-before, 0), x.shape[axis] + minimum(after, 0)
                x = node.emit("strided_slice", x, axes=[axis], begin=[begin], end=[end], assume_inbound=True)
        return x

    # A negative pad crops. It may eat into a constant border, but other borders are copied from what it leaves.
    return cropped(grown(x)) if mode == "constant" else grown(cropped(x))


@converts("Trilu")
def _trilu(node: Node) -> Value:
    k = ZERO if node.optional(1) is None else node.size(1)
    return node.emit("triu" if node.attribute("upper") else "tril", node.input(), k=k)


def _image_shape(node: Node) -> tuple[Expr, ...]:
    if len(node.input().shape) != 4 or node.attribute("blocksize") < 1:
        raise ModelError("it needs a tensor of rank 4 and a positive blocksize")
    return node.input().shape


def _regroup(node: Node, split: list[Any], order: list[int], merged: list[Any]) -> Value:
    blocks = node.emit("permute_dims", node.graph.reshape(node.input(), split), axes=order)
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
