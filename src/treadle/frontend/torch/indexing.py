"""Converters of operators that read or write at indices which are data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import dtype as dt
from treadle.errors import UnsupportedError
from treadle.frontend.builder.composites import coordinates, true_places
from treadle.frontend.builder.movement import flat, stretched
from treadle.frontend.torch.arithmetic import common_type
from treadle.frontend.torch.creation import filled
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.patches import Patch, patched, stacked
from treadle.frontend.torch.scalars import Scalar, require_all
from treadle.frontend.torch.symbols import formula_of
from treadle.ir.expr import ONE, ZERO, Expr
from treadle.ir.graph import Value
from treadle.ops.axes import inverse

_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _from_the_front(node: Node, indices: Value) -> Value:
    """For an operator to which a negative index is out of range, as any is that has no sign to count from the end."""
    return node.tensor(indices, "uint64")


@converts("embedding")
def _embedding(node: Node, weight: Value, indices: Value, *_for_training: Any) -> Value:
    return node.emit("take", weight, _from_the_front(node, indices), axis=0)


@converts("index_select")
def _index_select(node: Node, x: Value, dim: int, indices: Value) -> Value:
    x, axis = node.along(x, dim)
    return node.emit("take", x, flat(node.graph, _from_the_front(node, indices)), axis=axis)


@converts("gather")
def _gather(node: Node, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Value:
    if indices.type.size is ZERO:
        return filled(node, indices.shape, 0)
    x, axis = node.along(x, dim)
    return node.emit("gather_elements", x, _from_the_front(node, node.along(indices, dim)[0]), axis=axis)


@converts("nonzero")
def _nonzero(node: Node, x: Value) -> Value:
    return node.graph.moved(coordinates(node.graph, true_places(node.graph, x), x), 0, 1)


class _Selection(NamedTuple):
    """An advanced index: which axes it indexes, with what, and where in the result the indices' own axes go."""

    axes: list[int]
    indices: list[Value]
    place: int

    @staticmethod
    def of(node: Node, x: Value, entries: Sequence[Value | None]) -> "_Selection":
        graph, found, axis = node.graph, {}, 0
        for entry in entries:
            if entry is not None and entry.dtype in ("bool", "uint8"):
                if not entry.shape:
                    raise UnsupportedError("a mask with no dimensions is not supported as an index; use torch.where")
                mask = graph.shaped(entry, x.shape[axis : axis + len(entry.shape)])
                rows = coordinates(graph, true_places(graph, mask), mask)
                for row in range(len(mask.shape)):
                    found[axis + row] = flat(graph, graph.cut(rows, 0, row, row + 1))
                axis += len(mask.shape) - 1
            elif entry is not None:
                found[axis] = node.tensor(entry, dt.INDEX)
            axis += 1
        axes = list(found)
        return _Selection(axes, list(found.values()), axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0)

    def order(self, rank: int) -> list[int]:
        """The indexed axes, and then the others."""
        return [*self.axes, *(axis for axis in range(rank) if axis not in self.axes)]

    def result_order(self, count: int, rank: int) -> list[int]:
        """The result's axes, among those of a tensor that has the `count` axes of the indices first."""
        return [*range(count, count + self.place), *range(count), *range(count + self.place, rank)]


@converts("index.Tensor _unsafe_index.Tensor")
def _index(node: Node, x: Value, entries: list[Value | None]) -> Value:
    selection = _Selection.of(node, x, entries)
    if len(selection.axes) == 1:
        return node.emit("take", x, selection.indices[0], axis=selection.axes[0])
    indices = stacked(node, selection.indices)
    picked = node.emit("gather_nd", node.emit("permute_dims", x, axes=selection.order(len(x.shape))), indices)
    return node.emit("permute_dims", picked, axes=selection.result_order(len(indices.shape) - 1, len(picked.shape)))


