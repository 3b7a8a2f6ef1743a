"""The parameters of an imported graph: their declared shapes, with the sizes that the user has fixed."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from treadle.errors import InputError, ModelError, UnsupportedError
from treadle.frontend.onnx.files import dtype_of
from treadle.ir.expr import SizeVar, as_indices
from treadle.ir.graph import TensorType, Value
from treadle.ir.names import NameSupply
from treadle.ops.slicing import BEYOND_ANY_SIZE

_PLACEHOLDER = re.compile(
    r"\W{0,3}(-\d+|_|none|null|nil|nan|n/a|any|unk|unknown|undefined|unspecified|dyn|dynamic)?\W{0,3}", re.IGNORECASE
)
"""What exporters write for a size that has no name, such as "?" or "<unknown>". Two of these need not be equal."""


def _declared_shape(info: ValueInfoProto, names: NameSupply) -> list[int | str] | None:
    """Each size as a number or a name; None if not even the rank is declared."""
    if info.type.WhichOneof("value") != "tensor_type":
        raise UnsupportedError(f"input {info.name!r} is not a tensor; sequences, maps and optionals are not supported")
    if not info.type.tensor_type.HasField("shape"):
        return None
    shape: list[int | str] = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif not isinstance(dim.dim_param, str):  # protobuf gives bytes for text that is not UTF-8
            raise ModelError(f"the name of a size of input {info.name!r} is not text")
        else:
            is_named = not _PLACEHOLDER.fullmatch(dim.dim_param)
            shape.append(dim.dim_param if is_named else names.fresh(f"{info.name}_dim{axis}"))
    return shape


def _given_shape(name: str, shape: Any) -> list[int | str]:
    try:
        sizes = list(map(operator.index, shape))
    except TypeError:
        sizes = [-1]
    if not all(0 <= size < BEYOND_ANY_SIZE for size in sizes):
        raise InputError(f"the shape of {name!r} must be a sequence of sizes, not {shape!r}")
    return [*sizes]


def parameters(inputs: Sequence[ValueInfoProto], shapes: Mapping[str, Sequence[int]]) -> list[Value]:
    """A value for each input. A named size is one variable wherever it occurs, and is fixed everywhere or nowhere."""
    names = NameSupply(dim.dim_param for info in inputs for dim in info.type.tensor_type.shape.dim)
    declared = {info.name: _declared_shape(info, names) for info in inputs}
    if len(declared) != len(inputs):
        raise ModelError("two inputs of the model have the same name")
    sizes: dict[int | str, Any] = {}
    for name, shape in shapes.items():
        if name not in declared:
            raise InputError(f"{name!r} is not an input of the model; the inputs are {', '.join(declared)}")
        given, own = _given_shape(name, shape), declared[name]
        declared[name] = own = given if own is None else own
        if len(given) != len(own) or any(isinstance(old, int) and old != new for old, new in zip(own, given)):
            raise InputError(f"input {name!r} has shape {own}, so it cannot be fixed to {given}")
        for symbol, size in zip(own, given):
            if sizes.setdefault(symbol, size) != size:
                raise InputError(f"the size {symbol!r} is given as both {sizes[symbol]} and, in {name!r}, {size}")
    values = []
    for info in inputs:
        if (own := declared[info.name]) is None:
            raise InputError(f"the model does not declare the rank of input {info.name!r}; give its shape in shapes")
        dims = as_indices(size if isinstance(size, int) else sizes.setdefault(size, SizeVar(size)) for size in own)
        dtype = dtype_of(info.type.tensor_type.elem_type, f"input {info.name!r}")
        values.append(Value(info.name, TensorType(dims, dtype)))
    return values
