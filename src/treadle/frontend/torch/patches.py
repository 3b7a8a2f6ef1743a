"""Converters of writes to part of a tensor.

Torch spells a write through views as a write to a copy of the innermost view, which is then written to a copy of the
next. Where the tensor is changed in place, all of those become one scatter into the tensor itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from treadle import dtype as dt
from treadle.frontend.builder.data import is_from_data
from treadle.frontend.builder.movement import stretched
from treadle.frontend.torch.movement import checked_place, slice_bounds
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.views import viewed_by
from treadle.ir.expr import ONE, ZERO, Expr, as_index
from treadle.ir.graph import Value
from treadle.ops.axes import inverse, position, positions, with_item, without_item

IS_CHANGED = "treadle_is_changed"
"""In the `meta` of a placeholder that the program changes in place, and of its views and later versions."""

_ATEN = torch.ops.aten
_COPIES = {_ATEN.alias.default, _ATEN.clone.default}
_WRITES = {_ATEN.index_put.default, _ATEN.slice_scatter.default, _ATEN.select_scatter.default, _ATEN.scatter.src}


def mark_changed(graph: fx.Graph, placeholders: Sequence[fx.Node]) -> None:
    changed = set(placeholders)
    for node in graph.nodes:
        earlier = node.args[0] if node.target in _WRITES or _is_tidying(node) else viewed_by(node)
        if node in changed or earlier in changed:
            changed.add(node)
            node.meta[IS_CHANGED] = True


def _is_tidying(node: Any) -> bool:
    """Torch makes the result of `index_copy` contiguous."""
    return node.target in _COPIES and node.args[0].target in _WRITES


class Patch(NamedTuple):
    """New elements for the tensor of the node `target`. They have the axes of the `indices`, and then its others."""

    target: Any
    indices: dict[int, Value]
    """By axis of the tensor, and broadcast to each other."""
    updates: Value
    reduction: str = "update"

    @property
    def rank(self) -> int:
        """How many axes the indices have."""
        return max((len(each.shape) for each in self.indices.values()), default=0)


def stacked(node: Node, indices: Sequence[Value]) -> Value:
    """Indices along several axes as rows of coordinates."""
    shape = node.graph.common_shape(*(each.shape for each in indices))
    columns = [node.graph.respell(stretched(node.graph, each, shape), [*shape, ONE]) for each in indices]
    return node.graph.concat(columns, len(shape))


def patched(node: Node, patch: Patch) -> Value:
    """The target after the write, as the node's result."""
    node.scope.patches[node.source], x = patch, node.scope.values[patch.target]
    if not patch.indices:
        return patch.updates
    axes = list(patch.indices)
    indices, is_leading = stacked(node, list(patch.indices.values())), axes == list(range(len(axes)))
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    updates = node.graph.shaped(patch.updates, [*indices.shape[:-1], *others])
    return node.emit("scatter_nd", x, indices, updates, patch.reduction, axes=None if is_leading else axes)


def _original(source: Any) -> Any:
    while source.target in _COPIES:
        source = source.args[0]
    return source


def _is_view(view: Any, viewing: Any, base: Any, arguments: Sequence[Any]) -> bool:
    """Whether `view` is `viewing(base, *arguments)`. Torch makes each view anew to write it back."""
    if (view := _original(view)).target is not viewing or _arguments(view, 1) != arguments:
        return False
    if _original(view.args[0]) is (base := _original(base)):
        return True
    is_plain_view = getattr(base.target, "is_view", False)
    return is_plain_view and _is_view(view.args[0], base.target, base.args[0], _arguments(base, 1))


def _inner_patch(node: Node, viewing: Any, source: Value) -> Patch:
    """What a node changes in the view that it writes back. That is all of it, unless only part has been written."""
    target, written = node.source.args[:2]
    patch = node.scope.patches.get(_original(written))
    if patch and _is_view(patch.target, viewing, target, _arguments(node.source, 2)):
        return patch._replace(target=target)
    return Patch(target, {}, source)


