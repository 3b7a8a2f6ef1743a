"""Check whole models on the GPU targets, with no GPU: their answers on OpenCL, and their registers under CUDA.

Each model must match ONNX Runtime to 1e-4 of its output's largest value, and none of its kernels may spill. The exit
status is 1 if one does not. Needs the `opencl`, `cuda` and `bench` extras.
"""

import argparse
import re
import sys
from pathlib import Path

import models
import numpy as np
import onnxruntime
from racing import relative_error

import treadle as td

TOLERANCE = 1e-4


def opencl_error(path: Path, feeds: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]] | None) -> float:
    found = td.compile(path, "opencl", shapes=shapes).run(feeds)
    expected = onnxruntime.InferenceSession(path).run(list(found), feeds)
    return relative_error(list(found.values()), expected)


def registers_and_spills(path: Path, shapes: dict[str, tuple[int, ...]] | None, arch: str) -> tuple[int, int, int]:
    """How many different launches there are, the most registers that one uses, and the bytes that they all spill."""
    units = {kernel.unit: kernel for kernel in td.compile(path, f"cuda --arch={arch}", shapes=shapes).kernels}
    report = "\n".join(kernel.source("ptxas") for kernel in units.values())
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", report)]
    return len(registers), max(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["resnet50", "minilm"])
    parser.add_argument("--archs", nargs="*", default=["sm_80", "sm_90"])
    parser.add_argument("--symbolic", action="store_true", help="leave the sizes that the file leaves open")
    parser.add_argument("--models", type=Path, default=models.FOLDER, metavar="DIR")
    options, is_sound = parser.parse_args(), True
    for name in options.names:
        path = models.fetch(name, options.models)
        feeds = dict(np.load(path.with_suffix(".npz")))
        shapes = None if options.symbolic else {key: array.shape for key, array in feeds.items()}
        error = opencl_error(path, feeds, shapes)
        print(f"{name}, opencl: error {error:.1e}", flush=True)
        is_sound &= error <= TOLERANCE
        for arch in options.archs:
            launches, registers, spilled = registers_and_spills(path, shapes, arch)
            print(
                f"{name}, {arch}: {launches} kernels, up to {registers} registers, {spilled} bytes spilled", flush=True
            )
            is_sound &= spilled == 0
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
