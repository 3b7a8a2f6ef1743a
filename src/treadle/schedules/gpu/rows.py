"""The schedule for reductions along rows, and the stages around them: softmax, normalisation, plain sums.

One block of threads takes a row through all the stages, so they are one launch, and the row is read from memory once.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from treadle import dtype as dt
from treadle.analysis.structure import accumulation
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, product, static
from treadle.ir.stmt import AxisKind, Block
from treadle.ir.visit import same
from treadle.schedules.context import Context, is_injective, volume
from treadle.schedules.cpu.rows import is_row_wise, row_stages
from treadle.schedules.gpu.hardware import gpu_of, symbolic_length, threads_for, threads_to_spread
from treadle.schedules.kinds import kind_of
from treadle.schedules.steps.coalescing import sums_along_memory
from treadle.schedules.steps.gpu import bind_blocks, bind_threads, spatial_and_summed, sum_across_threads
from treadle.schedules.steps.loops import fused
from treadle.scheduling.handles import BlockRV

_SHORT_ROW = 16
"""Up to this length, one thread takes a whole row."""
_LONG_ROW = 16384
"""Above this length, a few rows are better cut up among many blocks, in a launch for each stage."""


class _Group(NamedTuple):
    """The first `rank` axes of each stage pick out a row."""

    stages: list[BlockRV]
    rank: int
    rows: int
    length: int


def shares_rows(ctx: Context, last: BlockRV) -> bool:
    return _group(ctx, last) is not None


def rows(ctx: Context, last: BlockRV) -> None:
    sch, group = ctx.sch, _group(ctx, last)
    assert group is not None
    loops = sch.get_loops(last)
    leading = loops[: group.rank] or [sch.add_unit_loop(loops[0] if loops else last)]
    for stage in group.stages:
        ctx.take(stage)
    is_known = all(static(axis.extent) for stage in group.stages for axis in ctx.block(stage).axes[group.rank :])
    if is_known and group.length <= _SHORT_ROW:
        for stage in reversed(group.stages[:-1]):
            sch.compute_at(stage, leading[-1])
        bind_threads(sch, leading, threads_to_spread(ctx, group.rows))
        return
    length = group.length if is_known else max(group.length, symbolic_length(ctx, group.rows))
    usual = threads_for(ctx, length // 4, 256 if group.rows >= gpu_of(ctx).costs.multiprocessors else 1024)
    threads = ctx.choose("threads", usual, (threads_for(ctx, n, n) for n in (32, 64, 128, 256, 512)))
    stages = _keep_in_shared_memory(ctx, group, threads)
    for stage in reversed(stages):
        sch.compute_at(stage, leading[-1])
    bind_blocks(sch, leading, ctx.target)
    for stage in (*stages, last):
        spatial, summed = spatial_and_summed(sch, stage)
        if summed:
            sum_across_threads(sch, stage, threads)
        elif spatial and is_injective(ctx.block(stage)):
            sch.bind(sch.split(fused(ctx.sch, spatial), [None, threads])[1], "threadIdx.x")


def _keep_in_shared_memory(ctx: Context, group: _Group, threads: int) -> list[BlockRV]:
    """A stage whose row does not fit is computed again where it is read. Returns the stages that remain."""
    sums = sum(bool(ctx.block(stage).init) for stage in group.stages)
    room, kept = gpu_of(ctx).max_shared_bytes // 2 - sums * threads * 8, []
    for stage in group.stages[:-1]:
        (buffer,) = ctx.outputs(stage)
        count = static(product(buffer.shape[group.rank :]))
        if count is not None and (needed := count * dt.itemsize(buffer.dtype)) <= max(room, 8):
            ctx.sch.set_scope(stage, 0, "shared")
            room -= needed
        else:
            with suppress(ScheduleError):
                ctx.sch.compute_inline(stage)
                continue
        kept.append(stage)
    return kept


def _group(ctx: Context, last: BlockRV) -> _Group | None:
    candidates = row_stages(ctx, last)
    anchor = next((stage for stage in reversed(candidates) if ctx.block(stage).init), None)
    if anchor is None or kind_of(block := ctx.block(anchor)) in ("window", "conv") or not sums_along_memory(block):
        return None
    moving = (n for n, axis in enumerate(block.axes) if axis.kind is AxisKind.SPATIAL and axis.extent is not ONE)
    rank = max(moving, default=-1) + 1
    if not _has_rows(ctx.block(last), block, rank):
        return None
    stages = [last]
    for stage in reversed(candidates[:-1]):
        is_promised = any(stage is consumer or stage in takers for consumer, takers in ctx.takers.items())
        fits = _has_rows(ctx.block(stage), block, rank) and is_row_wise(ctx, stage, stages, rank)
        if fits and (stage is anchor or ctx.block(stage).init or not is_promised):
            stages.insert(0, stage)
    count, length = volume(block.axes[:rank]), max(volume(ctx.block(stage).axes[rank:]) for stage in stages)
    is_lopsided = length > 64 * volume(block.axes[rank:]) and length > 1024
    if anchor not in stages or is_lopsided or (length > _LONG_ROW and count < gpu_of(ctx).costs.multiprocessors // 2):
        return None
    return _Group(stages, rank, count, length)


def _has_rows(block: Block, anchor: Block, rank: int) -> bool:
    """Whether a block has the anchor's rows, and makes a formula of each element or one sum of each row."""
    leading, rest = block.axes[:rank], block.axes[rank:]
    if not same([axis.extent for axis in leading], [axis.extent for axis in anchor.axes[:rank]]):
        return False
    if any(axis.kind is not AxisKind.SPATIAL for axis in leading):
        return False
    is_one_sum = all(axis.kind is AxisKind.REDUCE or axis.extent is ONE for axis in rest)
    return is_injective(block) or bool(block.init and is_one_sum and accumulation(block))
