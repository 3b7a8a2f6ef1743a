"""Choosing a product's tile, and how many parts to cut its sum into, by a rough count of cycles."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle import dtype as dt
from treadle.schedules.context import Context
from treadle.schedules.gpu.hardware import MULTIPROCESSORS, gpu_of
from treadle.schedules.gpu.products import Gemm

_MULTIPLY_ADDS = 64
_SHARED_FLOATS = 64
"""What a multiprocessor does in a cycle. A warp's threads read many of the same floats, and those count once."""
_MEMORY_BYTES = 2000
"""What the second-level cache delivers in a cycle, to all the multiprocessors together."""
_LATENCY, _LAUNCH = 700, 5000
"""In cycles: a step's loads, which overlap the step before it, and one more launch."""
_BARRIERS = 120
_REGISTERS = 65536
PADDING = 4
"""Added to the rows of a shared tile, so that a transposing store spreads over the banks and vectors stay aligned."""


class Tile(NamedTuple):
    """A block computes `rows` by `columns` results, `step` terms at a time. A thread has `height` by `width`."""

    rows: int
    columns: int
    step: int
    height: int
    width: int
    splits: int = 1

    @property
    def threads(self) -> tuple[int, int]:
        return self.rows // self.height, self.columns // self.width


_SHAPES = (
    *((128, 128, 8, 8), (128, 64, 8, 4), (64, 128, 4, 8), (64, 64, 4, 4), (128, 32, 4, 4), (64, 32, 4, 4)),
    *((32, 64, 4, 4), (32, 32, 2, 4), (16, 64, 2, 4), (64, 16, 2, 4), (16, 16, 2, 2), (8, 64, 1, 4), (8, 8, 2, 2)),
)


def choose_tile(ctx: Context, gemm: Gemm, accumulator: str) -> Tile | None:
    """None if the target's limits allow no tile."""
    gpu, depth = gpu_of(ctx), gemm.known_depth
    widest = max(map(dt.itemsize, gemm.dtypes))
    costs: dict[Tile, float] = {}
    for rows, columns, height, width in _SHAPES:
        if height >= gemm.sizes[1] or width >= gemm.sizes[2]:  # all but one thread would idle
            continue
        for step in (8, 16, 32):
            tile = Tile(rows, columns, step, height, width)
            shared = (rows + columns + 2 * PADDING) * step * widest * -(-len(gemm.dtypes) // 2)
            fits = tile.threads[0] * tile.threads[1] <= gpu.max_threads_per_block and shared <= gpu.max_shared_bytes
            if fits and height * width * dt.itemsize(accumulator) <= 256 and height * width * step <= 1024:
                parts = (n for n in (2, 3, 4, 6, 8, 9, 12, 16, 32, 64) if depth and depth % (n * step) == 0)
                costs |= {each: _cycles(each, gemm, shared) for each in (tile._replace(splits=n) for n in (1, *parts))}
    ranked = sorted(costs, key=costs.__getitem__)
    return Tile(*ctx.choose("tile", tuple(ranked[0]), map(tuple, ranked[:24]))) if ranked else None


def _cycles(tile: Tile, gemm: Gemm, shared_bytes: int) -> float:
    """The blocks that share a multiprocessor hide each other's waits for memory. One that is alone cannot."""
    batch, rows, columns, depth = gemm.sizes
    blocks = batch * tile.splits * -(-rows // tile.rows) * -(-columns // tile.columns)
    threads, steps = tile.threads[0] * tile.threads[1], -(-depth // (tile.splits * tile.step))
    copied = (tile.rows + tile.columns) * tile.step
    arithmetic = tile.rows * tile.columns * tile.step / _MULTIPLY_ADDS
    reads = threads * (tile.height + tile.width) * tile.step / _SHARED_FLOATS
    work = max(arithmetic, reads) + min(arithmetic, reads) / 4 + copied / 16
    alone = max(work * max(128 / threads, 1), _LATENCY) + _BARRIERS  # it takes four warps to use four schedulers
    resident = max(min(_REGISTERS // (threads * (tile.height * tile.width + 56)), (96 << 10) // shared_bytes), 1)
    queued = -(-blocks // MULTIPROCESSORS)
    busy = steps * max(queued * work, -(-queued // resident) * alone)
    traffic = blocks * steps * copied * 4 / _MEMORY_BYTES
    if tile.splits > 1 and blocks > 8 * MULTIPROCESSORS:  # evening out the last wave is a bet on one card's size
        return math.inf
    second_launch = _LAUNCH + 2 * tile.splits * batch * rows * columns * 4 / _MEMORY_BYTES
    return max(busy, traffic) + (second_launch if tile.splits > 1 else 0)
