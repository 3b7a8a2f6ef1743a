"""Converters of operators that fold, scan or sort along axes."""

import math
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import prove
from treadle.frontend.builder.composites import require_extremes, top_k
from treadle.frontend.builder.movement import flat
from treadle.frontend.torch.arithmetic import power
from treadle.frontend.torch.node import Node, axes_of, converts
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Value
from treadle.ops.axes import with_item, without_item

_FOLDS = {"sum": "sum", "mean": "mean", "prod": "prod", "amax": "max", "amin": "min", "max": "max", "min": "min"}


def folded(node: Node, op: str, x: Value, dim: Any, keepdim: bool) -> Value:
    axes = axes_of(x, dim)
    if op in ("max", "min"):
        require_extremes(node.graph, x, axes)
    return node.emit(op, x, axis=axes, keepdims=keepdim) if axes else x


@converts("sum sum.dim_IntList mean mean.dim prod prod.dim_int amax amin max min")
def _fold(node: Node, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    op, x = _FOLDS[node.name], node.tensor(x)
    if x.dtype == "bool":
        return _truth(node, "max" if op in ("sum", "max") else "min", x, axes_of(x, dim), keepdim)
    return folded(node, op, x, dim, keepdim)


def _truth(node: Node, op: str, x: Value, axes: list[int], keepdim: bool) -> Value:
    truths = node.tensor(x, "bool")
    return node.emit(op, truths, axis=axes, keepdims=keepdim) if axes else truths


@converts("any any.dim any.dims all all.dim all.dims")
def _any(node: Node, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _truth(node, "max" if node.name == "any" else "min", x, [] if dim == [] else axes_of(x, dim), keepdim)


def _place_of(node: Node, op: str, x: Value, dim: int, keepdim: bool) -> Value:
    x, axis = node.along(node.tensor(x, "uint8") if x.dtype == "bool" else x, dim)
    require_extremes(node.graph, x, [axis])
    return node.emit(op, x, axis=axis, keepdims=keepdim)


@converts("argmax argmin")
def _arg_extreme(node: Node, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _place_of(node, node.name, flat(node.graph, x) if dim is None else x, dim or 0, keepdim)


@converts("max.dim min.dim")
def _extreme_and_place(node: Node, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value | None]:
    places = _place_of(node, f"arg{node.name}", x, dim, keepdim) if node.is_used(1) else None
    return folded(node, node.name, x, dim, keepdim), places


def moments(node: Node, x: Value, dim: Any, keepdim: bool, correction: Any = 0) -> tuple[Value, Value]:
    """The variance and the mean."""
    mean = folded(node, "mean", x, dim, True)
    squares = folded(node, "sum", node.emit("square", node.emit("subtract", x, mean)), dim, keepdim)
    count = node.tensor(product(x.shape[axis] for axis in axes_of(x, dim)), x.dtype)
    freedom = node.compute("maximum", node.emit("subtract", count, node.tensor(correction, x.dtype)), 0)
    return node.emit("divide", squares, freedom), node.graph.respell(mean, squares.shape)


@converts("var.correction var_mean.correction")
def _variance(node: Node, x: Value, dim: Any, correction: Any, keepdim: bool) -> Any:
    both = moments(node, node.operand(x), dim, keepdim, 1 if correction is None else correction)
    return both if node.name == "var_mean" else both[0]


def _norm(node: Node, x: Value, order: float, dim: Any, keepdim: bool) -> Value:
    if order == 0:
        return folded(node, "sum", node.tensor(node.compute("not_equal", x, 0), x.dtype), dim, keepdim)
    if math.isinf(order):
        return folded(node, "max" if order > 0 else "min", node.emit("abs", x), dim, keepdim)
    terms = power(node, x if order == 2 else node.emit("abs", x), order)
    return power(node, folded(node, "sum", terms, dim, keepdim), 1 / order)


@converts("linalg_vector_norm")
def _vector_norm(node: Node, x: Value, order: Any, dim: Any, keepdim: bool) -> Value:
    return _norm(node, node.operand(x), node.constant(order, "order"), dim, keepdim)


@converts("_cdist_forward")
def _distances(node: Node, a: Value, b: Value, order: float, _compute_mode: Any = None) -> Value:
    a, b = (node.emit("expand_dims", node.operand(x), axis=axis) for x, axis in ((a, -2), (b, -3)))
    return _norm(node, node.emit("subtract", a, b), order, -1, False)


@converts("_pdist_forward")
def _pair_distances(node: Node, x: Value, order: float) -> Value:
    rows, graph = x.shape[0], node.graph
    above = node.emit("triu", node.emit("ones", shape=(rows, rows), dtype="bool"), k=ONE)
    pairs = node.emit("true_places", flat(graph, above), count=rows * (rows - 1) // 2)
    return node.emit("take", flat(graph, _distances(node, x, x, order)), pairs)


@converts("cumsum cumprod logcumsumexp")
def _scan(node: Node, x: Value, dim: int) -> Value:
    x, axis = node.along(node.tensor(node.tensor(x), dt.INDEX if node.dtype == "bool" else node.dtype), dim)
    return node.emit(node.name, x, axis=axis)


@converts("topk")
def _top_k(node: Node, x: Value, k: Any, dim: int, largest: bool, _sorted: bool) -> tuple[Value, ...]:
    x, axis = node.along(node.operand(x), dim)
    return top_k(node.graph, x, node.size(k), axis, largest)


@converts("sort sort.stable")
def _sort(node: Node, x: Value, dim: int, descending: bool, stable: bool | None = None) -> tuple[Value, ...]:
    x, axis = node.along(x, dim)
    return _top_k(node, x, x.shape[axis], axis, descending, True)


def _ranked(node: Node, x: Value, axis: int, rank: Value, keepdim: bool) -> list[Value]:
    """The element of each row that comes at `rank` once it is sorted, and its place."""
    ranks = node.emit("broadcast_to", rank, shape=with_item(x.shape, axis, ONE))
    found = [node.emit("gather_elements", each, ranks, axis=axis) for each in _sort(node, x, axis, False)]
    return found if keepdim else [node.graph.respell(each, without_item(x.shape, axis)) for each in found]


@converts("kthvalue")
def _kth_value(node: Node, x: Value, k: Any, dim: int, keepdim: bool) -> list[Value]:
    return _ranked(node, *node.along(x, dim), node.tensor(k - 1, dt.INDEX), keepdim)


@converts("median median.dim")
def _median(node: Node, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle elements; or the first NaN, which sorting puts after all the numbers."""
    x, axis = node.along(flat(node.graph, x) if dim is None else x, dim or 0)
    length, compute = x.shape[axis], node.compute
    numbers = node.emit("sum", node.tensor(node.emit("equal", x, x), dt.INDEX), axis=[axis], keepdims=True)
    rank = compute("where", compute("less", numbers, length), numbers, (length - 1) // 2)
    if dim is None and x.dtype in dt.FLOATS and not prove(length > 0):  # the median of nothing is NaN
        x = node.emit("nn.pad", x, pad_width=(0, 1), pad_value=math.nan)
    found = _ranked(node, x, axis, rank, keepdim)
    return found[0] if dim is None else found
