"""`treadle demo`: a small convolutional network with random weights, as a graph and again in NumPy."""

import time
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from treadle import driver
from treadle.cli.bench import describe_timing, time_model, timing_as_json
from treadle.cli.show import kernel_as_json
from treadle.cli.terminal import print_json, progress_report
from treadle.errors import TreadleError
from treadle.ir.builder import GraphBuilder
from treadle.ir.expr import as_indices
from treadle.ir.graph import Constant, TensorType, Value
from treadle.ir.module import Module
from treadle.ops.operator import OPERATORS

IMAGE = (1, 3, 64, 64)
LAYERS = {"stem": (32, 3, 3, 3), "widen": (64, 32, 3, 3), "residual": (64, 64, 3, 3), "classify": (10, 64)}
TOLERANCE = 1e-4
RUNS = 200

Weights = Mapping[str, tuple[np.ndarray, np.ndarray]]


def demo(options: Namespace) -> None:
    """Compile a small built-in network, check it against NumPy, and show how it runs."""
    rng = np.random.default_rng(0)
    weights = {name: _random_layer(shape, rng) for name, shape in LAYERS.items()}
    feeds = {"image": rng.standard_normal(IMAGE, np.float32)}

    start = time.perf_counter()
    with progress_report() as progress:
        model = driver.compile(_network(weights), target=options.target, threads=options.threads, progress=progress)
    compile_seconds = time.perf_counter() - start

    timing, profile = time_model(model, feeds, RUNS), model.profile(feeds)  # before NumPy's threads start to spin
    expected = _network_in_numpy(weights, feeds["image"].astype(np.float64))
    error = float(np.abs(model(feeds["image"]) - expected).max() / np.abs(expected).max())
    if not error <= TOLERANCE:
        raise TreadleError(f"the compiled network differs from NumPy's by {error:.1e}, which is a bug in Treadle")
    busiest = model.kernels[max(profile, key=lambda row: row.flops).name]

    if options.json:
        kernels = [kernel_as_json(kernel) | {"trace": str(kernel.trace)} for kernel in model.kernels]
        print_json(timing_as_json(model, compile_seconds, timing) | {"error": error, "kernels": kernels})
        return
    print(
        f"A network of three convolutions and a classifier became {len(model.kernels)} native kernels.",
        f"Each has a schedule that you can read and change. This is the one for {busiest.name}:",
        str(busiest.trace).rstrip(),
        profile,
        describe_timing(model, compile_seconds, timing),
        f"The answer matches NumPy's to {error:.1e} of its largest value.",
        "For a model of your own: treadle bench MODEL.onnx, then treadle show MODEL.onnx",
        sep="\n\n",
    )


def _random_layer(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Weights that keep the activations at about the same size, and a bias."""
    weight = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
    bias = rng.normal(0, 0.1, (shape[0], *[1] * (len(shape) - 2)))
    return weight.astype(np.float32), bias.astype(np.float32)


def _network(weights: Weights) -> Module:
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


def _network_in_numpy(weights: Weights, image: np.ndarray) -> np.ndarray:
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
