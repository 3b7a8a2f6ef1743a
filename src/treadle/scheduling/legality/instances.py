"""Conditions on which instances of a block run, for primitives that give the block other loops."""

from collections.abc import Sequence
from functools import lru_cache

from treadle.analysis.accesses import Footprint, footprint
from treadle.analysis.coverage import conditions_to_reach, every_point, reaches
from treadle.analysis.dependence import digits, distances
from treadle.analysis.sites import Access, lies_within, symbol
from treadle.analysis.structure import accumulations
from treadle.arith.inverse import left_inverse
from treadle.ir.expr import ONE, Buffer, Call, Const, Expr, Var
from treadle.ir.stmt import AxisKind, Block, Body, For
from treadle.ir.visit import expressions_in, same, substitution
from treadle.scheduling.legality.sums import loops_feeding, opens_in_order, require_init_first
from treadle.scheduling.tree import Refusal

_IN_PLACE = "Use split, fuse and reorder, which leave a block where it is."


def require_pure(found: Footprint, block: Block) -> None:
    """Each element that the block writes is a function of its inputs alone, however often and whenever it runs."""
    if any(axis.kind not in (AxisKind.SPATIAL, AxisKind.REDUCE) for axis in block.axes):
        raise Refusal(f'block "{block.name}" has scan or opaque axes, whose order matters', block, _IN_PLACE)
    _require_closed(found, block)
    require_within_domain(found.instances[block.identity], block)
    inside = footprint(block)
    for buffer in inside.outside(write=True):
        first, *others = inside.writes(buffer)
        if not (all(same(write.indices, first.indices) for write in others) and _one_element_each(block, first)):
            reason = f'the instances of block "{block.name}" may write the same element of {buffer.name}'
            raise Refusal(reason, block, _IN_PLACE)
        if not _starts_afresh(inside, block, buffer):
            raise Refusal(f'block "{block.name}" updates {buffer.name} in place', block, _IN_PLACE)
    if block.axes_of(AxisKind.REDUCE):
        _require_whole_sums(found, block)


def covers_domain(found: Footprint, block: Block, depth: int) -> bool:
    """Whether every point of the block's domain runs in each iteration of the outer `depth` loops."""
    instance = found.instances[block.identity]
    if _has_plain_nest(instance, block, depth):
        return True
    point = [symbol(axis) for axis in range(len(block.axes))]
    ranges = [(var, *box) for var, box in zip(point, _domain_at(block, point))]
    return reaches(instance, every_point(ranges, point, instance.site.outer(depth)), depth, in_order=False)


def conditions_to_run(found: Footprint, block: Block, depth: int) -> list[Expr] | None:
    """Conditions on a point of the block's axes that hold exactly if it runs in this iteration of the outer loops.

    They are made to be sufficient, and proved to be necessary. None if that fails.
    """
    if covers_domain(found, block, depth):
        return []
    instance, point = found.instances[block.identity], [axis.var for axis in block.axes]
    conditions = conditions_to_reach(instance, every_point((), point, instance.site.outer(depth)), depth, False)
    here = substitution(dict(zip(point, instance.indices)))
    return conditions if all(c.pure and instance.site.analyzer.prove(here(c)) for c in conditions) else None


def _has_plain_nest(instance: Access, block: Block, depth: int) -> bool:
    """Whether the loops below `depth` are the block's axes one for one, as before any scheduling."""
    axes = [part for axis, value in zip(block.axes, instance.indices) for part in (value, axis.start, axis.extent)]
    return not instance.site.conditions and same(axes, [part for loop in instance.site.loops[depth:] for part in loop])


