"""Loading the next step's shared tiles into registers while this step computes.

In a loop annotated with `PREFETCH_SHARED`, each copy from read-only global memory to shared memory is cut in two. Its
loads move to the previous iteration, behind the barrier that follows the copies, and its stores stay where they are.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from treadle.analysis.accesses import written_buffers
from treadle.analysis.structure import loads_in
from treadle.ir.expr import ZERO, Buffer, Call, Expr, product, static
from treadle.ir.gpu_builtins import PREFETCH_SHARED, is_barrier
from treadle.ir.stmt import Allocate, Body, For, If, LoopKind, Stmt, Store
from treadle.ir.visit import map_statements, subexpressions, substitute_body, walk, with_fresh_definitions
from treadle.lowering.gpu.storage import level_of

_MOST_REGISTERS = 32
"""For one copy, in each thread."""


class _Halves(NamedTuple):
    held: Buffer
    fetch: Stmt
    commit: Stmt


def prefetch_shared_tiles(body: Body) -> Body:
    written = set(written_buffers(body))

    def rewrite(stmt: Stmt) -> Stmt | Body:
        is_asked = isinstance(stmt, For) and stmt.annotations.get(PREFETCH_SHARED) and stmt.start is ZERO
        return _pipelined(stmt, written) if isinstance(stmt, For) and is_asked else stmt

    return map_statements(body, rewrite)


def _pipelined(loop: For, written: set[Buffer]) -> Stmt | Body:
    halves: dict[int, _Halves] = {}
    for position, stmt in enumerate(loop.body):
        if is_barrier(stmt) and halves:
            break
        if isinstance(stmt, For | If | Store):
            if cut := _cut(stmt, written):
                halves[position] = cut
        elif not is_barrier(stmt):  # a later copy may use the name that it defines, or rely on what it checks
            return loop
    else:
        return loop

    def fetches(step: Expr) -> Stmt:
        stmts = with_fresh_definitions(tuple(each.fetch for each in halves.values()))
        return If(step < loop.extent, substitute_body(stmts, {loop.var: step}))

    opening = (halves[n].commit if n in halves else stmt for n, stmt in enumerate(loop.body[: position + 1]))
    steps = replace(loop, body=(*opening, fetches(loop.var + 1), *loop.body[position + 1 :]))
    return (*(Allocate(each.held) for each in halves.values()), fetches(ZERO), steps)


def _cut(copy: Stmt, written: set[Buffer]) -> _Halves | None:
    """For one store to shared memory, under conditions on indices and unrolled loops."""
    *around, store = walk([copy])
    if not isinstance(store, Store) or level_of(store.buffer) != "shared" or not all(map(_is_plain, around)):
        return None
    is_foreign = any(isinstance(part, Call) and part.op == "call_extern" for part in subexpressions(store.value))
    if is_foreign or any(load.buffer in written for load in loads_in(store.value)):
        return None
    loops = [stmt for stmt in around if isinstance(stmt, For)]
    held = Buffer(f"{store.buffer.name}_next", tuple(loop.extent for loop in loops), store.buffer.dtype, "local")
    if (static(product(held.shape)) or 0) > _MOST_REGISTERS:
        return None
    place = tuple(loop.var for loop in loops)
    (fetch,) = map_statements((copy,), lambda stmt: Store(held, place, store.value) if stmt is store else stmt)
    (commit,) = map_statements((copy,), lambda stmt: replace(store, value=held[place]) if stmt is store else stmt)
    return _Halves(held, fetch, commit)


def _is_plain(stmt: Stmt) -> bool:
    if isinstance(stmt, If):
        return stmt.condition.pure and len(stmt.body) == 1 and not stmt.otherwise
    is_written_out = isinstance(stmt, For) and stmt.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED)
    return isinstance(stmt, For) and is_written_out and stmt.start is ZERO and len(stmt.body) == 1
