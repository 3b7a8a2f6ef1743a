"""Converters of operators that make a tensor from numbers, or a number from a tensor, or check one."""

from typing import Any

from treadle import dtype as dt
from treadle.frontend.builder.composites import coordinates, progression, progression_up_to
from treadle.frontend.builder.emitter import as_text
from treadle.frontend.builder.movement import flat
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.scalars import Scalar, item
from treadle.ir.expr import Const, Expr, as_expr, as_index, maximum
from treadle.ir.graph import Value


def filled(node: Node, shape: Any, fill: Scalar, dtype: str | None = None) -> Value:
    dtype = dtype or node.dtype
    if isinstance(fill, int | float):
        return node.emit("full", shape=node.sizes(shape), fill_value=Const(fill, dtype), dtype=dtype)
    return node.emit("broadcast_to", node.tensor(fill, dtype), shape=node.sizes(shape))


@converts("full")
def _full(node: Node, shape: list[Any], fill: Scalar) -> Value:
    return filled(node, shape, fill)


@converts("full_like fill.Scalar fill.Tensor")
def _full_like(node: Node, x: Value, fill: Scalar) -> Value:
    return filled(node, x.shape, fill)


@converts("empty.memory_format empty_strided empty_permuted")
def _empty(node: Node, shape: list[Any], _strides: Any = None) -> Value:
    return filled(node, shape, 0)


@converts("new_empty_strided")
def _new_empty(node: Node, _like: Value, shape: list[Any], _strides: Any) -> Value:
    return filled(node, shape, 0)


@converts("scalar_tensor")
def _scalar_tensor(node: Node, number: Scalar) -> Value:
    return node.tensor(number)


@converts("arange.start_step")
def _arange(node: Node, start: Any, end: Any, step: Any) -> Value:
    graph, numbers = node.graph, (start, end, step)
    if all(isinstance(x, int | float) for x in numbers):
        if node.dtype in dt.INTEGERS:  # torch rounds the start and the step, but counts with them as they are
            start, step = int(start), int(step)
            end = start + step * int(node.examples[0].shape[0])
        return node.emit("arange", start=start, end=end, step=step, dtype=node.dtype)
    if all(isinstance(x, int | Expr) for x in numbers):
        graph.require(as_index(step) != 0, "its step cannot be 0")
        count = node.size(maximum(-((as_index(start) - end) // step), 0))
        if isinstance(start, int) and isinstance(step, int):
            return node.emit("arange", start=start, end=start + count * step, step=step, dtype=node.dtype)
        return progression(graph, graph.scalar(start), graph.scalar(step), count)
    return progression_up_to(graph, *(node.tensor(x, "float64") for x in numbers))


@converts("prims::iota")
def _iota(node: Node, length: Any, start: Any, step: Any) -> Value:
    return progression(node.graph, node.tensor(start), node.tensor(step), node.size(length))


@converts("tril_indices triu_indices")
def _triangle_indices(node: Node, rows: Any, columns: Any, diagonal: Any) -> Value:
    mask = node.emit(node.name.removesuffix("_indices"), filled(node, (rows, columns), True, "bool"), k=diagonal)
    count = node.scope.symbols.size(node.examples[0].shape[1])
    return coordinates(node.graph, node.emit("true_places", flat(node.graph, mask), count=count), mask)


@converts("sym_size.int")
def _size(node: Node, x: Value, dim: int) -> Expr:
    return x.shape[dim]


@converts("sym_numel")
def _element_count(node: Node, x: Value) -> Expr:
    return x.type.size


@converts("_local_scalar_dense")
def _item(node: Node, x: Value) -> Scalar:
    return item(node.graph, x)


@converts("_assert_scalar _assert_async _assert_async.msg")
def _assert(node: Node, condition: Any, message: str = "an assertion fails") -> None:
    if isinstance(condition, Value):
        condition = item(node.graph, node.tensor(condition, "bool"))
    node.graph.require(as_expr(condition), as_text(message))


@converts("sym_constrain_range sym_constrain_range_for_size")
def _constrain(node: Node, number: Any, min: int | None, max: int | None) -> None:
    size, least = as_index(number), 0 if min is None and node.name.endswith("for_size") else min
    if least is not None:
        node.graph.require(size >= least, f"{{0}} must be at least {least}", size)
    if max is not None:
        node.graph.require(size <= max, f"{{0}} must be at most {max}", size)


@converts("_assert_tensor_metadata")
def _assert_type(node: Node, *_: Any) -> None:
    """Types never change from call to call, and torch has checked them."""
