"""What the converters of `ai.onnx.ml` read: rows of features, and tables that are held in attributes."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.onnx.files import STRINGS_ADVICE
from treadle.frontend.onnx.node import Converter, Node, converts_in_domain
from treadle.ir.expr import ONE, as_index
from treadle.ir.graph import Constant, Value

_MOST_ELEMENTS = 2**28
"""Of a table that is dense here and sparse in the file, where a few bytes can ask for any size."""


def converts_ml(*op_types: str) -> Callable[[Converter], Converter]:
    return converts_in_domain("ai.onnx.ml", *op_types)


def floats(node: Node) -> Value:
    """The input as float32, unless it is float64."""
    x = node.input()
    return x if x.dtype == "float64" else node.graph.cast(x, "float32")


def as_rows(node: Node, x: Value) -> Value:
    """A vector is one row."""
    if len(x.shape) not in (1, 2):
        raise ModelError(f"its input must be [rows, features] or one row, not of shape {list(x.shape)}")
    return x if len(x.shape) == 2 else node.graph.respell(x, (ONE, *x.shape))


def table(node: Node, name: str, dtype: str, count: int | None = None) -> np.ndarray:
    """An attribute as a vector, be it a list, a tensor, or a tensor in `<name>_as_tensor`. Empty if it is absent."""
    given = node.attribute(f"{name}_as_tensor") or node.attribute(name, ())
    if isinstance(given, TensorProto):
        given = node.model.constant(given, name).numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(given, dtype).reshape(-1)
    if count not in (None, len(array)):
        raise ModelError(f"the attribute {name!r} has {len(array)} elements, but needs {count}")
    return array


def matrix(node: Node, name: str, dtype: str, rows: int) -> np.ndarray:
    array = table(node, name, dtype)
    if rows < 1 or not len(array) or len(array) % rows:
        raise ModelError(f"the {len(array)} elements of the attribute {name!r} cannot be {rows} rows")
    return array.reshape(rows, -1)


def dense(shape: tuple[int, int], fill: float, dtype: str) -> np.ndarray:
    if shape[0] * shape[1] > _MOST_ELEMENTS:
        raise UnsupportedError(f"it needs a table of {shape[0]:,} by {shape[1]:,}; the limit is {_MOST_ELEMENTS:,}")
    return np.full(shape, fill, dtype)


def with_features(node: Node, x: Value, count: int) -> Value:
    return node.graph.shaped(x, (x.shape[0], as_index(count)))


def affine(node: Node, x: Value, weights: np.ndarray, bias: np.ndarray | None = None) -> Value:
    """`weights` has a row for each column of the result."""
    by_feature = Constant.of(np.ascontiguousarray(weights.T, x.dtype))
    result = node.emit("matmul", with_features(node, x, weights.shape[1]), by_feature)
    return result if bias is None else node.emit("add", result, Constant.of(bias.astype(x.dtype)))


def refuse_strings(node: Node, *names: str) -> None:
    for name in names:
        if node.attribute(name):
            raise UnsupportedError(f"it has strings in {name!r}: {STRINGS_ADVICE}")
