"""Rearrangements that take several operators, or conditions on their sizes, and that every importer needs."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from treadle.arith.analyzer import prove
from treadle.errors import UnsupportedError
from treadle.frontend.builder.containers import Listed, Stacked
from treadle.frontend.builder.emitter import Emitter
from treadle.ir.expr import ONE, Expr, as_index, maximum
from treadle.ir.graph import Value
from treadle.ops.axes import with_item


def flat(graph: Emitter, x: Value) -> Value:
    return graph.respell(x, [x.type.size])


def transposed(graph: Emitter, x: Value) -> Value:
    """Each of the matrices in the last two axes. A vector stays as it is."""
    rank = len(x.shape)
    return graph.moved(x, rank - 1, rank - 2) if rank > 1 else x


def flipped(graph: Emitter, x: Value, axes: Sequence[int]) -> Value:
    back, lasts = [-1] * len(axes), [x.shape[axis] - 1 for axis in axes]
    return graph.emit("strided_slice", x, axes=axes, begin=lasts, end=back, strides=back, assume_inbound=True)


def stretched(graph: Emitter, x: Value, shape: Sequence[Expr]) -> Value:
    """`x` broadcast to `shape`."""
    x = graph.conform(x, shape)
    is_whole = all(old is new for old, new in zip((ONE,) * (len(shape) - len(x.shape)) + x.shape, shape))
    return graph.respell(x, shape) if is_whole else graph.emit("broadcast_to", x, shape=shape)


def split(graph: Emitter, x: Value, axis: int, lengths: Sequence[Expr]) -> list[Value]:
    cuts, size = list(accumulate(lengths, initial=as_index(0))), x.shape[axis]
    graph.require(cuts[-1] == size, "parts that add up to {0} cannot be split from {1}", cuts[-1], size)
    return [graph.cut(x, axis, start, stop) for start, stop in pairwise(cuts)]


def cropped(graph: Emitter, x: Value, pads: Iterable[tuple[int, Expr, Expr]]) -> Value:
    """What the negative ones leave of `x`, among the widths before and after each of some axes."""
    for axis, before, after in pads:
        if not prove((before >= 0) & (after >= 0)):
            front, back = (graph.size(maximum(-width, 0)) for width in (before, after))
            x = graph.cut(x, axis, front, x.shape[axis] - back)
    return x


def with_channels(graph: Emitter, x: Value, channels: Expr) -> Value:
    """`x`, whose symbolic number of channels is required to be what the weights take. Operators check a fixed one."""
    return graph.shaped(x, with_item(x.shape, 1, channels)) if x.shape[1].vars or channels.vars else x


def stack(graph: Emitter, items: Sequence[Value]) -> Value:
    """Tensors of one shape, along a new first axis."""
    return graph.concat([graph.respell(item, (1, *item.shape)) for item in items], 0)


def rows_of(graph: Emitter, sequence: Value) -> Value:
    """A sequence as one tensor."""
    if isinstance(sequence, Stacked):
        return sequence.rows
    if not isinstance(sequence, Listed) or not sequence.items:
        raise UnsupportedError("it needs the shape of the tensors in a sequence that is empty")
    if len({item.type.static_shape or len(item.shape) for item in sequence.items}) > 1:
        raise UnsupportedError(
            "a sequence of tensors that differ in shape needs a length and positions known at import"
        )
    return stack(graph, sequence.items)
