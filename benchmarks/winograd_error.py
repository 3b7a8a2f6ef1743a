"""The largest error of Winograd's convolution on hostile images, over the sum of each result's own terms' magnitudes.

The filters are those of ResNet-50 that get Winograd's convolution, and normally distributed ones. The reference is
float64. The exit status is 1 if any error is over the contract's 1e-5.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import models
import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

import treadle as td
from treadle.script import R

CONTRACT = 1e-5
KINDS = ("noise", "sparse", "mask", "heavy tails", "pixel scales", "channel scales", "spikes")


def image(kind: str, shape: tuple[int, ...], level: float, rng: np.random.Generator) -> np.ndarray:
    """`level`, from 0 to 1, takes the trouble from where the guard passes every window to where it passes none."""
    noise = rng.standard_normal(shape)
    match kind:
        case "sparse" | "mask":
            return (noise if kind == "sparse" else 1) * (rng.random(shape) < 0.5 * 0.01**level)
        case "heavy tails":
            return noise * np.exp(rng.standard_normal(shape) * 3 * level)
        case "pixel scales":
            return np.abs(noise) * np.exp(rng.standard_normal((*shape[:3], 1)) * 3 * level)
        case "channel scales":
            return (1 + noise * 0.01**level) * np.exp(rng.standard_normal(shape[3]) * 5 * rng.random())
        case "spikes":
            return noise * np.where(rng.random(shape) < 0.02 / shape[3], 10 * 100**level, 1)
    return np.maximum(noise, -level)


def convolve(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    windows = sliding_window_view(np.pad(x.astype(np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.tensordot(windows, w.astype(np.float64), ([4, 5, 3], [0, 1, 2]))


def filters(folder: Path, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    for channels in (16, 32, 64, 128):
        yield "normal", rng.standard_normal((3, 3, channels, channels), np.float32)
    for tensor in onnx.load(models.fetch("resnet50", folder)).graph.initializer:
        if tuple(tensor.dims[2:]) == (3, 3):
            yield "ResNet-50", onnx.numpy_helper.to_array(tensor).transpose(2, 3, 1, 0)


def compiled(shape: tuple[int, ...], w: np.ndarray) -> td.Model:
    builder, x = td.BlockBuilder(), R.Var("x", R.Tensor(shape, "float32"))
    with builder.function("main", [x]):
        y = R.nn.conv2d(x, R.const(w), padding=1, data_layout="NHWC", kernel_layout="HWIO")
        builder.emit_func_output(builder.emit(y))
    return td.compile(builder.get())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=models.FOLDER, metavar="DIR", help="where ResNet-50 is")
    parser.add_argument("--images", type=int, default=12, help="of each kind, for each layer (default: %(default)s)")
    options, rng, worst = parser.parse_args(), np.random.default_rng(0), 0.0
    print("| filters | channels |", " | ".join(KINDS), "|\n|---" + "|--:" * (len(KINDS) + 1) + "|")
    for name, w in filters(options.models, rng):
        shape = (1, *[max(3584 // w.shape[2], 14) if w.shape[2] > 64 else 56] * 2, w.shape[2])
        model, errors = compiled(shape, w), dict.fromkeys(KINDS, 0.0)
        if "nn.winograd_conv2d" not in model.kernels[0].ops:
            continue
        for kind in KINDS:
            for level in np.linspace(0, 1, options.images):
                x = image(kind, shape, level, rng).astype(np.float32)
                error = np.abs(model(x) - convolve(x, w)) / (convolve(np.abs(x), np.abs(w)) + 1e-300)
                errors[kind] = max(errors[kind], error.max())
        worst = max(worst, *errors.values())
        print(f"| {name} | {w.shape[2]} |", " | ".join(f"{error:.1e}" for error in errors.values()), "|", flush=True)
    return int(worst > CONTRACT)


if __name__ == "__main__":
    sys.exit(main())
