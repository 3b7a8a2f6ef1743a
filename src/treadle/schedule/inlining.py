"""Primitives that remove a buffer by putting its formula where it was read."""

from dataclasses import replace

from treadle.analysis.accesses import Access, Footprint, analyzer_for, axis_ranges
from treadle.analysis.structure import loads_in, sole_store
from treadle.arith.analyzer import in_range
from treadle.arith.inverse import left_inverse
from treadle.ir.expr import Buffer, Expr, Load, Var, conjunction, conjuncts
from treadle.ir.stmt import AxisKind, Block, Body, PrimFunc, Stmt, Store
from treadle.ir.visit import blocks_in, bottom_up, map_bodies, map_own_expressions, substitute, substitution, updated
from treadle.schedule.dataflow import Stretch, block_name, require_intermediate, require_sole_writer, scope_footprint
from treadle.schedule.instances import covers_domain, require_pure
from treadle.schedule.tree import Refusal, plain_position, replaced, without_allocation


def compute_inline(func: PrimFunc, block: Block) -> PrimFunc:
    scope = plain_position(func, block).scope
    found = scope_footprint(func, scope)
    store = _require_formula(found, block)
    require_intermediate(func, scope, block, store.buffer)
    reads = found.reads(store.buffer)
    stretch = _require_produced(found, block, store.buffer, reads)
    _require_unchanged_inputs(stretch, block, store.buffer, reads)
    for other in blocks_in(func.body):
        if any(match.source.buffer is store.buffer for match in other.matches):
            raise Refusal(f'block "{other.name}" views {store.buffer.name} through match_buffer', other)
    symbols = [Var("index") for _ in store.indices]
    formula = substitute(store.value, _axes_from(block, store.indices, symbols))

    def inline(expr: Expr) -> Expr:
        is_read = isinstance(expr, Load) and expr.buffer is store.buffer
        return substitute(formula, dict(zip(symbols, expr.operands))) if is_read else expr

    rewrite = bottom_up(inline)
    readers = {stmt for read in reads for stmt in read.site.path}

    def visit(stmt: Stmt) -> Stmt:
        if stmt not in readers and not (scope and scope in blocks_in((stmt,))):
            return stmt
        new = map_own_expressions(map_bodies(stmt, lambda body: tuple(map(visit, body))), rewrite)
        return updated(new, declared_reads=None) if isinstance(new, Block) else new

    result = replace(func, body=tuple(map(visit, func.body)))
    return without_allocation(replaced(result, {block: ()}), store.buffer)


def reverse_compute_inline(func: PrimFunc, block: Block) -> PrimFunc:
    scope = plain_position(func, block).scope
    found = scope_footprint(func, scope)
    store = _require_formula(found, block)
    load, producer = _sole_producer(found, block, store)
    produced = _require_formula(found, producer)
    require_intermediate(func, scope, producer, load.buffer)
    for read in found.reads(load.buffer):
        if block not in read.site.path:
            raise Refusal(f"{block_name(read)} reads {load.buffer.name} too", read.site.block)
    stretch = _require_produced(found, producer, load.buffer, found.reads(load.buffer))
    if not covers_domain(found, block, stretch.depth):
        raise Refusal(f'block "{block.name}" runs on only a part of its domain', block)
    instance = found.instances[producer.identity]
    for access in found.under(block):
        for other in stretch.accesses(access.buffer) if access.buffer is not load.buffer else ():
            if block not in other.site.path and (access.is_write or other.is_write):
                raise Refusal(f"{block_name(other)} uses {access.buffer.name} on the way there", other.site.block)
    axes = _axes_from(block, load.indices, produced.indices)
    there = substitution(axes)
    wanted = [there(in_range(axis.var, axis.extent, axis.start)) for axis in block.axes]
    wanted += [there(index) == written for index, written in zip(load.indices, produced.indices)]
    in_loops = substitution({axis.var: axis.value for axis in producer.axes})
    guards = [in_loops(c) for c in conjuncts(conjunction(wanted)) if not instance.site.analyzer.prove(in_loops(c))]
    simplify = analyzer_for(axis_ranges(producer.axes)).simplify
    marker = Var("produced", load.dtype)
    value = bottom_up(lambda expr: marker if expr is load else expr)(store.value)
    value = substitute(simplify(there(value)), {marker: produced.value})
    body: Body = (Store(store.buffer, tuple(simplify(there(index)) for index in store.indices), value),)
    merged = replace(
        producer,
        body=body,
        predicate=conjunction((producer.predicate, *guards)),
        declared_reads=None,
        declared_writes=None,
    )
    return without_allocation(replaced(func, {producer: (merged,), block: ()}), load.buffer)


