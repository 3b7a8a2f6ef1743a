"""One engine running one model in its own process: engine.py ENGINE MODEL SETTINGS_AS_JSON OUTPUTS.npz

It prints a line once it has its first answer, which it then saves. After that, each line that it reads is a number
of seconds to keep running for, and it replies with the median seconds of those runs. To "roof", Treadle replies
with the seconds that its arithmetic would take at the cores' peak.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

LEAST_RUNS = 3


class TreadleRunner:
    def __init__(self, path, feeds, symbolic, **settings):
        import treadle

        shapes = None if symbolic else {name: array.shape for name, array in feeds.items()}
        self.model, self.feeds = treadle.compile(path, shapes=shapes, **settings), feeds

    def __call__(self):
        return list(self.model.run(self.feeds).values())

    def seconds_at_peak(self):
        from treadle.explore.roofline import measure_roof

        flops = sum(kernel.flops for kernel in self.model.profile(self.feeds, repeat=1))
        return flops / measure_roof(self.model.target, self.model.threads).gflops / 1e9


def onnxruntime_runner(path, feeds, threads, **_):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def openvino_runner(path, feeds, threads, precision, symbolic, **_):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if not symbolic:
        model.reshape({name: list(array.shape) for name, array in feeds.items()})
    # Left to itself, OpenVINO computes in bfloat16 wherever the CPU has it.
    hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
    settings = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feeds).values())


RUNNERS = {"treadle": TreadleRunner, "onnxruntime": onnxruntime_runner, "openvino": openvino_runner}


def median_seconds(run, duration):
    run()  # the other engines have had the caches since the last turn
    samples = []
    while len(samples) < LEAST_RUNS or time.perf_counter() < samples[0][0] + duration:
        start = time.perf_counter()
        run()
        samples.append((start, time.perf_counter()))
    return statistics.median(end - start for start, end in samples)


def serve(start, outputs):
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # what a library prints must not be taken for a reply
        run = start()
        answer = run()
        print("answered", file=replies)
        np.savez(outputs, *answer)
        for line in sys.stdin:
            print(run.seconds_at_peak() if line == "roof\n" else median_seconds(run, float(line)), file=replies)


if __name__ == "__main__":
    engine, path, settings, outputs = sys.argv[1:]
    serve(lambda: RUNNERS[engine](path, dict(np.load(Path(path).with_suffix(".npz"))), **json.loads(settings)), outputs)
