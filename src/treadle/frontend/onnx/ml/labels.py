"""A classifier's labels. Where they are strings, the model gives their indices, under a name that says so."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from treadle.errors import ModelError, TreadleError, UnsupportedError
from treadle.frontend.builder.containers import Container
from treadle.frontend.onnx.files import STRINGS_ADVICE
from treadle.frontend.onnx.ml.operands import converts_ml, table
from treadle.frontend.onnx.node import Node
from treadle.ir.graph import Constant, Value
from treadle.ir.names import NameSupply


class StringLabels(Container):
    """It is no tensor, so that no operator can take the indices for the labels."""

    def __init__(self, indices: Value) -> None:
        super().__init__(indices.dtype)
        self.indices = indices

    def refusal(self, what: str) -> TreadleError:
        return UnsupportedError(f"{what} holds class labels that are strings: {STRINGS_ADVICE}")


class Classes:
    def __init__(self, node: Node, attribute: str) -> None:
        self._node, self._numbers = node, table(node, attribute, "int64")
        strings = node.attribute("classlabels_strings", ())
        if bool(strings) == bool(len(self._numbers)):
            raise ModelError(f"it needs either {attribute} or classlabels_strings")
        self.count = len(strings) or len(self._numbers)

    def at(self, indices: Value) -> Value:
        indices = self._node.graph.cast(indices, "int64")
        if not len(self._numbers):
            return StringLabels(indices)
        return self._node.emit("take", Constant.of(self._numbers), indices, wraps=False)

    def best(self, scores: Value) -> Value:
        return self.at(self._node.emit("argmax", scores, axis=1))


def label_tables(initializers: Iterable[TensorProto], nodes: Sequence[NodeProto]) -> dict[str, Value]:
    """The vectors of strings from which a classifier that is spelled in ordinary operators picks its label."""
    picked = {name for node in nodes if node.op_type == "ArrayFeatureExtractor" for name in node.input[:1]}
    return {
        each.name: StringLabels(Constant.of(np.arange(len(each.string_data))))
        for each in initializers
        if each.name in picked and each.data_type == TensorProto.STRING and each.dims == [len(each.string_data)]
    }


def on_indices(node: NodeProto) -> NodeProto | None:
    """If the node only moves the strings in its first input, one that moves their indices alike."""
    if node.op_type == "Cast" and any(each.name == "to" and each.i == TensorProto.STRING for each in node.attribute):
        return helper.make_node("Identity", node.input, node.output)
    return node if node.op_type in ("ArrayFeatureExtractor", "Reshape") else None


def with_label_indices(names: Sequence[str], values: Sequence[Value]) -> list[tuple[str, Value]]:
    """The model's outputs by name, with `<name>_index` in place of each that is strings."""
    supply = NameSupply(names)
    return [
        (supply.fresh(f"{name}_index"), value.indices) if isinstance(value, StringLabels) else (name, value)
        for name, value in zip(names, values)
    ]


@converts_ml("ZipMap")
def _zip_map(node: Node) -> Value:
    """The maps would hold the tensor's columns, under keys that never change."""
    x, count = node.input(), Classes(node, "classlabels_int64s").count
    if len(x.shape) not in (1, 2):
        raise ModelError(f"its input must be a vector or a matrix, not of shape {list(x.shape)}")
    node.graph.require(x.shape[-1] == count, f"{{0}} columns cannot be those of {count} classes", x.shape[-1])
    return x
