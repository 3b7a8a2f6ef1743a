"""Reading, before an inner loop, what the lanes of a vector would gather in each of its iterations."""

from dataclasses import replace

from treadle.analysis.accesses import written_buffers
from treadle.arith.analyzer import simplify
from treadle.ir.expr import TRUE, DataVar, Expr, Load, Var
from treadle.ir.stmt import Assert, Body, For, If, Let, LoopKind, Stmt, Store
from treadle.ir.visit import always_evaluated, bottom_up, map_bodies, map_expressions, own_expressions, walk


def hoist_gathers(body: Body, lane: Var | None = None) -> Body:
    """`lane` is the variable of the vectorised loop around."""
    result: list[Stmt] = []
    for stmt in body:
        inner = stmt.var if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED and lane is None else lane
        stmt = map_bodies(stmt, lambda each, inner=inner: hoist_gathers(each, inner))  # type: ignore[misc]
        result += _hoisted(stmt, lane) if lane is not None and isinstance(stmt, For) else (stmt,)
    return tuple(result)


def _hoisted(loop: For, lane: Var) -> Body:
    """Only from a loop with no checks, so the reads are known to be in bounds whenever it runs."""
    if loop.kind is not LoopKind.SERIAL or not loop.extent.pure or any(isinstance(s, Assert) for s in walk(loop.body)):
        return (loop,)
    written, defined = written_buffers(loop.body), {s.var for s in walk([loop]) if isinstance(s, For | Let)}
    parts = always_evaluated(*(x for stmt in loop.body if isinstance(stmt, Let | Store) for x in own_expressions(stmt)))
    names: dict[Expr, Var] = {
        load: DataVar(load.buffer.name.lower(), load.dtype)
        for load in parts
        if isinstance(load, Load)
        and all(index.pure for index in load.indices)
        and any(lane in index.vars for index in load.indices[:-1])
        and load.buffer not in written
        and load.vars.isdisjoint(defined)
    }
    if not names:
        return (loop,)
    named = replace(loop, body=map_expressions(loop.body, bottom_up(lambda expr: names.get(expr, expr))))
    body, runs = (*(Let(var, load) for load, var in names.items()), named), simplify(loop.extent > 0)
    return body if runs is TRUE else (If(runs, body),)
