"""Converters of elementwise operators and activations."""

import math
from functools import partial, reduce

from treadle import dtype as dt
from treadle.errors import UnsupportedError
from treadle.frontend.builder.composites import bitcast, general_power, simple_power
from treadle.frontend.builder.folding import is_scalar_constant, scalar
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.narrow_integers import NarrowIntegers
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.graph import Value

_SAME_NAME = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Floor Greater IsNaN Less Log Round"
_SAME_NAME += " Expm1 Log1p Sigmoid Sign Sin Sinh Sqrt Tan Tanh Where"
_DIRECT = {op_type: op_type.lower() for op_type in _SAME_NAME.split()} | {
    "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Neg": "negative",
    "GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal",
    "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor", "BitwiseNot": "bitwise_not",
    "Relu": "nn.relu", "HardSwish": "nn.hardswish", "Softsign": "nn.softsign",
}  # fmt: skip
_WITH_ATTRIBUTES = {"LeakyRelu": ("alpha",), "Elu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


@converts(*_DIRECT)
def _direct(node: Node) -> Value:
    return node.emit(_DIRECT[node.op_type], *node.inputs)


@converts(*_WITH_ATTRIBUTES)
def _activation(node: Node) -> Value:
    attributes = {name: node.attribute(name) for name in _WITH_ATTRIBUTES[node.op_type]}
    return node.emit(f"nn.{node.op_type.lower()}", node.input(), **attributes)


@converts(*_VARIADIC)
def _variadic(node: Node) -> Value:
    return reduce(partial(node.emit, _VARIADIC[node.op_type]), node.inputs)


@converts("Mean")
def _mean(node: Node) -> Value:
    total = reduce(partial(node.emit, "add"), node.inputs)
    return node.emit("divide", total, scalar(len(node.inputs), total.dtype))


@converts("Reciprocal")
def _reciprocal(node: Node) -> Value:
    return node.emit("divide", scalar(1, node.input().dtype), node.input())


@converts("Mod")
def _mod(node: Node) -> Value:
    return node.emit("mod" if node.choice("fmod", (0, 1)) else "floor_mod", *node.inputs)


@converts("BitShift")
def _bit_shift(node: Node) -> Value:
    return node.emit(f"{node.choice('direction', ('LEFT', 'RIGHT')).lower()}_shift", *node.inputs)


def _radicand(node: Node, x: Value) -> Value:
    """Unlike a square root, a power of one half ignores the sign of a zero or an infinity."""
    is_exempt = node.emit("logical_or", node.emit("isinf", x), node.emit("equal", x, scalar(0, x.dtype)))
    return node.emit("where", is_exempt, node.emit("abs", x), x)


@converts("Pow")
def _pow(node: Node) -> Value:
    graph, (x, y) = node.graph, node.inputs
    if is_scalar_constant(y) and len(y.shape) <= len(x.shape):
        is_root = abs(exponent := node.number(1)) == 0.5 and x.dtype in dt.FLOATS
        if result := simple_power(graph, _radicand(node, x) if is_root else x, exponent):
            return result
    are_integers = x.dtype in dt.INTEGERS and y.dtype in dt.INTEGERS
    dtype = x.dtype if x.dtype == y.dtype else "int64" if are_integers else "float64"
    return graph.cast(general_power(graph, graph.cast(x, dtype), graph.cast(y, dtype)), x.dtype)


@converts("Clip")
def _clip(node: Node) -> Value:
    if node.opset < 11:
        return node.emit("clip", node.input(), min=node.attribute("min"), max=node.attribute("max"))
    x, low, high = node.input(), node.optional(1), node.optional(2)
    if all(bound is None or is_scalar_constant(bound) for bound in (low, high)):
        return node.emit("clip", x, min=low and node.number(1), max=high and node.number(2))
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else node.emit(op, x, node.graph.reshape(bound, ()))
    return x


@converts("IsInf")
def _is_inf(node: Node) -> Value:
    x = node.input()
    signs = [sign for sign, name in ((-1, "detect_negative"), (1, "detect_positive")) if node.attribute(name)]
    if len(signs) == 2:
        return node.emit("isinf", x)
    return node.emit("equal", x, scalar(signs[0] * math.inf if signs else math.nan, x.dtype))


@converts("Cast", "CastLike")
def _cast(node: Node) -> Value:
    node.ignore("saturate", "round_mode")  # these are about 8-bit floats
    dtype = dtype_of(node.attribute("to"), "its result") if node.op_type == "Cast" else node.input(1).dtype
    x = node.input()
    return node.emit("astype", x, dtype=dtype) if isinstance(x, NarrowIntegers) else node.graph.cast(x, dtype)


@converts("BitCast")
def _bit_cast(node: Node) -> Value:
    return bitcast(node.graph, node.input(), dtype_of(node.attribute("to"), "its result"))


@converts("Dropout")
def _dropout(node: Node) -> tuple[Value, ...]:
    node.ignore("ratio", "seed")
    if node.number(2, False):
        raise UnsupportedError("training_mode is not supported; export the model for inference")
    x = node.input()
    dtype = "bool" if node.opset >= 10 else x.dtype
    return (x, node.emit("ones", shape=x.shape, dtype=dtype)) if any(node.outputs[1:]) else (x,)


@converts("Gelu")
def _gelu(node: Node) -> Value:
    return node.emit(
        "nn.gelu" if node.choice("approximate", ("none", "tanh")) == "none" else "nn.gelu_tanh", node.input()
    )


@converts("PRelu")
def _prelu(node: Node) -> Value:
    x, slope = node.inputs
    return node.emit("where", node.emit("less", x, scalar(0, x.dtype)), node.emit("multiply", x, slope), x)


@converts("Selu")
def _selu(node: Node) -> Value:
    unit = node.emit("nn.elu", node.input(), alpha=node.attribute("alpha"))
    return node.emit("multiply", unit, scalar(node.attribute("gamma"), unit.dtype))


@converts("Swish")
def _swish(node: Node) -> Value:
    x, alpha = node.input(), node.attribute("alpha")
    if alpha == 1:
        return node.emit("nn.silu", x)
    return node.emit("multiply", x, node.emit("sigmoid", node.emit("multiply", x, scalar(alpha, x.dtype))))


@converts("Softplus")
def _softplus(node: Node) -> Value:
    """Beyond the threshold, the result rounds to the input."""
    return node.emit("nn.softplus", node.input(), threshold=40.0 if node.input().dtype == "float64" else 20.0)


@converts("Mish")
def _mish(node: Node) -> Value:
    return node.emit("multiply", node.input(), node.emit("tanh", _softplus(node)))


@converts("Celu")
def _celu(node: Node) -> Value:
    x, alpha = node.input(), scalar(node.attribute("alpha"), node.input().dtype)
    below = node.emit("multiply", node.emit("expm1", node.emit("divide", x, alpha)), alpha)
    return node.emit("where", node.emit("less", x, scalar(0, x.dtype)), below, x)


@converts("Shrink")
def _shrink(node: Node) -> Value:
    """The attributes are floats whatever the input is. An integer result is rounded toward zero."""
    emit, cast, x = node.emit, node.graph.cast, node.input()
    real = cast(x, dt.accumulator(x.dtype) if x.dtype in dt.FLOATS else "float64")
    limit, bias = node.attribute("lambd"), node.attribute("bias")
    is_low, is_high = emit("less", real, scalar(-limit, real.dtype)), emit("greater", real, scalar(limit, real.dtype))
    step = emit("where", is_low, scalar(bias, real.dtype), scalar(-bias, real.dtype))
    moved = emit("add", real, step)
    if x.dtype not in dt.FLOATS:  # float64 does not hold every int64, so the sum is of integers
        whole = emit("where", emit("less", moved, scalar(0, real.dtype)), emit("ceil", step), emit("floor", step))
        moved = emit("add", x, cast(cast(whole, "int64"), x.dtype))
    return emit("where", emit("logical_or", is_low, is_high), cast(moved, x.dtype), scalar(0, x.dtype))
