"""Raise every distinct kernel of some models, with its names and tags scrambled, and compare the compiled answers.

Exits with 1 if a `call_tir` is left or an answer differs.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from models import fetch

import treadle as td

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.raised_graphs import arguments, both_answers, calls, scrambled

TOLERANCE = 1e-4
"""Of the largest value of a result. The two sides sum in different orders."""


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    found, wanted = found.astype(float), wanted.astype(float)
    differs = (found != wanted) & ~(np.isnan(found) & np.isnan(wanted))
    return float(np.abs(found[differs] - wanted[differs]).max(initial=0) / np.abs(wanted[differs]).max(initial=1))


def raise_model(path: Path) -> bool:
    mod = td.get_pipeline()(td.from_onnx(path))
    names = [name for name, func in mod.functions.items() if isinstance(func, td.PrimFunc)]
    kernels = {mod[name]: name for name in reversed(names)}
    left, errors, seconds = 0, [], 0.0
    for func, name in reversed(kernels.items()):
        disguised, start = scrambled(func), time.process_time()
        graph = td.raise_to_graph(disguised)
        seconds += time.process_time() - start
        left += calls(graph).count("call_tir")
        # An operator counts a negative index from the end, so 0 and -1 are in range for any tensor.
        arrays = [-x if np.ndim(x) and x.dtype.kind == "i" else x for x in arguments(func)]
        errors.append(max(relative_error(*pair) for pair in both_answers(func, graph, arrays, native=True)))
        print(f"  {name}: {' '.join(calls(graph))}; error {errors[-1]:.1e}", flush=True)
    print(
        f"{path.stem}: {len(names)} kernels, {len(kernels)} distinct, {left} call_tir left, "
        f"largest error {np.max(errors):.1e}, raised in {seconds:.1f} s"
    )
    return not left and bool(np.max(errors) <= TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "bert"], help="names of models, or ONNX files")
    paths = [Path(model) if model.endswith(".onnx") else fetch(model) for model in parser.parse_args().models]
    outcomes = list(map(raise_model, paths))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
