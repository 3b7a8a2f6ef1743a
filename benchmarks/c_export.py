"""Time a model's exported C, with vector types and OpenMP, against the same model compiled through LLVM."""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from engine import median_seconds
from models import NAMES, fetch
from racing import relative_error

import treadle

FLAGS = ["-std=c11", "-O2", "-march=native", "-fopenmp", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
SETTLE_SECONDS = 0.1  # for the other side's threads to stop spinning


def aligned(size):
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def exported_runner(model, feeds, folder):
    """The function that runs the export, and the seconds that the C compiler took."""
    model.export_c(folder, vectors=True, openmp=True)
    start = time.perf_counter()
    command = [*os.environ.get("CC", "cc").split(), *FLAGS, "model.c", "-lm", "-o", "model.so"]
    subprocess.run(command, cwd=folder, check=True)
    seconds = time.perf_counter() - start

    os.environ["OMP_NUM_THREADS"] = str(model.threads)
    library = ctypes.CDLL(str(folder / "model.so"))
    library.model_arena_bytes.restype = ctypes.c_size_t
    stored = np.fromfile(folder / "weights.bin", np.uint8)
    weights, arena = aligned(stored.size), aligned(library.model_arena_bytes())
    weights[:] = stored
    inputs = [np.ascontiguousarray(feeds[each.name]) for each in model.inputs]
    outputs = [np.empty(each.shape, each.dtype) for each in model.outputs]

    def run():
        first, second, *tensors = (
            array.ctypes.data_as(ctypes.c_void_p) for array in (weights, arena, *inputs, *outputs)
        )
        if library.model_run(first, second, ctypes.c_size_t(arena.size), *tensors, None):
            raise SystemExit("the exported model refused its inputs")
        return outputs

    return run, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"one of {', '.join(NAMES)}, or an ONNX file with its inputs beside it in a .npz")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each side in each round")
    options = parser.parse_args()

    path = fetch(options.model) if options.model in NAMES else Path(options.model)
    feeds = dict(np.load(path.with_suffix(".npz")))
    model = treadle.compile(path, shapes={name: x.shape for name, x in feeds.items()}, threads=options.threads)
    with tempfile.TemporaryDirectory() as folder:
        exported, compile_seconds = exported_runner(model, feeds, Path(folder))
    runners = {"LLVM": lambda: list(model.run(feeds).values()), "C": exported}
    error = relative_error(exported(), runners["LLVM"]())

    samples = {name: [] for name in runners}
    for _ in range(options.rounds):
        for name, run in runners.items():
            time.sleep(SETTLE_SECONDS)
            samples[name].append(median_seconds(run, options.seconds))
    llvm, c = (statistics.median(each) for each in samples.values())
    print(f"{path.stem}, {model.threads} threads: LLVM {llvm * 1e3:.1f} ms, C {c * 1e3:.1f} ms, ratio {c / llvm:.2f}")
    print(f"the C compiler took {compile_seconds:.1f} s; the outputs differ by {error:.1e} of their largest")


if __name__ == "__main__":
    main()
