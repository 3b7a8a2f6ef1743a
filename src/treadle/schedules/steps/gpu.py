"""The steps that the GPU schedules are made of."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from treadle.analysis.accesses import footprint
from treadle.analysis.coverage import private_depth
from treadle.analysis.regions import swept_spans
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, Load, Var, product, static
from treadle.ir.stmt import For, Store
from treadle.ir.visit import substitute, walk
from treadle.schedules.context import size
from treadle.schedules.steps.coalescing import has_whole_vectors, main_load, nearest, vector_lanes
from treadle.schedules.steps.loops import by_kind, fused
from treadle.schedules.steps.outline import name_result, public_step
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.schedule import BaseSchedule
from treadle.scheduling.tree import own_loops, path_to
from treadle.target import Target, as_target
from treadle.target.gpu import GPUTarget

USUAL_THREADS = 256
_STRIDE = 16


class Tiling(NamedTuple):
    """The loops that `tile_threads` makes, from the outside in.

    `steps` run through the sum, and `within` through one step of it. A copy to shared memory goes at `steps[-1]`, and
    the block that writes the results at `threads[-1]`.
    """

    blocks: list[LoopRV]
    threads: list[LoopRV]
    steps: list[LoopRV]
    within: list[LoopRV]
    tile: list[LoopRV]


@public_step
def bind_blocks(sch: BaseSchedule, loops: Sequence[LoopRV], target: Target | str = "cuda") -> list[LoopRV]:
    """Gives each iteration of some perfectly nested loops a block. Returns the bound loops.

    `blockIdx.y` and `z` get only loops that are sure to fit. If there are too few of those, all are fused onto `x`.
    Less can be proved under a fused loop of symbolic sizes, so move other blocks in before this step.
    """
    gpu = as_target(target)
    if not isinstance(gpu, GPUTarget) or not loops:
        raise ScheduleError('cannot bind_blocks: it needs at least one loop, and the target "cuda" or "opencl"')
    groups = [group for group in (loops[:-2], loops[-2:-1], loops[-1:]) if group]
    counts = [static(product(sch.get(loop).extent for loop in group)) for group in groups]
    large = [number for number, count in enumerate(counts) if count is None or count > gpu.max_grid_yz]
    try:
        with sch.atomically():
            bound = [fused(sch, group) for group in ([loops] if len(large) > 1 else groups)]
            order = [0] if len(large) > 1 else dict.fromkeys([*large, *reversed(range(len(bound)))])
            for number, axis in zip(order, "xyz"):
                sch.bind(bound[number], f"blockIdx.{axis}")
            if len(large) > 1 or (None in counts and len(loops) > len(groups)):
                _require_own_tiles(sch, bound[-1])
            return bound
    except ScheduleError:
        if None not in counts or len(loops) == 1:
            raise
    return _bind_in_strides(sch, loops)


def _require_own_tiles(sch: BaseSchedule, loop: LoopRV) -> None:
    """Lowering shrinks a shared buffer only if it can prove which part an iteration uses, and that it fills that."""
    found = footprint(sch.mod[loop.function])
    depth = len(found.loop_sites[loop.var].loops)
    for buffer, accesses in found.by_buffer.items():
        is_inside = all(loop.var in (var for var, _, _ in access.site.loops) for access in accesses)
        if not (buffer.scope.startswith("shared") and is_inside):
            continue
        sides = zip(swept_spans(accesses, depth), buffer.shape)
        if private_depth(found, buffer) < depth or any(span is None and side.vars for span, side in sides):
            raise ScheduleError(f"cannot prove that each block fills its own tile of {buffer.name}")


def _bind_in_strides(sch: BaseSchedule, loops: Sequence[LoopRV]) -> list[LoopRV]:
    """For sizes, such as sums, by which no division can be proved right. The outer loops get a few blocks each."""
    with sch.atomically():
        *others, last = loops
        others.sort(key=lambda loop: size(sch.get(loop).extent))
        serial, bound = others[:-2], [last]
        for loop in reversed(others[-2:]):
            rounds, inner = sch.split(loop, [None, min(size(sch.get(loop).extent), _STRIDE) or 1])
            serial.append(rounds)
            bound.append(inner)
        sch.reorder(*reversed(bound), *serial)
        for loop, axis in zip(bound, "xyz"):
            sch.bind(loop, f"blockIdx.{axis}")
    return bound[::-1]


@public_step
def bind_threads(
    sch: BaseSchedule, block: BlockLike | Sequence[LoopRV], threads: int = USUAL_THREADS
) -> tuple[LoopRV, LoopRV]:
    """Gives a thread to each result of a block, or to each iteration of some perfectly nested loops.

    Returns the loops that are bound to `blockIdx.x` and to `threadIdx.x`.
    """
    if isinstance(block, str | BlockRV):
        loops, summed = spatial_and_summed(sch, block)
        if summed and loops:
            sch.reorder(*loops, *summed)
        loops = loops or [sch.add_unit_loop(summed[0] if summed else block)]
    else:
        loops = [block] if isinstance(block, LoopRV) else list(block)
    symbolic = max((n for n, loop in enumerate(loops) if sch.get(loop).extent.vars), default=0)
    if symbolic:
        with suppress(ScheduleError):
            return _spread(sch, [], loops, threads)
    return _spread(sch, loops[:symbolic], loops[symbolic:], threads)


def _spread(sch: BaseSchedule, around: list[LoopRV], loops: list[LoopRV], threads: int) -> tuple[LoopRV, LoopRV]:
    with sch.atomically():
        outer, inner = sch.split(fused(sch, loops), [None, threads])
        name_result(sch, "block", "thread")
        if around:
            _bind_in_strides(sch, [*around, outer])
        else:
            sch.bind(outer, "blockIdx.x")
        sch.bind(inner, "threadIdx.x")
    return outer, inner


@public_step
def tile_threads(
    sch: BaseSchedule,
    block: BlockLike,
    threads: Sequence[int] = (16, 16),
    tile: Sequence[int] | None = None,
    virtual: Sequence[int] | None = None,
    step: int = 16,
    target: Target | str | None = "cuda",
) -> Tiling:
    """Cuts the last spatial axes of a block into tiles, one for each block of `threads`, and its sum into steps.

    Each thread has a `tile` of neighbouring results, and `virtual` such tiles along each axis, a block's width apart.
    With no `target`, the loops over the tiles are left for `bind_blocks`.
    """
    tile, virtual = (list(given or [1] * len(threads)) for given in (tile, virtual))
    spatial, steps = spatial_and_summed(sch, block)
    if not 0 < len(threads) == len(tile) == len(virtual) <= min(len(spatial), 3):
        reason = f"the block has {len(spatial)} spatial loops"
        advice = "Give threads, tile and virtual one number for each of the last one, two or three."
        raise ScheduleError(f"cannot tile_threads: {reason}.\n{advice}")
    others, tiled = spatial[: -len(threads)], spatial[-len(threads) :]
    parts = [sch.split(loop, [None, *sizes]) for loop, *sizes in zip(tiled, virtual, threads, tile)]
    blocks, repeats, bound, inner = (list(level) for level in zip(*parts))
    within: list[LoopRV] = []
    if steps:
        steps[-1], *within = sch.split(steps[-1], [None, step])
    sch.reorder(*others, *blocks, *repeats, *bound, *steps, *within, *inner)
    for repeat, thread, count, axis in zip(repeats[::-1], bound[::-1], virtual[::-1], "xyz"):
        if count > 1:
            sch.bind(repeat, f"vthread.{axis}")
        sch.bind(thread, f"threadIdx.{axis}")
    blocks = others + blocks if target is None else bind_blocks(sch, others + blocks, target)
    return Tiling(blocks, bound, steps, within, inner)


@public_step
def multiply_together(
    sch: BaseSchedule, block: BlockLike, epilogue: BlockLike, threads: Sequence[int], tile: Sequence[int]
) -> None:
    """Has a block of threads make a small matmul that `compute_at` has put in it, just before its `epilogue`.

    Each of the rows by columns of `threads` sums a `tile` in registers, from which the epilogue takes it.
    """
    inner = tile_threads(sch, epilogue, threads, tile, target=None)
    sch.set_scope(block, 0, "local")
    sch.compute_at(block, inner.threads[-1])
    spatial, summed = spatial_and_summed(sch, block)
    if summed:
        sch.reorder(*summed, *spatial)
        spatial += spatial_and_summed(sch, sch.decompose_reduction(block, summed[0]))[0]
    for loop in (*spatial, *inner.tile):
        if static(sch.get(loop).extent) is not None:
            sch.unroll(loop)


@public_step
def cooperative_load(sch: BaseSchedule, block: BlockLike, index: int, at: LoopRV, lanes: int | None = None) -> BlockRV:
    """Has the threads together copy what a block reads of its n-th input, in one iteration of `at`, to shared memory.

    Bind the threads first. Returns the copying block.
    """
    copy = sch.cache_read(block, index, "shared", [block])
    sch.compute_at(copy, at)
    fill_together(sch, copy, lanes)
    return copy


@public_step
def fill_together(
    sch: BaseSchedule, block: BlockLike, lanes: int | None = None, threads: Mapping[str, int] | None = None
) -> None:
    """Shares out a block's own loops among all the threads of the launch that `compute_at` has put it in.

    Neighbouring threads read neighbouring elements, `lanes` at a time: by default 16 bytes, if the rows allow that.
    `threads` has the count on each axis, with x last, for a launch whose loops do not show them all.
    """
    threads = threads or _launch_threads(sch, block)
    if not threads:
        raise ScheduleError("cannot fill_together: its nest has no threads.\nBind them, then use compute_at.")
    try:
        _fill(sch, block, lanes, threads)
    except ScheduleError:
        if lanes is not None:
            raise
        _fill(sch, block, 1, threads)  # less has to be proved of single elements


def _fill(sch: BaseSchedule, block: BlockLike, lanes: int | None, threads: Mapping[str, int]) -> None:
    with sch.atomically():
        loops, summed = spatial_and_summed(sch, block)
        if not loops:
            return
        along, most = _along_memory(sch, block, loops)
        loops.append(loops.pop(loops.index(along)))
        if len(loops + summed) > 1:
            sch.reorder(*loops, *summed)
        count = math.prod(static(sch.get(loop).extent) or 1 for loop in loops)
        if lanes is None:  # a vector that leaves threads idle saves nothing
            lanes = math.gcd(1 if summed else most, 1 << max(count // math.prod(threads.values()), 1).bit_length() - 1)
        vector = None
        if lanes != 1:
            loops[-1], vector = sch.split(loops[-1], [None, lanes])
        rounds, *bound = sch.split(fused(sch, loops), [None, *threads.values()])
        for loop, axis in zip(bound, threads):
            sch.bind(loop, axis)
        if vector is not None:
            sch.vectorize(vector)
        if 1 < (static(sch.get(rounds).extent) or 0) <= 8:  # so that all of a thread's loads are under way at once
            sch.unroll(rounds)


@public_step
def sum_across_threads(
    sch: BaseSchedule, block: BlockLike, threads: int = USUAL_THREADS, axis: str = "threadIdx.x"
) -> LoopRV:
    """Deals out the terms of a reduction to the threads in turn. Returns the bound loop."""
    _, summed = spatial_and_summed(sch, block)
    if not summed:
        raise ScheduleError("cannot sum_across_threads: the block has no reduce loop.\nUse bind_threads.")
    _, inner = sch.split(fused(sch, summed), [None, threads])
    name_result(sch, "round", "thread")
    sch.bind(inner, axis)
    return inner


def spatial_and_summed(sch: BaseSchedule, block: BlockLike) -> tuple[list[LoopRV], list[LoopRV]]:
    """A block's own loops below any bound one: those that choose a result, and those that it reduces over."""
    found, loops = sch.get(block), sch.get_loops(block)
    own = own_loops(sch.mod[loops[0].function], found) if loops else []
    count = next((n for n, loop in enumerate(reversed(own)) if loop.thread), len(own))
    return by_kind(sch, block, loops[len(loops) - count :])


