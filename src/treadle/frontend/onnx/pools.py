"""Converters of pooling, and of its inverse."""

from collections.abc import Callable
from typing import Any

from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.node import Node, converts
from treadle.frontend.onnx.reductions import for_squares
from treadle.frontend.onnx.windows import auto_pad, given_window, spatial_rank, window_attributes
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Value
from treadle.ops.broadcasting import same_shape


def _pool(node: Node, kind: str, x: Value, **attributes: Any) -> Value:
    sizes = node.attribute("kernel_shape")
    ceil_mode = bool(node.attribute("ceil_mode")) and node.attribute("auto_pad") == "NOTSET"
    op = f"nn.{kind}_pool{spatial_rank(x)}d"
    return node.emit(op, x, pool_size=sizes, ceil_mode=ceil_mode, **window_attributes(node, sizes), **attributes)


@converts("AveragePool")
def _average_pool(node: Node) -> Value:
    x, counts_padding = node.input(), bool(node.attribute("count_include_pad"))
    result = _pool(node, "avg", x, count_include_pad=counts_padding)
    window = given_window(node, node.attribute("kernel_shape"), spatial_rank(x))
    is_disputed = counts_padding and max(window.dilations) > 1 and auto_pad(node) == "NOTSET"
    # Without dilation PyTorch, whose operator this is, settles it: what hangs over the padding does not count.
    if is_disputed and not same_shape(result.shape[2:], window.output_shape(x.shape[2:])):
        raise UnsupportedError(
            "ONNX's test data and ONNX Runtime disagree on how to count a dilated window that ceil_mode lets "
            "hang over the padding; set count_include_pad=0, or give pads that cover the window"
        )
    return result


@converts("MaxPool")
def _max_pool(node: Node) -> tuple[Value, ...]:
    x, sizes, column_major = node.input(), node.attribute("kernel_shape"), node.choice("storage_order", (0, 1))
    maxima, image = _pool(node, "max", x), x.shape[2:]
    if not any(node.outputs[1:]):
        return (maxima,)
    places = node.emit("nn.max_pool_indices", x, maxima, pool_size=sizes, **window_attributes(node, sizes))
    if column_major:
        numbers = node.graph.respell(node.emit("arange", product(image)), image[::-1])
        places = node.emit("take", node.emit("flatten", node.emit("permute_dims", numbers)), places)
    area = node.graph.respell(node.emit("shape_to_tensor", [product(image)]), ())
    planes = node.graph.respell(node.emit("arange", product(x.shape[:2])), (*x.shape[:2], *[ONE] * len(image)))
    return maxima, node.emit("add", places, node.emit("multiply", planes, area))


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Value:
    x, places = node.graph.broadcastable([node.input(), node.input(1)])
    window = given_window(node, node.attribute("kernel_shape"), spatial_rank(x))
    image = [window.reach(a, size) - window.before[a] - window.after[a] for a, size in enumerate(x.shape[2:])]
    shape = [*x.shape[:2], *image] if node.optional(2) is None else node.sizes(2)
    if len(shape) != len(x.shape):
        raise ModelError(f"its output_shape must have {len(x.shape)} sizes, not {len(shape)}")
    zeros = node.emit("zeros", shape=[product(shape)], dtype=x.dtype)
    flat = node.emit("scatter_elements", zeros, node.emit("flatten", places), node.emit("flatten", x))
    return node.graph.respell(flat, shape)


def _norm(node: Node, add_up: Callable[[Value], Value]) -> Value:
    """The p-th root of a sum of p-th powers."""
    order, dtype = node.attribute("p"), node.input().dtype
    if order < 1:
        raise ModelError(f"p must be at least 1, not {order}")
    x = node.emit("abs", for_squares(node))
    if order <= 2:
        norm = add_up(x) if order == 1 else node.emit("sqrt", add_up(node.emit("square", x)))
    else:
        powers = node.emit("power", node.graph.cast(x, "float64"), scalar(order, "float64"))  # these soon overflow
        norm = node.emit("power", add_up(powers), scalar(1 / order, "float64"))
    return node.graph.cast(norm, dtype)


@converts("LpPool")
def _lp_pool(node: Node) -> Value:
    return _norm(node, lambda powers: _pool(node, "sum", powers))


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: Node) -> Value:
    axes = list(range(2, len(node.input().shape)))
    if node.op_type == "GlobalLpPool":
        return _norm(node, lambda powers: node.emit("sum", powers, axis=axes, keepdims=True))
    return node.emit("max" if node.op_type == "GlobalMaxPool" else "mean", node.input(), axis=axes, keepdims=True)
