"""Print how many times faster each model could run on many threads than on one. That is a bound, and not a timing.

A parallel loop takes whole rounds of its tasks, each as long as a full task, and all else runs on one thread. Only
operations are counted: neither memory nor the cost of starting a loop.
"""

import argparse
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np

import treadle as td
from treadle.analysis.typical import typical
from treadle.ir.expr import Cast, Load, Select
from treadle.ir.stmt import Block, Body, Evaluate, For, If, LoopKind, Store
from treadle.ir.visit import bodies, subexpressions

THREADS = (2, 8, 16, 32, 64)
TARGETS = {"AVX2": "cpu --isa=avx2 --l2-bytes=524288", "AVX-512": "cpu --isa=avx512 --l2-bytes=1310720"}


class Share(NamedTuple):
    """One statement's operations: in each of the `tasks` around it, and in all, without remainders or repeats."""

    tasks: int
    in_task: int
    needed: float


def shares(body: Body, trips: int = 1, tasks: int = 1, instances: float = math.inf) -> Iterator[Share]:
    """A branch on data counts as not taken."""
    for stmt in body:
        if isinstance(stmt, Store | Evaluate):
            parts = (x for x in subexpressions(stmt.value) if x.operands and not x.pure)
            operations = max(sum(not isinstance(x, Load | Cast | Select) for x in parts), 1)
            yield Share(tasks, trips * operations, min(trips * tasks, instances) * operations)
        elif isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL and tasks == 1:
            yield from shares(stmt.body, trips, typical(stmt.extent), instances)
        elif isinstance(stmt, For):
            yield from shares(stmt.body, trips * typical(stmt.extent), tasks)
        elif isinstance(stmt, Block):
            yield from shares(stmt.body, trips, tasks, math.prod(typical(axis.extent) for axis in stmt.axes))
        elif not isinstance(stmt, If) or stmt.condition.pure:
            for inner in bodies(stmt):
                yield from shares(inner, trips, tasks, instances)


def bounds(model: td.Model) -> dict[int, float]:
    """By the number of threads."""
    of_unit = cache(lambda unit: list(shares(model.kernels[unit].running.body)))
    every = [share for kernel in model.kernels for share in of_unit(kernel.unit)]
    needed = sum(share.needed for share in every)
    return {n: needed / sum(math.ceil(share.tasks / n) * share.in_task for share in every) for n in THREADS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=models.CORE)
    parser.add_argument("--models", type=Path, default=models.FOLDER, metavar="DIR", help="where the models are kept")
    options = parser.parse_args()
    print("| model | for |", " | ".join(f"{n} threads" for n in THREADS), "|")
    print("|---|---" + "|--:" * len(THREADS) + "|")
    for name in options.names:
        path = models.fetch(name, options.models)
        shapes = {key: array.shape for key, array in np.load(path.with_suffix(".npz")).items()}
        for title, target in TARGETS.items():
            found = bounds(td.compile(path, target, shapes))
            print(f"| {name} | {title} |", " | ".join(f"{bound:.1f}" for bound in found.values()), "|", flush=True)


if __name__ == "__main__":
    main()
