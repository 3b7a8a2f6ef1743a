"""Primitives that take a reduction apart: decompose_reduction and rfactor."""

from dataclasses import replace

from treadle.analysis.dependence import distances
from treadle.analysis.structure import accumulation, identity_of
from treadle.arith.analyzer import simplify
from treadle.ir.expr import TRUE, ZERO, Buffer, Expr, Var, binary, conjunction, conjuncts
from treadle.ir.stmt import Allocate, Axis, AxisKind, Block, For, LoopKind, PrimFunc, Store
from treadle.ir.visit import expressions_in, substitute, substitute_body, substitution, with_fresh_definitions
from treadle.schedule.dataflow import block_name, scope_footprint
from treadle.schedule.instances import loops_feeding, require_init_first
from treadle.schedule.tree import Refusal, nest, own_loops, plain_position, replaced, unused_name, with_allocation


def decompose_reduction(func: PrimFunc, block: Block, loop: For) -> tuple[PrimFunc, Block]:
    position = plain_position(func, block)
    if not block.init:
        raise Refusal(f'block "{block.name}" has no init', block)
    if loop not in position.loops:
        raise Refusal(f'loop {loop.var.name} is not around block "{block.name}"', loop)
    if block.matches or any(isinstance(stmt, Allocate) for stmt in block.body):
        raise Refusal(f'block "{block.name}" has buffers of its own, which its init may use', block)
    found = scope_footprint(func, position.scope)
    instance, depth = found.instances[block.identity], position.loops.index(loop)
    summed = loops_feeding(instance, block, AxisKind.REDUCE)
    for outer in position.loops[:depth]:
        if outer.var in summed:
            advice = f"Use loop {outer.var.name}, or one outside it."
            raise Refusal(f'block "{block.name}" sums over loop {outer.var.name}, which is further out', outer, advice)
    inner = position.loops[depth:]
    require_init_first(found, block, inner)
    for access in found.under(*block.init):
        for other in found.under(loop):
            if other.buffer is access.buffer and (access.is_write or other.is_write) and other.site.block is not block:
                shared = access.site.shared_depth(other.site) - depth
                if other.position < access.position or any(d != 0 for d in distances(access, other, depth, shared)):
                    raise Refusal(
                        f"{block_name(other)} uses {other.buffer.name} before the init does", other.site.block
                    )
            elif other.buffer is access.buffer and other.is_write and not access.is_write:
                raise Refusal(f'the init of block "{block.name}" reads {access.buffer.name}, which changes', block)
    spatial = loops_feeding(instance, block, AxisKind.SPATIAL) | {
        var for axis in block.axes_of(AxisKind.SPATIAL) for var in axis.value.vars - summed
    }
    kept = [each for each in inner if each.var in spatial]
    values = {each.var: Var(f"{each.var.name}_init") if each in kept else each.start for each in inner}
    rename = substitution(values)
    starts = {axis.var: axis.start for axis in block.axes_of(AxisKind.REDUCE)}
    axes = tuple(replace(axis, value=rename(axis.value)) for axis in block.axes if axis.var not in starts)
    guards = (rename(c) if c.vars.isdisjoint(summed) else simplify(rename(c)) for c in conjuncts(block.predicate))
    body = substitute_body(block.init, {**starts, **values})
    (init,) = with_fresh_definitions(
        (Block(unused_name(func, f"{block.name}_init"), axes, body, (), conjunction(guards)),)
    )
    assert isinstance(init, Block)
    loops = [replace(each, var=values[each.var], start=rename(each.start), extent=rename(each.extent)) for each in kept]  # type: ignore[arg-type]
    update = replace(block, name=unused_name(func, f"{block.name}_update"), init=(), declared_reads=None)
    rest = replaced(PrimFunc((), (loop,)), {block: (update,)}).body
    return replaced(func, {loop: (*nest(loops, (init,)), *rest)}), init


