"""Converters of operators that make a tensor from attributes and shapes."""

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import ModelError
from treadle.frontend.builder.composites import progression, progression_up_to
from treadle.frontend.builder.data import is_from_data
from treadle.frontend.builder.folding import is_scalar_constant, tensor_of
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.narrow_integers import refuse_narrow
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import Const, maximum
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
    refuse_narrow([fill])
    if not is_scalar_constant(fill):
        raise ModelError("its value must have one element")
    value = Const(fill.numpy().reshape(-1)[0], fill.dtype)
    return node.emit("full", shape=node.sizes(0), fill_value=value, dtype=fill.dtype)


@converts("Range")
def _range(node: Node) -> Value:
    node.ignore("stash_type")  # fractional steps are always taken in float64
    graph, dtype = node.graph, node.input().dtype
    if dtype in dt.INTEGERS:
        start, end, step = map(node.integer, range(3))
        if isinstance(step, Const) and not is_from_data(start) and not is_from_data(end):
            return node.emit("arange", start=start, end=end, step=step.value, dtype=dtype)
        graph.require(step != 0, "its step cannot be 0")
        count = graph.size(maximum(-((start - end) // step), 0))
        return graph.cast(progression(graph, graph.scalar(start), graph.scalar(step), count), dtype)
    if all(isinstance(each, Constant) for each in node.inputs):
        return node.emit("arange", start=node.number(0), end=node.number(1), step=node.number(2), dtype=dtype)
    first, limit, delta = (graph.cast(graph.reshape(each, ()), "float64") for each in node.inputs)
    return graph.cast(progression_up_to(graph, first, limit, delta), dtype)


@converts("EyeLike")
def _eye_like(node: Node) -> Value:
    x, code = node.input(), node.attribute("dtype")
    if len(x.shape) != 2:
        raise ModelError(f"it needs a matrix, not a tensor of shape {list(x.shape)}")
    ones = node.emit("ones", shape=x.shape, dtype=x.dtype if code is None else dtype_of(code, "its result"))
    return node.emit("tril", node.emit("triu", ones, k=node.attribute("k")), k=node.attribute("k"))


@converts("Shape")
def _shape(node: Node) -> Value:
    sizes = node.input().shape[node.attribute("start") : node.attribute("end")]
    return tensor_of(sizes, [len(sizes)])


@converts("Size")
def _size(node: Node) -> Value:
    return tensor_of([simplify(node.input().type.size)], [])
