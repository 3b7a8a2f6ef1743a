"""Deciding whether to tile a time loop, whose sweeps would otherwise fetch large arrays again at each step."""

import math

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.typical import is_guess, typical
from treadle.ir.stmt import For
from treadle.schedules.context import Context
from treadle.schedules.cpu.nests.cycles import LARGE_SIZE, Cycles
from treadle.schedules.cpu.nests.ways import best_way
from treadle.scheduling.primitives.time_tiling import least_rows, reach_of_sweeps
from treadle.scheduling.tree import Refusal

_CACHED = 16
"""Arrays of up to this many second-level caches are taken to stay in the third, which keeps up with a sweep."""
_SWEEPS = (16, 8, 4)
"""How many a band goes through. Fewer save too little."""
_LEAST_BANDS = 16


def plan_time_tiles(ctx: Context, loop: For) -> tuple[int, int] | None:
    """The steps and the rows of a tile, if the sweeps wait for memory."""
    sweeps, accesses = [stmt for stmt in loop.body if isinstance(stmt, For)], footprint(ctx.func).inside(loop)
    arrays = {access.buffer for access in accesses}
    if any(
        loop.var in index.vars
        for access in accesses
        if access.is_write or len(access.indices) > 1
        for index in access.indices
    ):
        return None  # each step has rows of its own, as in a matmul, so little is fetched again
    cycles, cache = Cycles(ctx.func, ctx.target), ctx.target.l2_bytes
    total = sum(math.prod(typical(n, LARGE_SIZE) for n in each.shape) * dt.itemsize(each.dtype) for each in arrays)
    is_open_ended = is_guess(*(sweep.extent for sweep in sweeps))
    if not sweeps or cycles.trips(loop) < 2 or (total <= _CACHED * cache and not is_open_ended):
        return None
    try:
        reach = reach_of_sweeps(ctx.func, loop)
    except Refusal:
        return None
    if any(best_way(ctx, cycles, sweep).cycles > total for sweep in sweeps):  # more than a cycle for each byte
        return None
    rows = max(map(cycles.trips, sweeps))
    row_bytes = max(total // rows, 1)
    options = dict.fromkeys(min(-(-count // len(sweeps)), cycles.trips(loop)) for count in _SWEEPS)
    bands = {steps: max(least_rows(steps, len(sweeps), reach), cache // 4 // row_bytes) for steps in options}
    fitting = (
        steps
        for steps, band in bands.items()
        if band * row_bytes <= _CACHED * cache and (is_open_ended or band * _LEAST_BANDS <= rows)
    )
    steps = ctx.choose("time_steps", next(fitting, 1), (1, *bands))
    return (steps, bands[steps]) if steps > 1 else None
