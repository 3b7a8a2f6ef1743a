"""Converters of convolution, pooling and resizing. A signal with one spatial axis is an image of height 1."""

from collections.abc import Sequence
from typing import Any

from treadle.arith.analyzer import equal, prove
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, Expr, ceildiv, maximum
from treadle.ir.graph import Value
from treadle.ops.axes import positions
from treadle.ops.resizing import COORDINATE_MODES, as_ratio

_RESIZE_METHODS = {"nearest": "nearest_neighbor", "linear": "linear", "cubic": "cubic"}


def _spatial_rank(node: Node) -> int:
    rank = len(node.input().shape) - 2
    if rank not in (1, 2):
        raise UnsupportedError(
            f"its input has shape {list(node.input().shape)}; only 1 or 2 spatial axes are supported"
        )
    return rank


def _as_image(node: Node, x: Value) -> Value:
    return x if _spatial_rank(node) == 2 else node.graph.respell(x, (*x.shape[:2], ONE, *x.shape[2:]))


def _from_image(node: Node, x: Value) -> Value:
    return x if _spatial_rank(node) == 2 else node.graph.respell(x, (*x.shape[:2], x.shape[3]))


def _window(node: Node, sizes: Sequence[Any]) -> dict[str, Any]:
    """The strides, dilation and padding of a window of `sizes`, as attributes of an operator on images."""
    rank = _spatial_rank(node)
    strides, dilations = node.attribute("strides") or [1] * rank, node.attribute("dilations") or [1] * rank
    pads = node.attribute("pads") or [0] * 2 * rank
    if not len(sizes) == len(strides) == len(dilations) == len(pads) / 2 == rank or min(strides) < 1:
        raise ModelError(f"its kernel, strides, dilations and pads do not describe a window of {rank} axes")
    before, after = pads[:rank], pads[rank:]
    mode = node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if mode != "NOTSET" and any(pads):
        raise ModelError(f"it has both pads and auto_pad={mode}")
    if mode.startswith("SAME"):
        geometry = zip(node.input().shape[2:], sizes, strides, dilations)
        totals = [maximum((ceildiv(n, s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in geometry]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
    ones, zeros = [1] * (2 - rank), [0] * (2 - rank)
    return {"strides": ones + strides, "dilation": ones + dilations, "padding": zeros + before + zeros + after}


@converts("Conv")
def _conv(node: Node) -> Value:
    x, weight, bias, groups = node.input(), node.input(1), node.optional(2), node.attribute("group")
    window, sizes = _window(node, weight.shape[2:]), node.attribute("kernel_shape") or weight.shape[2:]
    if len(sizes) != len(weight.shape) - 2 or not all(map(equal, sizes, weight.shape[2:])):
        raise ModelError(f"kernel_shape is {list(sizes)}, but the weights have shape {list(weight.shape)}")
    if x.shape[1].vars:
        x = node.graph.respell(x, (x.shape[0], node.graph.agree(x.shape[1], weight.shape[1] * groups), *x.shape[2:]))
    result = node.emit("nn.conv2d", _as_image(node, x), _as_image(node, weight), groups=groups, **window)
    if bias is not None:
        result = node.emit("add", result, node.graph.reshape(bias, (1, weight.shape[0], 1, 1)))
    return _from_image(node, result)


@converts("MaxPool", "AveragePool")
def _pool(node: Node) -> Value:
    sizes = node.attribute("kernel_shape")
    attributes = _window(node, sizes)
    attributes["pool_size"] = [1] * (2 - len(sizes)) + sizes
    attributes["ceil_mode"] = bool(node.attribute("ceil_mode")) and node.attribute("auto_pad") == "NOTSET"
    if node.op_type == "AveragePool":
        attributes["count_include_pad"] = bool(node.attribute("count_include_pad"))
    node.ignore("storage_order")  # this is about the indices, an output that is not supported
    op = "nn.max_pool2d" if node.op_type == "MaxPool" else "nn.avg_pool2d"
    return _from_image(node, node.emit(op, _as_image(node, node.input()), **attributes))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Value:
    axes = list(range(2, len(node.input().shape)))
    return node.emit("max" if node.op_type == "GlobalMaxPool" else "mean", node.input(), axis=axes, keepdims=True)


def _resized_shape(node: Node) -> tuple[list[Expr], list[float | None]]:
    """The shape of the result, and the scale of each axis where that is what the node gives."""
    shape = list(node.input().shape)
    axes, scales = positions(node.attribute("axes"), len(shape)), [None] * len(shape)
    by_scale, by_size = (x is not None and x.type.static_shape != (0,) for x in (node.optional(2), node.optional(3)))
    given: list[Any] = node.numbers(2) if by_scale else node.sizes(3)
    if (by_scale and by_size) or len(given) != len(axes) or (by_scale and not all(0 < s < 2**31 for s in given)):
        raise ModelError(f"it needs either {len(axes)} positive scales or {len(axes)} sizes")
    for axis, value in zip(axes, given):
        if by_scale:
            up, down = as_ratio(value).as_integer_ratio()
            scales[axis], value = value, shape[axis] * up // down
        shape[axis] = value
    return shape, [*scales]


@converts("Resize")
def _resize(node: Node) -> Value:
    x, (shape, scales), rank = node.input(), _resized_shape(node), _spatial_rank(node)
    node.choice("antialias", (0,))
    node.choice("keep_aspect_ratio_policy", ("stretch",))
    node.ignore("extrapolation_value")  # like the input `roi`, this is about tf_crop_and_resize
    if any(scale not in (None, 1) for scale in scales[:2]) or any(prove(a != b) for a, b in zip(shape, x.shape[:2])):
        raise UnsupportedError("only the axes after batch and channels can be resized")
    for new, old in zip(shape, x.shape[:2]):
        node.graph.agree(new, old)
    mode = node.choice("coordinate_transformation_mode", COORDINATE_MODES)
    result = node.emit(
        "image.resize2d",
        _as_image(node, x),
        size=[1] * (2 - rank) + shape[2:],
        scales=[None] * (2 - rank) + scales[2:] if any(scales) else None,
        method=_RESIZE_METHODS[node.choice("mode", _RESIZE_METHODS)],
        coordinate_transformation_mode=mode,
        rounding_method=node.choice("nearest_mode", ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
        cubic_alpha=node.attribute("cubic_coeff_a"),
        cubic_exclude=bool(node.attribute("exclude_outside")),
    )
    return _from_image(node, result)
