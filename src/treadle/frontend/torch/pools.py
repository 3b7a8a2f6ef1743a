"""Converters of pooling. Each takes a batch of images, or one image."""

import re
from collections.abc import Sequence
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.frontend.torch.node import Node, converts
from treadle.ir.expr import ONE, Expr, ceildiv, product, static
from treadle.ir.graph import Value
from treadle.ops.windows import per_axis


def _batched(node: Node, x: Value) -> tuple[Value, int]:
    """The batch, and how many spatial axes it has."""
    rank = int(re.findall(r"\d", node.name)[0])
    return node.graph.respell(x, [ONE] * (rank + 2 - len(x.shape)) + list(x.shape)), rank


def _like(node: Node, result: Value, x: Value) -> Value:
    return node.graph.respell(result, result.shape[-len(x.shape) :])


def _window(node: Node, rank: int, sizes: Any, strides: Any, padding: Any, dilation: Any = 1) -> dict[str, Any]:
    given = {"pool_size": sizes, "strides": strides or sizes, "padding": padding, "dilation": dilation}
    window = {name: per_axis(node.constant(value, name), rank, name) for name, value in given.items()}
    return window | {"padding": window["padding"] * 2}


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    node: Node, x: Value, sizes: Any, strides: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Value, Value | None]:
    images, rank = _batched(node, x)
    window = _window(node, rank, sizes, strides, padding, dilation)
    maxima = node.emit(f"nn.max_pool{rank}d", images, ceil_mode=ceil_mode, **window)
    places = node.emit("nn.max_pool_indices", images, maxima, **window) if node.is_used(1) else None
    return _like(node, maxima, x), places and _like(node, places, x)


@converts("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    node: Node, x: Value, sizes: Any, strides: Any, padding: Any, ceil_mode: bool, count_pad: bool, divisor: Any = None
) -> Value:
    images, rank = _batched(node, x if x.dtype in dt.FLOATS else node.tensor(x, "float64"))
    window = _window(node, rank, sizes, strides, padding) | {"ceil_mode": ceil_mode}
    if divisor is None:
        return _like(node, node.emit(f"nn.avg_pool{rank}d", images, count_include_pad=count_pad, **window), x)
    sums = node.emit(f"nn.sum_pool{rank}d", node.operand(images), **window)
    return _like(node, node.compute("divide", sums, divisor), x)


def _even_window(image: Sequence[Expr], counts: Sequence[Expr]) -> list[int] | None:
    """The size of the windows of an adaptive pool, if they are known to be alike and side by side."""
    sizes = [static(simplify(size // count)) for size, count in zip(image, counts) if static(size % count) == 0]
    return [size for size in sizes if size] if len(sizes) == len(image) and all(sizes) else None


def _adaptive_taps(node: Node, size: Expr, count: Expr) -> tuple[Value, Value]:
    """[count, taps]: the pixels of each window, its last one repeated to fill the row, and which are not repeats."""
    compute, longest = node.compute, simplify(ceildiv(size, count) + 1)
    numbers = node.graph.respell(node.emit("arange", start=count), [count, ONE])
    first = compute("floor_divide", compute("multiply", numbers, size), count)
    last = compute("floor_divide", compute("add", compute("multiply", numbers, size), size - 1), count)
    pixels = compute("add", first, node.emit("arange", start=longest))
    return compute("minimum", pixels, last), compute("less_equal", pixels, last)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(node: Node, x: Value, output: list[Any]) -> Value:
    images, rank = _batched(node, x)
    counts = per_axis(node.sizes(output), rank, "output_size")
    if sizes := _even_window(images.shape[2:], counts):
        return _like(node, node.emit(f"nn.avg_pool{rank}d", images, **_window(node, rank, sizes, sizes, 0)), x)
    images = node.operand(images)
    for axis, count in enumerate(counts, 2):
        pixels, is_new = _adaptive_taps(node, images.shape[axis], count)
        is_new = node.graph.respell(is_new, [*is_new.shape, *[ONE] * len(images.shape[axis + 1 :])])
        terms = node.compute("where", is_new, node.emit("take", images, pixels, axis=axis), 0)
        taps = node.emit("sum", node.tensor(is_new, images.dtype), axis=[1])
        images = node.emit("divide", node.emit("sum", terms, axis=[axis + 1]), taps)
    return _like(node, images, x)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(node: Node, x: Value, output: list[Any]) -> tuple[Value, Value]:
    """One axis at a time from the last, so that of equal pixels the first is found. Of NaNs it is the last."""
    graph, (images, rank) = node.graph, _batched(node, x)
    numbers = graph.respell(node.emit("arange", start=product(images.shape[2:])), images.shape[2:])
    places = node.emit("broadcast_to", numbers, shape=images.shape)
    for axis, count in reversed(list(enumerate(per_axis(node.sizes(output), rank, "output_size"), 2))):
        pixels, _ = _adaptive_taps(node, images.shape[axis], count)
        windows, candidates = (node.emit("take", each, pixels, axis=axis) for each in (images, places))
        images, best = node.emit("max", windows, axis=[axis + 1]), node.emit("argmax", windows, axis + 1, True)
        places = graph.respell(node.emit("gather_elements", candidates, best, axis=axis + 1), images.shape)
        last_nan = node.emit("max", node.compute("where", node.emit("isnan", windows), candidates, -1), axis=[axis + 1])
        places = node.emit("where", node.emit("isnan", images), last_nan, places)
    return _like(node, images, x), _like(node, places, x)
