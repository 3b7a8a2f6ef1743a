"""Reading before a guarded vector what all its lanes share. Under the guard, each such read would need a mask."""

from dataclasses import replace

from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import DataVar, Expr, Load, Select, Var, conjunction
from treadle.ir.stmt import Body, For, If, Let, LoopKind, Store
from treadle.ir.visit import bottom_up, subexpressions, substitute, updated


def read_broadcasts_first(loop: For, analyzer: Analyzer) -> Body:
    """`loop` is a tile's. Only where the first lane is sure to pass its guard, and so to make the reads."""
    match loop.kind, loop.body:
        case LoopKind.UNROLLED, (For() as inner,):
            inside = analyzer.within((loop.var, loop.start, loop.extent))
            return (updated(loop, body=read_broadcasts_first(inner, inside)),)
        case LoopKind.VECTORIZED, (If(condition, (Store() as store,), ()),) if condition.pure and loop.start.pure:
            names: dict[Expr, Var] = {load: DataVar("shared", load.dtype) for load in _shared_loads(store, loop.var)}
            if names and analyzer.prove(conjunction((loop.extent > 0, substitute(condition, {loop.var: loop.start})))):
                store = replace(store, value=bottom_up(lambda x: names.get(x, x))(store.value))
                lets = (Let(var, load) for load, var in names.items())
                return (*lets, replace(loop, body=(If(condition, (store,)),)))
    return (loop,)


def _shared_loads(store: Store, lane: Var) -> list[Load]:
    parts = subexpressions(store.value)
    if any(isinstance(part, Select) or part.dtype == "bool" for part in parts):  # some reads may be conditional
        return []
    loads = (part for part in parts if isinstance(part, Load) and part.buffer is not store.buffer)
    return [load for load in loads if lane not in load.vars and all(index.pure for index in load.indices)]
