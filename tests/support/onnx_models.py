"""Small ONNX models for tests, and ONNX Runtime's answers for them."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import treadle as td


@dataclass
class Fixed:
    """An input of a node that is an initializer. Lists of whole numbers are int64, and of floats float32."""

    value: object

    @property
    def array(self):
        array = np.asarray(self.value)
        return array.astype("float32") if array.dtype == "float64" and array is not self.value else array


def single(op_type, *inputs, opset=20, results=1, **attributes):
    """A model of one node, and its feeds. An input is an array, `Fixed`, or None if it is left out."""
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs) if isinstance(x, np.ndarray)}
    outputs = [f"out{i}" for i in range(results)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, name="node", **attributes)],
        "graph",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x.array, name) for name, x in zip(names, inputs) if isinstance(x, Fixed)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def extension(op_type, *inputs, **attributes):
    """The same for one of ONNX Runtime's own operators."""
    model, feeds = single(op_type, *inputs, domain="com.microsoft", **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feeds


def written(text, opset=20, **initializers):
    """A model from a graph in ONNX's text syntax, less its name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(Fixed(x).array, name) for name, x in initializers.items())
    return model


def expected(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, wanted):
    """`actual` is one array or a tuple, and `wanted` a list."""
    actual = actual if isinstance(actual, tuple) else (actual,)
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in wanted]
    for got, want in zip(actual, wanted):
        if want.dtype.kind == "f":
            tolerance = 4e-3 if want.dtype == "float16" else 2e-5
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def assert_agrees(model, *calls):
    """Compiles a model once, and compares it with ONNX Runtime on each list of inputs. Returns the compiled model."""
    compiled = td.compile(model, threads=1)
    for inputs in calls:
        assert_same(compiled(*inputs), expected(model, {each.name: x for each, x in zip(compiled.inputs, inputs)}))
    return compiled
