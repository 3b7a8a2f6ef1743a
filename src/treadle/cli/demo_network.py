"""The demo's small convolutional network, as a graph and again in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from treadle.ir.builder import GraphBuilder
from treadle.ir.expr import as_indices
from treadle.ir.graph import Constant, TensorType, Value
from treadle.ir.module import Module
from treadle.ops.operator import OPERATORS

IMAGE = (1, 3, 64, 64)
LAYERS = {"stem": (32, 3, 3, 3), "widen": (64, 32, 3, 3), "residual": (64, 64, 3, 3), "classify": (10, 64)}

Weights = Mapping[str, tuple[np.ndarray, np.ndarray]]


def random_weights(rng: np.random.Generator) -> Weights:
    return {name: _random_layer(shape, rng) for name, shape in LAYERS.items()}


def _random_layer(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Weights that keep the activations at about the same size, and a bias."""
    weight = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
    bias = rng.normal(0, 0.1, (shape[0], *[1] * (len(shape) - 2)))
    return weight.astype(np.float32), bias.astype(np.float32)


def as_module(weights: Weights) -> Module:
    image = Value("image", TensorType(as_indices(IMAGE), "float32"))
    builder = GraphBuilder([image])

    def emit(name: str, *args: Any, **attrs: Any) -> Value:
        return builder.emit(OPERATORS[name](*args, **attrs))

    def convolve(x: Value, layer: str) -> Value:
        weight, bias = map(Constant.of, weights[layer])
        return emit("add", emit("nn.conv2d", x, weight, padding=1), bias)

    x = emit("nn.max_pool2d", emit("nn.relu", convolve(image, "stem")), pool_size=2, strides=2)
    x = emit("nn.relu", convolve(x, "widen"))
    x = emit("nn.relu", emit("add", convolve(x, "residual"), x))
    weight, bias = weights["classify"]
    logits = emit("add", emit("matmul", emit("mean", x, (2, 3)), Constant.of(weight.T)), Constant.of(bias))
    return Module({"main": builder.finish([emit("nn.softmax", logits)], ["probabilities"])})


def in_numpy(weights: Weights, image: np.ndarray) -> np.ndarray:
    def convolve(x: np.ndarray, layer: str) -> np.ndarray:
        weight, bias = weights[layer]
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), axis=(2, 3))
        return np.einsum("ncyxij,fcij->nfyx", windows, weight, optimize=True) + bias

    x = np.maximum(convolve(image, "stem"), 0)
    x = sliding_window_view(x, (2, 2), axis=(2, 3))[:, :, ::2, ::2].max(axis=(4, 5))
    x = np.maximum(convolve(x, "widen"), 0)
    x = np.maximum(convolve(x, "residual") + x, 0)
    weight, bias = weights["classify"]
    scores = np.exp(x.mean(axis=(2, 3)) @ weight.T + bias)
    return scores / scores.sum(axis=1, keepdims=True)
