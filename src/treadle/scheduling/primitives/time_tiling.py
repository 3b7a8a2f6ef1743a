"""The primitive that takes a band of rows through several steps of a time loop while it is in the cache: tile_time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from treadle.analysis.accesses import footprint
from treadle.analysis.coverage import private_depth
from treadle.analysis.dependence import dependences
from treadle.analysis.sites import Access
from treadle.analysis.structure import has_effects
from treadle.arith.analyzer import in_range, prove, simplify
from treadle.ir.expr import Const, Expr, Var, ceildiv, maximum, only_of_sizes
from treadle.ir.stmt import Block, Body, For, LoopKind, PrimFunc, Stmt
from treadle.ir.visit import map_statements, substitute_body, with_fresh_definitions
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.primitives.loops import guarded
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced, unused_name


def tile_time(state: ScheduleState, loop: LoopRV, steps: int, rows: int) -> list[LoopRV]:
    """Runs `steps` iterations of a time loop on one band of `rows` after another. Returns `time`, `band` and `gap`.

    The loop's body is sweeps over rows. A band narrows at each sweep, by as far as a row can reach its neighbours, so
    that it needs no other band. Copies of the sweeps then fill the gaps. Both loops can be parallel.

    Before::

        @T.prim_func
        def main(A: T.Buffer((33,)), B: T.Buffer((33,))):
            for t in range(4):
                for i in range(32):
                    with T.block("B"):
                        vi = T.axis.spatial(32, i)
                        B[vi] = A[vi + 1]
                for i in range(32):
                    with T.block("A"):
                        vi = T.axis.spatial(32, i)
                        A[vi] = B[vi]

    Step::

        sch.tile_time(sch.get_loops("B")[0], 2, 16)

    After::

        @T.prim_func
        def main(A: T.Buffer((33,)), B: T.Buffer((33,))):
            for t_0 in range(2):
                for band, t_1 in T.grid(2, 2):
                    for i in range(14 - t_1 * 4):
                        with T.block("B"):
                            vi = T.axis.spatial(32, band * 16 + t_1 * 2 + i + 1)
                            T.where(0 <= band * 16 + t_1 * 2 + i + 1 and band * 16 + t_1 * 2 + i + 1 < 32)
                            B[vi] = A[vi + 1]
                    for i in range(12 - t_1 * 4):
                        with T.block("A"):
                            vi = T.axis.spatial(32, band * 16 + t_1 * 2 + i + 2)
                            T.where(0 <= band * 16 + t_1 * 2 + i + 2 and band * 16 + t_1 * 2 + i + 2 < 32)
                            A[vi] = B[vi]
                for gap, t_1 in T.grid(3, 2):
                    for i in range(t_1 * 4 + 2):
                        with T.block("B_gap"):
                            vi = T.axis.spatial(32, gap * 16 + i - t_1 * 2 - 1)
                            T.where(0 <= gap * 16 + i - t_1 * 2 - 1 and gap * 16 + i - t_1 * 2 - 1 < 32)
                            B[vi] = A[vi + 1]
                    for i in range(t_1 * 4 + 4):
                        with T.block("A_gap"):
                            vi = T.axis.spatial(32, gap * 16 + i - t_1 * 2 - 2)
                            T.where(0 <= gap * 16 + i - t_1 * 2 - 2 and gap * 16 + i - t_1 * 2 - 2 < 32)
                            A[vi] = B[vi]
    """
    found, func = state.loop(loop), state.mod[loop.function]
    reach, sweeps = reach_of_sweeps(func, found), [stmt for stmt in found.body if isinstance(stmt, For)]
    least = least_rows(max(steps, 1), len(sweeps), reach)
    if not (0 < steps < 2**20 and least <= rows < 2**40):
        raise Refusal(f"a band of {rows} rows cannot take {steps} steps", found, f"Give it at least {least} rows.")
    time, band, gap = Var(f"{found.var.name}_0"), Var("band"), Var("gap")
    count = simplify(ceildiv(reduce(maximum, (sweep.start + sweep.extent for sweep in sweeps)), rows))

    def swept(body: Sequence[Stmt], place: Var) -> Body:
        step, result = Var(f"{found.var.name}_1"), list[Stmt]()
        for number, sweep in enumerate(each for each in body if isinstance(each, For)):
            margin, own = (step * len(sweeps) + number + 1) * reach, Var(sweep.var.name)
            first, length = (margin, rows - 2 * margin) if place is band else (-margin, 2 * margin)
            row, now = simplify(place * rows + first + own), time * steps + step
            inside = substitute_body(sweep.body, {sweep.var: row, found.var: simplify(found.start + now)})
            inside = guarded(inside, in_range(row, sweep.extent, sweep.start))
            is_whole = prove(ceildiv(found.extent, steps) * steps <= found.extent)
            result.append(For(own, simplify(length), inside if is_whole else guarded(inside, now < found.extent)))
        return (For(step, Const(steps), tuple(result)),)

    def renamed(stmt: Stmt) -> Stmt:
        return replace(stmt, name=unused_name(func, f"{stmt.name}_gap")) if isinstance(stmt, Block) else stmt

    copies = map_statements(with_fresh_definitions(found.body), renamed)
    phases = For(band, count, swept(sweeps, band)), For(gap, simplify(count + 1), swept(copies, gap))
    state.commit(loop.function, replaced(func, {found: (For(time, simplify(ceildiv(found.extent, steps)), phases),)}))
    return [LoopRV(loop.function, var) for var in (time, band, gap)]


def least_rows(steps: int, sweeps: int, reach: int) -> int:
    """Of a band, so that the gaps on its two sides stay out of each other's reach."""
    return 2 * reach * (steps * sweeps + 1)


