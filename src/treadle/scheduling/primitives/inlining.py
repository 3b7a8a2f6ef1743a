"""Primitives that remove a buffer by putting its formula where it was read."""

from dataclasses import replace

from treadle.analysis.accesses import Footprint
from treadle.analysis.coverage import reaches
from treadle.analysis.sites import Access, analyzer_for, axis_ranges, symbol
from treadle.analysis.structure import loads_in, sole_store
from treadle.arith.analyzer import in_range
from treadle.arith.inverse import left_inverse
from treadle.ir.expr import Buffer, Expr, Load, Var, conjunction, conjuncts
from treadle.ir.stmt import AxisKind, Block, PrimFunc, Stmt, Store
from treadle.ir.visit import (
    bottom_up,
    expressions_in,
    map_bodies,
    map_own_expressions,
    substitute,
    substitution,
    updated,
)
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.legality.dataflow import (
    SEPARATE_BUFFERS,
    Stretch,
    require_intermediate,
    require_sole_writer,
    scope_footprint,
)
from treadle.scheduling.legality.instances import conditions_to_run, require_pure
from treadle.scheduling.primitives.buffers import without_buffer
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, path_to, plain_position, replaced, statements


def compute_inline(state: ScheduleState, block: BlockLike) -> None:
    """Puts a block's formula wherever its result is read, and removes the block and its buffer.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
            B = T.alloc_buffer((8,))
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
            for i in range(8):
                with T.block("C"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = B[vi] + 1.0

    Step::

        sch.compute_inline("B")

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
            for i in range(8):
                with T.block("C"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = A[vi] * 2.0 + 1.0
    """
    function, found = state.block(block)
    state.commit(function, _compute_inline(state.mod[function], found), mark=False)


def _compute_inline(func: PrimFunc, block: Block) -> PrimFunc:
    scope = plain_position(func, block).scope
    found = scope_footprint(func, scope)
    store = _require_formula(found, block)
    require_intermediate(func, scope, block, store.buffer)
    _require_no_views(func, store.buffer)
    reads = found.reads(store.buffer)
    stretch = _require_produced(found, block, store.buffer, reads)
    _require_unchanged_inputs(stretch, block, store.buffer, reads)
    symbols = [symbol(axis) for axis in range(len(store.indices))]
    formula = substitute(store.value, _axes_from(block, store.indices, symbols))

    def inline(expr: Expr) -> Expr:
        is_read = isinstance(expr, Load) and expr.buffer is store.buffer
        return substitute(formula, dict(zip(symbols, expr.operands))) if is_read else expr

    rewrite = bottom_up(inline)
    for expr in expressions_in({read.site.path[-1] for read in reads}):
        rewrite(expr)  # operands first, so that the formula is not walked from deep inside a reader
    readers = {stmt for read in reads for stmt in read.site.path}
    around = set(path_to(func, scope) if scope else ())

    def visit(stmt: Stmt) -> Stmt:
        if stmt not in readers and stmt not in around:
            return stmt
        new = map_own_expressions(map_bodies(stmt, lambda body: tuple(map(visit, body))), rewrite)
        return updated(new, declared_reads=None) if isinstance(new, Block) and stmt in readers else new

    result = replace(func, body=tuple(map(visit, func.body)))
    return without_buffer(replaced(result, {block: ()}), store.buffer)


def reverse_compute_inline(state: ScheduleState, block: BlockLike) -> None:
    """Has a block's producer compute its result directly, and removes the block and the buffer between them.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
            B = T.alloc_buffer((8,))
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
            for i in range(8):
                with T.block("C"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = B[vi] + 1.0

    Step::

        sch.reverse_compute_inline("C")

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = A[vi] * 2.0 + 1.0
    """
    function, found = state.block(block)
    state.commit(function, _reverse_compute_inline(state.mod[function], found), mark=False)


def _reverse_compute_inline(func: PrimFunc, block: Block) -> PrimFunc:
    scope = plain_position(func, block).scope
    found = scope_footprint(func, scope)
    load, producer = _sole_producer(found, block, _require_formula(found, block))
    if plain_position(func, producer).scope is not scope:
        reason = f'blocks "{block.name}" and "{producer.name}" are not in the same scope'
        raise Refusal(reason, producer)
    _require_formula(found, producer)
    require_intermediate(func, scope, producer, load.buffer)
    _require_no_views(func, load.buffer)
    stretch = _require_produced(found, producer, load.buffer, found.reads(load.buffer))
    runs = conditions_to_run(found, block, stretch.depth)
    if runs is None:
        raise Refusal(f'which instances of block "{block.name}" run cannot be told by its axes', block)
    _require_one_source_each(stretch, block, load.buffer)
    _require_free_way(stretch, block, load.buffer)
    merged = _merged(producer, found.instances[producer.identity], block, load, runs)
    return without_buffer(replaced(func, {producer: (merged,), block: ()}), load.buffer)


