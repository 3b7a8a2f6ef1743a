"""Primitives that renumber things: the elements of a buffer, or the instances of a block."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import analyzer_for, axis_ranges, footprint
from treadle.analysis.regions import outer_site
from treadle.analysis.structure import accumulation
from treadle.arith.analyzer import in_range
from treadle.arith.inverse import left_inverse
from treadle.arith.spans import sweep
from treadle.ir.expr import ZERO, Address, Buffer, Expr, Var
from treadle.ir.stmt import Allocate, Axis, AxisKind, Block, PrimFunc, Stmt
from treadle.ir.visit import (
    blocks_in,
    expressions_in,
    map_expressions,
    map_statements,
    redirect_accesses,
    substitute_body,
)
from treadle.schedule.dataflow import block_name, scope_footprint
from treadle.schedule.index_map import IndexMap
from treadle.schedule.instances import covers_domain, require_pure
from treadle.schedule.stages import loops_over
from treadle.schedule.tree import Refusal, nest, own_loops, plain_position, replaced


def _image(
    index_map: IndexMap, shape: Sequence[Expr], at: Block
) -> tuple[tuple[Expr, ...], list[Var], dict[Var, Expr]]:
    """The shape that holds the image of `shape`, variables over it, and the old indices in terms of those."""
    ranges = tuple((var, ZERO, size) for var, size in zip(index_map.variables, shape))
    analyzer, sizes = analyzer_for(ranges), []
    for index in index_map.indices:
        span = sweep(analyzer, index, {var: (start, size) for var, start, size in ranges})
        if span is None or not analyzer.nonnegative(span.first):
            raise Refusal(f"the new index {index} may be negative, or has no bound", at)
        sizes.append((span.first + span.width + 1).expr())
    variables = [Var(f"v{axis}") for axis in range(len(sizes))]
    inverse = left_inverse(analyzer, index_map.indices, index_map.variables, variables)
    if inverse is None:
        raise Refusal(f"`{index_map}` cannot be shown to keep different indices apart", at)
    return tuple(sizes), variables, inverse


def transform_layout(func: PrimFunc, block: Block, buffer: Buffer, index_map: IndexMap) -> PrimFunc:
    for other in blocks_in(func.body):
        if any(buffer in (match.buffer, match.source.buffer) for match in other.matches):
            raise Refusal(f'block "{other.name}" views {buffer.name} through match_buffer', other)
    if buffer.strides or any(isinstance(e, Address) and e.buffer is buffer for e in expressions_in(func.body)):
        raise Refusal(f"{buffer.name} has strides, or its address is used", block, "Change layouts before prefetching.")
    for access in footprint(func).by_buffer.get(buffer, ()):
        analyzer = access.site.analyzer
        if not all(analyzer.prove(in_range(index, size)) for index, size in zip(access.indices, buffer.shape)):
            raise Refusal(
                f"{block_name(access)} may index {buffer.name} out of range, which would go unnoticed",
                access.site.block,
            )
    new = replace(buffer, shape=_image(index_map, buffer.shape, block)[0])

    def reallocate(stmt: Stmt) -> Stmt:
        return Allocate(new) if isinstance(stmt, Allocate) and stmt.buffer is buffer else stmt

    body = redirect_accesses(func.body, lambda b, indices: (new, index_map(*indices)) if b is buffer else (b, indices))
    result = replace(
        func, params=tuple(new if p is buffer else p for p in func.params), body=map_statements(body, reallocate)
    )
    if set(func.implicit_sizes) != set(result.implicit_sizes):
        raise Refusal(
            f"a symbolic size would no longer follow from the shape of {buffer.name}", block, "Use cache_read first."
        )
    return result


def transform_block_layout(func: PrimFunc, block: Block, index_map: IndexMap) -> PrimFunc:
    position, loops = plain_position(func, block), own_loops(func, block)
    found, depth = scope_footprint(func, position.scope), len(position.loops) - len(loops)
    require_pure(found, block)
    if any(axis.start is not ZERO or axis.extent.vars & {a.var for a in block.axes} for axis in block.axes):
        raise Refusal(f'the axes of block "{block.name}" must start at 0, and be rectangular', block)
    if not covers_domain(found, block, depth):
        raise Refusal(f'block "{block.name}" must have loops of its own over all of its domain', block)
    if block.init and not accumulation(block):
        raise Refusal(f'the order in which block "{block.name}" reduces matters', block)
    kinds = dict(zip(index_map.variables, (axis.kind for axis in block.axes)))
    sizes, variables, inverse = _image(index_map, [axis.extent for axis in block.axes], block)
    axes = []
    for var, size, index in zip(variables, sizes, index_map.indices):
        mixed = {kinds[each] for each in index.vars} or {AxisKind.SPATIAL}
        if len(mixed) > 1:
            raise Refusal(f"the new axis {index} mixes spatial and reduce axes", block)
        axes.append(Axis(var, size, mixed.pop(), ZERO))
    analyzer = analyzer_for(axis_ranges(axes))
    old = [analyzer.simplify(inverse[var]) for var in index_map.variables]
    onto = [in_range(value, axis.extent) for value, axis in zip(old, block.axes)]
    onto += [index == var for index, var in zip(index_map(*old), variables)]
    if not all(map(analyzer.prove, onto)):
        raise Refusal(
            f"`{index_map}` leaves gaps in the new domain {list(sizes)}", block, "Use split, which adds a predicate."
        )
    (renamed,) = substitute_body((replace(block, axes=()),), {axis.var: value for axis, value in zip(block.axes, old)})
    assert isinstance(renamed, Block)
    renamed = replace(
        renamed,
        axes=tuple(axes),
        init=map_expressions(renamed.init, analyzer.simplify),
        body=map_expressions(renamed.body, analyzer.simplify),
    )
    around = outer_site(found.instances[block.identity].site, depth)
    new_loops, new = loops_over(renamed, [(ZERO, size) for size in sizes], around, keep_unit_loops=True)
    return replaced(func, {(loops[0] if loops else block): nest(new_loops, (new,))})
