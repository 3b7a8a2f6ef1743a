"""Reading a model, and making handles for its tensors, which stay out of memory until they are used."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.onnx.locations import is_within_reach
from treadle.frontend.onnx.narrow_integers import NARROW_TYPES, NarrowIntegers
from treadle.frontend.onnx.snapshot import Snapshot
from treadle.frontend.onnx.wire import Span, skim
from treadle.ir.expr import as_indices
from treadle.ir.graph import Constant, TensorType
from treadle.ops.blocks.linear import pack_bits

_DTYPES = {
    getattr(TensorProto, {"float32": "FLOAT", "float64": "DOUBLE"}.get(name, name.upper())): name for name in dt.BITS
}
STRINGS_ADVICE = (
    "tensors hold only numbers, so encode the strings as integers outside the model and convert it again, or name in "
    "outputs the tensors that need none"
)


def dtype_of(code: int, what: str) -> str:
    """The dtype that ONNX numbers `code`."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{what} has no valid element type")
    if code == TensorProto.STRING:
        raise UnsupportedError(f"{what} is of type string, which is not supported: {STRINGS_ADVICE}")
    name = TensorProto.DataType.Name(code).lower()
    raise UnsupportedError(f"{what} is of type {name}, which is not supported; the types are {', '.join(dt.BITS)}")


class ModelFile:
    """A parsed model, and a snapshot of each file that it has read. `path` is None for a `ModelProto`."""

    def __init__(self, source: Any) -> None:
        self._external: dict[str, Snapshot] = {}
        self.path: Path | None = None
        self._left_out: list[Span | None] = []
        if isinstance(source, onnx.ModelProto):
            self.proto = source
        elif isinstance(source, str | os.PathLike):
            self.path = Path(source)
            self.proto = self._parse(self.path)
        else:
            raise ModelError(f"expected the path of an ONNX file or an onnx.ModelProto, not {type(source).__name__}")
        if not self.proto.graph.output:
            raise ModelError(f"{self.path or 'this ModelProto'} is not an ONNX model: it has no graph with outputs")
        self._functions = {(each.domain, each.name, each.overload): each for each in self.proto.functions}

    def function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        """The model's own function that a node calls, if any."""
        return self._functions.get((node.domain, node.op_type, node.overload))

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """Without the weights, which old models list too."""
        weights = {tensor.name for tensor in self.proto.graph.initializer}
        return [info for info in self.proto.graph.input if info.name not in weights]

    @property
    def digest(self) -> str:
        return self._file.digest

    @property
    def external_digests(self) -> dict[str, str | None]:
        """Of every file of weights, by the location that the model gives. None for one that has not been read."""
        locations = (_external_entries(tensor).get("location", "") for tensor in _external_tensors(self.proto))
        usable = (location for location in locations if isinstance(location, str) and "\0" not in location)
        return {each: self._external[each].digest if each in self._external else None for each in usable}

    @property
    def external_paths(self) -> tuple[str, ...]:
        folder = self.path and self.path.absolute().parent
        return tuple(str(folder / location) for location in self.external_digests) if folder else ()

    def whole(self) -> onnx.ModelProto:
        """The model with all its weights inside."""
        if self.path is None:
            return self.proto
        proto = onnx.ModelProto.FromString(bytes(self._file.data))
        for tensor in _external_tensors(proto):
            constant = self.constant(tensor, tensor.name)
            tensor.raw_data = (constant.packed if isinstance(constant, NarrowIntegers) else constant).numpy().tobytes()
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
        return proto

    def _parse(self, path: Path) -> onnx.ModelProto:
        self._file = Snapshot(path)
        try:
            structure, self._left_out = skim(self._file.data)
            return onnx.ModelProto.FromString(structure)
        except (ValueError, DecodeError) as error:
            raise ModelError(f"{path} is not an ONNX model, or is truncated: {error}") from None

    def initializer(self, position: int) -> Constant:
        tensor = self.proto.graph.initializer[position]
        return self.constant(tensor, tensor.name, self._left_out[position] if self._left_out else None)

    def constant(self, tensor: TensorProto, name: str, left_out: Span | None = None) -> Constant:
        """A handle for `tensor`, whose raw data may have been `left_out` in the model's own file."""
        what, shape = f"tensor {name!r}", tuple(tensor.dims)
        bits, dtype = NARROW_TYPES.get(tensor.data_type) or (None, dtype_of(tensor.data_type, what))
        size = -(-math.prod(shape) * bits // 8) if bits else math.prod(shape) * dt.itemsize(dtype)
        stored, layout = ("uint8", (size,)) if bits else (dtype, shape)
        if min(shape, default=0) < 0:
            raise ModelError(f"{what} has a negative dimension: its shape is {list(shape)}")
        fetch: Callable[[], np.ndarray]
        if tensor.data_location == TensorProto.EXTERNAL or left_out:
            file, span = (self._file, left_out) if left_out else self._locate(tensor, what, size)
            if span.stop - span.start != size:
                raise ModelError(f"{what} of shape {list(shape)} needs {size} bytes, but has {span.stop - span.start}")
            fetch = partial(file.fetch, span.start, dt.to_numpy(stored), layout)
        else:
            array = decode_tensor(tensor, what)  # now, since a caller may go on to edit its own proto
            fetch = (pack_bits(array.astype(dtype).reshape(-1), bits) if bits else array).view
        constant = Constant(name, TensorType(as_indices(layout), stored), fetch)
        return NarrowIntegers(constant, shape, bits, dtype) if bits else constant

    def _locate(self, tensor: TensorProto, what: str, size: int) -> tuple[Snapshot, Span]:
        entries = _external_entries(tensor)
        location = entries.get("location", "")
        if self.path is None:
            raise ModelError(f"{what} is stored in the file {location!r}; give the model's path, so that it is found")
        try:
            path = self.path.parent / location
            if location not in self._external:
                if not is_within_reach(self.path, location):
                    raise ModelError(f"{what} is stored in {location!r}, which is outside the model's folder")
                self._external[location] = Snapshot(path)
            start = int(entries.get("offset", 0))
            span = Span(start, start + int(entries.get("length", size)))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ModelError(f"cannot read {what} from {location!r}: {error}") from None
        file = self._external[location]
        if span.stop > (end := len(file.data)) or span.start < 0:
            raise ModelError(f"{what} lies at bytes {span.start} to {span.stop} of {path}, which has only {end}")
        return file, span


def _external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    def tensors_in(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[TensorProto]:
        yield from getattr(body, "initializer", ())
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from tensors_in(attribute.g)

    tensors = (tensor for body in (model.graph, *model.functions) for tensor in tensors_in(body))
    return (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)


def decode_tensor(tensor: TensorProto, what: str) -> np.ndarray:
    try:
        array = numpy_helper.to_array(tensor)
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ModelError(f"the data of {what} do not fit its shape {list(tensor.dims)}: {error}") from None
    array.flags.writeable = False
    return array