@converts("index_put _unsafe_index_put")
def _index_put(node: Node, x: Value, entries: list[Value | None], values: Value, accumulate: bool) -> Value:
    graph, values, (*skipped, last) = node.graph, node.tensor(values), entries
    if last and last.dtype == "bool" and not any(skipped) and values.type.size is ONE and not accumulate:
        start, end = len(skipped), len(skipped) + len(last.shape)
        mask = graph.respell(graph.shaped(last, x.shape[start:end]), [*x.shape[start:end], *[ONE] * len(x.shape[end:])])
        return node.emit("where", mask, graph.respell(values, ()), x)
    selection = _Selection.of(node, x, entries)
    common = graph.common_shape(*(each.shape for each in selection.indices))
    shape = [*common, *(size for axis, size in enumerate(x.shape) if axis not in selection.axes)]
    placed = selection.result_order(len(common), len(shape))
    values = graph.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :])
    updates = node.emit("permute_dims", stretched(node.graph, values, [shape[a] for a in placed]), axes=inverse(placed))
    indices = dict(zip(selection.axes, selection.indices))
    return patched(node, Patch(node.source.args[0], indices, updates, "add" if accumulate else "update"))


def _scattered(node: Node, x: Value, dim: int, indices: Value, source: Scalar, reduction: str) -> Value:
    if indices.type.size is ZERO:
        return x
    (x, axis), indices = node.along(x, dim), node.along(indices, dim)[0]
    if isinstance(source, Value) and source.shape:
        for each, (have, want) in enumerate(zip(source.shape, indices.shape)):
            node.graph.require(want <= have, "it has {0} indices along an axis, but {1} elements", want, have)
            source = source if have is want else node.graph.cut(source, each, 0, want)
    else:
        source = filled(node, indices.shape, source, x.dtype)
    return node.emit("scatter_elements", x, _from_the_front(node, indices), source, axis=axis, reduction=reduction)


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add")
def _scatter(node: Node, x: Value, dim: int, indices: Value, source: Scalar, reduce: str | None = None) -> Value:
    reduction = "add" if node.name == "scatter_add" else _REDUCTIONS[reduce] if reduce else "update"
    return _scattered(node, x, dim, indices, source, reduction)


