"""Converters of operators that copy, rearrange, cut, join and pad."""

from collections.abc import Sequence
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import prove, simplify
from treadle.errors import UnsupportedError
from treadle.frontend.builder.composites import bitcast
from treadle.frontend.builder.data import is_from_data
from treadle.frontend.builder.movement import cropped, flat, flipped, split, stretched
from treadle.frontend.torch.creation import filled
from treadle.frontend.torch.node import Node, axes_of, converts, is_number
from treadle.frontend.torch.scalars import Scalar
from treadle.ir.expr import ONE, ZERO, Expr, as_index, maximum, minimum, select
from treadle.ir.graph import Value
from treadle.ops.axes import position, positions, without_item
from treadle.ops.reshaping import expanded_shape
from treadle.ops.slicing import BEYOND_ANY_SIZE


@converts("alias clone detach lift_fresh lift_fresh_copy _to_copy prims::convert_element_type prims::copy_strided")
def _same_elements(node: Node, x: Value, _dtype_or_strides: Any = None) -> Value:
    return x


@converts("copy")
def _copy(node: Node, destination: Value, source: Scalar, _non_blocking: bool) -> Value:
    return stretched(node.graph, node.tensor(source), destination.shape)


@converts("expand")
def _expand(node: Node, x: Value, shape: list[Any], implicit: bool) -> Value:
    kept = [x.shape[axis - len(shape)] if is_number(size, -1) else size for axis, size in enumerate(shape)]
    return stretched(node.graph, x, node.sizes(kept))


@converts("view _unsafe_view")
def _view(node: Node, x: Value, shape: list[Any]) -> Value:
    return node.graph.reshape(x, node.sizes(shape))


@converts("view.dtype")
def _view_as_type(node: Node, x: Value, _dtype: Any) -> Value:
    if dt.BITS[x.dtype] != dt.BITS[node.dtype]:
        raise UnsupportedError(f"{x.dtype} can be viewed only as a type of the same width, not as {node.dtype}")
    return bitcast(node.graph, x, node.dtype)


@converts("unsqueeze")
def _unsqueeze(node: Node, x: Value, dim: int) -> Value:
    return node.graph.respell(x, expanded_shape(x.shape, dim))


@converts("squeeze.dim squeeze.dims")
def _squeeze(node: Node, x: Value, dims: int | list[int]) -> Value:
    axes, rank = [] if dims == [] else axes_of(x, dims), node.examples[0].ndim
    dropped = [axis for axis in axes if x.shape[axis] is ONE]
    dropped = axes if len(x.shape) - len(axes) == rank else dropped
    for axis in axes:
        if axis not in dropped:
            node.graph.require(x.shape[axis] != 1, f"the rank would change when axis {axis} has size 1")
    return node.graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def slice_bounds(node: Node, size: Expr, start: Any, end: Any) -> tuple[Expr, Expr]:
    """Those of a slice, counted from the front and brought within the axis."""

    def within(bound: Any, default: Expr) -> Expr:
        if bound is None or (isinstance(bound, int) and abs(bound) >= BEYOND_ANY_SIZE):
            return default if bound is None else size if bound > 0 else ZERO
        bound = as_index(bound)
        return node.size(simplify(select(bound < 0, maximum(bound + size, 0), minimum(bound, size))))

    first = within(start, ZERO)
    return first, simplify(maximum(within(end, size), first))


