"""The operators of ONNX Runtime's own domain that its quantiser writes, as functions of standard ones.

Each dequantises its operands, applies the operator that it is named after, and quantises the result.
"""

from collections.abc import Sequence

from onnx import FunctionProto, NodeProto, TensorProto, helper

DOMAIN = "com.microsoft"
_OPSET = 19
_OPERATORS: dict[str, tuple[str, int | None, tuple[str, ...]]] = {
    "QLinearAdd": ("Add", 2, ()),
    "QLinearMul": ("Mul", 2, ()),
    "QLinearSigmoid": ("Sigmoid", 1, ()),
    "QLinearSoftmax": ("Softmax", 1, ("axis", "opset")),
    "QLinearLeakyRelu": ("LeakyRelu", 1, ("alpha",)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 1, ()),
    "QLinearConcat": ("Concat", None, ("axis",)),
    "QGemm": ("Gemm", 2, ("alpha", "transA", "transB")),
}
"""The standard operator, how many operands it has if that is fixed, and the attributes that it takes over."""


def runtime_function(node: NodeProto) -> FunctionProto | None:
    """None for any other operator, for an attribute that the standard one lacks, and for a result of no stated type."""
    if node.domain != DOMAIN or node.op_type not in _OPERATORS:
        return None
    op_type, count, allowed = _OPERATORS[node.op_type]
    attributes = [each for each in node.attribute if each.name != "channels_last" or each.i]
    if any(each.name not in allowed for each in attributes):
        return None
    length = len(node.input) if count is None else 3 * count + 2 + (op_type == "Gemm")
    inputs = [f"input{position}" for position in range(length)]
    names = [
        name if position < len(node.input) and node.input[position] else "" for position, name in enumerate(inputs)
    ]
    operands, result = (names[2:], names[:2]) if count is None else (names[: 3 * count], names[-2:])
    if len(result) < 2 or (result[0] and not result[1]):
        return None
    # The scales of a product's weights are for its columns.
    axis = 0 if any(each.name == "transB" and each.i for each in attributes) else 1
    nodes = [
        helper.make_node("DequantizeLinear", operands[start : start + 3], [f"real{start // 3}"], axis=axis)
        for start in range(0, len(operands), 3)
    ]
    core = helper.make_node(op_type, [each.output[0] for each in nodes], ["real"])
    core.attribute.extend(each for each in attributes if each.name != "opset")
    if op_type == "Gemm" and names[6]:
        nodes += _add_bias(core, names)
    is_by_rows = any(each.name == "opset" and each.i < 13 for each in attributes)
    nodes += _softmax_of_rows(core) if is_by_rows else [core]
    if op_type == "Gemm" and not result[0]:
        return _function(node, inputs, nodes)
    nodes.append(helper.make_node("QuantizeLinear", ["real", *result], ["quantized"]))
    return _function(node, inputs, nodes)


def _add_bias(product: NodeProto, names: Sequence[str]) -> list[NodeProto]:
    """The bias counts in the same steps as the sums do. Returns the nodes that compute it."""
    product.input.append("bias")
    product.attribute.extend([helper.make_attribute("beta", x.f) for x in product.attribute if x.name == "alpha"])
    return [
        helper.make_node("Mul", [names[1], names[4]], ["step"]),
        helper.make_node("Cast", [names[6]], ["steps"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["steps", "step"], ["bias"]),
    ]


def _softmax_of_rows(softmax: NodeProto) -> list[NodeProto]:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = next((each.i for each in softmax.attribute), -1)
    return [
        helper.make_node("Flatten", softmax.input, ["rows"], axis=axis),
        helper.make_node("Softmax", ["rows"], ["weights"]),
        helper.make_node("Shape", softmax.input, ["shape"]),
        helper.make_node("Reshape", ["weights", "shape"], softmax.output, allowzero=1),
    ]


def _function(call: NodeProto, inputs: Sequence[str], nodes: Sequence[NodeProto]) -> FunctionProto:
    return helper.make_function(
        DOMAIN, call.op_type, inputs, nodes[-1].output, nodes, [helper.make_opsetid("", _OPSET)]
    )
