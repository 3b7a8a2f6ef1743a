"""Keeping in registers what a recurrence stored in its last few iterations, so that it need not wait for memory."""

from dataclasses import replace

from treadle.analysis.sites import Access, Site
from treadle.analysis.structure import has_effects, load_at, loads_in
from treadle.arith.analyzer import Analyzer, simplify
from treadle.ir.expr import Buffer, Const, Expr, Load, Var, select
from treadle.ir.stmt import Allocate, Assert, Body, For, If, Let, LoopKind, Stmt, Store
from treadle.ir.visit import (
    bottom_up,
    expressions_in,
    map_bodies,
    map_expressions,
    map_statements,
    same,
    walk,
)

_FARTHEST = 4
"""An older store has had time to arrive."""


def carry_recurrences(body: Body) -> Body:
    return tuple(new for stmt in body for new in _in_statement(stmt))


def _in_statement(stmt: Stmt) -> Body:
    if isinstance(stmt, For) and stmt.thread:
        return (stmt,)  # the first elements are read whether they are needed or not, which would look like a race
    if not (isinstance(stmt, For) and _is_plain(stmt)):
        return (map_bodies(stmt, carry_recurrences),)
    before: Body = ()
    for buffer in dict.fromkeys(each.buffer for each in walk(stmt.body) if isinstance(each, Store)):
        if (element := _sole_element(stmt, buffer)) is not None and (ages := _ages(stmt, element)):
            start, stmt = _carry(stmt, element, ages)
            before += start
    return (*before, stmt)


def _is_plain(loop: For) -> bool:
    """Whether it is an innermost serial loop, which nothing but its own stores can write memory in."""
    return (
        loop.kind is LoopKind.SERIAL
        and loop.start.exact
        and all(isinstance(stmt, Store | If | Let | Assert | Allocate) for stmt in walk(loop.body))
        and not has_effects(loop.body)
    )


def _sole_element(loop: For, buffer: Buffer) -> Load | None:
    """The one element of the buffer that each iteration writes, if each writes a new one."""
    stmts = list(walk(loop.body))
    first, *others = (stmt for stmt in stmts if isinstance(stmt, Store) and stmt.buffer is buffer)
    element = Load(buffer, first.indices)
    is_sole = all(same(other.indices, first.indices) for other in others) and _always_writes(loop.body, buffer)
    if not is_sole or not all(index.exact for index in first.indices):
        return None
    if any(isinstance(stmt, Let) and stmt.var in element.vars for stmt in stmts):
        return None
    if any(isinstance(stmt, Allocate) and stmt.buffer is buffer for stmt in stmts):
        return None
    return element if any(_differences(element, load_at(element, {loop.var: loop.var - 1}))) else None


def _always_writes(body: Body, buffer: Buffer) -> bool:
    return any(
        (isinstance(stmt, Store) and stmt.buffer is buffer)
        or (isinstance(stmt, If) and _always_writes(stmt.body, buffer) and _always_writes(stmt.otherwise, buffer))
        for stmt in body
    )


def _ages(loop: For, element: Load) -> dict[Expr, int]:
    """For each read of what the loop wrote lately, how many iterations ago that was."""
    reads = [load for load in loads_in(*expressions_in(loop.body)) if load.buffer is element.buffer]
    return {
        read: age
        for read in reads
        if all(index.exact for index in read.indices)
        for age in range(1, _FARTHEST + 1)
        if all(difference == 0 for difference in _differences(read, load_at(element, {loop.var: loop.var - age})))
    }


def _carry(loop: For, element: Load, ages: dict[Expr, int]) -> tuple[Body, For]:
    """What goes before the loop, and the new loop."""
    name, dtype, count = element.buffer.name, element.dtype, max(ages.values())
    held = [Buffer(f"{name}_held", (), dtype, "local") for _ in range(count)]
    values = [Var(f"{name}_before", dtype) for _ in range(count)]
    firsts = (load_at(element, {loop.var: loop.start - age}) for age in range(1, count + 1))
    start = [Store(each, (), _if_there(first)) for each, first in zip(held, firsts)]
    taken = [Let(value, each[()]) for value, each in zip(values, held)]
    aged = [Store(older, (), value) for older, value in zip(held[1:], values)]

    def through_register(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Store) and stmt.buffer is element.buffer:
            return Store(held[0], (), stmt.value), replace(stmt, value=held[0][()])
        return stmt

    body = map_expressions(loop.body, bottom_up(lambda x: values[ages[x] - 1] if x in ages else x))
    return (*map(Allocate, held), *start), replace(loop, body=(*taken, *aged, *map_statements(body, through_register)))


def _differences(a: Load, b: Load) -> list[int | None]:
    linear = Analyzer().linear
    return [(linear(x) - linear(y)).value for x, y in zip(a.indices, b.indices)]


def _if_there(element: Load) -> Expr:
    """The loop may not run, or may guard its first reads."""
    is_there = simplify(Access(element.buffer, element.indices, False, Site(), 0).in_bounds)
    return select(is_there, element, Const(0, element.dtype))
