"""Converters of Fourier transforms, their windows, and filter banks."""

import math

from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE
from treadle.ir.graph import Value
from treadle.ops.axes import position

_COSINE_SUMS = {"HannWindow": (0.5, 0.5), "HammingWindow": (25 / 46, 21 / 46), "BlackmanWindow": (0.42, 0.5, 0.08)}
"""The weight of each harmonic. Their signs alternate."""


@converts("DFT")
def _dft(node: Node) -> Value:
    x, inverse, onesided = node.input(), bool(node.attribute("inverse")), bool(node.attribute("onesided"))
    axis = position(node.attribute("axis") if node.opset < 20 else node.number(2, -2), len(x.shape))
    natural = (x.shape[axis] - 1) * 2 if inverse and onesided else x.shape[axis]
    length = natural if node.optional(1) is None else node.size(1)
    node.graph.require(length > 0, "a transform cannot have length {0}", length)
    return node.emit("signal.dft", x, length=length, axis=axis, inverse=inverse, onesided=onesided)


@converts("STFT")
def _stft(node: Node) -> Value:
    x, step, window = node.input(), node.size(1), node.optional(2)
    if len(x.shape) not in (2, 3):
        raise ModelError(f"its signal must have shape [batch, length, 1 or 2], not {list(x.shape)}")
    x = node.graph.respell(x, (*x.shape, ONE)[:3])  # PyTorch leaves the last axis out of a real signal
    length = node.size(3) if node.optional(3) else window.type.size if window else x.shape[1]
    fits = (step > 0) & (length > 0) & (length <= x.shape[1])
    node.graph.require(fits, "cannot cut {0} samples into frames of {1}, {2} apart", x.shape[1], length, step)
    frames = node.emit("signal.frames", x, length=length, step=step, axis=1)
    if window is not None:
        frames = node.emit("multiply", frames, node.graph.reshape(window, (length, ONE)))
    return node.emit("signal.dft", frames, onesided=bool(node.attribute("onesided")))


@converts(*_COSINE_SUMS)
def _window(node: Node) -> Value:
    emit, length = node.emit, node.size(0)
    first, second, *others = _COSINE_SUMS[node.op_type]
    period = node.graph.cast(node.graph.scalar(length if node.attribute("periodic") else length - 1), "float64")
    turns = emit("divide", emit("arange", length, dtype="float64"), period)
    total: Value = scalar(node.attribute("alpha", first), "float64")
    for harmonic, weight in enumerate((node.attribute("beta", second), *others), 1):
        wave = emit("cos", emit("multiply", turns, scalar(math.tau * harmonic, "float64")))
        total = emit("add", total, emit("multiply", wave, scalar(weight * (-1) ** harmonic, "float64")))
    return node.graph.cast(total, dtype_of(node.attribute("output_datatype"), "its result"))


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Value:
    """The edges are evenly spaced in `log(1 + hertz / 700)`, and stop one step short of the top, as ONNX's do."""
    emit, count, knee = node.emit, node.size(0) + 2, scalar(700, "float64")

    def real(x: Value) -> Value:
        return node.graph.cast(node.graph.reshape(x, ()), "float64")

    low, high = (emit("log1p", emit("divide", real(node.input(position)), knee)) for position in (3, 4))
    step = emit("divide", emit("subtract", high, low), real(node.graph.scalar(count)))
    mels = emit("add", emit("multiply", emit("arange", count, dtype="float64"), step), low)
    hertz, length = emit("multiply", emit("expm1", mels), knee), node.size(1)
    edges = emit("floor_divide", emit("multiply", hertz, real(node.graph.scalar(length + 1))), real(node.input(2)))
    dtype = dtype_of(node.attribute("output_datatype"), "its result")
    return emit("signal.triangular_filters", edges, bins=length // 2 + 1, dtype=dtype)
