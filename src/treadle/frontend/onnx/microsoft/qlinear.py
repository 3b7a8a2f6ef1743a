"""Converters of what the static quantiser writes. Each dequantises, applies a standard operator, and quantises."""

from typing import Any

from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.microsoft.domain import (
    CONVOLUTION,
    DOMAIN,
    WINDOW,
    channels_first,
    channels_last,
    given,
    standard,
)
from treadle.frontend.onnx.node import VARIADIC, Node, converts_extension
from treadle.ir.graph import Value

_UNARY = "X X_scale X_zero_point Y_scale", "Y_zero_point"
_BINARY = "A A_scale A_zero_point B B_scale B_zero_point C_scale", "C_zero_point"
_POOL = {**WINDOW, "ceil_mode": int, "count_include_pad": int}


@converts_extension(DOMAIN, "QuantizeLinear", "x y_scale", "y_zero_point", axis=1)
@converts_extension(DOMAIN, "DequantizeLinear", "x x_scale", "x_zero_point", axis=1)
def _linear(node: Node) -> Value:
    """These took 16 and 4 bits before ONNX's own did."""
    return standard(node, node.op_type, node.input(0), node.input(1), node.optional(2), axis=node.attribute("axis"))


def _real(node: Node, place: int, axis: int = 1) -> Value:
    """An input, whose scale and zero point follow it."""
    x, scale = node.input(place), node.input(place + 1)
    return standard(node, "DequantizeLinear", x, scale, node.optional(place + 2), axis=axis)


def _quantized(node: Node, x: Value, scale: int, like: int = 0) -> Value:
    """With no zero point after the input `scale`, the result has the type of the input `like`."""
    zero = node.optional(scale + 1) or scalar(0, node.input(like).dtype)
    return standard(node, "QuantizeLinear", x, node.input(scale), zero)


def _unary(node: Node, **attributes: Any) -> Value:
    x, is_nhwc = _real(node, 0), node.choice("channels_last", (0, 1))
    result = standard(
        node, node.op_type.removeprefix("QLinear"), channels_first(node, x) if is_nhwc else x, **attributes
    )
    return _quantized(node, channels_last(node, result) if is_nhwc else result, 3)


@converts_extension(DOMAIN, "QLinearSigmoid", *_UNARY)
@converts_extension(DOMAIN, "QLinearLeakyRelu", *_UNARY, alpha=0.01)
@converts_extension(DOMAIN, "QLinearGlobalAveragePool", *_UNARY, channels_last=0)
def _plain(node: Node) -> Value:
    return _unary(node, alpha=node.attribute("alpha"))


@converts_extension(DOMAIN, "QLinearSoftmax", *_UNARY, axis=-1, opset=13)
def _softmax(node: Node) -> Value:
    return _unary(node, axis=node.attribute("axis"), opset=11 if node.attribute("opset") < 13 else 13)


@converts_extension(DOMAIN, "QLinearAveragePool", *_UNARY, channels_last=0, **_POOL)
def _average_pool(node: Node) -> Value:
    return _unary(node, **given(node, _POOL))


@converts_extension(DOMAIN, "QLinearReduceMean", *_UNARY, axes=list[int], keepdims=1)
def _reduce_mean(node: Node) -> Value:
    return _unary(node, opset=13, **given(node, ("axes", "keepdims")))


@converts_extension(DOMAIN, "QLinearAdd", *_BINARY)
@converts_extension(DOMAIN, "QLinearMul", *_BINARY)
def _binary(node: Node) -> Value:
    return _quantized(node, standard(node, node.op_type.removeprefix("QLinear"), _real(node, 0), _real(node, 3)), 6)


@converts_extension(
    DOMAIN, "QLinearWhere", "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"
)
def _where(node: Node) -> Value:
    return _quantized(node, standard(node, "Where", node.input(), _real(node, 1), _real(node, 4)), 7, like=1)


@converts_extension(DOMAIN, "QLinearConcat", "Y_scale Y_zero_point inputs", VARIADIC, axis=int)
def _concat(node: Node) -> Value:
    if node.input_count % 3 != 2:
        raise ModelError("each tensor that it joins needs a scale and a zero point")
    parts = [_real(node, place) for place in range(2, node.input_count, 3)]
    return _quantized(node, standard(node, "Concat", *parts, axis=node.attribute("axis")), 0, like=2)


@converts_extension(
    DOMAIN,
    "QGemm",
    "A a_scale a_zero_point B b_scale b_zero_point",
    "C y_scale y_zero_point",
    alpha=1.0,
    transA=0,
    transB=0,
)
def _gemm(node: Node) -> Value:
    """The weights' scales are for the result's columns, and the bias counts in the same steps as the sums do."""
    a, b, bias = _real(node, 0), _real(node, 3, axis=0 if node.attribute("transB") else 1), node.optional(6)
    if bias is not None:
        step = node.emit("multiply", node.input(1), node.input(4))
        bias = node.emit("multiply", node.graph.cast(bias, step.dtype), step)
    attributes = given(node, ("alpha", "transA", "transB"))
    result = standard(node, "Gemm", a, b, bias, beta=attributes["alpha"], **attributes)
    return _quantized(node, result, 7) if node.has_input(7) else result


@converts_extension(
    DOMAIN,
    "QLinearConv",
    "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point",
    "B",
    channels_last=0,
    **CONVOLUTION,
)
def _conv(node: Node) -> Value:
    is_nhwc, others = node.choice("channels_last", (0, 1)), map(node.optional, range(1, 9))
    x = channels_first(node, node.input()) if is_nhwc else node.input()
    result = standard(node, "QLinearConv", x, *others, **given(node, CONVOLUTION))
    return channels_last(node, result) if is_nhwc else result
