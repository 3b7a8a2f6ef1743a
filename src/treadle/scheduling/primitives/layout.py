"""Primitives that renumber things: the elements of a buffer, or the instances of a block."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.analysis.sites import Range, analyzer_for, axis_ranges, lies_within
from treadle.analysis.structure import accumulations
from treadle.ir.expr import ZERO, Address, Buffer, Expr
from treadle.ir.stmt import Allocate, Axis, AxisKind, Block, Body, Evaluate, PrimFunc, Stmt
from treadle.ir.visit import map_expressions, nest, redirect_accesses, same, subexpressions, substitute_body
from treadle.scheduling.index_map import IndexMap
from treadle.scheduling.legality.dataflow import scope_footprint
from treadle.scheduling.legality.images import image_of, is_one_to_one, shape_holding
from treadle.scheduling.legality.instances import covers_domain, require_pure
from treadle.scheduling.primitives.buffers import with_declarations
from treadle.scheduling.primitives.gaps import PadValue, with_filled_gaps
from treadle.scheduling.primitives.stages import loops_over
from treadle.scheduling.tree import Refusal, own_loops, plain_position, replaced, statements


def transform_layout(
    func: PrimFunc,
    block: Block,
    buffer: Buffer,
    index_map: IndexMap,
    pad_value: PadValue | None,
    try_all: bool,
) -> PrimFunc:
    """With `try_all`, a map that cannot be inverted is tried on every element instead."""
    require_plain_accesses(func, block, buffer)
    box = _box(index_map, buffer.shape)
    if try_all and pad_value is None and is_one_to_one(index_map, buffer.shape):
        result = with_layout(
            func, buffer, replace(buffer, shape=shape_holding(index_map.indices, box, block)), index_map
        )
    else:
        image = image_of(index_map.indices, box, block)
        new = replace(buffer, shape=image.shape)
        result = with_layout(func, buffer, new, index_map)
        if pad_value:
            result = with_filled_gaps(func, result, buffer, new, index_map, image, pad_value)
    if set(func.implicit_sizes) != set(result.implicit_sizes):
        raise Refusal(f"a symbolic size would no longer follow from the shape of {buffer.name}", block)
    return result


def _box(index_map: IndexMap, shape: Sequence[Expr]) -> tuple[Range, ...]:
    return tuple((var, ZERO, size) for var, size in zip(index_map.variables, shape))


def with_layout(func: PrimFunc, buffer: Buffer, new: Buffer, place: Callable[..., tuple[Expr, ...]]) -> PrimFunc:
    """Puts `new` in place of a buffer, with each element at `place(*indices)`."""

    def redirect(old: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        return (new, place(*indices)) if old is buffer else (old, indices)

    allocations = [stmt for stmt in statements(func.body) if isinstance(stmt, Allocate) and stmt.buffer is buffer]
    result = replaced(func, {stmt: (Allocate(new),) for stmt in allocations})
    users = {access.site.path[0] for access in footprint(result).by_buffer[buffer]}
    changes: dict[Stmt, Body] = {stmt: redirect_accesses((stmt,), redirect) for stmt in users}
    result = replace(replaced(result, changes), params=tuple(new if p is buffer else p for p in func.params))
    return with_declarations(func, result, buffer, new)


def require_plain_accesses(func: PrimFunc, block: Block, buffer: Buffer) -> None:
    """The buffer is only ever indexed, and within its bounds."""
    for stmt in statements(func.body):
        if isinstance(stmt, Block) and any(buffer in (m.buffer, m.source.buffer) for m in stmt.matches):
            raise Refusal(f'block "{stmt.name}" views {buffer.name} through match_buffer', stmt)
        parts = subexpressions(stmt.value) if isinstance(stmt, Evaluate) else []
        if any(isinstance(part, Address) and part.buffer is buffer for part in parts):
            raise Refusal(f"the address of {buffer.name} is used", stmt, "Change layouts before prefetching.")
    if buffer.strides:
        raise Refusal(f"{buffer.name} has strides", block)
    for access in footprint(func).by_buffer[buffer]:
        if access.is_foreign or not access.is_always_in_bounds:
            reason = f"{access.author} may index {buffer.name} out of range, which would go unnoticed"
            raise Refusal(reason, access.site.path[-1], "Clamp the index, or guard the access.")


def transform_block_layout(func: PrimFunc, block: Block, index_map: IndexMap) -> PrimFunc:
    position, loops = plain_position(func, block), own_loops(func, block)
    found, depth = scope_footprint(func, position.scope), len(position.loops) - len(loops)
    require_pure(found, block)
    _require_free_order(block, keeps_order=same(index_map.indices, index_map.variables))
    if not covers_domain(found, block, depth):
        reason = f'block "{block.name}" must have loops of its own over all of its domain'
        raise Refusal(reason, block, "Renumber a block before moving it, or moving others into its loops.")
    image = image_of(index_map.indices, _box(index_map, [axis.extent for axis in block.axes]), block)
    kinds = (_kind_of(index, index_map, block) for index in index_map.indices)
    axes = tuple(Axis(var, size, kind, ZERO) for var, size, kind in zip(image.variables, image.shape, kinds))
    simplify = analyzer_for(axis_ranges(axes)).simplify
    old = list(map(simplify, image.inverse))
    _require_no_gaps(block, index_map, axes, old)
    # The init keeps the reduce axes that it saw, though another term may now come first.
    init = substitute_body(block.init, {axis.var: ZERO for axis in block.axes_of(AxisKind.REDUCE)})
    values = {axis.var: value for axis, value in zip(block.axes, old)}
    (renamed,) = map_expressions(substitute_body((replace(block, axes=(), init=init),), values), simplify)
    assert isinstance(renamed, Block)
    around = found.instances[block.identity].site.outer(depth)
    new_loops, new = loops_over(replace(renamed, axes=axes), [(ZERO, size) for size in image.shape], around, True)
    return replaced(func, {(loops[0] if loops else block): nest(new_loops, (new,))})


def reorder_axes(func: PrimFunc, block: Block, order: Sequence[int]) -> PrimFunc:
    if sorted(order) != list(range(len(block.axes))):
        reason = f'{list(order)} is not an order of the {len(block.axes)} axes of block "{block.name}"'
        raise Refusal(reason, block, "Give each position once, counting from 0.")
    axes = tuple(block.axes[position] for position in order)
    for index, axis in enumerate(axes):
        for later in axes[index:]:
            if later.var in axis.start.vars | axis.extent.vars:
                raise Refusal(f"the domain of {axis.var.name} uses {later.var.name}", block, "Keep those two in order.")
    return replaced(func, {block: (replace(block, axes=axes),)})


def _require_free_order(block: Block, keeps_order: bool) -> None:
    own = {axis.var for axis in block.axes}
    if any(axis.start is not ZERO or axis.extent.vars & own for axis in block.axes):
        reason = f'the axes of block "{block.name}" must start at 0, and be rectangular'
        raise Refusal(reason, block, "Use split, fuse and reorder instead.")
    if block.init and not (keeps_order or accumulations(block)):
        reason = f'the order in which block "{block.name}" reduces matters'
        raise Refusal(reason, block, "Use split, fuse and reorder instead.")


def _kind_of(index: Expr, index_map: IndexMap, block: Block) -> AxisKind:
    kinds = {axis.kind for axis, var in zip(block.axes, index_map.variables) if var in index.vars}
    if len(kinds) > 1:
        raise Refusal(f"the new axis {index} mixes spatial and reduce axes", block, "Map each kind on its own.")
    return kinds.pop() if kinds else AxisKind.SPATIAL


def _require_no_gaps(block: Block, index_map: IndexMap, axes: Sequence[Axis], old: Sequence[Expr]) -> None:
    """Each point of the new domain is the image of one of the old."""
    analyzer = analyzer_for(axis_ranges(axes))
    inside = all(lies_within(analyzer, value, ZERO, axis.extent) for value, axis in zip(old, block.axes))
    if not (inside and all(analyzer.equal(index, axis.var) for index, axis in zip(index_map(*old), axes))):
        reason = f"`{index_map}` leaves gaps in the new domain {[axis.extent for axis in axes]}"
        raise Refusal(reason, block, "Use split, which adds a predicate.")
