"""Converters of the random operators. One with a seed draws the same numbers in every call, and any other new ones."""

import zlib
from collections.abc import Sequence
from typing import Any

from onnx import FunctionProto, NodeProto

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.node import Node, converts
from treadle.frontend.onnx.ordering import subgraphs
from treadle.ir.graph import Value

_KEYS_APART = 0x9E3779B1
_STREAMS_APART = 0x2545F4914F6CDD1D
_DISTRIBUTIONS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")


def is_random(node: NodeProto, functions: Sequence[FunctionProto]) -> bool:
    """Whether a node draws random numbers, itself or in a subgraph or one of the model's `functions`."""
    called = (each for each in functions if (each.domain, each.name) == (node.domain, node.op_type))
    inner = [*(graph.node for graph in subgraphs(node)), *(function.node for function in called)]
    is_drawing = node.op_type in (*_DISTRIBUTIONS, "Bernoulli", "Multinomial")
    return is_drawing or any(is_random(each, functions) for nodes in inner for each in nodes)


def _draw(node: Node, distribution: str, shape: Sequence[Any], dtype: str) -> Value:
    """The key is the node's seed, or else the call's and a stream's, with the iteration of each loop around."""
    if (seed := node.attribute("seed")) is None:
        key = node.emit("add", node.scope.seed, scalar(next(node.scope.streams) * _STREAMS_APART, "int64"))
    else:
        key = node.graph.scalar(zlib.crc32(ascii(seed).encode()))
    for number in node.scope.iterations:
        key = node.emit("add", node.emit("multiply", key, node.graph.scalar(_KEYS_APART)), number)
    return node.emit(f"random.{distribution}", key, shape=shape, dtype=dtype)


@converts(*_DISTRIBUTIONS)
def _random(node: Node) -> Value:
    code, shape = node.attribute("dtype"), node.input().shape if node.has_input(0) else node.attribute("shape")
    dtype = node.input().dtype if code is None else dtype_of(code, "its result")
    if "Normal" in node.op_type:
        unit, scale, shift = _draw(node, "normal", shape, dtype), node.attribute("scale"), node.attribute("mean")
    else:
        unit, shift = _draw(node, "uniform", shape, dtype), node.attribute("low")
        scale = node.attribute("high") - shift
    return node.emit("add", node.emit("multiply", unit, scalar(scale, dtype)), scalar(shift, dtype))


@converts("Bernoulli")
def _bernoulli(node: Node) -> Value:
    chances, code = node.input(), node.attribute("dtype")
    wide = node.graph.cast(chances, dt.accumulator(chances.dtype))
    drawn = node.emit("less", _draw(node, "uniform", wide.shape, wide.dtype), wide)
    return node.graph.cast(drawn, chances.dtype if code is None else dtype_of(code, "its result"))


@converts("Multinomial")
def _multinomial(node: Node) -> Value:
    """The greatest of the logits, once each has Gumbel noise added, is a sample."""
    graph, logits = node.graph, node.input()
    if len(logits.shape) != 2:
        raise ModelError(f"it needs a matrix, not a tensor of shape {list(logits.shape)}")
    batch, classes = logits.shape
    unit = _draw(node, "uniform", (batch, node.attribute("sample_size"), classes), "float64")
    noise = node.emit("log", node.emit("negative", node.emit("log", unit)))
    noisy = node.emit("subtract", graph.respell(graph.cast(logits, "float64"), (batch, 1, classes)), noise)
    return graph.cast(node.emit("argmax", noisy, axis=2), dtype_of(node.attribute("dtype"), "its result"))
