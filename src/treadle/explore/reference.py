"""An ONNX model as another implementation runs it, whole or in part."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from treadle.errors import UnsupportedError
from treadle.frontend.onnx.files import ModelFile
from treadle.frontend.onnx.ordering import names_read, needed, producers_of
from treadle.frontend.onnx.randomness import is_random
from treadle.ir.names import NameSupply

Arrays = Mapping[str, np.ndarray]

_LEAST_FED_ELEMENTS = 1 << 12
"""Larger weights are fed like inputs, since a message with them inside is slow to copy and may not pass 2 GB."""
_FED_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def _run_onnxruntime(model: ModelProto, feeds: Arrays) -> Sequence[Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def _run_onnx(model: ModelProto, feeds: Arrays) -> Sequence[Any]:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(model).run(None, dict(feeds)))


_ENGINES: dict[str, Callable[[ModelProto, Arrays], Sequence[Any]]] = {
    "onnxruntime": _run_onnxruntime,
    "onnx": _run_onnx,
}


class Reference:
    """`engine` is "onnxruntime" or "onnx". By default it is the first of them that is installed and can run the model.

    `nodes` are those that the model's outputs need, in order.
    """

    def __init__(self, source: str | os.PathLike | ModelProto, engine: str | None = None) -> None:
        model = ModelFile(source).whole()
        self._engines = [name for name in ([engine] if engine else _ENGINES) if find_spec(name)]
        if not self._engines:
            raise UnsupportedError(f"{engine} is not installed; install it with `pip install {engine}`")
        self._header = ModelProto(
            ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions
        )
        self._weights = {tensor.name: _detached(tensor) for tensor in model.graph.initializer}
        nodes = list(onnx.GraphProto(node=model.graph.node).node)  # copies, which do not keep the weights alive
        self._given = {*self._weights, *(info.name for info in model.graph.input)}
        outputs = [info.name for info in model.graph.output]
        self.nodes = needed(nodes, producers_of(nodes, self._given), self._given, outputs)
        self._producers = producers_of(self.nodes, self._given)

    @property
    def engine(self) -> str:
        return self._engines[0]

    def run(self, names: Sequence[str], given: Arrays) -> dict[str, np.ndarray]:
        """The tensors `names`. Each is computed by its node, but a node reads from `given` whatever that has."""
        model, feeds = self.part(names, given, feed_weights=True)
        for node in model.graph.node:
            node.ClearField("name")  # ONNX Runtime refuses two nodes of one name
        while True:
            try:
                results = _ENGINES[self.engine](model, feeds)
            except Exception as error:  # each engine has exceptions of its own, with no common base
                if len(self._engines) == 1:
                    raise UnsupportedError(f"the reference, {self.engine}, cannot run the model: {error}") from None
                del self._engines[0]
            else:
                return {name: np.asarray(x) for name, x in zip(names, results) if not isinstance(x, list | None)}

    def random_tensors(self, outputs: Sequence[str]) -> tuple[str, ...]:
        """The results of nodes that draw random numbers, as far as other nodes or `outputs` use them."""
        used = {*outputs, *(name for node in self.nodes for name in names_read(node))}
        drawing = (node for node in self.nodes if is_random(node, self._header.functions))
        return tuple(name for node in drawing for name in node.output if name in used)

    def nodes_for(self, names: Sequence[str], given: Arrays) -> list[NodeProto]:
        """The nodes that `run` runs, in order."""
        producers = {name: position for name, position in self._producers.items() if name not in given}
        makers = [self.nodes[self._producers[name]] for name in names if name in self._producers]
        read = [name for node in makers for name in names_read(node)]
        earlier = needed(self.nodes, producers, {*self._given, *given}, read)
        chosen = {id(node) for node in (*earlier, *makers)}
        return [node for node in self.nodes if id(node) in chosen]

    def part(self, names: Sequence[str], given: Arrays, feed_weights: bool = False) -> tuple[ModelProto, Arrays]:
        """The model that `run` runs, whose outputs are `names` in order though perhaps renamed, and its feeds."""
        model, supply = ModelProto(), NameSupply([*self._given, *self._producers])
        model.CopyFrom(self._header)
        graph = model.graph
        graph.name = "part"
        graph.node.extend(self.nodes_for(names, given))
        renamed = {name: supply.fresh(f"{name}_computed") for name in given if name in self._producers}
        for node in graph.node:
            node.output[:] = [renamed.get(name, name) for name in node.output]
        graph.output.extend(helper.make_empty_tensor_value_info(renamed.get(name, name)) for name in names)
        read = [name for node in graph.node for name in names_read(node)]
        feeds = {}
        for name in dict.fromkeys((*read, *(info.name for info in graph.output))):
            value = given.get(name, self._weights.get(name))
            if isinstance(value, TensorProto):
                graph.initializer.append(value)
            elif value is not None and (feed_weights or name in given):
                feeds[name] = np.require(value, value.dtype.newbyteorder("="), "C")
                dtype = helper.np_dtype_to_tensor_dtype(feeds[name].dtype)
                graph.input.append(helper.make_tensor_value_info(name, dtype, value.shape))
            elif value is not None:
                graph.initializer.append(numpy_helper.from_array(value, name))
        return model, feeds


def _detached(tensor: TensorProto) -> TensorProto | np.ndarray:
    if tensor.data_type in _FED_TYPES and np.prod(tensor.dims) >= _LEAST_FED_ELEMENTS:
        return numpy_helper.to_array(tensor)
    copy = TensorProto()
    copy.CopyFrom(tensor)
    return copy
