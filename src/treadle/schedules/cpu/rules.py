"""The rules for a CPU, in the order in which they are tried."""

from treadle.ir.stmt import SCHEDULED, For, LoopKind
from treadle.ir.visit import blocks_in, walk
from treadle.schedules.context import Context, is_injective
from treadle.schedules.cpu.amx import fits_amx, strips
from treadle.schedules.cpu.attention import attention, is_attention
from treadle.schedules.cpu.cached_attention import cached_attention, is_cached_attention
from treadle.schedules.cpu.elementwise import elementwise, is_elementwise
from treadle.schedules.cpu.gemm import is_matmul, matmul
from treadle.schedules.cpu.loops import has_rows_of_loops, rows_of_loops
from treadle.schedules.cpu.nests.loop_handles import block_handle, outermost_loops
from treadle.schedules.cpu.nests.rule import is_nest, nest
from treadle.schedules.cpu.packed_gemm import is_packed_gemm, is_packing_activations, pack_activations, packed_gemm
from treadle.schedules.cpu.rows import rows, shares_rows
from treadle.schedules.cpu.stencils import is_stencil, stencil
from treadle.schedules.cpu.trees import is_tree_ensemble, tree_ensemble
from treadle.schedules.cpu.windows import is_window, window
from treadle.schedules.cpu.winograd import is_winograd, winograd
from treadle.schedules.rules import Rule, apply_rule
from treadle.scheduling.handles import BlockRV

TRANSFORMED = (Rule("winograd", is_winograd, winograd),)
"""For stages that a graph pass made. Their matmul is none of the model's, so registered schedules come after these."""
REDUCTIONS = (
    Rule("packed", is_packed_gemm, packed_gemm),
    Rule("activations", is_packing_activations, pack_activations),
    Rule("cached_attention", is_cached_attention, cached_attention),
    Rule("trees", is_tree_ensemble, tree_ensemble),
    Rule("attention", is_attention, attention),
    Rule("amx", fits_amx, strips),
    Rule("gemm", is_matmul, matmul),
    Rule("stencil", is_stencil, stencil),
    Rule("window", is_window, window),
    Rule("rows", shares_rows, rows),
    Rule("loops", has_rows_of_loops, rows_of_loops),
)
_NEST = Rule("nest", is_nest, nest)
FORMULAS = (Rule("elementwise", is_elementwise, elementwise), _NEST)


def schedule_irregular_nests(ctx: Context) -> list[str]:
    """Schedules the nests in loops of their author's own, and returns the names of their blocks."""
    marked, names = ctx.func.attrs.get(SCHEDULED, ()), list[str]()
    taken = {handle.identity for handle in ctx.taken_by}
    for loop in list(outermost_loops(ctx.func.body)):
        inside = blocks_in([loop])
        kinds = {stmt.kind for stmt in walk([loop]) if isinstance(stmt, For)}
        is_new = not any(block.name in marked or block.identity in taken for block in inside)
        if is_new and kinds <= {LoopKind.SERIAL, LoopKind.PARALLEL}:
            handle = block_handle(ctx, inside[0])
            ctx.pending.append(handle)
            apply_rule(ctx, _NEST, handle)
            ctx.take(handle)
            if handle in ctx.taken_by:
                ctx.taken_by |= {BlockRV(ctx.function, block.identity): _NEST.name for block in inside}
                names += (block.name for block in inside)
    return names


def compute_inside(ctx: Context, consumer: BlockRV, stages: list[BlockRV]) -> None:
    """Each of the consumer's tasks computes the part of the stages that it reads."""
    sch = ctx.sch
    (task,) = sch.get_loops(consumer)[:1] or [sch.add_unit_loop(consumer)]
    for stage in reversed(stages):
        sch.compute_at(stage, task)
    for stage in stages:
        if is_injective(ctx.block(stage)):
            elementwise(ctx, stage, outer=1)