def _require_formula(found: Footprint, block: Block) -> Store:
    store = sole_store(block)
    if block.init or block.axes_of(AxisKind.REDUCE):
        raise Refusal(f'block "{block.name}" is a reduction', block, "Use compute_at or reverse_compute_at instead.")
    if store is None:
        raise Refusal(f'the body of block "{block.name}" is not one store', block)
    require_pure(found, block)
    return store


def _require_produced(found: Footprint, producer: Block, buffer: Buffer, reads: list[Access]) -> Stretch:
    require_sole_writer(found, producer, buffer)
    site = found.instances[producer.identity].site
    sites = [read.site for read in reads]
    # A loop that only some iterations of the producer share with a reader is no boundary for the values read.
    for depth in reversed(range(site.shared_depth(*sites) + 1 if sites else 1)):
        stretch = Stretch.around(found, depth, [site, *sites])
        if all(not read.is_foreign and stretch.is_produced(read) for read in reads):
            return stretch
    raise Refusal(f'elements of {buffer.name} may be read before block "{producer.name}" has written them', producer)


def _require_unchanged_inputs(stretch: Stretch, block: Block, output: Buffer, reads: list[Access]) -> None:
    """The block's inputs hold the same values where its result is read as they did where it ran."""
    for access in stretch.found.under(block):
        for write in stretch.writes(access.buffer) if access.buffer is not output else ():
            shared = max((write.site.shared_depth(read.site) for read in reads), default=0)
            if write.position > access.position or shared > stretch.depth:
                raise Refusal(
                    f"{block_name(write)} changes {access.buffer.name} before the result is used", write.site.block
                )
            stretch.require_settled(access)


def _axes_from(block: Block, indices: tuple[Expr, ...], values: list[Var] | tuple[Expr, ...]) -> dict[Var, Expr]:
    """The block's axes at the instance whose `indices` are `values`."""
    analyzer = analyzer_for(axis_ranges(block.axes))
    inverse = left_inverse(analyzer, indices, [axis.var for axis in block.axes], values)
    if inverse is None:
        raise Refusal(
            f'several instances of block "{block.name}" use the element [{", ".join(map(str, indices))}]', block
        )
    return inverse


def _sole_producer(found: Footprint, block: Block, store: Store) -> tuple[Load, Block]:
    """The element that the block reads of the latest buffer to be computed for it, and the block that computes it."""
    position = found.instances[block.identity].position
    loads = loads_in(store.value, *store.indices)
    writes = [write for load in loads for write in found.writes(load.buffer) if write.position < position]
    latest = max(writes, key=lambda write: write.position, default=None)
    if latest is None or latest.site.block is None:
        raise Refusal(f'block "{block.name}" has no producer block', block, "Use compute_inline instead.")
    own = [load for load in loads if load.buffer is latest.buffer]
    if len(own) > 1 or any(own[0] in loads_in(index) for index in store.indices):
        advice = "Use compute_inline on the producer instead."
        raise Refusal(f'block "{block.name}" reads {latest.buffer.name} at more than one place', block, advice)
    return own[0], latest.site.block