def _domain_at(block: Block, point: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """The start and extent of each axis, which may depend on the others."""
    there = substitution({axis.var: value for axis, value in zip(block.axes, point)})
    return [(there(axis.start), there(axis.extent)) for axis in block.axes]


def _require_closed(found: Footprint, block: Block) -> None:
    """What an instance does depends on its axes and on memory, and on nothing else that varies."""
    header = [x for axis in block.axes for x in (axis.start, axis.extent)]
    if not all(expr.pure for expr in header):
        raise Refusal(f'the domain of block "{block.name}" is read from memory', block, _IN_PLACE)
    header += [start for match in block.matches for start in match.source.starts]
    used, calls_out = _summary(block.init, block.body)
    around = (found.locals - footprint(block).locals).union(found.instances[block.identity].site.running(0))
    if strays := used.union(*(expr.vars for expr in header)) & around:
        var = min(strays, key=lambda var: var.serial)
        raise Refusal(f'block "{block.name}" uses {var.name} directly', block, "Bind it to an axis of the block.")
    if calls_out:
        raise Refusal(f'block "{block.name}" calls code whose effects are unknown', block, _IN_PLACE)


@lru_cache(maxsize=64)
def _summary(init: Body, body: Body) -> tuple[frozenset[Var], bool]:
    """The variables that a block's statements use, and whether they call foreign code."""
    inside = expressions_in((*init, *body))
    used = frozenset(expr for expr in inside if isinstance(expr, Var))
    return used, any(isinstance(expr, Call) and expr.op == "call_extern" for expr in inside)


def require_static_instances(instance: Access, block: Block) -> None:
    ranges = (part for _, start, extent in instance.site.loops for part in (start, extent))
    if not all(expr.pure for expr in (*instance.indices, *instance.site.conditions, *ranges)):
        raise Refusal(f'which instances of block "{block.name}" run depends on data', block, _IN_PLACE)


def require_within_domain(instance: Access, block: Block) -> None:
    require_static_instances(instance, block)
    if _has_plain_nest(instance, block, 0):
        return
    for axis, value, (start, extent) in zip(block.axes, instance.indices, _domain_at(block, instance.indices)):
        if not lies_within(instance.site.analyzer, value, start, extent):
            raise Refusal(f'{axis.var.name} of block "{block.name}" may leave its domain', block, "Add a T.where.")


def _one_element_each(block: Block, write: Access) -> bool:
    """Whether instances that differ in a spatial axis write different elements, and the others the same."""
    summed = {axis.var for axis in block.axes_of(AxisKind.REDUCE)}
    if any(not index.pure or index.vars & summed for index in write.indices):
        return False
    spatial = [a.var for a in block.axes_of(AxisKind.SPATIAL) if a.extent is not ONE or not isinstance(a.start, Const)]
    varying = spatial + [var for var in write.site.running(0) if any(var in index.vars for index in write.indices)]
    analyzer = write.site.outer(len(write.site.loops)).analyzer  # the block's other writes may have other guards
    if digits(analyzer, write.indices, varying).issuperset(spatial):
        return True
    return left_inverse(analyzer, write.indices, varying, write.indices) is not None


def _starts_afresh(inside: Footprint, block: Block, buffer: Buffer) -> bool:
    """Whether the block reads only what the same instance, or the init of the same sum, has written."""
    writes, reads = inside.writes(buffer), inside.reads(buffer)
    if writes[0].site.path[0] in block.init and len(writes[0].site.path) == 1:
        return all(same(read.indices, writes[0].indices) and read.position > writes[0].position for read in reads)
    return all(any(w.position < read.position and reaches(w, read, 0) for w in writes) for read in reads)


def _require_whole_sums(found: Footprint, block: Block) -> None:
    """Each sum that starts takes every one of its terms once, and would give the same in new loops."""
    instance = found.instances[block.identity]
    if not block.init or not (accumulations(block) or _in_declared_order(instance, block)):
        reason = f'block "{block.name}" is not a whole reduction with its own init'
        raise Refusal(reason, block, "Use decompose_reduction last.")
    if _has_plain_nest(instance, block, 0) and not any(extent.vars for _, _, extent in instance.site.loops):
        return
    summed = loops_feeding(instance, block, AxisKind.REDUCE)
    loops = [stmt for stmt in instance.site.path if isinstance(stmt, For)]
    first = next((index for index, loop in enumerate(loops) if loop.var in summed), len(loops))
    for loop, distance in zip(loops[first:], distances(instance, instance, first, len(loops) - first)):
        if distance != 0:
            raise Refusal(f'loop {loop.var.name} repeats terms of the sum in block "{block.name}"', loop, _IN_PLACE)
    if loops[first:]:
        try:
            require_init_first(found, block, loops[first:], found.under(block))
        except Refusal:  # the sums have elements of their own, so only the order within each one matters
            if not opens_in_order(instance, block, first):
                raise
    free = {n: symbol(n) for n, axis in enumerate(block.axes) if axis.kind is AxisKind.REDUCE}
    point = [free.get(n, value) for n, value in enumerate(instance.indices)]
    ranges = [(free[n], *box) for n, box in enumerate(_domain_at(block, point)) if n in free]
    if not reaches(instance, every_point(ranges, point, instance.site), first, in_order=False):
        reason = f'block "{block.name}" sums over only a part of its reduce axes here'
        raise Refusal(reason, block, "Shrink its axes to what it computes.")


def _in_declared_order(instance: Access, block: Block) -> bool:
    """Whether each reduce axis is one loop, in the order in which new loops would be made."""
    bound = zip(block.axes, instance.indices)
    values = [value for axis, value in bound if axis.kind is AxisKind.REDUCE and axis.extent is not ONE]
    return same(values, [var for var, _, _ in instance.site.loops if any(var is value for value in values)])
