"""Sequences and empty optionals. They exist only during the import; an optional that holds something is that thing."""

from collections.abc import Sequence

from treadle.errors import ModelError, TreadleError
from treadle.ir.graph import TensorType, Value


class Container(Value):
    """What a node can give that is not a tensor."""

    def __init__(self, dtype: str = "bool") -> None:
        super().__init__("container", TensorType((), dtype))

    def refusal(self, what: str) -> TreadleError:
        return ModelError(f"{what} must be a tensor")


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