@converts("scatter_reduce.two")
def _scatter_reduce(
    node: Node, x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    if not include_self:
        low, high = (-math.inf, math.inf) if x.dtype in dt.FLOATS else dt.limits(x.dtype)
        x = _scattered(node, x, dim, indices, {"prod": 1, "amax": low, "amin": high}.get(reduce, 0), "update")
    if reduce != "mean":
        return _scattered(node, x, dim, indices, source, _REDUCTIONS[reduce])
    totals = _scattered(node, node.operand(x), dim, indices, node.operand(source), "add")
    counts = _scattered(node, filled(node, x.shape, int(include_self), dt.INDEX), dim, indices, 1, "add")
    divisor = node.tensor(node.compute("maximum", counts, 1), totals.dtype)
    return node.emit("divide" if x.dtype in dt.FLOATS else "floor_divide", totals, divisor)


@converts("masked_select")
def _masked_select(node: Node, x: Value, mask: Value) -> Value:
    shape = node.graph.common_shape(x.shape, mask.shape)
    elements = flat(node.graph, stretched(node.graph, x, shape))
    return node.emit("take", elements, true_places(node.graph, stretched(node.graph, mask, shape)))


@converts("masked_scatter")
def _masked_scatter(node: Node, x: Value, mask: Value, source: Value) -> Value:
    graph = node.graph
    shape = graph.common_shape(x.shape, mask.shape)
    chosen = flat(graph, stretched(node.graph, mask, shape))
    numbers = node.compute("where", chosen, node.emit("cumsum", node.tensor(chosen, dt.INDEX), axis=0), 0)
    taken = node.emit("take", node.emit("nn.pad", flat(graph, source), pad_width=(1, 0)), numbers)
    return node.emit("where", mask, graph.respell(taken, shape), x)


@converts("bucketize.Tensor bucketize.Scalar")
def _bucketize(node: Node, x: Scalar, boundaries: Value, out_int32: bool, right: bool) -> Value:
    return _search_sorted(node, boundaries, x, out_int32, right, None, None)


@converts("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(
    node: Node, sequence: Value, x: Scalar, out_int32: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    dtype = common_type(node)
    sequence = _gather(node, sequence, -1, sorter, False) if sorter else sequence
    rows, values = node.tensor(sequence, dtype), node.tensor(x, dtype)
    if len(rows.shape) > 1:
        values = node.graph.shaped(values, [*rows.shape[:-1], values.shape[-1]])
    return node.emit("search_sorted", rows, values, right=right or side == "right")


def _segments(node: Node, starts: Value, length: Any) -> Value:
    """For each of `length` places, how many of `starts` are at it or before it."""
    marks = _scattered(node, filled(node, [length + 1], 0, dt.INDEX), 0, starts, 1, "add")
    return node.graph.cut(node.emit("cumsum", marks, axis=0), 0, 0, length)


@converts("repeat_interleave.Tensor")
def _repeat_interleave(node: Node, repeats: Value, output_size: Any) -> Value:
    repeats = node.emit("checked_lengths", repeats, longest=dt.limits("int32")[1])
    total = node.graph.size_from(node.emit("sum", repeats))
    length = total if output_size is None else node.graph.agree(node.size(output_size), total)
    return _segments(node, node.emit("cumsum", repeats, axis=0), length)


def _require_offsets(node: Node, offsets: Value, length: Expr) -> None:
    graph, count = node.graph, offsets.shape[0]
    bounds = graph.concat([filled(node, [1], 0, dt.INDEX), offsets, filled(node, [1], length, dt.INDEX)], 0)
    steps = node.emit("subtract", graph.cut(bounds, 0, 1, count + 2), graph.cut(bounds, 0, 0, count + 1))
    is_later = node.compute("greater", node.emit("arange", start=count + 1), 0)
    holds = node.emit("where", is_later, node.compute("greater_equal", steps, 0), node.compute("equal", steps, 0))
    require_all(graph, holds, "the offsets must rise from 0 to at most the number of indices", unless=count == 0)


def _stops_at_last_offset(node: Node, mode: int, padding: int) -> bool:
    """Only torch's fast sum does. Its other loops take the rest of the indices into the last bag, as its mean does."""
    floats = [x for arg in node.source.all_input_nodes if (x := arg.meta["val"]).is_floating_point()]
    has_gaps = any(formula_of(x.stride(-1)) != 1 for x in floats)
    return mode != 2 and padding < 0 and node.dtype != "float64" and not has_gaps


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    node: Node,
    weight: Value,
    indices: Value,
    offsets: Value,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    factors: Value | None,
    include_last_offset: bool,
    padding: int,
) -> list[Value | None]:
    """The bags are numbered from 1, so that the rows which count in none have a place to go."""
    graph, length, count = node.graph, indices.shape[0], offsets.shape[0] - int(include_last_offset)
    _require_offsets(node, offsets := node.tensor(offsets, dt.INDEX), length)
    bags = _segments(node, graph.cut(offsets, 0, 0, count), length)
    bags = node.compute("where", node.compute("equal", indices, padding), 0, bags) if padding >= 0 else bags
    summed = bags
    if include_last_offset and _stops_at_last_offset(node, mode, padding):
        is_read = node.emit("less", node.emit("arange", start=length), graph.cut(offsets, 0, count, count + 1))
        summed, indices = (node.compute("where", is_read, each, 0) for each in (bags, indices))
    rows = node.operand(_embedding(node, weight, indices))
    rows = node.emit("multiply", rows, graph.respell(node.operand(factors), [length, ONE])) if factors else rows

    def folded(places: Value, terms: Value, start: float, reduction: str) -> Value:
        empty = filled(node, [count + 1, terms.shape[1]], start, terms.dtype)
        totals = node.emit("scatter_nd", empty, graph.respell(places, [length, ONE]), terms, reduction=reduction)
        return graph.cut(totals, 0, 1, count + 1)

    kind, sizes = ("sum", "mean", "max")[mode], folded(bags, filled(node, [length, ONE], 1, rows.dtype), 0, "add")
    if kind == "max":
        result = node.compute("where", node.compute("equal", sizes, 0), 0, folded(bags, rows, -math.inf, "max"))
    else:
        result = folded(summed, rows, 0, "add")
        result = node.emit("divide", result, node.compute("maximum", sizes, 1)) if kind == "mean" else result
    return [result, None, None, None]
