"""Activation functions. Each keeps NaN, and is finite wherever its true value is."""

import math
from collections.abc import Callable

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, Expr, call, maximum, minimum, select
from treadle.ir.graph import OpKind
from treadle.ops.accumulation import widened
from treadle.ops.axes import position, stage
from treadle.ops.broadcasting import broadcast_index
from treadle.ops.elementwise import pointwise
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor


def _activation(op: str, data: Tensor, function: Callable[[Expr], Expr], name: str) -> Tensor:
    """Halves are rounded once, at the end."""
    require_dtype(op, dt.FLOATS, data)
    return pointwise(lambda x: function(widened(x)).astype(data.dtype), [data], name)


def _ramp(x: Expr, slope: float, offset: float) -> Expr:
    return minimum(maximum(x * slope + offset, 0), 1)


@operator("nn.relu", OpKind.ELEMENTWISE)
def relu(data: Tensor, name: str = "T_relu") -> Tensor:
    return pointwise(lambda x: maximum(x, te.const(0, x.dtype)), [data], name)


@operator("nn.leakyrelu", OpKind.ELEMENTWISE)
def leakyrelu(data: Tensor, alpha: float = 0.01, name: str = "T_leakyrelu") -> Tensor:
    return _activation("leakyrelu", data, lambda x: select(x < 0, x * alpha, x), name)


@operator("nn.prelu", OpKind.INJECTIVE)
def prelu(data: Tensor, alpha: Tensor, axis: int = 1, name: str = "T_prelu") -> Tensor:
    """`leakyrelu` with a slope for each position along `axis`, or one for all."""
    require_dtype("prelu", dt.FLOATS, data, alpha)
    axis = position(axis, data.ndim)
    if alpha.ndim != 1 or not (alpha.shape[0] is ONE or equal(alpha.shape[0], data.shape[axis])):
        raise ScriptError(f"prelu needs 1 or {data.shape[axis]} slopes, not a tensor of shape {list(alpha.shape)}")

    def element(index: tuple[Expr, ...]) -> Expr:
        x = data[index]
        return select(x < 0, x * alpha[broadcast_index(alpha.shape, [index[axis]])], x)

    return stage(data.shape, element, name)


@operator("nn.elu", OpKind.ELEMENTWISE)
def elu(data: Tensor, alpha: float = 1.0, name: str = "T_elu") -> Tensor:
    return _activation("elu", data, lambda x: select(x < 0, call("expm1", x) * alpha, x), name)


@operator("sigmoid", OpKind.ELEMENTWISE)
def sigmoid(x: Tensor, name: str = "T_sigmoid") -> Tensor:
    return _activation("sigmoid", x, te.sigmoid, name)


@operator("nn.silu", OpKind.ELEMENTWISE)
def silu(data: Tensor, name: str = "T_silu") -> Tensor:
    return _activation("silu", data, lambda x: x / (1 + te.exp(-x)), name)


@operator("nn.gelu", OpKind.ELEMENTWISE)
def gelu(data: Tensor, name: str = "T_gelu") -> Tensor:
    return _activation("gelu", data, lambda x: x * (te.erf(x * math.sqrt(0.5)) * 0.5 + 0.5), name)


@operator("nn.gelu_tanh", OpKind.ELEMENTWISE)
def gelu_tanh(data: Tensor, name: str = "T_gelu_tanh") -> Tensor:
    slope = math.sqrt(2 / math.pi)

    def element(x: Expr) -> Expr:
        return x * (te.tanh(x * (x * x * (0.044715 * slope) + slope)) * 0.5 + 0.5)

    return _activation("gelu_tanh", data, element, name)


@operator("nn.softplus", OpKind.ELEMENTWISE)
def softplus(data: Tensor, beta: float = 1.0, threshold: float = 20.0, name: str = "T_softplus") -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, taken to be `x` where `beta * x` exceeds `threshold`."""
    if beta == 0:
        raise ScriptError("softplus divides by beta, so that cannot be 0")

    def element(x: Expr) -> Expr:
        y = x * beta
        return select(y > threshold, x, (maximum(y, 0) + te.log1p(te.exp(-te.abs(y)))) * (1 / beta))

    return _activation("softplus", data, element, name)


@operator("nn.hardsigmoid", OpKind.ELEMENTWISE)
def hardsigmoid(data: Tensor, alpha: float = 1 / 6, beta: float = 0.5, name: str = "T_hardsigmoid") -> Tensor:
    return _activation("hardsigmoid", data, lambda x: _ramp(x, alpha, beta), name)


@operator("nn.hardswish", OpKind.ELEMENTWISE)
def hardswish(data: Tensor, name: str = "T_hardswish") -> Tensor:
    return _activation("hardswish", data, lambda x: x * _ramp(x, 1 / 6, 0.5), name)


@operator("nn.softsign", OpKind.ELEMENTWISE)
def softsign(data: Tensor, name: str = "T_softsign") -> Tensor:
    return _activation("softsign", data, lambda x: x / (1 + te.abs(x)), name)


@operator("nn.thresholded_relu", OpKind.ELEMENTWISE)
def thresholded_relu(data: Tensor, alpha: float = 1.0, name: str = "T_thresholded_relu") -> Tensor:
    return _activation("thresholded_relu", data, lambda x: select(x <= alpha, 0, x), name)
