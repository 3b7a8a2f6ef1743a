"""Converters of integer matmuls with results in floats, and of the LSTM that is made of them."""

from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.recurrence import Matmul
from treadle.frontend.onnx.microsoft.domain import DOMAIN, of_rank, standard, standard_results, with_bias
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.frontend.onnx.recurrent import recurrent_layer
from treadle.ir.expr import ONE, Expr
from treadle.ir.graph import Constant, Value

Quantized = tuple[Value, Value, Value | None]
"""Bytes, their scale and their zero point."""


def per_tensor(node: Node, data: int, scale: int, zero: int) -> Quantized:
    """The inputs at these positions, as a matmul's A."""

    def parameter(place: int) -> Value:
        if (x := node.input(place)).type.size is not ONE:
            raise UnsupportedError(f"its input {node.input_name(place)} must have one element, not {list(x.shape)}")
        return node.graph.respell(x, ())

    return node.input(data), parameter(scale), parameter(zero) if node.has_input(zero) else None


def per_column(node: Node, data: int, scale: int, zero: int) -> Quantized:
    """The inputs at these positions, as a matmul's B."""
    b = node.input(data)

    def parameter(place: int) -> Value:
        if (x := node.input(place)).type.size is ONE:
            return node.graph.respell(x, ())
        if len(b.shape) < 2 or len(x.shape) not in (1, len(b.shape)) or x.shape[-2:-1] not in ((), (ONE,)):
            what = f"its input {node.input_name(place)} of shape {list(x.shape)}"
            raise UnsupportedError(f"{what} is neither for all of a tensor of {list(b.shape)} nor for its columns")
        return node.graph.shaped(x, (*b.shape[:-2], ONE, b.shape[-1])[-len(x.shape) :])

    return b, parameter(scale), parameter(zero) if node.has_input(zero) else None


def scaled_matmul(node: Node, a: Quantized, b: Quantized) -> Value:
    """In float32, and spelled as the quantiser spells it in standard operators, which the passes know."""
    if wrong := [x.dtype for x in (a[0], b[0]) if x.dtype not in ("int8", "uint8")]:
        raise ModelError(f"it multiplies int8 or uint8, not {wrong[0]}")
    sums = standard(node, "MatMulInteger", a[0], b[0], a[2], b[2])
    sums, a_scale, b_scale = (node.graph.cast(x, "float32") for x in (sums, a[1], b[1]))
    return node.emit("multiply", sums, node.emit("multiply", a_scale, b_scale))


def _dynamic_matmul(node: Node, a: Value, b: Quantized) -> Value:
    data, scale, zero = standard_results(node, "DynamicQuantizeLinear", [node.graph.cast(a, "float32")], 3)
    return scaled_matmul(node, (data, scale, zero), b)


@converts_extension(DOMAIN, "MatMulIntegerToFloat", "A B a_scale b_scale", "a_zero_point b_zero_point bias")
def _matmul_integer_to_float(node: Node) -> Value:
    result = scaled_matmul(node, per_tensor(node, 0, 2, 4), per_column(node, 1, 3, 5))
    return node.graph.cast(with_bias(node, result, 6), node.input(2).dtype)


@converts_extension(DOMAIN, "DynamicQuantizeMatMul", "A B b_scale", "b_zero_point bias")
def _dynamic_quantize_matmul(node: Node) -> Value:
    result = _dynamic_matmul(node, node.input(), per_column(node, 1, 2, 3))
    return node.graph.cast(with_bias(node, result, 4), node.input().dtype)


def _row(node: Node, x: Value, number: int) -> Value:
    """A constant stays one, since the integer matmul looks at its zero point."""
    if isinstance(x, Constant):
        return Constant.of(x.numpy()[number, ...])
    return node.graph.respell(node.graph.cut(x, 0, number, number + 1), x.shape[1:])


def _lstm_weights(node: Node, place: int, number: int, shape: tuple[Expr, ...]) -> tuple[Value, Matmul]:
    """Each matmul quantises its own A: the inputs of all the steps at once, and the state at each step."""
    count, _, width = shape

    def parameter(place: int) -> Value:
        x = of_rank(node, place, 1, 2)
        return _row(node, node.graph.shaped(x, (count, width)[: len(x.shape)]), number)

    scale, zero = parameter(6 + 2 * place), parameter(7 + 2 * place)

    def matmul(graph: Emitter, a: Value, b: Value) -> Value:
        return _dynamic_matmul(node.within(graph), a, (b, scale, zero))

    return _row(node, node.graph.shaped(node.input(place), shape), number), matmul


@converts_extension(
    DOMAIN,
    "DynamicQuantizeLSTM",
    "X W R B sequence_lens initial_h initial_c P W_scale W_zero_point R_scale R_zero_point",
    activation_alpha=list[float],
    activation_beta=list[float],
    activations=list[str],
    clip=float,
    direction=str,
    hidden_size=int,
    input_forget=0,
)
def _dynamic_quantize_lstm(node: Node) -> list[Value]:
    x, emit = of_rank(node, 0, 3), node.emit
    if (lengths := node.optional(4)) is not None:  # the steps after the longest sequence have no say in the scale
        times = node.graph.respell(emit("arange", x.shape[0], dtype=lengths.dtype), (x.shape[0], ONE, ONE))
        x = emit("where", emit("less", times, emit("max", lengths)), x, scalar(0, x.dtype))
    return recurrent_layer(node, "LSTM", x, of_rank(node, 2, 3).shape[1], _lstm_weights)
