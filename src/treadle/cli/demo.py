"""`treadle demo`."""

import time
from argparse import Namespace

import numpy as np

from treadle import driver
from treadle.cli.bench import describe_timing, time_model, timing_as_json
from treadle.cli.terminal import print_json, progress_report
from treadle.errors import TreadleError
from treadle.explore.stages import facts_of

TOLERANCE = 1e-4
RUNS = 200


def demo(options: Namespace) -> None:
    """Compile a small built-in network, check it against NumPy, and show how it runs."""
    from treadle.cli import demo_network  # it loads the operators, which a cached model does without

    rng = np.random.default_rng(0)
    weights = demo_network.random_weights(rng)
    feeds = {"image": rng.standard_normal(demo_network.IMAGE, np.float32)}

    network = demo_network.as_module(weights)
    start = time.perf_counter()
    with progress_report() as progress:
        model = driver.compile(network, target=options.target, threads=options.threads, progress=progress)
    compile_seconds = time.perf_counter() - start

    samples, profile = time_model(model, feeds, RUNS), model.profile(feeds)  # before NumPy's threads start to spin
    expected = demo_network.in_numpy(weights, feeds["image"].astype(np.float64))
    error = float(np.abs(model(feeds["image"]) - expected).max() / np.abs(expected).max())
    if not error <= TOLERANCE:
        raise TreadleError(f"the compiled network differs from NumPy's by {error:.1e}, which is a bug in Treadle")
    busiest = model.kernels[max(profile, key=lambda row: row.flops).name]

    if options.json:
        kernels = [facts_of(kernel) | {"trace": str(kernel.trace)} for kernel in model.kernels]
        print_json(timing_as_json(model, compile_seconds, samples) | {"error": error, "kernels": kernels})
        return
    print(
        f"A network of three convolutions and a classifier became {len(model.kernels)} native kernels.",
        f"Each has a schedule that you can read and change. This is the one for {busiest.name}:",
        str(busiest.trace).rstrip(),
        profile,
        describe_timing(model, compile_seconds, samples),
        f"The answer matches NumPy's to {error:.1e} of its largest value.",
        "For a model of your own: treadle bench MODEL.onnx, then treadle show MODEL.onnx",
        sep="\n\n",
    )
