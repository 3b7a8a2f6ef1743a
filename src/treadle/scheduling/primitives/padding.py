"""The primitive that takes padding out of a block's formula."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import Footprint
from treadle.analysis.coverage import fresh_depth
from treadle.analysis.sites import Site, analyzer_for, axis_ranges
from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import negate, simplify
from treadle.arith.linear import term
from treadle.ir.expr import (
    ZERO,
    Buffer,
    Const,
    Expr,
    Select,
    Var,
    conjunction,
    conjuncts,
    static,
)
from treadle.ir.stmt import Block, Body, For, PrimFunc, Stmt, Store
from treadle.ir.visit import nest, substitute, substitution, with_fresh_definitions
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.legality.dataflow import require_sole_writer, scope_footprint
from treadle.scheduling.legality.instances import require_pure
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, own_loops, plain_position, replaced, replaced_in, statements, unused_name


def decompose_padding(state: ScheduleState, block: BlockLike, loop: LoopRV) -> BlockRV:
    """Writes a padding block's constant everywhere, just before `loop`, and leaves the block only the interior.

    Returns the new block, `NAME_pad_const`.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,), "float32"), B: T.Buffer((12,), "float32")):
            for i in range(12):
                with T.block("B"):
                    vi = T.axis.spatial(12, i)
                    B[vi] = T.if_then_else(2 <= vi and vi < 10, A[vi - 2], 0)

    Step::

        sch.decompose_padding("B", sch.get_loops("B")[0])

    After::

        @T.prim_func
        def main(A: T.Buffer((8,), "float32"), B: T.Buffer((12,), "float32")):
            T.func_attr({"scheduled_blocks": ("B_pad_const", "B")})
            for i in range(12):
                with T.block("B_pad_const"):
                    vi = T.axis.spatial(12, i)
                    B[vi] = T.float32(0.0)
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi + 2] = A[vi]
    """
    function, found = state.block(block)
    func, fill = _decompose_padding(state.mod[function], found, state.loop(loop, function))
    state.commit(function, func)
    return BlockRV(function, fill.identity)


def _decompose_padding(func: PrimFunc, block: Block, loop: For) -> tuple[PrimFunc, Block]:
    position = plain_position(func, block)
    if loop not in position.loops:
        raise Refusal(f'loop {loop.var.name} is not around block "{block.name}"', loop, "Choose one from get_loops.")
    store, inside, value, constant = _require_padding(block)
    found, depth = scope_footprint(func, position.scope), position.loops.index(loop)
    require_pure(found, block)
    _require_unseen_early(found, block, store.buffer, loop, depth)

    name = unused_name(func, f"{block.name}_pad_const")
    fill = Block(name, block.axes, (replace(store, value=constant),), predicate=block.predicate)
    loops = [For(each.var, each.extent, (), start=each.start) for each in position.loops[depth:]]
    stage = with_fresh_definitions(nest(loops, (fill,)))
    interior = replace(block, body=(replace(store, value=value),), declared_reads=None, declared_writes=None)
    own = [each for each in own_loops(func, block) if each in position.loops[depth:]]
    rest: dict[Stmt, Body] = {
        own[0] if own else block: _restricted(interior, inside, own, found.instances[block.identity].site)
    }
    fill = next(stmt for stmt in statements(stage) if isinstance(stmt, Block))
    return replaced(func, {loop: (*stage, *replaced_in(loop, rest))}), fill


def _require_padding(block: Block) -> tuple[Store, Expr, Expr, Expr]:
    """The block's store, where the value is not padding, that value, and the padding."""
    store = sole_store(block)
    if store and not block.init and isinstance(store.value, Select) and store.value.condition.pure:
        condition, then, otherwise = store.value.operands
        if otherwise.pure:
            return store, condition, then, otherwise
        if then.pure:
            return store, negate(condition), otherwise, then
    advice = "Its body must be one store of T.if_then_else(a condition on its axes, a value, a constant)."
    raise Refusal(f'block "{block.name}" does not pad', block, advice)


def _require_unseen_early(found: Footprint, block: Block, buffer: Buffer, loop: For, depth: int) -> None:
    """Nothing in the loop can tell that the constant was written before it."""
    accesses = [access for access in found.under(loop) if access.buffer is buffer]
    writes = [access for access in accesses if access.is_write]
    require_sole_writer(writes, block)
    for read in accesses:
        if not read.is_write and fresh_depth(writes, read, least=depth) is None:
            reason = f'{read.author} may read {read} before block "{block.name}" has written it'
            raise Refusal(reason, read.site.path[-1])


def _restricted(block: Block, condition: Expr, loops: Sequence[For], site: Site) -> Body:
    """The block under its own loops, run only where `condition` holds. Its axes shrink to that, and so may loops."""
    analyzer = analyzer_for(axis_ranges(block.axes), (condition,))
    ranges = {var: (start, extent) for var, start, extent in site.loops}
    shrinkable = {loop.var for loop in loops} - {var for loop in loops for var in loop.start.vars | loop.extent.vars}
    variables = {axis.var for axis in block.axes}
    fixed = all(variables.isdisjoint(axis.start.vars | axis.extent.vars) for axis in block.axes)
    axes, shifts, moves = [], {}, {}
    for axis in block.axes:
        low, high = analyzer.bounds(term(axis.var))
        if fixed and axis.start is ZERO and 0 <= low <= high and high - low + 1 < (static(axis.extent) or 0):
            first, extent = int(low), Const(int(high - low) + 1)
            loop = axis.value
            if (
                isinstance(loop, Var)
                and loop in shrinkable
                and loop not in moves
                and ranges[loop] == (ZERO, axis.extent)
            ):
                moves[loop], ranges[loop] = loop + first, (ZERO, extent)
            shifts[axis.var] = axis.var + first
            axis = replace(axis, extent=extent, value=axis.value - first)
        axes.append(axis)
    moved, store = substitution(moves), sole_store(block)
    assert store is not None
    in_loops = substitute(condition, {axis.var: axis.value for axis in block.axes})
    known = Site(site.given, tuple((var, *box) for var, box in ranges.items())).analyzer
    guards = (known.simplify(moved(part)) for part in conjuncts(conjunction((block.predicate, in_loops))))
    indices = tuple(simplify(substitute(index, shifts)) for index in store.indices)
    block = replace(
        block,
        axes=tuple(replace(axis, value=simplify(moved(axis.value))) for axis in axes),
        body=(Store(store.buffer, indices, simplify(substitute(store.value, shifts))),),
        predicate=conjunction(guard for guard in guards if not known.prove(guard)),
    )
    return nest([replace(loop, extent=ranges[loop.var][1]) for loop in loops], (block,))
