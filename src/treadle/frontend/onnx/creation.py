"""Converters of operators that make a tensor from attributes and shapes."""

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import ModelError
from treadle.frontend.onnx.folding import tensor_of
from treadle.frontend.onnx.node import Node, converts, is_scalar_constant
from treadle.ir.expr import Const
from treadle.ir.graph import Constant, Value

_LITERALS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@converts("Constant")
def _constant(node: Node) -> Value:
    given = {name: value for name in ("value", *_LITERALS) if (value := node.attribute(name)) is not None}
    node.require_all_read()
    if len(given) != 1:
        raise ModelError(f"it must have one value, not {len(given)}")
    ((name, value),) = given.items()
    if name == "value":
        return node.model.constant(value, node.outputs[0])
    return Constant.of(np.array(value, _LITERALS[name]))


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Value:
    if (tensor := node.attribute("value")) is None:
        return node.emit("zeros", shape=node.sizes(0))
    fill = node.model.constant(tensor, "value")
    if not is_scalar_constant(fill):
        raise ModelError("its value must have one element")
    value = Const(fill.numpy().reshape(-1)[0], fill.dtype)
    return node.emit("full", shape=node.sizes(0), fill_value=value, dtype=fill.dtype)


@converts("Range")
def _range(node: Node) -> Value:
    node.ignore("stash_type")  # fractional steps are always taken in float64
    dtype = node.input().dtype
    start, end = map(node.number if dtype in dt.FLOATS else node.size, (0, 1))
    return node.emit("arange", start=start, end=end, step=node.number(2), dtype=dtype)


@converts("Shape")
def _shape(node: Node) -> Value:
    sizes = node.input().shape[node.attribute("start") : node.attribute("end")]
    return tensor_of(sizes, [len(sizes)])


@converts("Size")
def _size(node: Node) -> Value:
    return tensor_of([simplify(node.input().type.size)], [])
