"""Which instruction sums several products of narrow numbers at once, for a product's register tile."""

from treadle.analysis.structure import accumulation
from treadle.ir.expr import Binary, Cast, Load, static
from treadle.ir.instructions import Instruction, dot_instruction
from treadle.ir.stmt import Block
from treadle.schedules.context import Context, stride
from treadle.schedules.cpu.elementwise import elementwise
from treadle.schedules.steps.gemm import Gemm
from treadle.schedules.steps.panels import can_pack
from treadle.schedules.threads import MEMORY_COST, fused, is_worth_threads, run_on_threads
from treadle.scheduling.handles import BlockRV


def narrow_factors(block: Block) -> tuple[Load, Load] | None:
    """The two elements whose product a block sums, if it only widens them first."""
    found = accumulation(block)
    match found and found.store.value:
        case Binary("+", Load(), Binary("*", Cast(Load() as first), Cast(Load() as second))):
            return first, second
    return None


def dot_for(ctx: Context, handle: BlockRV, gemm: Gemm) -> Instruction | None:
    """The left operand must have the steps of the innermost sum side by side. Packing puts the right one's so."""
    factors, last = narrow_factors(ctx.block(handle)), gemm.k[-1]
    if factors is None or ctx.target.kind != "cpu" or gemm.a.buffer is gemm.b.buffer:
        return None
    instruction = dot_instruction(factors[0].dtype, factors[1].dtype, ctx.target.features)
    if instruction is None or instruction.result != ctx.outputs(handle)[0].dtype:
        return None
    is_adjacent = stride(gemm.a, last.var) == 1 and last.var in gemm.a.indices[-1].vars
    is_whole = (static(last.extent) or 1) % instruction.depth == 0
    can_interleave = can_pack(gemm.b, gemm.n.var) and can_pack(gemm.b, last.var)
    return instruction if is_adjacent and is_whole and can_interleave else None


def fill_words(ctx: Context, stage: BlockRV, outer: int) -> None:
    """Schedules the stage that makes the left operand. If a pixel has only a few channels, the lanes are pixels."""
    sch, loops = ctx.sch, ctx.sch.get_loops(stage)[outer:]
    if len(loops) < 2 or static(ctx.extent(loops[-1])) not in (2, 4):
        elementwise(ctx, stage, outer)
        return
    *rows, pixels, channels = loops
    task = fused(ctx, rows) if rows and not outer and is_worth_threads(ctx, stage, MEMORY_COST) else None
    sch.vectorize(sch.split(pixels, [None, ctx.lanes(stage)])[1])
    sch.unroll(channels)
    run_on_threads(ctx, task)
