"""Conditions on which instances of a block run, for primitives that give the block other loops."""

from collections.abc import Sequence

from treadle.analysis.accesses import Access, Footprint
from treadle.analysis.coverage import every_point, reaches
from treadle.analysis.dependence import distances
from treadle.analysis.regions import outer_site
from treadle.analysis.structure import accumulation
from treadle.arith.analyzer import in_range
from treadle.arith.inverse import left_inverse
from treadle.ir.expr import Buffer, Call, Expr, Var
from treadle.ir.stmt import Allocate, AxisKind, Block, For, Let
from treadle.ir.visit import expressions_in, same, substitute, substitution, walk
from treadle.schedule.tree import Refusal


def loops_feeding(instance: Access, block: Block, kind: AxisKind) -> set[Var]:
    """The loops on which the block's axes of one kind depend."""
    analyzer = instance.site.analyzer
    values = (value for axis, value in zip(block.axes, instance.indices) if axis.kind is kind)
    used = {var for value in values for var in analyzer.simplify(value).vars}
    return {var for var, _, _ in instance.site.loops if var in used}


def require_init_first(found: Footprint, block: Block, loops: Sequence[For]) -> None:
    """However these loops are ordered, each element's `init` runs once, before every other step of its sum."""
    if not block.init:
        return
    instance = found.instances[block.identity]
    site, depth = instance.site, len(found.loop_sites[loops[0].var].loops) - 1
    spatial, reduce = (loops_feeding(instance, block, kind) for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    for loop, distance in zip(loops, distances(instance, instance, depth, len(loops))):
        if distance != 0:
            raise Refusal(f'loop {loop.var.name} repeats the sum in block "{block.name}", init and all', loop)
        if loop.var in spatial & reduce:
            advice = "Split the loops before fusing a spatial one with a reduce one."
            raise Refusal(f'loop {loop.var.name} mixes spatial and reduce axes of block "{block.name}"', loop, advice)
    firsts = {var: start for var, start, _ in site.loops if var in reduce}
    for axis, value in zip(block.axes, instance.indices):
        if axis.kind is AxisKind.REDUCE and not site.analyzer.equal(substitute(value, firsts), axis.start):
            raise Refusal(f'the init of block "{block.name}" does not run in the first iteration of its loops', block)
    for condition in site.conditions:
        if not (condition.vars.isdisjoint(firsts) or site.analyzer.prove(substitute(condition, firsts))):
            raise Refusal(f'the predicate of block "{block.name}" may skip its init', block)
    for write in Footprint(block).under(*block.init):
        if write.is_write and not _one_element_each(block, write):
            raise Refusal(f'the instances of block "{block.name}" share elements of {write.buffer.name}', block)


def _one_element_each(block: Block, write: Access) -> bool:
    """Whether instances that differ in a spatial axis write different elements."""
    if not all(index.pure for index in write.indices):
        return False
    spatial = [axis.var for axis in block.axes_of(AxisKind.SPATIAL)]
    inner = [var for var, _, _ in write.site.loops]
    summed = {axis.var for axis in block.axes_of(AxisKind.REDUCE)}
    if any(index.vars & summed for index in write.indices):
        return False
    used = [var for var in inner if any(var in index.vars for index in write.indices)]
    return left_inverse(write.site.analyzer, write.indices, spatial + used, write.indices) is not None


def require_pure(found: Footprint, block: Block) -> None:
    """Each element that the block writes is a function of its inputs alone, however often and whenever it runs."""
    _require_closed(found, block)
    if any(axis.kind not in (AxisKind.SPATIAL, AxisKind.REDUCE) for axis in block.axes):
        raise Refusal(f'block "{block.name}" has scan or opaque axes, whose order matters', block)
    inside = Footprint(block)
    local = {stmt.buffer for stmt in walk(block.body) if isinstance(stmt, Allocate)}
    for buffer, accesses in inside.by_buffer.items():
        writes = inside.writes(buffer)
        if buffer in local or not writes:
            continue
        if not all(same(write.indices, writes[0].indices) for write in writes[1:]) or not _one_element_each(
            block, writes[0]
        ):
            raise Refusal(f'the instances of block "{block.name}" may write the same element of {buffer.name}', block)
        if len(writes) < len(accesses) and not _starts_afresh(inside, block, buffer):
            raise Refusal(f'block "{block.name}" updates {buffer.name} in place', block)
    if block.axes_of(AxisKind.REDUCE):
        _require_whole_sums(found, block)


def _starts_afresh(inside: Footprint, block: Block, buffer: Buffer) -> bool:
    """Whether the block reads only what the same instance, or the init of the same sum, has written."""
    initial = [write for write in inside.under(*block.init) if write.buffer is buffer and write.is_write]
    if initial:
        return all(
            same(read.indices, initial[0].indices) and read.position > initial[0].position
            for read in inside.reads(buffer)
        )
    return all(
        any(w.position < read.position and reaches(w, read, 0) for w in inside.writes(buffer))
        for read in inside.reads(buffer)
    )


def _domain_at(block: Block, point: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """The start and extent of each axis, which may depend on the others."""
    there = substitution({axis.var: value for axis, value in zip(block.axes, point)})
    return [(there(axis.start), there(axis.extent)) for axis in block.axes]


def _require_closed(found: Footprint, block: Block) -> None:
    instance = found.instances[block.identity]
    own = {stmt.var for stmt in walk((block,)) if isinstance(stmt, Let)}
    around = {var for var, _, _ in instance.site.loops} | (found.locals - own)
    header = [x for axis in block.axes for x in (axis.start, axis.extent)]
    header += [start for match in block.matches for start in match.source.starts]
    inside = expressions_in((*block.init, *block.body))
    for var in {var for expr in (*header, *inside) for var in expr.vars} & around:
        raise Refusal(f'block "{block.name}" uses {var.name} directly', block, "Bind it to an axis of the block.")
    if any(isinstance(expr, Call) and expr.op == "call_extern" for expr in inside):
        raise Refusal(f'block "{block.name}" calls code whose effects are unknown', block)
    if not all(expr.pure for expr in (*instance.indices, *instance.site.conditions)):
        raise Refusal(f'which instances of block "{block.name}" run depends on data', block)
    for axis, value, (start, extent) in zip(block.axes, instance.indices, _domain_at(block, instance.indices)):
        if not instance.site.analyzer.prove(in_range(value, extent, start)):
            raise Refusal(f'{axis.var.name} of block "{block.name}" may leave its domain', block, "Add a T.where.")


def _require_whole_sums(found: Footprint, block: Block) -> None:
    """Each sum that starts takes every one of its terms once, and in any order gives the same."""
    instance = found.instances[block.identity]
    if not block.init or not (accumulation(block) or _in_declared_order(instance, block)):
        raise Refusal(f'block "{block.name}" is not a whole reduction with its own init', block)
    reduce = loops_feeding(instance, block, AxisKind.REDUCE)
    loops = [stmt for stmt in instance.site.path if isinstance(stmt, For)]
    first = next((index for index, loop in enumerate(loops) if loop.var in reduce), len(loops))
    if loops[first:]:
        require_init_first(found, block, loops[first:])
    summed = [axis.kind is AxisKind.REDUCE for axis in block.axes]
    point = [Var("term") if free else value for free, value in zip(summed, instance.indices)]
    ranges = [(x, *box) for free, x, box in zip(summed, point, _domain_at(block, point)) if free and isinstance(x, Var)]
    other = every_point(ranges, point, instance.site)
    if not reaches(instance, other, first, in_order=False):
        raise Refusal(f'block "{block.name}" sums over only a part of its reduce axes here', block)


def _in_declared_order(instance: Access, block: Block) -> bool:
    """Whether each reduce axis is one loop, in the order in which new loops would be made."""
    values = [value for axis, value in zip(block.axes, instance.indices) if axis.kind is AxisKind.REDUCE]
    return same(values, [var for var, _, _ in instance.site.loops if any(var is value for value in values)])


def covers_domain(found: Footprint, block: Block, depth: int) -> bool:
    """Whether every point of the block's domain runs in each iteration of the outer `depth` loops."""
    instance = found.instances[block.identity]
    point = [Var(axis.var.name) for axis in block.axes]
    ranges = [(var, *box) for var, box in zip(point, _domain_at(block, point))]
    return reaches(instance, every_point(ranges, point, outer_site(instance.site, depth)), depth, in_order=False)