def _launch_threads(sch: BaseSchedule, block: BlockLike) -> dict[str, int]:
    """The number of threads on each axis, with x last."""
    loops = sch.get_loops(block)
    nest = path_to(sch.mod[loops[0].function], sch.get(block))[:1] if loops else ()
    counts: dict[str, int] = {}
    for loop in walk(nest):
        if isinstance(loop, For) and loop.thread and loop.thread.startswith("threadIdx"):
            counts[loop.thread] = max(counts.get(loop.thread, 1), static(loop.extent) or 1)
    return dict(sorted(counts.items(), reverse=True))


def _along_memory(sch: BaseSchedule, block: BlockLike, loops: Sequence[LoopRV]) -> tuple[LoopRV, int]:
    """The loop that runs along the block's access to global memory, and how many lanes its vectors can have."""
    found = sch.get(block)
    load, store = main_load(found), found.body[-1]
    if isinstance(store, Store) and (load is None or load.buffer.scope.startswith("shared")):
        load = Load(store.buffer, store.indices)
    moving: dict[Var, LoopRV] = {loop.var: loop for loop in loops if sch.get(loop).extent is not ONE}
    bound = None if load is None else substitute(load, {axis.var: axis.value for axis in found.axes})
    if not isinstance(bound, Load) or (var := nearest(bound, list(moving))) is None:
        return loops[-1], 1
    lanes = math.gcd(vector_lanes(bound.dtype), static(sch.get(moving[var]).extent) or 1)
    while lanes > 1 and not has_whole_vectors(bound, var, lanes):
        lanes //= 2
    return moving[var], lanes