@converts("slice.Tensor")
def _slice(node: Node, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    axis, step = position(dim, len(x.shape)), node.constant(step, "step")
    first, stop = slice_bounds(node, x.shape[axis], start, end)
    if step == 1 and prove(stop - first == x.shape[axis]):
        return x
    return node.emit("strided_slice", x, axes=[axis], begin=[first], end=[stop], strides=[step], assume_inbound=True)


def checked_place(node: Node, index: Expr, size: Expr) -> Expr:
    """An index that follows from sizes, counted from the front."""
    node.graph.require((-size <= index) & (index < size), "index {0} is out of range for a size of {1}", index, size)
    return simplify(select(index < 0, index + size, index))


@converts("select.int")
def _select(node: Node, x: Value, dim: int, index: Any) -> Value:
    axis, index = position(dim, len(x.shape)), as_index(index)
    if is_from_data(index):
        return node.emit("take", x, node.graph.scalar(index), axis=axis)
    place = checked_place(node, index, x.shape[axis])
    return node.graph.respell(node.graph.cut(x, axis, place, place + 1), without_item(x.shape, axis))


@converts("cat")
def _cat(node: Node, tensors: list[Value], dim: int) -> Value:
    """An empty vector goes with tensors of any rank."""
    parts = [node.tensor(x) for x in tensors if x.type.static_shape != (0,)]
    return node.graph.concat(parts, position(dim, len(parts[0].shape))) if parts else tensors[0]


@converts("split_with_sizes")
def _split(node: Node, x: Value, lengths: list[Any], dim: int) -> list[Value]:
    return split(node.graph, x, position(dim, len(x.shape)), node.sizes(lengths))


@converts("repeat")
def _repeat(node: Node, x: Value, repeats: list[Any]) -> Value:
    return node.emit("tile", x, repeats=node.sizes(repeats))


@converts("flip")
def _flip(node: Node, x: Value, dims: list[int]) -> Value:
    return flipped(node.graph, x, axes_of(x, dims) if dims else [])


@converts("diagonal")
def _diagonal(node: Node, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    axes, starts = positions((dim1, dim2), len(x.shape)), (max(-offset, 0), max(offset, 0))
    length = simplify(maximum(minimum(*(x.shape[axis] - start for axis, start in zip(axes, starts))), 0))
    for axis, start in zip(axes, starts):
        x = node.graph.cut(x, axis, start, length + start)
    return node.graph.moved(node.emit("take_diagonal", x, *axes), min(axes), len(x.shape) - 2)


@converts("diagonal_scatter")
def _diagonal_scatter(node: Node, x: Value, source: Value, offset: int, dim1: int, dim2: int) -> Value:
    graph = node.graph
    places = _diagonal(node, graph.respell(node.emit("arange", start=x.type.size), x.shape), offset, dim1, dim2)
    updates = graph.shaped(node.tensor(source), places.shape)
    return graph.respell(node.emit("scatter_elements", *(flat(graph, each) for each in (x, places, updates))), x.shape)


@converts("unfold")
def _unfold(node: Node, x: Value, dim: int, length: int, step: int) -> Value:
    x, axis = node.along(x, dim)
    frames = node.graph.moved(
        node.emit("signal.frames", x, length=length, step=step, axis=axis), axis + 1, len(x.shape)
    )
    return frames if node.examples[0].ndim > 1 else node.graph.reshape(frames, [length])


@converts("tril triu")
def _triangle(node: Node, x: Value, diagonal: Any) -> Value:
    """A diagonal that comes from data must become a size, so it is counted from the lowest."""
    rows, columns = x.shape[-2:]
    if is_from_data(k := as_index(diagonal)):
        k = node.size(minimum(maximum(k, -rows), columns) + rows) - rows
    return node.emit(node.name, x, k=k)


def _sides(x: Value, pads: Sequence[Any]) -> list[Expr]:
    """Torch names the last axis first. These are before and after the first axis, then the second, and so on."""
    pairs = [pads[i : i + 2] for i in reversed(range(0, len(pads), 2))]
    return [ZERO] * (2 * len(x.shape) - len(pads)) + [as_index(width) for pair in pairs for width in pair]


def _padded(node: Node, x: Value, pads: Sequence[Any], **options: Any) -> Value:
    """A negative width crops what the others have made."""
    sides = _sides(x, pads)
    widths = [node.size(simplify(maximum(width, 0))) for width in sides]
    x = x if all(width is ZERO for width in widths) else node.emit("nn.pad", x, pad_width=widths, **options)
    return cropped(node.graph, x, zip(range(len(x.shape)), sides[::2], sides[1::2]))


@converts("constant_pad_nd")
def _constant_pad(node: Node, x: Value, pads: list[Any], fill: Scalar) -> Value:
    if isinstance(fill, int | float):
        return _padded(node, x, pads, pad_value=dt.represent(fill, x.dtype))
    inside = _padded(node, filled(node, x.shape, True, "bool"), pads, pad_value=0)
    return node.emit("where", inside, _padded(node, x, pads, pad_value=0), node.tensor(fill))


@converts(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def _border_pad(node: Node, x: Value, pads: list[Any]) -> Value:
    return _padded(node, x, pads, pad_mode="reflect" if node.name.startswith("reflection") else "replicate")
