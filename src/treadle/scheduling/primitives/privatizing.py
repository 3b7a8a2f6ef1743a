"""The primitive that gives each iteration of a loop its own copy of what the loop only adds to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle import dtype as dt
from treadle.analysis.accesses import Footprint, footprint
from treadle.analysis.dependence import dependences
from treadle.analysis.sites import lies_within
from treadle.analysis.structure import identity_of, store_accumulation
from treadle.ir.expr import ONE, ZERO, Buffer, Const, Expr, Load, Var, binary, product, static
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, LoopKind, PrimFunc, Stmt, Store
from treadle.ir.visit import blocks_in, bodies, map_bodies, nest, redirect_accesses
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.primitives.buffers import with_allocation
from treadle.scheduling.primitives.selecting import selecting_block, with_private_selections
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, path_to, replaced, unused_name


class _Total(NamedTuple):
    """A buffer that is only folded into with `op`. `fixed` has each index that stays the same, by its dimension."""

    buffer: Buffer
    op: str
    fixed: dict[int, Expr]


def privatize(state: ScheduleState, loop: LoopRV) -> list[BlockRV]:
    """Gives each iteration its own copy of the buffers that the loop adds to, so that it can be parallel or vectorised.

    Data may choose the elements, as in a histogram, and the loop may hold any statements. Its extent is a constant:
    split it first. Products, minima, maxima and bitwise folds count as sums, and so does a lone block that keeps the
    best of its candidates, as argmax does. The copies last for as many of the loops around as need no larger ones.
    Returns, for each buffer or for such a block, the block that clears the copies and the one that combines them.

    Before::

        @T.prim_func
        def main(X: T.Buffer((2, 9), "uint8"), H: T.Buffer((256,), "int32")):
            for c, i in T.grid(2, 9):
                with T.block("H"):
                    vc, vi = T.axis.remap("RR", [c, i])
                    H[X[vc, vi]] = H[X[vc, vi]] + 1

    Step::

        sch.privatize(sch.get_loops("H")[0])

    After::

        @T.prim_func
        def main(X: T.Buffer((2, 9), "uint8"), H: T.Buffer((256,), "int32")):
            H_rf = T.alloc_buffer((2, 256), "int32")
            for c, ax0 in T.grid(2, 256):
                with T.block("H_rf_init"):
                    vc, vax0 = T.axis.remap("SS", [c, ax0])
                    H_rf[vc, vax0] = 0
            for c, i in T.grid(2, 9):
                with T.block("H"):
                    vc = T.axis.opaque(2, c)
                    vi = T.axis.opaque(9, i)
                    H_rf[c, X[vc, vi]] = H_rf[c, X[vc, vi]] + 1
            for c, ax0 in T.grid(2, 256):
                with T.block("H_total"):
                    vc, vax0 = T.axis.remap("RS", [c, ax0])
                    H[vax0] = H[vax0] + H_rf[vc, vax0]
    """
    func, blocks = with_private_copies(state.mod[loop.function], state.loop(loop))
    state.commit(loop.function, func)
    return [BlockRV(loop.function, block.identity) for block in blocks]


def with_private_copies(func: PrimFunc, loop: For) -> tuple[PrimFunc, list[Block]]:
    if static(loop.extent) is None or loop.start is not ZERO or loop.kind is not LoopKind.SERIAL:
        advice = "Split it, with a number for the factor of the loop that is to have the copies."
        raise Refusal(f"loop {loop.var.name} must be serial, and count from 0 to a constant", loop, advice)
    try:
        totals = _totals_of(func, loop)
    except Refusal:
        if block := selecting_block(func, loop):
            return with_private_selections(func, loop, block)
        raise
    found, scope = footprint(func), loop
    if not totals:
        raise Refusal(f"the iterations of loop {loop.var.name} are independent already", loop)
    for outer in reversed(path_to(func, loop)[:-1]):
        if not (isinstance(outer, For) and outer.body == (scope,) and outer.kind is LoopKind.SERIAL):
            break
        wider = [_total(found, outer, total.buffer) for total in totals]
        if not all(new and new.fixed.keys() == old.fixed.keys() for new, old in zip(wider, totals)):
            break
        scope = outer
    before: list[Stmt] = []
    after: list[Stmt] = []
    result, body = func, scope
    for total in totals:
        shape = (size for n, size in enumerate(total.buffer.shape) if n not in total.fixed)
        copies = Buffer(unused_name(result, f"{total.buffer.name}_rf"), (loop.extent, *shape), total.buffer.dtype)
        if not all(size.vars <= {*func.sizes} for size in copies.shape):
            raise Refusal(f"the shape of {total.buffer.name} varies within the call", loop, "Give it its largest.")
        result, body = with_allocation(result, None, copies), _redirected(body, total, copies, loop.var)
        clear, combine = _around(result, total, copies, loop.var.name)
        before += clear
        after += combine
    new = [block for pair in zip(blocks_in(before), blocks_in(after)) for block in pair]
    return replaced(result, {scope: (*before, body, *after)}), new


def copied_elements(func: PrimFunc, loop: For) -> list[Expr] | None:
    """How many each of the loop's copies would have, for each buffer. None if it can have no copies."""
    try:
        totals = _totals_of(func, loop)
    except Refusal:
        return [ONE] if selecting_block(func, loop) else None
    return [product(n for at, n in enumerate(each.buffer.shape) if at not in each.fixed) for each in totals]


