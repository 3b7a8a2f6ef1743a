"""ONNX's standard `Backend` interface. This module is itself a backend, as `onnx.backend.test.BackendTest` expects.

Some operators need an input at compile time: axes, say. Where a model feeds one at run time, `td.compile` refuses it.
This adapter compiles it again for each value that it meets, and lists such inputs in `specialized_on`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from treadle.driver import Model, compile
from treadle.errors import InputError, TargetError, UnsupportedError
from treadle.frontend.builder.emitter import NotConstant
from treadle.frontend.onnx.importer import from_onnx

__all__ = [
    "TreadleBackend", "TreadleRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"
]  # fmt: skip

_OPTIONS = ("target", "shapes", "threads", "precision", "database")
_VARIANTS_KEPT = 64


class TreadleRep(BackendRep):
    """A prepared model. `specialized_on` names the inputs whose values it is compiled for."""

    def __init__(self, model: ModelProto, options: Mapping[str, Any]) -> None:
        self._proto, self._options = model, options
        weights = {tensor.name for tensor in model.graph.initializer}
        self._input_names = [info.name for info in model.graph.input if info.name not in weights]
        self._results = namedtupledict("Outputs", [info.name for info in model.graph.output])
        self._variants: dict[tuple, Model] = {}
        self.specialized_on: tuple[str, ...] = ()
        self._compiled({})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs in order or by name, and gives the outputs in order; a name indexes them too."""
        feeds = self._feeds(inputs)
        while (model := self._compiled({name: feeds[name] for name in self.specialized_on})) is None:
            pass
        results = model(*(feeds[parameter.name] for parameter in model.inputs))
        return self._results(*(results if isinstance(results, tuple) else (results,)))

    def _feeds(self, inputs: Any) -> dict[str, Any]:
        names = self._input_names
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, {names}, not {len(arrays)}")
            inputs = dict(zip(names, arrays))
        if set(inputs) != set(names):
            raise InputError(f"the model's inputs are {names}, not {list(inputs)}")
        return {name: np.asarray(array) for name, array in inputs.items()}

    def _compiled(self, fixed: Mapping[str, np.ndarray]) -> Model | None:
        """The model for these values of some inputs; None if it turns out to need more of them."""
        key = tuple((name, array.dtype, array.shape, array.tobytes()) for name, array in fixed.items())
        if key not in self._variants:
            proto = self._proto
            if fixed:
                proto = ModelProto()
                proto.CopyFrom(self._proto)
                proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in fixed.items())
            if len(self._variants) >= _VARIANTS_KEPT:
                self._variants.clear()
            try:
                self._variants[key] = compile(proto, **self._options)
            except NotConstant as error:
                if not error.inputs:
                    raise
                self.specialized_on = (*fixed, *error.inputs)
        return self._variants.get(key)


class TreadleBackend(Backend):
    """Keyword arguments that `td.compile` takes, such as `threads`, are passed to it."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            from_onnx(model, kwargs.get("shapes"))
        except UnsupportedError as error:
            return isinstance(error, NotConstant) and bool(error.inputs) and cls.supports_device(device)
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> TreadleRep:
        if not cls.supports_device(device):
            raise TargetError(f'the backend runs on the device "CPU", not {device!r}; for others give a target=')
        return TreadleRep(model, {key: kwargs[key] for key in _OPTIONS if key in kwargs})

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node in the opset `opset_version`, or else the newest."""
        named = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        feeds = {name: np.asarray(array) for name, array in named.items()}
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", given, results), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)


is_compatible = TreadleBackend.is_compatible
prepare = TreadleBackend.prepare
run_model = TreadleBackend.run_model
run_node = TreadleBackend.run_node
supports_device = TreadleBackend.supports_device
