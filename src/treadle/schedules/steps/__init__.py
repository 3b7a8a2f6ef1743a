"""The public steps, of which the library's rules are made. Each is a few primitives, with no proof of its own."""

from treadle.schedules.gpu.steps import (
    bind_blocks,
    bind_threads,
    cooperative_load,
    fill_together,
    sum_across_threads,
    tile_threads,
)
from treadle.schedules.steps.gemm import Gemm, as_gemm, flatten_rows
from treadle.schedules.steps.panels import fill_panels, pack
from treadle.schedules.steps.registers import accumulate_in_registers, unroll_tile
from treadle.schedules.steps.tiling import multiply

__all__ = [
    "Gemm",
    "accumulate_in_registers",
    "as_gemm",
    "bind_blocks",
    "bind_threads",
    "cooperative_load",
    "fill_panels",
    "fill_together",
    "flatten_rows",
    "multiply",
    "pack",
    "sum_across_threads",
    "tile_threads",
    "unroll_tile",
]