@converts("permute")
def _permute(node: Node, x: Value, order: list[int]) -> Value:
    """It may undo the permutation through which a write was made."""
    back, patch = positions(order, len(x.shape)), node.scope.patches.get(_original(node.source.args[0]))
    if patch and IS_CHANGED in patch.target.meta and (view := _original(patch.target)).target is _ATEN.permute.default:
        there = positions(view.args[1], len(back))
        if list(back) == list(inverse(there)):
            others = [axis for place, axis in enumerate(there) if place not in patch.indices]
            axes = [*range(patch.rank), *(patch.rank + others.index(axis) for axis in sorted(others))]
            indices = {there[axis]: each for axis, each in patch.indices.items()}
            updates = node.emit("permute_dims", patch.updates, axes=axes)
            return patched(node, Patch(view.args[0], indices, updates, patch.reduction))
    return node.emit("permute_dims", x, axes=back)


def _arguments(source: fx.Node, start: int) -> list[Any]:
    """From a position on, with the defaults filled in."""
    declared = source.target._schema.arguments[len(source.args) :]  # type: ignore[union-attr]
    return [*source.args, *(source.kwargs.get(each.name, each.default_value) for each in declared)][start:]


def _through_slice(node: Node, patch: Patch, axis: int, places: Value) -> Patch:
    """The same write to the tensor of which the patch's is the slice at `places`."""
    if axis in patch.indices:  # which also counts a negative index from the slice's end, and checks it
        return patch._replace(indices=patch.indices | {axis: node.emit("take", places, patch.indices[axis], axis=0)})
    indices = {each: node.graph.respell(x, [*x.shape, ONE]) for each, x in patch.indices.items()} | {axis: places}
    before = sum(each not in patch.indices for each in range(axis))
    return patch._replace(indices=indices, updates=node.graph.moved(patch.updates, patch.rank + before, patch.rank))


@converts("slice_scatter")
def _slice_scatter(node: Node, x: Value, source: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    graph, axis, step = node.graph, position(dim, len(x.shape)), node.constant(step, "step")
    size, source = x.shape[axis], node.tensor(source)
    first, stop = slice_bounds(node, size, start, end)
    places = node.emit("arange", start=first, end=stop, step=step)
    source = graph.shaped(source, with_item(x.shape, axis, places.shape[0]))
    if step == 1 and IS_CHANGED not in node.source.meta:  # a concatenation can be fused
        parts = [graph.cut(x, axis, 0, first), source, graph.cut(x, axis, stop, size)]
        return graph.shaped(
            graph.concat([part for part in parts if part.shape[axis] is not ZERO] or [x], axis), x.shape
        )
    patch, is_whole = _inner_patch(node, _ATEN.slice.Tensor, source), step == 1 and first is ZERO and stop is size
    return patched(node, patch if is_whole else _through_slice(node, patch, axis, places))


@converts("select_scatter")
def _select_scatter(node: Node, x: Value, source: Value, dim: int, index: Any) -> Value:
    graph, axis, index = node.graph, position(dim, len(x.shape)), as_index(index)
    source = graph.shaped(node.tensor(source), without_item(x.shape, axis))
    place = graph.scalar(index if is_from_data(index) else checked_place(node, index, x.shape[axis]))
    if not (is_from_data(index) or IS_CHANGED in node.source.meta):  # a choice can be fused
        shape: Sequence[Expr] = with_item([ONE] * len(x.shape), axis, x.shape[axis])
        is_chosen = graph.respell(node.emit("equal", node.emit("arange", start=x.shape[axis]), place), shape)
        return node.emit("where", is_chosen, graph.respell(source, with_item(x.shape, axis, ONE)), x)
    patch = _inner_patch(node, _ATEN.select.int, source)
    indices = {axis: node.tensor(place, dt.INDEX)} | {each + (each >= axis): i for each, i in patch.indices.items()}
    return patched(node, patch._replace(indices=indices))