def rfactor(func: PrimFunc, loop: For, factor_axis: int) -> tuple[PrimFunc, Block]:
    block, loops = _require_reduction_nest(func, loop)
    scope = plain_position(func, block).scope
    found = scope_footprint(func, scope)
    instance, fold = found.instances[block.identity], accumulation(block)
    if fold is None:
        raise Refusal(f'block "{block.name}" is not a sum, product, minimum or maximum of terms', block)
    store, summed = fold.store, loops_feeding(instance, block, AxisKind.REDUCE)
    spatial = {var for axis in block.axes_of(AxisKind.SPATIAL) for var in axis.value.vars}
    summed |= {each.var for each in loops if each.var not in spatial}
    if loop.var in spatial:
        raise Refusal(f'loop {loop.var.name} is a spatial loop of block "{block.name}"', loop, "Choose a reduce loop.")
    if not summed <= {each.var for each in loops}:
        raise Refusal(f'a reduce loop of block "{block.name}" holds other statements too', block)
    if loop.kind is not LoopKind.SERIAL or any(
        each.start is not ZERO or (each.extent.vars & {x.var for x in loops}) for each in loops
    ):
        raise Refusal("the loops must start at 0, be rectangular, and the factored one be serial", loop)
    if not -len(store.indices) - 1 <= factor_axis <= len(store.indices):
        raise Refusal(f"factor_axis must be from {-len(store.indices) - 1} to {len(store.indices)}", block)
    cleared = Store(store.buffer, store.indices, identity_of(fold.op, store.buffer.dtype))
    require_init_first(found, replace(block, init=(cleared,)), loops)
    if any(x.vars & {axis.var for axis in block.axes_of(AxisKind.REDUCE)} for x in expressions_in(block.init)):
        raise Refusal(f'the init of block "{block.name}" uses a reduce axis', block)
    others = [each for each in loops if each.var in summed and each is not loop]
    # A partial result exists where the predicate lets its first term through.
    started = substitute(block.predicate, {each.var: ZERO for each in others})
    if not instance.site.analyzer.prove(started):
        raise Refusal(f'the predicate of block "{block.name}" may skip the first term of a partial result', block)

    def with_lane(items: tuple, lane: Expr) -> tuple:
        cut = factor_axis % (len(items) + 1)
        return (*items[:cut], lane, *items[cut:])

    partial = Buffer(
        unused_name(func, f"{store.buffer.name}_rf"),
        with_lane(store.buffer.shape, loop.extent),
        store.buffer.dtype,
        store.buffer.scope,
    )
    new_axes = {
        each.var: Axis(Var(f"v{each.var.name}"), each.extent, AxisKind.REDUCE, each.var) for each in (loop, *others)
    }
    lane, kept = new_axes[loop.var], tuple(block.axes_of(AxisKind.SPATIAL))
    to_axes = substitution({var: axis.var for var, axis in new_axes.items()})
    term = to_axes(substitute(fold.term, {axis.var: axis.value for axis in block.axes_of(AxisKind.REDUCE)}))
    element = partial[with_lane(store.indices, lane.var)]
    step = Store(partial, element.indices, binary(fold.op, element, term) if others else term)
    factored = Block(
        unused_name(func, f"{block.name}_rf") if partial.name != f"{block.name}_rf" else partial.name,
        (replace(lane, kind=AxisKind.SPATIAL), *kept, *(new_axes[each.var] for each in others)),
        (step,),
        (Store(partial, element.indices, cleared.value),) if others else (),
        block.predicate,
    )
    total = Store(store.buffer, store.indices, binary(fold.op, store.buffer[store.indices], element))
    combine = replace(
        block, axes=(lane, *kept), body=(total,), predicate=_without_settled(started), declared_reads=None
    )
    (first,) = with_fresh_definitions(nest(loops, (factored,)))
    second = nest([each for each in loops if each not in others], (combine,))
    result = with_allocation(replaced(func, {loops[0]: (first, *second)}), scope, partial)
    while isinstance(first, For):
        (first,) = first.body
    assert isinstance(first, Block)
    return result, first


def _without_settled(predicate: Expr) -> Expr:
    return conjunction(c for c in map(simplify, conjuncts(predicate)) if c is not TRUE)


def _require_reduction_nest(func: PrimFunc, loop: For) -> tuple[Block, list[For]]:
    inner = loop
    while len(inner.body) == 1 and isinstance(inner.body[0], For):
        inner = inner.body[0]
    block = inner.body[0]
    if len(inner.body) != 1 or not isinstance(block, Block):
        raise Refusal(f"loop {loop.var.name} must hold one block and nothing else", inner)
    return block, own_loops(func, block)
