"""`treadle bench`."""

import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.cli.loading import load
from treadle.cli.terminal import print_json
from treadle.driver import Model
from treadle.driver.function import Timing
from treadle.errors import InputError
from treadle.runtime.signature import Parameter

SECONDS = 1.0
LEAST_RUNS = 5
MOST_PROFILED_RUNS = 25


def bench(options: Namespace) -> None:
    """Time a model, and each of its kernels. Without --input the inputs are random."""
    start = time.perf_counter()
    model, feeds = load(options)
    compile_seconds = time.perf_counter() - start
    if not options.input:
        rng = np.random.default_rng(0)
        feeds = {parameter.name: _random_array(parameter, rng) for parameter in model.inputs}
    timing = time_model(model, feeds, options.runs)
    profile = model.profile(feeds, min(len(timing.samples), MOST_PROFILED_RUNS))
    if options.json:
        print_json(timing_as_json(model, compile_seconds, timing) | {"kernels": [asdict(row) for row in profile]})
    else:
        print(profile, describe_timing(model, compile_seconds, timing), sep="\n\n")


def time_model(model: Model, feeds: Mapping[str, np.ndarray], runs: int | None = None) -> Timing:
    """Times whole calls from Python, after one that warms up."""
    model.run(feeds)
    samples: list[float] = []
    deadline = time.perf_counter() + SECONDS
    while len(samples) < (runs or LEAST_RUNS) or (runs is None and time.perf_counter() < deadline):
        start = time.perf_counter()
        model.run(feeds)
        samples.append(time.perf_counter() - start)
    return Timing(tuple(samples))


def describe_timing(model: Model, compile_seconds: float, timing: Timing) -> str:
    return (
        f"Ready in {compile_seconds:.2f} s. A run takes {timing.median * 1e3:.3f} ms on {model.threads} thread(s): "
        f"the median of {len(timing.samples)}, of which the fastest took {timing.min * 1e3:.3f} ms."
    )


def timing_as_json(model: Model, compile_seconds: float, timing: Timing) -> dict[str, Any]:
    return {
        "target": str(model.target),
        "threads": model.threads,
        "compile_seconds": compile_seconds,
        "runs": len(timing.samples),
        "median_seconds": timing.median,
        "min_seconds": timing.min,
    }


def _random_array(parameter: Parameter, rng: np.random.Generator) -> np.ndarray:
    """Integers are 0 or 1, which suits both masks and indices."""
    shape = [size for size in parameter.shape if isinstance(size, int)]
    if len(shape) < len(parameter.shape):
        sizes = ",".join(map(str, parameter.shape))
        raise InputError(f"the input {parameter.name!r} has no fixed shape; give --input, or --shape with {sizes}")
    values = rng.standard_normal(shape) if parameter.dtype in dt.FLOATS else rng.integers(0, 2, shape)
    return np.asarray(values).astype(dt.to_numpy(parameter.dtype))
