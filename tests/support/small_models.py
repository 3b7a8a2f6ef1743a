"""Small ONNX models for the driver's tests, with what NumPy makes of them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def make_model(nodes, inputs, outputs, weights=None):
    """`inputs` gives each name's dtype and shape, and `weights` each name's array."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s)
            for n, (t, s) in inputs.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.UNDEFINED, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def perceptron(rows="n", width=50, layers=3, seed=0):
    """The model, whose input is x and output y, and the same function in NumPy."""
    rng = np.random.default_rng(seed)
    weights = {f"w{i}": (rng.standard_normal((width, width)) / width**0.5).astype(np.float32) for i in range(layers)}
    names = ["x", *(f"h{i}" for i in range(layers - 1)), "y"]
    nodes = []
    for i in range(layers):
        nodes.append(helper.make_node("MatMul", [names[i], f"w{i}"], [f"p{i}"], f"product{i}"))
        nodes.append(helper.make_node("Relu", [f"p{i}"], [names[i + 1]], f"relu{i}"))

    def reference(x):
        for weight in weights.values():
            x = np.maximum(x.astype(np.float64) @ weight, 0)
        return x

    return make_model(nodes, {"x": ("float32", (rows, width))}, ["y"], weights), reference


def agrees(model, reference, rows=8, width=50):
    x = np.random.default_rng(rows).standard_normal((rows, width), np.float32)
    return np.allclose(model(x), reference(x), atol=1e-4)
