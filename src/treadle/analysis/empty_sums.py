"""Keeping a sum with no terms from leaving its result unwritten. A block's init runs in the first step of its sum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.analysis.accesses import footprint, written_buffers
from treadle.analysis.sites import analyzer_for
from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import Expr, Var, conjunction, maximum, only_of_sizes, product, static
from treadle.ir.stmt import SCHEDULED, Allocate, Assert, AxisKind, Block, Body, For, If, Let, PrimFunc, Stmt, While
from treadle.ir.visit import blocks_in, expressions_in, map_bodies, perfect_nest, updated, walk


def require_terms(size: Expr, count: Expr, results: Sequence[Expr]) -> Assert | None:
    """The check of `count` sums of `size` terms, in a function whose results have these numbers of elements."""
    counts = [count, *(results if len(results) == 1 else ())]
    if Analyzer().assuming(conjunction(each > 0 for each in counts)).prove(size > 0):
        return None
    idle = (count == 0) | conjunction(result == 0 for result in results)
    return Assert((size > 0) | idle, "a symbolic size that is reduced over is {0}", (size,))


def guard_empty_sums(func: PrimFunc) -> PrimFunc:
    """A reduce loop whose length varies takes one idle step where it is empty, and a symbolic size of 0 is refused.

    Schedules keep both, so this comes before them. A function that compares the size with 0 sees to it itself.
    """
    if SCHEDULED in func.attrs or not (doubtful := list(_doubtful_loops(func))):
        return func
    written, mentioned = set(written_buffers(func.body)), set(expressions_in(func.body))
    results = [product(buffer.shape) for buffer in func.buffers if buffer in written]
    opening = next(stmt for stmt in func.body if not isinstance(stmt, Allocate))
    checks: dict[Stmt, dict[Expr, Assert]] = {}
    idling: set[Var] = set()
    for block, loop, path in doubtful:
        if loop.extent.vars and only_of_sizes(loop.extent):
            if (loop.extent > 0) in mentioned:
                continue
            count = product(filter(only_of_sizes, (axis.extent for axis in block.axes_of(AxisKind.SPATIAL))))
            if check := require_terms(loop.extent, count, results):  # outside the nest, so that it stays perfect
                branches = [depth for depth, stmt in enumerate(path) if isinstance(stmt, If | While)]
                place = path[branches[-1] + 1] if branches and loop in path[branches[-1] :] else opening
                checks.setdefault(place, {})[check.condition] = check
        elif _can_idle(loop, block):
            idling.add(loop.var)
        else:
            check = Assert(loop.extent > 0, f'the sum of block "{block.name}" has {{0}} terms', (loop.extent,))
            checks[loop] = {check.condition: check}

    def guarded(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            new = map_bodies(stmt, guarded)
            result += checks.get(stmt, {}).values()
            result += _with_idle_step(new) if isinstance(new, For) and new.var in idling else [new]
        return tuple(result)

    return updated(func, body=guarded(func.body))


def _doubtful_loops(func: PrimFunc) -> Iterator[tuple[Block, For, tuple[Stmt, ...]]]:
    """The reduce loops that may be empty, with their blocks and what lies around those."""
    if all((static(stmt.extent) or 0) > 0 for stmt in walk(func.body) if isinstance(stmt, For)):
        return
    for block in filter(lambda block: block.init, blocks_in(func.body)):
        found = footprint(func)
        instance = found.instances[block.identity]
        earlier = (write for buffer in written_buffers(block.init) for write in found.writes(buffer))
        if any(write.position < instance.position for write in earlier):
            continue  # the result has a value already
        feeding = {kind: set[Var]() for kind in AxisKind}
        for axis, value in zip(block.axes, instance.indices):
            feeding[axis.kind] |= axis.value.vars | value.vars
        site, path = instance.site, tuple(stmt for stmt in instance.site.path if stmt is not block)
        for depth, loop in enumerate(stmt for stmt in path if isinstance(stmt, For)):
            if loop.var in feeding[AxisKind.REDUCE] - feeding[AxisKind.SPATIAL]:
                known = tuple(each for each in site.conditions if each.vars.isdisjoint(site.running(depth)))
                analyzer = analyzer_for(site.loops[:depth], known)
                is_clamped = analyzer.cannot_wrap(loop.extent) and analyzer.bounds(analyzer.linear(loop.extent))[0] > 0
                if not (is_clamped or analyzer.prove(site.loops[depth][2] > 0)):
                    yield block, loop, path


def _can_idle(loop: For, block: Block) -> bool:
    """Whether a step beyond the range would get as far as the init, and read no term on the way."""
    nest = perfect_nest(loop)
    header = (*(part for each in nest[1:] for part in (each.start, each.extent)), *(a.value for a in block.axes))
    is_safe = all(part.pure or loop.var not in part.vars for part in header) and loop.var not in block.predicate.vars
    summed = {axis.var for axis in block.axes_of(AxisKind.REDUCE)}
    return is_safe and nest[-1].body == (block,) and summed.isdisjoint(expressions_in(block.init))


def _with_idle_step(loop: For) -> Body:
    lets = () if loop.extent.pure else (Let(Var(f"{loop.var.name}_count"), loop.extent),)
    length = lets[0].var if lets else loop.extent

    def idle(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Block):
            return map_bodies(stmt, lambda body: tuple(map(idle, body)))
        axes = (replace(a, extent=maximum(a.extent, 1)) if loop.var in a.value.vars else a for a in stmt.axes)
        allocations = tuple(each for each in stmt.body if isinstance(each, Allocate))  # the init sees them too
        step = If(length > 0, tuple(each for each in stmt.body if each not in allocations))
        return replace(stmt, axes=tuple(axes), body=(*allocations, step), declared_reads=None, declared_writes=None)

    return *lets, idle(replace(loop, extent=maximum(length, 1)))
