"""Converters of matmuls, convolutions and pools with an activation, a permutation or a factor fused in."""

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.composites import matrix_product
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import transposed
from treadle.frontend.onnx.microsoft.domain import (
    CONVOLUTION,
    DOMAIN,
    WINDOW,
    channels_first,
    channels_last,
    given,
    standard,
)
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.ir.graph import Value

_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("", "Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""The parameters of each, in the order of `activation_params`."""
_FUSED_CONVOLUTION = {**CONVOLUTION, "activation": str, "activation_params": list[float]}
_GEMM = {"alpha": float, "beta": float, "transA": int, "transB": int}
_POOL = {**WINDOW, "dilations": list[int], "ceil_mode": int}


def _activated(node: Node, x: Value, name: str, parameters: list[float]) -> Value:
    wanted = _ACTIVATIONS[name]
    if len(parameters) != len(wanted):
        raise ModelError(f"the activation {name!r} takes {len(wanted)} parameter(s), not {len(parameters)}")
    if name == "Clip":
        return node.emit("clip", x, min=parameters[0], max=parameters[1])
    return standard(node, name, x, **dict(zip(wanted, parameters))) if name else x


@converts_extension(DOMAIN, "FusedConv", "X W", "B Z", **_FUSED_CONVOLUTION)
@converts_extension(DOMAIN, "NhwcFusedConv", "X W", "B Z", **_FUSED_CONVOLUTION)
def _fused_conv(node: Node) -> Value:
    is_nhwc = node.op_type == "NhwcFusedConv"
    x = channels_first(node, node.input()) if is_nhwc else node.input()
    result = standard(node, "Conv", x, node.input(1), node.optional(2), **given(node, CONVOLUTION))
    result = channels_last(node, result) if is_nhwc else result
    if node.has_input(3):
        result = node.emit("add", result, node.graph.shaped(node.input(3), result.shape))
    return _activated(node, result, node.choice("activation", _ACTIVATIONS), node.attribute("activation_params", []))


@converts_extension(DOMAIN, "NhwcConv", "X W", "B", **CONVOLUTION)
def _nhwc_conv(node: Node) -> Value:
    """The filters have their channels last too, whatever the schema says: that is how the optimiser writes them."""
    x, weight = (channels_first(node, node.input(place)) for place in (0, 1))
    return channels_last(node, standard(node, "Conv", x, weight, node.optional(2), **given(node, CONVOLUTION)))


@converts_extension(DOMAIN, "NhwcMaxPool", "x", **_POOL)
def _nhwc_max_pool(node: Node) -> Value:
    return channels_last(node, standard(node, "MaxPool", channels_first(node, node.input()), **given(node, _POOL)))


@converts_extension(
    DOMAIN,
    "FusedGemm",
    "A B",
    "C",
    activation=str,
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
    **_GEMM,
)
def _fused_gemm(node: Node) -> Value:
    result = standard(node, "Gemm", node.input(0), node.input(1), node.optional(2), **given(node, _GEMM))
    name = node.choice("activation", [each for each in _ACTIVATIONS if each != "Clip"])
    parameters = [node.attribute(f"activation_{each}") for each in _ACTIVATIONS[name]]
    return _activated(node, result, name, [each for each in parameters if each is not None])


def _operand(node: Node, place: int, letter: str) -> Value:
    """`transBatch` says that the rows are the first axis, and it applies before `trans`."""
    x = node.input(place)
    if node.choice(f"transBatch{letter}", (0, 1)):
        if len(x.shape) < 3 or len(x.shape) != len(node.input(1 - place).shape):
            raise ModelError(f"transBatch{letter} needs operands of one rank, which is at least 3")
        x = node.graph.moved(x, 0, len(x.shape) - 2)
    return transposed(node.graph, x) if node.attribute(f"trans{letter}") else x


@converts_extension(DOMAIN, "FusedMatMul", "A B", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
@converts_extension(DOMAIN, "TransposeMatMul", "A B", alpha=1.0, transA=0, transB=0)
def _fused_matmul(node: Node) -> Value:
    a, b, alpha = _operand(node, 0, "A"), _operand(node, 1, "B"), node.attribute("alpha")
    if a.dtype not in dt.FLOATS:
        raise ModelError(f"it works on floats, not on {a.dtype}")
    if alpha == 1:
        return matrix_product(node.graph, a, b)
    sums = matrix_product(node.graph, a, b, dt.accumulator(a.dtype) if dt.is_half(a.dtype) else None)
    return node.graph.cast(node.emit("multiply", sums, scalar(alpha, sums.dtype)), a.dtype)