def _totals_of(func: PrimFunc, loop: For) -> list[_Total]:
    """Each buffer through which the loop's iterations depend on each other. All must be sums."""
    totals: dict[Buffer, _Total] = {}
    for dependence in dependences(func, [loop]):
        if (buffer := dependence.write.buffer) not in totals:
            if (total := _total(footprint(func), loop, buffer)) is None:
                advice = f"Give {buffer.name} only stores such as {buffer.name}[...] += term, and no other reads."
                raise Refusal(f"{dependence}, and that is not a sum", loop, advice)
            totals[buffer] = total
    return list(totals.values())


def _total(found: Footprint, scope: For, buffer: Buffer) -> _Total | None:
    accesses = [access for access in found.under(scope) if access.buffer is buffer]
    stores = dict.fromkeys(access.site.path[-1] for access in accesses)
    folds = [store_accumulation(each) if isinstance(each, Store) and each.buffer is buffer else None for each in stores]
    ops = {fold and fold.op for fold in folds}
    if len(ops) != 1 or (op := ops.pop()) is None or any(access.is_foreign for access in accesses):
        return None
    if any(
        block.init or block.matches for access in accesses for block in access.site.path if isinstance(block, Block)
    ):
        return None
    inside = found.loop_sites[scope.var]
    around = replace(inside, loops=inside.loops[:-1], path=())
    known = {var for var, _, _ in around.loops} | _sizes_in(accesses[0].indices, accesses[0].site.loops)
    fixed = {}
    for n, (index, size) in enumerate(zip(accesses[0].indices, buffer.shape)):
        is_same = index.exact and index.vars <= known and all(access.indices[n] is index for access in accesses)
        if is_same and lies_within(around.analyzer, index, ZERO, size):
            fixed[n] = index
    return _Total(buffer, op, fixed)


def _sizes_in(indices: Sequence[Expr], loops: Sequence[tuple[Var, Expr, Expr]]) -> set[Var]:
    return {var for index in indices for var in index.vars} - {var for var, _, _ in loops}


def _redirected(scope: For, total: _Total, copies: Buffer, lane: Var) -> For:
    """What were reduce axes now choose a copy too, so they become opaque."""

    def redirect(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        kept = (index for n, index in enumerate(indices) if n not in total.fixed)
        return (copies, (lane, *kept)) if buffer is total.buffer else (buffer, indices)

    def reworded(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block) and copies in footprint(stmt).by_buffer:
            axes = (replace(a, kind=AxisKind.OPAQUE) if a.kind is AxisKind.REDUCE else a for a in stmt.axes)
            stmt = replace(stmt, axes=tuple(axes))
        return map_bodies(stmt, lambda inner: tuple(map(reworded, inner))) if bodies(stmt) else stmt

    result = reworded(redirect_accesses((scope,), redirect)[0])
    assert isinstance(result, For)
    return result


def _around(func: PrimFunc, total: _Total, copies: Buffer, lane: str) -> tuple[Body, Body]:
    """The nest that clears the copies, and the one that folds them into the buffer."""

    def over_copies(name: str, first_kind: AxisKind, store: Store, variables: Sequence[Var]) -> Body:
        loops = [For(Var(var.name[1:]), size, ()) for var, size in zip(variables, copies.shape)]
        kinds = [first_kind, *[AxisKind.SPATIAL] * len(variables)]
        axes = tuple(Axis(var, loop.extent, kind, loop.var) for var, loop, kind in zip(variables, loops, kinds))
        return nest(loops, (Block(unused_name(func, name), axes, (store,)),))

    first, second = ([Var(f"v{lane}"), *(Var(f"vax{n}") for n in range(len(copies.shape) - 1))] for _ in range(2))
    is_float_sum = total.op == "+" and copies.dtype in dt.FLOATS  # only -0.0 leaves both zeros as they are
    nothing = Const(-0.0, copies.dtype) if is_float_sum else identity_of(total.op, copies.dtype)
    free = iter(second[1:])
    element = Load(
        total.buffer, tuple(total.fixed[n] if n in total.fixed else next(free) for n in range(len(total.buffer.shape)))
    )
    update = Store(total.buffer, element.indices, binary(total.op, element, Load(copies, tuple(second))))
    return (
        over_copies(f"{copies.name}_init", AxisKind.SPATIAL, Store(copies, tuple(first), nothing), first),
        over_copies(f"{total.buffer.name}_total", AxisKind.REDUCE, update, second),
    )
