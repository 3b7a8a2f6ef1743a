"""Computations that take several operators, or conditions on their sizes, and that every importer needs."""

from collections.abc import Sequence
from functools import partial, reduce

from treadle import dtype as dt
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar, tensor_of
from treadle.frontend.builder.movement import flat
from treadle.ir.expr import ONE, Expr, product
from treadle.ir.graph import Constant, Value
from treadle.ops.axes import with_item
from treadle.ops.einsum import contract, parse_equation
from treadle.ops.slicing import BEYOND_ANY_SIZE

_LONGEST_PRODUCT = 4


def progression(graph: Emitter, start: Value, step: Value, count: Expr) -> Value:
    """`count` numbers, from tensors with no dimensions."""
    numbers = graph.emit("arange", start=count, dtype=start.dtype)
    return graph.emit("add", graph.emit("multiply", numbers, step), start)


def progression_up_to(graph: Emitter, start: Value, end: Value, step: Value) -> Value:
    """The same for floats, which stop before `end`."""
    steps = graph.emit("ceil", graph.emit("divide", graph.emit("subtract", end, start), step))
    too_many = scalar(BEYOND_ANY_SIZE, steps.dtype)  # in place of infinity or NaN, so that the call refuses them
    bounded = graph.emit("where", graph.emit("less", steps, too_many), steps, too_many)
    count = graph.cast(graph.emit("maximum", bounded, scalar(0, steps.dtype)), dt.INDEX)
    return progression(graph, start, step, graph.size_from(count))


def simple_power(graph: Emitter, x: Value, exponent: float) -> Value | None:
    """As a few products or a square root, if the exponent allows that."""
    if exponent in range(1, _LONGEST_PRODUCT + 1):
        return reduce(partial(graph.emit, "multiply"), [x] * int(exponent))
    if abs(exponent) == 0.5 and x.dtype in dt.FLOATS:
        return graph.emit("sqrt" if exponent > 0 else "rsqrt", x)
    return None


def general_power(graph: Emitter, x: Value, exponent: Value) -> Value:
    return graph.emit("power" if x.dtype in dt.FLOATS else "integer_power", *graph.broadcastable([x, exponent]))


def bitcast(graph: Emitter, x: Value, dtype: str) -> Value:
    """A bool counts as a byte."""
    bits = graph.cast(x, "uint8") if x.dtype == "bool" else x
    return graph.cast(graph.emit("bitcast", bits, dtype="uint8" if dtype == "bool" else dtype), dtype)


def require_extremes(graph: Emitter, x: Value, axes: Sequence[int]) -> None:
    for axis in axes:
        graph.require(x.shape[axis] > 0, "an empty axis has no greatest or least element")


def top_k(graph: Emitter, x: Value, k: Expr, axis: int, largest: bool) -> tuple[Value, ...]:
    graph.require((k >= 0) & (k <= x.shape[axis]), "there is no top {0} of {1} elements", k, x.shape[axis])
    return graph.emit_all("topk", x, k=k, axis=axis, largest=largest, dtype=dt.INDEX)


def true_places(graph: Emitter, x: Value) -> Value:
    """Where the elements that are not zero lie in row-major order. In a constant, their number is static."""
    mask = graph.cast(flat(graph, x), "bool")
    if isinstance(x, Constant):
        return graph.emit("true_places", mask, count=int(x.numpy().astype(bool).sum()))
    return graph.emit("true_places", mask, count=graph.size_from(graph.emit("sum", graph.cast(mask, dt.INDEX))))


def coordinates(graph: Emitter, places: Value, x: Value) -> Value:
    """A row for each axis of `x`."""
    strides = [product(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
    quotients = graph.emit("floor_divide", places, tensor_of(strides, [len(strides), 1]))
    return graph.emit("floor_mod", quotients, tensor_of(x.shape, [len(strides), 1]))


def matrix_product(graph: Emitter, a: Value, b: Value, dtype: str | None = None) -> Value:
    if a.shape and b.shape and any(size.vars for size in (*a.shape, *b.shape)):
        batch = graph.common_shape(a.shape[:-2], b.shape[:-2])
        a, b = (graph.conform(x, [*batch, *x.shape[-2:]]) for x in (a, b))
        rows = max(len(b.shape) - 2, 0)
        depth = graph.agree(a.shape[-1], b.shape[rows])
        a, b = graph.respell(a, (*a.shape[:-1], depth)), graph.respell(b, with_item(b.shape, rows, depth))
    return graph.emit("matmul", a, b, out_dtype=dtype)


def einsum(graph: Emitter, equation: str, operands: Sequence[Value]) -> Value:
    terms, _ = parse_equation(equation, [len(x.shape) for x in operands])
    sizes: dict[str, Expr] = {}
    for x, term in zip(operands, terms):
        for label, size in zip(term, x.shape):
            (sizes[label],) = graph.common_shape([sizes.get(label, ONE)], [size])
    operands = [graph.conform(x, [sizes[label] for label in term]) for x, term in zip(operands, terms)]
    return contract(graph.emit, operands, equation)
