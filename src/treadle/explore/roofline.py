"""The machine's roof: how fast it can multiply and add, and how fast it can read, as measured by small kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from treadle import te
from treadle.driver.function import build
from treadle.errors import TargetError
from treadle.ir.expr import static
from treadle.ir.stmt import PrimFunc
from treadle.runtime.abi import ALIGNMENT
from treadle.runtime.cores import choose_threads
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target, as_target

_TILE_ROWS = 6
_DEPTH = 64
"""The length of the matmul's sum, whose operands then stay in the first-level cache."""
_FLOPS_PER_THREAD = 200e6
_LEAST_BYTES_PER_THREAD = 64 << 20
"""These two make a call last milliseconds, so that waking the threads counts for little."""
_MEMORY_BYTES = 256 << 20
_SAMPLING_SECONDS = 0.3
"""For each figure. A thread that has just woken may share a core with the caller for tens of milliseconds."""


@dataclass(frozen=True)
class Roof:
    """`gflops` is the float32 peak. `bandwidths` has, by rising size, the GB/s at which that many bytes are read."""

    gflops: float
    bandwidths: tuple[tuple[int, float], ...]

    @property
    def gbps(self) -> float:
        """From main memory."""
        return self.bandwidths[-1][1]

    def gbps_for(self, bytes: int) -> float:
        """The most that a kernel which touches so many bytes can hope for: they may all be in a cache."""
        return min((gbps for size, gbps in self.bandwidths if size <= bytes), default=self.bandwidths[0][1])

    def least_seconds(self, flops: int, bytes: int) -> float:
        return max(flops / self.gflops, bytes / self.gbps_for(bytes)) / 1e9

    def limit(self, flops: int, bytes: int) -> str:
        """Which of "compute" and "memory" sets `least_seconds`."""
        return "compute" if flops / self.gflops >= bytes / self.gbps_for(bytes) else "memory"


def measure_roof(target: Target | str = "cpu", threads: int | None = None) -> Roof:
    """Takes about two seconds. Each figure is the best of many samples, since other work can only lower it."""
    target, threads = as_target(target), choose_threads(threads)
    if target.kind not in ("cpu", "c"):
        raise TargetError(f"only a CPU's roof can be measured, and the target is {target.kind}")
    target = target if target.kind == "cpu" else Target()  # the roof is the machine's, whichever compiler aims at it
    in_cache = target.l2_bytes * threads
    sizes = [size for size in (in_cache // 2, in_cache * 4) if size < _MEMORY_BYTES]
    bandwidths = tuple((size, _bandwidth(size, target, threads)) for size in (*sizes, _MEMORY_BYTES))
    return Roof(_peak(target, threads), bandwidths)


def _peak(target: Target, threads: int) -> float:
    """A matmul's register tile, again and again on the same operands."""
    columns = target.lanes("float32") * (target.vector_registers // 8)
    flops = 2 * _TILE_ROWS * columns * _DEPTH
    repeats = int(_FLOPS_PER_THREAD / flops)
    a, b = te.placeholder((_DEPTH, _TILE_ROWS), name="a"), te.placeholder((_DEPTH, columns), name="b")
    again, k = te.reduce_axis((0, repeats), "again"), te.reduce_axis((0, _DEPTH), "k")
    tile = te.compute((threads, _TILE_ROWS, columns), lambda t, i, j: te.sum(a[k, i] * b[k, j], [again, k]), "tile")
    return flops * repeats * threads / _best_seconds(te.create_prim_func([a, b, tile]), target, threads) / 1e9


def _bandwidth(size: int, target: Target, threads: int) -> float:
    """Each thread sums its share of an array, as a few streams at once."""
    streams, width = 4, target.lanes("float32") * 2
    step = threads * streams * width * 4
    length, repeats = max(size // step, 1), max(_LEAST_BYTES_PER_THREAD * threads // size, 1)
    x = te.placeholder((threads, streams, length, width), name="x")
    again, k = te.reduce_axis((0, repeats), "again"), te.reduce_axis((0, length), "k")
    tile = te.compute((threads, streams, width), lambda t, i, j: te.sum(x[t, i, k, j], [again, k]), "tile")
    return step * length * repeats / _best_seconds(te.create_prim_func([x, tile]), target, threads) / 1e9


def _best_seconds(func: PrimFunc, target: Target, threads: int) -> float:
    """Each thread holds its own part of the block "tile" in registers."""
    sch = BaseSchedule(func)
    thread, row, column, again, k = sch.get_loops("tile")
    sch.reorder(again, k, row, column)
    write_back = sch.cache_write("tile", 0, "local")
    sch.reverse_compute_at(write_back, thread)
    for block in ("tile", write_back):
        row, column = sch.get_loops(block)[-2:]
        vector, lane = sch.split(column, [None, target.lanes("float32")])
        sch.unroll(row)
        sch.unroll(vector)
        sch.vectorize(lane)
    sch.parallel(thread)
    sch.decompose_reduction("tile", again)
    arrays = [_aligned_ones([static(size) or 0 for size in buffer.shape]) for buffer in func.buffers]
    function = build(sch.mod, target, threads=threads)
    repeat = math.ceil(_SAMPLING_SECONDS / function.time(*arrays, repeat=1).min)
    return function.time(*arrays, repeat=min(max(repeat, 5), 200)).min


def _aligned_ones(shape: list[int]) -> np.ndarray:
    """A vector that straddles two cache lines takes twice as long to load."""
    count = math.prod(shape)
    room = np.ones(count + ALIGNMENT, np.float32)
    start = -room.ctypes.data % ALIGNMENT // room.itemsize
    return room[start : start + count].reshape(shape)
