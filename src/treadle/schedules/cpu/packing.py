"""What the rules know when they pack an operand: the stage that computes it, and whether it is constant."""

from typing import Any

from treadle.ir.expr import Load
from treadle.schedules.context import Context
from treadle.schedules.steps import fill_panels, pack
from treadle.schedules.threads import is_copy_worth_threads
from treadle.scheduling.handles import BlockRV


def pack_operand(ctx: Context, handle: BlockRV, load: Load, width: int, **options: Any) -> BlockRV:
    """The stage that computes the operand packs it as well, if there is one. The `options` are those of `pack`."""
    stage = ctx.producer(load.buffer, handle)
    packer = pack(ctx.sch, handle, ctx.read_index(handle, load.buffer), width, stage=stage, **options)
    ctx.take(packer)
    return packer


def fill_operand(ctx: Context, packer: BlockRV, load: Load, is_in_task: bool = False, depth: int = 1) -> None:
    lanes = None if ctx.is_constant(load.buffer) else ctx.lanes(packer)
    parallel = not is_in_task and is_copy_worth_threads(ctx, packer, is_open_ended=True)
    fill_panels(ctx.sch, packer, depth=depth, lanes=lanes, parallel=parallel)
