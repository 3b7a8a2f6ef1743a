"""The rules for a CPU, in the order in which they are tried."""

from treadle.schedules.context import Context, is_injective
from treadle.schedules.cpu.amx import fits_amx, strips
from treadle.schedules.cpu.attention import attention, is_attention
from treadle.schedules.cpu.elementwise import elementwise, is_elementwise
from treadle.schedules.cpu.gemm import is_matmul, matmul
from treadle.schedules.cpu.loops import has_rows_of_loops, rows_of_loops
from treadle.schedules.cpu.rows import rows, shares_rows
from treadle.schedules.cpu.windows import is_window, window
from treadle.schedules.cpu.winograd import is_winograd, winograd
from treadle.schedules.rules import Rule
from treadle.scheduling.handles import BlockRV

TRANSFORMED = (Rule("winograd", is_winograd, winograd),)
"""For stages that a graph pass made. Their matmul is none of the model's, so registered schedules come after these."""
REDUCTIONS = (
    Rule("attention", is_attention, attention),
    Rule("amx", fits_amx, strips),
    Rule("gemm", is_matmul, matmul),
    Rule("window", is_window, window),
    Rule("rows", shares_rows, rows),
    Rule("loops", has_rows_of_loops, rows_of_loops),
)
FORMULAS = (Rule("elementwise", is_elementwise, elementwise),)


def compute_inside(ctx: Context, consumer: BlockRV, stages: list[BlockRV]) -> None:
    """Each of the consumer's tasks computes the part of the stages that it reads."""
    sch = ctx.sch
    (task,) = sch.get_loops(consumer)[:1] or [sch.add_unit_loop(consumer)]
    for stage in reversed(stages):
        sch.compute_at(stage, task)
    for stage in stages:
        if is_injective(ctx.block(stage)):
            elementwise(ctx, stage, outer=1)
