"""Models of one `ai.onnx.ml` node with a symbolic number of rows, and comparing them with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import treadle as td


def model_of(op_type, inputs, domain="ai.onnx.ml", **attributes):
    names, outputs = [f"x{n}" for n in range(len(inputs))], ["y", "scores"][: 1 + op_type.endswith("Classifier")]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        for name, x in zip(names, inputs)
    ]
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)
    graph = helper.make_graph([node], "model", declared, [onnx.ValueInfoProto(name=name) for name in outputs])
    version = {"TreeEnsemble": 5, "CDist": 1}.get(op_type, 4)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, version)], ir_version=10)


def assert_agrees(model, inputs):
    """Returns Treadle's outputs. Where ONNX Runtime gives a map for each row, its values count."""
    feeds, options = {info.name: x for info, x in zip(model.graph.input, inputs)}, onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    wanted = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    found = list(td.compile(model).run(feeds).values())
    for got, want in zip(found, wanted, strict=True):
        want = np.float32([list(row.values()) for row in want]) if isinstance(want, list) else want
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True)
    return found
