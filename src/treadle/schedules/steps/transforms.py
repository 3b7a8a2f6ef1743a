"""Scheduling the transforms around Winograd's GEMMs: stages in which an index chooses among several sums.

They have the shape (*positions, tile, channel).
"""

from collections.abc import Collection, Sequence

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import simplify
from treadle.arith.division import by_constant
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, Binary, Const, Expr, Select, Var
from treadle.ir.stmt import Block
from treadle.ir.visit import subexpressions, substitute
from treadle.schedules.context import block_loads, size
from treadle.schedules.steps.loops import fused
from treadle.schedules.steps.outline import name_result, public_step, statement_of
from treadle.schedules.steps.stages import compute_all_at
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.schedule import BaseSchedule


def choosing_indices(block: Block) -> list[Expr]:
    """The indices by whose value a block chooses among several sums."""
    store = sole_store(block)
    tests = (x.condition for x in subexpressions(store.value) if isinstance(x, Select)) if store else ()
    return list(dict.fromkeys(x.a for x in tests if isinstance(x, Binary) and x.op == "==" and x.pure))


@public_step
def transform_tiles(
    sch: BaseSchedule, stages: Sequence[BlockLike], channels: int, lanes: int, *, outer: int = 0
) -> LoopRV:
    """Takes that many `channels` of one tile at a time through all the stages. Returns the loop over those."""
    *earlier, last = stages
    *positions, tiles, across = sch.get_loops(last)[outer:]
    groups, within = sch.split(across, [None, channels])
    sch.reorder(tiles, groups, *positions, within)
    compute_all_at(sch, earlier, groups)
    for stage in reversed(stages):
        unroll_cases(sch, stage, lanes, outer=outer + 2)
    return fused(sch, [tiles, groups], "tile")


@public_step
def unroll_cases(sch: BaseSchedule, stage: BlockLike, lanes: int, *, outer: int = 0) -> None:
    """Unrolls the loops that choose the sum around one vector of channels, so that the sums share their loads."""
    block, (*loops, across) = statement_of(sch, stage), sch.get_loops(stage)[outer:]
    choosing = {var for index in choosing_indices(block) for var in index.vars}
    variables = {var for axis in block.axes if axis.var in choosing for var in axis.value.vars}
    chosen = [loop for loop in loops if loop.var in variables]
    vectors, lane = sch.split(across, [None, lanes])
    sch.reorder(*(loop for loop in loops if loop not in chosen), vectors, *chosen, lane)
    for loop in chosen:
        sch.unroll(loop)
    sch.vectorize(lane)


@public_step
def tile_image(sch: BaseSchedule, last: BlockLike, source: BlockLike, width: int) -> list[LoopRV]:
    """Turns the loops of the block that writes the image into one over tiles and one over panels of `width` channels.

    It goes by how that block reads the stage `source`. Returns those two loops; what is inside them is unrolled.
    """
    block, made = statement_of(sch, last), footprint(statement_of(sch, source)).outside(write=True)
    read = next((load for load in block_loads(block) if load.buffer in made and len(load.indices) > 2), None)
    if read is None:
        raise ScheduleError(f'cannot tile_image: "{block.name}" does not read that stage by position, tile and channel')
    *positions, number, channel = read.indices
    loop_of = {axis.var: loop for axis, loop in zip(block.axes, sch.get_loops(last))}
    tiles, within = [], {}
    factors = dict(filter(None, (by_constant(part, "//") for part in subexpressions(number))))
    for var in sorted((var for var in loop_of if var in number.vars), key=lambda var: -_reach(number, var, loop_of)):
        loop, factor = loop_of.pop(var), factors.get(var, 1)
        if factor > 1:
            loop, within[var] = sch.split(loop, [None, factor])
        tiles.append(loop)
    whole, factor = by_constant(channel, "%") or (channel, 1)
    across = loop_of.pop(var := _the_variable(whole, loop_of))
    if factor > 1:
        within[var], across = sch.split(across, [None, factor])
    units = [loop_of.pop(var) for var, loop in list(loop_of.items()) if sch.get(loop).extent is ONE]
    within |= loop_of
    moving = {var for index in positions for var in index.vars}
    serial, chosen = ([loop for var, loop in within.items() if (var in moving) is moves] for moves in (True, False))
    tiles = [*units, *tiles] or [sch.add_unit_loop(last)]
    panel, columns = sch.split(across, [None, width])
    name_result(sch, "n_panel", "n_inner")
    sch.reorder(*tiles, panel, *serial, *chosen, columns)
    for loop in chosen:
        sch.unroll(loop)
    sch.vectorize(columns)
    return [fused(sch, tiles, "tiles"), panel]


def _reach(index: Expr, var: Var, axes: Collection[Var]) -> int:
    """How far an index moves with one of its axes, at typical sizes."""
    point = {each: Const(size(each) if each not in axes else 64 * (each is var)) for each in index.vars}
    return size(simplify(substitute(index, point)))


def _the_variable(index: Expr, loops: dict[Var, LoopRV]) -> Var:
    found = [var for var in index.vars if var in loops]
    if len(found) != 1:
        raise ScheduleError(f"the index {index} does not follow one loop")
    return found[0]
