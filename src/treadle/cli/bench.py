"""`treadle bench`."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

import numpy as np

from treadle.cli.flags import count
from treadle.cli.loading import load_to_run
from treadle.cli.show import print_warnings
from treadle.cli.terminal import print_json
from treadle.driver import Model

SECONDS = 1.0
LEAST_RUNS = 5
MOST_PROFILED_RUNS = 25


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=count, metavar="N", help="default: as many as fit in about a second")


def bench(options: Namespace) -> None:
    """Time a model, and each of its kernels. Without --input the inputs are random."""
    start = time.perf_counter()
    model, feeds = load_to_run(options)
    compile_seconds = time.perf_counter() - start
    samples = time_model(model, feeds, options.runs)
    profile = model.profile(feeds, min(len(samples), MOST_PROFILED_RUNS))
    if options.json:
        kernels = [asdict(row) | {"warnings": model.kernels[row.name].warnings} for row in profile]
        print_json(timing_as_json(model, compile_seconds, samples) | {"kernels": kernels})
    else:
        print(profile, describe_timing(model, compile_seconds, samples), sep="\n\n")
        print_warnings(model.kernels)


def time_model(model: Model, feeds: Mapping[str, np.ndarray], runs: int | None = None) -> list[float]:
    """The seconds of each whole call from Python, after one that warms up."""
    model.run(feeds)
    samples: list[float] = []
    deadline = time.perf_counter() + SECONDS
    while len(samples) < (runs or LEAST_RUNS) or (runs is None and time.perf_counter() < deadline):
        start = time.perf_counter()
        model.run(feeds)
        samples.append(time.perf_counter() - start)
    return samples


def describe_timing(model: Model, compile_seconds: float, samples: Sequence[float]) -> str:
    return (
        f"Ready in {compile_seconds:.2f} s. A run takes {median(samples) * 1e3:.3f} ms on {model.threads} thread(s): "
        f"the median of {len(samples)}, of which the fastest took {min(samples) * 1e3:.3f} ms."
    )


def timing_as_json(model: Model, compile_seconds: float, samples: Sequence[float]) -> dict[str, Any]:
    return {
        "target": str(model.target),
        "threads": model.threads,
        "compile_seconds": compile_seconds,
        "runs": len(samples),
        "median_seconds": median(samples),
        "min_seconds": min(samples),
    }