def reach_of_sweeps(func: PrimFunc, loop: For) -> int:
    """How many rows apart two iterations of the sweeps in a time loop may be, and still touch one element."""
    found, sweeps = footprint(func), [stmt for stmt in loop.body if isinstance(stmt, For)]
    if len(sweeps) < len(loop.body) or has_effects(loop.body):
        raise Refusal(f"loop {loop.var.name} holds more than loops over rows, or calls foreign code", loop)
    for each in (loop, *sweeps):
        is_plain = each.kind in (LoopKind.SERIAL, LoopKind.PARALLEL) and not each.annotations
        if not (is_plain and only_of_sizes(each.start) and only_of_sizes(each.extent) and prove(each.start >= 0)):
            raise Refusal(f"loop {each.var.name} must be unmarked, with a fixed range that is not negative", each)
    for sweep in sweeps:
        for dependence in dependences(func, [sweep]):
            raise Refusal(f"the rows of loop {sweep.var.name} depend on each other: {dependence}", sweep)
    depth, inside, reach = len(found.loop_sites[loop.var].loops), found.inside(loop), 1
    for buffer in dict.fromkeys(access.buffer for access in inside if access.is_write):
        if buffer not in func.buffers and private_depth(found, buffer) > depth:
            continue
        own = [access for access in inside if access.buffer is buffer]
        reaches = [_reach(own, axis, depth) for axis in range(len(buffer.shape))]
        if not (known := [each for each in reaches if each is not None]):
            reason = f"no dimension of {buffer.name} is always indexed by the row, plus a constant"
            raise Refusal(reason, loop, "Make the outermost loop of each sweep run along one dimension.")
        reach = max(reach, min(known))
    return reach


def _reach(accesses: Sequence[Access], axis: int, depth: int) -> int | None:
    offsets: list[tuple[int, bool]] = []
    for access in accesses:
        index: Expr = access.indices[axis]
        is_known = index.exact and len(access.site.loops) > depth
        offset = access.site.analyzer.linear(index - access.site.loops[depth][0]).value if is_known else None
        if offset is None:
            return None
        offsets.append((offset, access.is_write))
    return max(abs(written - other) for written, is_write in offsets if is_write for other, _ in offsets)
