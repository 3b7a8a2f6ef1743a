"""Which stages are inlined, and in what order the others are scheduled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from treadle.analysis.structure import loads_in
from treadle.errors import ScheduleError
from treadle.ir.stmt import AxisKind, PrimFunc
from treadle.ir.visit import blocks_in
from treadle.schedules.context import Context, block_loads, is_injective, volume
from treadle.schedules.default import open_context
from treadle.schedules.derived import cpu, gpu
from treadle.schedules.inlining import inline_cheap_stages
from treadle.schedules.rules import Rule, apply_rule
from treadle.schedules.steps.gemm import described
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target
from treadle.target.gpu import GPUTarget

_MOST_INLINED_LOADS = 100


def is_plain_gemm(func: PrimFunc) -> bool:
    """Whether the largest block is a GEMM of two plain reads, which the library's rules were written for."""
    largest = max(blocks_in(func.body), key=lambda block: volume(block.axes), default=None)
    gemm = described(largest) if largest and largest.init else None
    return gemm is not None and all(len(loads_in(operand)) == 1 for operand in gemm.formulas)


def derive_schedule(sch: BaseSchedule, target: Target, constants: Sequence[int], choose: Callable[..., Any]) -> None:
    """Blocks that it does not touch are left for the library."""
    ctx = open_context(sch, target, constants=constants, choose=choose)
    blocks = blocks_in(ctx.func.body)
    names = [block.name for block in blocks]
    irregular = [sch.get_block(b.name) for b in blocks if not ctx.handle(b) and names.count(b.name) == 1]
    inline_cheap_stages(ctx)
    _inline_further(ctx)
    device = gpu if isinstance(target, GPUTarget) else cpu
    while ctx.pending:
        handle = _next_anchor(ctx)
        apply_rule(ctx, Rule("derived", lambda *_: True, device.schedule_block), handle)
        ctx.take(handle)  # if it was refused, the library finds it untouched
    for handle in irregular:
        device.mark_loops(ctx, handle)


def _inline_further(ctx: Context) -> None:
    """Inlining a stage that is read several times repeats its work, and saves its trip through memory."""
    for handle in reversed(list(ctx.pending)):
        block, readers = ctx.block(handle), ctx.readers(handle)
        if is_injective(block) and all(map(ctx.handle, readers)):
            outputs = ctx.outputs(handle)
            uses = sum(load.buffer in outputs for reader in readers if reader for load in block_loads(reader))
            if uses * len(block_loads(block)) <= _MOST_INLINED_LOADS and ctx.choose("inline", False, [True]):
                with suppress(ScheduleError):
                    ctx.sch.compute_inline(handle)
                    ctx.take(handle)


def _next_anchor(ctx: Context) -> BlockRV:
    """The last block, or the reduction whose epilogue that can be."""
    last = ctx.block(ctx.pending[-1])
    for handle in reversed(ctx.pending[:-1]) if is_injective(last) else ():
        block = ctx.block(handle)
        same_size = volume(block.axes_of(AxisKind.SPATIAL)) == volume(last.axes)
        reads = [load for load in block_loads(last) if load.buffer not in ctx.func.buffers]
        if block.init and same_size and len(reads) == 1 and ctx.readers(handle) == [last]:
            return handle
    return ctx.pending[-1]
