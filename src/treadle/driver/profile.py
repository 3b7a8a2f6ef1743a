"""Where a model's time goes, and how much work each kernel does in its share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from treadle.analysis.work import count_work
from treadle.driver.arguments import require_count
from treadle.driver.assembler import kernel_calls
from treadle.driver.kernels import ByKernel, Contents
from treadle.ir.expr import Const, Expr, Var
from treadle.ir.visit import substitute
from treadle.lowering.graph.launches import bind_sizes
from treadle.runtime.program import Call, Program


@dataclass(frozen=True)
class KernelProfile:
    """`flops` are the float operations as the kernel is defined, and `bytes` are those of its arguments and results.

    Each figure covers all the kernel's launches in one run. The work is given as 0 where its sizes come from data.
    """

    name: str
    ops: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbps(self) -> float:
        """GB/s."""
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


class Profile(ByKernel[KernelProfile]):
    """Prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self)

    def __repr__(self) -> str:
        total = KernelProfile("total", (), self.seconds, sum(row.flops for row in self), sum(row.bytes for row in self))
        width = max(len("kernel"), *(len(row.name) for row in (*self, total)))
        lines = [f"{'kernel':<{width}} {'ms':>9} {'share':>6} {'GFLOP/s':>8} {'GB/s':>7}"]
        for row in (*self, total):
            share = row.seconds / total.seconds if total.seconds else 0.0
            figures = f"{row.seconds * 1e3:9.3f} {share:6.1%} {row.gflops:8.1f} {row.gbps:7.1f}"
            lines.append(f"{row.name:<{width}} {figures}")
        return "\n".join(lines)


def profile_call(contents: Contents, program: Program, call: Call, repeat: int) -> Profile:
    require_count("repeat", repeat)
    runs = np.zeros((1 + repeat, len(contents.kernels), 2), np.int64)
    for times in runs:
        program.run(call, times)
    medians = np.median(runs[1:, :, 0], axis=0) / 1e9  # the first run warms up

    counts = runs[0, :, 1]
    graph = contents.mod["main"]
    dimensions = (pair for value, shape in zip(graph.params, call.layout.shapes) for pair in zip(value.shape, shape))
    known: dict[Var, Expr] = {var: Const(size) for var, size in dimensions if isinstance(var, Var)}
    rows = []
    for kernel, (binding, step), seconds, launches in zip(contents.kernels, kernel_calls(graph), medians, counts):
        sizes = bind_sizes(kernel.func, binding, (*step.args, *binding.results))
        work = count_work(kernel.func, {var: substitute(size, known) for var, size in sizes.items()})
        counted = int(launches) if graph.last_size(sizes.values()) is None else 0
        rows.append(KernelProfile(kernel.name, kernel.ops, float(seconds), *(amount * counted for amount in work)))
    return Profile(rows)
