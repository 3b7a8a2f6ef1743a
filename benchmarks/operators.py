"""Race single operators against ONNX Runtime, with fixed and with symbolic sizes, and print a Markdown table."""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from engine import TreadleRunner, median_seconds, onnxruntime_runner
from operator_cases import CASES
from racing import Engine, describe_processor, relative_error


def serve(engine: str, threads: str, outputs: str) -> None:
    """As engine.py does, but the line "case N" starts on another model."""
    import onnx

    warnings.simplefilter("ignore")
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        print("ready", file=replies)
        run = list
        for line in sys.stdin:
            if not line.startswith("case"):
                print(median_seconds(run, float(line)), file=replies)
                continue
            number, is_symbolic = divmod(int(line.split()[1]), 2)
            model, feeds = CASES[number].model(is_symbolic)
            onnx.save(model, path := Path(outputs).with_suffix(".onnx"))
            start = time.perf_counter()
            runner = TreadleRunner if engine == "treadle" else onnxruntime_runner
            run = runner(path, feeds, symbolic=True, threads=int(threads))
            np.savez(outputs, *run())
            print(time.perf_counter() - start, file=replies)


def race(own: Engine, peer: Engine, variant: int, options: argparse.Namespace) -> tuple[float, float]:
    """The ratio of the times, and the seconds that compiling took."""
    seconds = own.load(variant)
    peer.load(variant)
    is_half = "float16" in CASES[variant // 2].title
    assert relative_error(own.outputs(), peer.outputs()) < (1e-2 if is_half else 1e-4), CASES[variant // 2].title
    for _ in range(options.rounds):
        for engine in (own, peer):
            engine.take_turn(options.seconds)
    return own.milliseconds / peer.milliseconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose titles have one of these")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.03, help="of each turn (default: %(default)s)")
    options, ratios = parser.parse_args(), []
    print(f"{describe_processor()}, {options.threads} threads. Treadle's time over ONNX Runtime's.\n")
    print("| case | ONNX Runtime ms | fixed | symbolic | longest compile s |\n|---|--:|--:|--:|--:|")
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, __file__, "--serve"]
        own, peer = (Engine(name, [*command, name, options.threads], scratch, cleanup) for name in ("treadle", "peer"))
        for number, case in enumerate(CASES):
            if not options.words or any(word in case.title for word in options.words):
                found, seconds = zip(*(race(own, peer, 2 * number + is_symbolic, options) for is_symbolic in (0, 1)))
                ratios += found
                cells = " | ".join(f"{figure:.2f}" for figure in (peer.milliseconds, *found))
                print(f"| {case.title} | {cells} | {max(seconds):.1f} |", flush=True)
    above = (sum(ratio > limit for ratio in ratios) for limit in (1.5, 3))
    print(
        f"\nOf {len(ratios)}: geometric mean {statistics.geometric_mean(ratios):.2f};",
        "{} above 1.5, and {} above 3.".format(*above),
    )


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