def _merged(producer: Block, instance: Access, consumer: Block, load: Load, runs: list[Expr]) -> Block:
    """The producer, computing the instance of the consumer that would read its result, where one `runs`."""
    produced, store = sole_store(producer), sole_store(consumer)
    assert produced is not None and store is not None
    there = substitution(_axes_from(consumer, load.indices, produced.indices))
    wanted = [there(in_range(axis.var, axis.extent, axis.start)) for axis in consumer.axes]
    wanted += [there(index) == written for index, written in zip(load.indices, produced.indices)]
    wanted += map(there, runs)
    in_loops = map(substitution({axis.var: axis.value for axis in producer.axes}), conjuncts(conjunction(wanted)))
    guards = dict.fromkeys(condition for condition in in_loops if not instance.site.analyzer.prove(condition))
    simplify = analyzer_for(axis_ranges(producer.axes)).simplify
    hidden = Load(Buffer("produced", (), load.dtype), ())  # a load, so that the value is not taken for an index
    value = simplify(there(bottom_up(lambda expr: hidden if expr is load else expr)(store.value)))
    value = bottom_up(lambda expr: produced.value if expr is hidden else expr)(value)
    body = (Store(store.buffer, tuple(simplify(there(index)) for index in store.indices), value),)
    predicate = conjunction((producer.predicate, *guards))
    return replace(producer, body=body, predicate=predicate, declared_reads=None, declared_writes=None)


def _require_no_views(func: PrimFunc, buffer: Buffer) -> None:
    for other in statements(func.body):
        if isinstance(other, Block) and any(match.source.buffer is buffer for match in other.matches):
            reason = f'block "{other.name}" views {buffer.name} through match_buffer'
            raise Refusal(reason, other)


def _require_one_source_each(stretch: Stretch, consumer: Block, buffer: Buffer) -> None:
    """The consumer alone reads the buffer, and each of its instances takes a final value from the producer."""
    found = stretch.found
    for read in found.reads(buffer):
        if consumer not in read.site.path:
            raise Refusal(f"{read.author} reads {buffer.name} too", read.site.path[-1])
        always = replace(read, site=found.instances[consumer.identity].site)
        if not reaches(found.writes(buffer)[0], always, stretch.depth):
            reason = f'some instances of block "{consumer.name}" take nothing from {buffer.name}'
            raise Refusal(reason, consumer)
        stretch.require_settled(read)


def _require_free_way(stretch: Stretch, consumer: Block, buffer: Buffer) -> None:
    """Nothing else in the stretch uses the consumer's result, or changes its other inputs."""
    for access in stretch.found.under(consumer):
        for other in stretch.accesses(access.buffer) if access.buffer is not buffer else ():
            if consumer not in other.site.path and (access.is_write or other.is_write):
                reason = f"{other.author} uses {access.buffer.name} on the way there"
                raise Refusal(reason, other.site.path[-1])


def _require_formula(found: Footprint, block: Block) -> Store:
    store = sole_store(block)
    if block.init or block.axes_of(AxisKind.REDUCE):
        raise Refusal(f'block "{block.name}" is a reduction', block)
    if store is None:
        raise Refusal(f'the body of block "{block.name}" is not one store', block)
    require_pure(found, block)
    return store


def _require_produced(found: Footprint, producer: Block, buffer: Buffer, reads: list[Access]) -> Stretch:
    require_sole_writer(found.writes(buffer), producer)
    site = found.instances[producer.identity].site
    sites = [read.site for read in reads]
    # A loop that only some iterations of the producer share with a reader is no boundary for the values read.
    for depth in reversed(range(site.shared_depth(*sites) + 1 if sites else 1)):
        stretch = Stretch.around(found, depth, [site, *sites])
        if all(not read.is_foreign and stretch.is_produced(read) for read in reads):
            return stretch
    reason = f'elements of {buffer.name} may be read before block "{producer.name}" has written them'
    raise Refusal(reason, producer, "Have it write all that is read, before the first read.")


def _require_unchanged_inputs(stretch: Stretch, block: Block, output: Buffer, reads: list[Access]) -> None:
    """The block's inputs hold the same values where its result is read as they did where it ran."""
    for access in stretch.found.under(block):
        for write in stretch.writes(access.buffer) if access.buffer is not output else ():
            shared = max((write.site.shared_depth(read.site) for read in reads), default=0)
            if write.position > access.position or shared > stretch.depth:
                reason = f"{write.author} changes {access.buffer.name} before the result is used"
                raise Refusal(reason, write.site.path[-1], SEPARATE_BUFFERS)
    stretch.require_settled_inputs(block)


def _axes_from(block: Block, indices: tuple[Expr, ...], values: list[Var] | tuple[Expr, ...]) -> dict[Var, Expr]:
    """The block's axes at the instance whose `indices` are `values`."""
    analyzer = analyzer_for(axis_ranges(block.axes))
    inverse = left_inverse(analyzer, indices, [axis.var for axis in block.axes], values)
    if inverse is None:
        reason = f'several instances of block "{block.name}" use the element [{", ".join(map(str, indices))}]'
        raise Refusal(reason, block)
    return inverse


def _sole_producer(found: Footprint, block: Block, store: Store) -> tuple[Load, Block]:
    """The element that the block reads of the latest buffer to be computed for it, and the block that computes it."""
    position = found.instances[block.identity].position
    loads = loads_in(store.value, *store.indices)
    writes = [write for load in loads for write in found.writes(load.buffer) if write.position < position]
    latest = max(writes, key=lambda write: write.position, default=None)
    if latest is None or latest.site.block is None:
        raise Refusal(f'block "{block.name}" has no producer block', block)
    own = [load for load in loads if load.buffer is latest.buffer]
    if len(own) > 1 or any(own[0] in loads_in(index) for index in store.indices):
        raise Refusal(f'block "{block.name}" reads {latest.buffer.name} at more than one place', block)
    return own[0], latest.site.block
