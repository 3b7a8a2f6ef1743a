"""Cutting a loop into consecutive loops, each with its own copy of the body."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.arith.analyzer import prove, simplify
from treadle.ir.expr import ZERO, Expr, Var, maximum, minimum
from treadle.ir.stmt import Axis, AxisKind, Block, For, PrimFunc, Stmt
from treadle.ir.visit import blocks_in, map_statements, substitute_body, with_fresh_definitions
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced, unused_name


def loop_partition(
    state: ScheduleState, loop: LoopRV, factors: Sequence[int | None], preserve_unit_iters: bool = True
) -> list[LoopRV]:
    """Cuts a loop into consecutive ones of these lengths. What is left goes to a None, or else to a last loop.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0

    Step::

        sch.loop_partition(sch.get_loops("B")[0], [None, 3])

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            with T.block("B_i_common"):
                with T.block("B_i0_partition"):
                    for i0 in range(5):
                        with T.block("B_i0"):
                            vi = T.axis.spatial(5, i0)
                            B[vi] = A[vi] * 2.0
                with T.block("B_i1_partition"):
                    for i1 in range(5, 8):
                        with T.block("B_i1"):
                            vi = T.axis.spatial((5, 8), i1)
                            B[vi] = A[vi] * 2.0
    """
    found, func = state.loop(loop), state.mod[loop.function]
    _require_unmarked(found)
    stem = "".join(f"{block.name}_" for block in blocks_in(found.body)[:1]) + found.var.name
    parts = [
        _part(func, found, Var(f"{found.var.name}{number}"), simplify(found.start + begin), simplify(end - begin))
        for number, (begin, end) in enumerate(itertools.pairwise(_cuts(found, factors)))
    ]
    # Each part is a scope, in which its blocks are still the only writers of their buffers.
    scopes = (Block(unused_name(func, f"{stem}{n}_partition"), (), (part,)) for n, part in enumerate(parts))
    common = Block(unused_name(func, f"{stem}_common"), (), tuple(scopes))
    state.commit(loop.function, replaced(func, {found: (common,)}))
    return [LoopRV(loop.function, part.var) for part in parts]


def _require_unmarked(loop: For) -> None:
    if loop.annotations or loop.thread:
        raise Refusal("it is annotated or bound", loop, "Partition loops before marking them.")
    if not (loop.start.pure and loop.extent.pure):
        raise Refusal("its range is read from memory", loop, "Name it with a variable first.")


def _cuts(loop: For, factors: Sequence[int | None]) -> list[Expr]:
    """Where each part begins, and the last ends. A symbolic loop may be too short, and leave some parts empty."""
    given, sizes = [factor for factor in factors if factor is not None], list(factors)
    if not factors or len(factors) - len(given) > 1 or not all(0 < factor < 2**40 for factor in given):
        reason = f"the factors {sizes} must be one or more positive numbers, with at most one None"
        raise Refusal(reason, loop, "Give for example [None, 3], to set the last three iterations apart.")
    if prove(loop.extent < sum(given)):
        reason = f"the factors {given} add up to more than its {loop.extent} iterations"
        raise Refusal(reason, loop, "Give None for one factor, to have it inferred.")
    if None not in sizes and not prove(loop.extent <= sum(given)):
        sizes.append(None)
    cuts: list[Expr] = [ZERO]
    for count in range(1, len(sizes) + 1):
        before, after = (sum(filter(None, side)) for side in (sizes[:count], sizes[count:]))
        cut = maximum(loop.extent - after, cuts[-1]) if None in sizes[:count] else minimum(loop.extent, before)
        cuts.append(simplify(cut))
    return cuts


def _part(func: PrimFunc, loop: For, var: Var, start: Expr, extent: Expr) -> For:
    def narrowed(axis: Axis) -> Axis:
        """A reduce axis keeps its domain, whose start says when the init runs."""
        follows = axis.kind is AxisKind.SPATIAL and axis.value is var and not start.vars | extent.vars
        return replace(axis, start=start, extent=extent) if follows else axis

    def renamed(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Block):
            return stmt
        return replace(stmt, name=unused_name(func, f"{stmt.name}_{var.name}"), axes=tuple(map(narrowed, stmt.axes)))

    body = with_fresh_definitions(substitute_body(loop.body, {loop.var: var}))
    return replace(loop, var=var, start=start, extent=extent, body=map_statements(body, renamed))
