"""Converters of operators that see how torch lays a tensor out in memory, which ours never is."""

from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import UnsupportedError
from treadle.frontend.builder.movement import flat
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.tensors import memory_order
from treadle.frontend.torch.views import viewed_by
from treadle.ir.expr import ONE, Expr, product
from treadle.ir.graph import Value
from treadle.ops.axes import inverse


def _example(node: Node) -> torch.Tensor:
    return node.source.all_input_nodes[0].meta["val"]


def _known(node: Node, number: Any) -> Expr:
    if (size := node.scope.symbols.size(number)) is None:
        raise UnsupportedError("it needs a stride or an offset that does not follow from the shapes of the inputs")
    return size


@converts("sym_stride.int")
def _stride(node: Node, x: Value, dim: int) -> Expr:
    return _known(node, _example(node).stride(dim))


@converts("sym_storage_offset")
def _storage_offset(node: Node, x: Value) -> Expr:
    return _known(node, _example(node).storage_offset())


def _stored(node: Node, owner: fx.Node) -> Value:
    """A tensor that fills its memory, with its axes in the order that they have there."""
    example = owner.meta["val"]
    order = memory_order(example)
    stored = node.emit("permute_dims", node.scope.values[owner], axes=order)
    is_dense = all(
        size is ONE or equal(_known(node, example.stride(axis)), product(stored.shape[place + 1 :]))
        for place, (axis, size) in enumerate(zip(order, stored.shape))
    )
    if not is_dense or example.dtype != _example(node).dtype or not equal(_known(node, example.storage_offset()), 0):
        raise UnsupportedError(f"it reads the memory of {owner.name!r}, which has gaps; make that contiguous first")
    return stored


def _places(node: Node, shape: list[Any], strides: list[Any], offset: Any) -> Value:
    start = _known(node, _example(node).storage_offset()) if offset is None else offset
    terms = [node.tensor(start, dt.INDEX)]
    for axis, (size, stride) in enumerate(zip(node.sizes(shape), strides)):
        steps = node.scaled(node.emit("arange", start=size), stride)
        terms.append(node.graph.respell(steps, [size, *[ONE] * (len(shape) - 1 - axis)]))
    return reduce(partial(node.emit, "add"), terms)


@converts("as_strided")
def _as_strided(node: Node, x: Value, shape: list[Any], strides: list[Any], offset: Any) -> Value:
    owner = node.source
    while viewed := viewed_by(owner):
        owner = viewed
    return node.emit("take", flat(node.graph, _stored(node, owner)), _places(node, shape, strides, offset))


@converts("as_strided_scatter")
def _as_strided_scatter(
    node: Node, x: Value, source: Value, shape: list[Any], strides: list[Any], offset: Any
) -> Value:
    graph, stored, order = node.graph, _stored(node, node.source.all_input_nodes[0]), memory_order(_example(node))
    places = _places(node, shape, strides, offset)
    updates = flat(graph, graph.shaped(node.tensor(source), places.shape))
    memory = node.emit("scatter_elements", flat(graph, stored), flat(graph, places), updates)
    return node.emit("permute_dims", graph.respell(memory, stored.shape), axes=inverse(order))
