"""Sequences and empty optionals. They exist only during the import; an optional that holds something is that thing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.errors import UnsupportedError
from treadle.ir.graph import TensorType, Value

if TYPE_CHECKING:
    from treadle.frontend.builder.emitter import Emitter


class Container(Value):
    """What a node can give that is not a tensor."""

    def __init__(self, dtype: str = "bool") -> None:
        super().__init__("container", TensorType((), dtype))


class Nothing(Container):
    """An optional that is empty."""


class Listed(Container):
    """A sequence of known length, whose tensors may differ in shape."""

    def __init__(self, items: Sequence[Value], dtype: str) -> None:
        super().__init__(dtype)
        self.items = tuple(items)


class Stacked(Container):
    """A sequence whose length is a size: the rows of one tensor."""

    def __init__(self, rows: Value) -> None:
        super().__init__(rows.dtype)
        self.rows = rows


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
