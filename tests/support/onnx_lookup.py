"""A tiny ONNX model for the tests of programs that take a file: it looks up rows of a table and multiplies them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4) / 8 - 2
WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) / 4 - 1
IDS = np.array([[3, 0, 9, -1, 5]], np.int64)
EXPECTED = np.maximum(TABLE[IDS] @ WEIGHT, 0)


def save_lookup(path, input_name="ids", output_names=("y",)):
    """The length of the input is symbolic. Every output is `EXPECTED` when the input is `IDS`."""
    nodes = [
        helper.make_node("Gather", ["table", input_name], ["rows"], name="lookup"),
        helper.make_node("MatMul", ["rows", "weight"], ["product"], name="project\x1b[2J"),
        *(helper.make_node("Relu", ["product"], [name]) for name in output_names),
    ]
    graph = helper.make_graph(
        nodes,
        "lookup",
        [helper.make_tensor_value_info(input_name, TensorProto.INT64, [1, "length"])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, "length", 3]) for name in output_names],
        [numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(WEIGHT, "weight")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
