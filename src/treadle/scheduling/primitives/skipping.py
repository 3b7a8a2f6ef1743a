"""The primitive that skips the tiles which a mask hides: skip_masked."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.analysis.coverage import private_depth
from treadle.analysis.sites import Site
from treadle.analysis.structure import loads_in
from treadle.arith.analyzer import at_least_zero, in_range, negate
from treadle.arith.spans import clip, sweep
from treadle.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    ceildiv,
    conjunction,
    conjuncts,
    disjunction,
)
from treadle.ir.stmt import Allocate, Body, For, If, LoopKind, PrimFunc, Stmt, Store
from treadle.ir.visit import bottom_up, map_statements, nest
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.legality.idling import premises_of_idling
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced, statements, unused_name

_LANES = 16


def skip_masked(state: ScheduleState, loop: LoopRV) -> None:
    """Skips each iteration in which a mask gives only minus infinity, having proved that it would change nothing.

    A mask is `T.if_then_else(visible, score, -inf)`. A condition on positions is settled at the corners of the tile,
    and a tensor is searched. So are the values that a weight of 0 multiplies, unless they are known to be finite.
    Take this step last, since no block can be moved under a branch.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8, 8)), M: T.Buffer((8,))):
            for i, j_0, j_1 in T.grid(8, 2, 4):
                with T.block("M"):
                    vi = T.axis.spatial(8, i)
                    vj = T.axis.reduce(8, j_0 * 4 + j_1)
                    M[vi] = T.max(M[vi], T.if_then_else(vj <= vi, A[vi, vj], T.float32("-inf")))

    Step::

        sch.skip_masked(sch.get_loops("M")[1])

    After::

        @T.prim_func
        def main(A: T.Buffer((8, 8)), M: T.Buffer((8,))):
            for i, j_0 in T.grid(8, 2):
                if j_0 * 4 < i + 1:
                    for j_1 in range(4):
                        with T.block("M"):
                            vi = T.axis.spatial(8, i)
                            vj = T.axis.reduce(8, j_0 * 4 + j_1)
                            M[vi] = T.max(M[vi], T.if_then_else(vj <= vi, A[vi, vj], T.float32("-inf")))
    """
    found, func = state.loop(loop), state.mod[loop.function]
    scratch = _scratch(func, found)
    masks, finite = premises_of_idling(func, found, {each.buffer for each in scratch})
    around, name = footprint(func).loop_sites[found.var], unused_name(func, "found")
    before: Body = ()
    seen: list[Expr] = []
    for mask in masks:
        searches = [_search(name, part, mask.site, around) for part in conjuncts(mask.condition) if not part.pure]
        corners = [_at_a_corner(part, mask.site, around) for part in conjuncts(mask.condition) if part.pure]
        before += tuple(stmt for search, _ in searches for stmt in search)
        seen.append(conjunction((*corners, *(flag for _, flag in searches))))
    if (needed := disjunction(seen)) is TRUE:
        raise Refusal(f"no mask is found to hide all of an iteration of loop {found.var.name}", found)
    for premise in finite:
        search, flag = _search(name, negate(premise.condition), premise.site, around, unless=needed)
        before, needed = (*before, *search), needed | flag
    body = (*before, If(needed, _with_allocations(func, found, scratch).body))
    state.commit(loop.function, replaced(func, {found: (replace(found, body=body),)} | dict.fromkeys(scratch, ())))


def _scratch(func: PrimFunc, loop: For) -> list[Allocate]:
    """Of the buffers that the loop writes, those that carry nothing into an iteration or out of it."""
    found = footprint(func)
    depth, inside = len(found.loop_sites[loop.var].loops), statements(loop.body)

    def is_scratch(buffer: Buffer) -> bool:
        accesses = found.by_buffer.get(buffer, ())
        is_inside = bool(accesses) and all(loop in access.site.path[:-1] for access in accesses)
        return is_inside and private_depth(found, buffer) >= depth

    outside = (stmt for stmt in statements(func.body) if isinstance(stmt, Allocate) and stmt not in inside)
    return [stmt for stmt in outside if is_scratch(stmt.buffer)]


def _with_allocations(func: PrimFunc, loop: For, scratch: Sequence[Allocate]) -> For:
    """Each in the innermost loop that can own it. Under a branch on data, lowering could no longer prove which."""
    found, owners = footprint(func), dict[Var, Body]()
    for each in scratch:
        var, _, _ = found.by_buffer[each.buffer][0].site.loops[private_depth(found, each.buffer) - 1]
        owners[var] = (*owners.get(var, ()), each)

    def allocating(stmt: Stmt) -> Stmt:
        return replace(stmt, body=(*owners.get(stmt.var, ()), *stmt.body)) if isinstance(stmt, For) else stmt

    (result,) = map_statements((loop,), allocating)
    assert isinstance(result, For)
    return result


def _at_a_corner(condition: Expr, site: Site, around: Site) -> Expr:
    """What must be so in this iteration for a condition on positions to hold anywhere in it."""
    running, tests = site.running(len(around.loops)), []
    for form in site.analyzer.inequalities(condition):
        if span := sweep(site.outer(len(site.loops)).analyzer, form.expr(), running):
            tests.append(around.analyzer.simplify(at_least_zero(span.first + span.width)))
    return conjunction(tests)


def _search(name: str, test: Expr, site: Site, around: Site, unless: Expr = FALSE) -> tuple[Body, Expr]:
    """Statements that go through a box of all that one iteration reads, and whether an element passed the test."""
    (load, *others), running = loads_in(test), site.running(len(around.loops))

    def test_of(element: Expr) -> Expr:
        return bottom_up(lambda expr: element if expr is load else expr)(test)

    if others or not test_of(Var("element", load.dtype)).vars.isdisjoint(running):
        return (), TRUE
    analyzer, shape = site.outer(len(site.loops)).analyzer, load.buffer.shape
    box = [clip(around.analyzer, sweep(analyzer, x, running), size, ZERO) for x, size in zip(load.indices, shape)]
    lanes, flag = Buffer(f"{name}_lanes", (Const(_LANES),), "bool"), Buffer(name, (), "bool")
    first, lane, last = Var("lane"), Var("lane"), Var("lane")
    loops = [For(Var(f"ax{n}"), span.extent, ()) for n, span in enumerate(box[:-1])]
    loops += (For(Var("vector"), ceildiv(span.extent, _LANES), ()) for span in box[-1:])
    steps = [*(loop.var for loop in loops[:-1]), *(loop.var * _LANES + lane for loop in loops[-1:])]
    indices = tuple(span.start + step for span, step in zip(box, steps))
    inside = conjunction((*(x < span.extent for x, span in zip(steps[-1:], box[-1:])), *map(in_range, indices, shape)))
    note = If(inside, (Store(lanes, (lane,), lanes[lane] | test_of(Load(load.buffer, indices))),))
    scan = (
        Allocate(lanes),
        For(first, Const(_LANES), (Store(lanes, (first,), FALSE),), LoopKind.VECTORIZED),
        *nest(loops, (For(lane, Const(_LANES), (note,), LoopKind.VECTORIZED),)),
        For(last, Const(_LANES), (Store(flag, (), flag[()] | lanes[last]),), LoopKind.UNROLLED),
    )
    searching = scan if unless is FALSE else (If(negate(unless), scan),)
    return (Allocate(flag), Store(flag, (), FALSE), *searching), flag[()]
