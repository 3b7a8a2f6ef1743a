"""Converting a node by a user's `te` definition, which becomes a kernel of the module."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from onnx import NodeProto, TensorProto

from treadle import te
from treadle.errors import ScriptError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.onnx.files import ModelFile
from treadle.frontend.onnx.node import attribute_value
from treadle.ir.expr import Var
from treadle.ir.graph import KernelCall, TensorType, Value
from treadle.ir.names import NameSupply
from treadle.ops.axes import stage
from treadle.ops.operator import placeholders


def call_definition(
    definition: Callable[..., Any], node: NodeProto, inputs: Sequence[Value | None], graph: Emitter, model: ModelFile
) -> Sequence[Value]:
    args = tuple(graph.materialize(value) for value in inputs if value)
    tensors = placeholders([arg.type for arg in args])
    given, attributes = iter(tensors), {each.name: attribute_value(each) for each in node.attribute}
    attributes |= {key: model.constant(x, key).numpy() for key, x in attributes.items() if isinstance(x, TensorProto)}
    try:
        call = inspect.signature(definition).bind(*(value and next(given) for value in inputs), **attributes)
    except TypeError as error:
        raise UnsupportedError(f"its registered definition does not take its inputs and attributes: {error}") from None
    defined = definition(*call.args, **call.kwargs)
    results = list(defined) if isinstance(defined, tuple | list) else [defined]
    if not results or not all(isinstance(result, te.Tensor) for result in results):
        raise ScriptError("its registered definition must return a te tensor, or a tuple of them")
    for position, result in enumerate(results):
        if result in (*tensors, *results[:position]):
            results[position] = stage(result.shape, result.__getitem__, "T_copy")
    func = te.create_prim_func([*tensors, *results]).with_attr("fused_ops", (node.op_type,))
    name = NameSupply(("main", *graph.kernels)).fresh(re.sub(r"\W|^(?=\d)", "_", node.op_type, flags=re.ASCII))
    graph.kernels[name] = func
    sizes = tuple(param for param in func.params if isinstance(param, Var))
    values = tuple(Value(name, TensorType(result.shape, result.dtype)) for result in results)
    return graph.builder.add(KernelCall(name, args, sizes), values)
