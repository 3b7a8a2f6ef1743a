"""Giving a sum over a symbolic size its right value when that size turns out to be 0.

A block's init runs in the first step of its sum, so an empty sum leaves its result unwritten, and `te` guards against
that with an assertion. An operator's kernel gets one more stage instead, which chooses the sum or its identity.
Schedules see an ordinary epilogue.
"""

from dataclasses import replace

from treadle.ir.expr import Buffer, Expr, Var, conjunction, select
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Assert, AxisKind, Block, Body, For, PrimFunc, Stmt, Store
from treadle.ir.visit import blocks_in, replace_buffers, substitution


def allow_empty_sums(func: PrimFunc) -> PrimFunc:
    """For a function straight from `te.create_prim_func`, whose only outermost assertions are those guards."""
    doubtful = {stmt.values[0] for stmt in func.body if isinstance(stmt, Assert)}
    if not doubtful:
        return func
    allocations = [stmt for stmt in func.body if isinstance(stmt, Allocate)]
    buffers = NameSupply(buffer.name for buffer in (*func.buffers, *(each.buffer for each in allocations)))
    blocks = NameSupply(block.name for block in blocks_in(func.body))
    stages: list[Stmt] = []
    for nest in (stmt for stmt in func.body if not isinstance(stmt, Allocate | Assert)):
        block = blocks_in([nest])[0]
        extents = [axis.extent for axis in block.axes_of(AxisKind.REDUCE) if axis.extent in doubtful]
        starts = [store for store in block.init if extents and isinstance(store, Store)]
        sums = {store.buffer: replace(store.buffer, name=buffers.fresh(f"{store.buffer.name}_sum")) for store in starts}
        allocations += map(Allocate, sums.values())
        stages += replace_buffers((nest,), sums)
        for start in starts:
            is_summed = conjunction(extent > 0 for extent in extents)
            stages += _choice(block, start, sums[start.buffer], is_summed, blocks.fresh(f"{block.name}_or_empty"))
    return replace(func, body=(*allocations, *stages))


def _choice(summing: Block, start: Store, total: Buffer, is_summed: Expr, name: str) -> Body:
    spatial = summing.axes_of(AxisKind.SPATIAL)
    axes = [replace(axis, var=Var(axis.var.name), value=Var(f"ax{i}")) for i, axis in enumerate(spatial)]
    renamed = substitution({old.var: new.var for old, new in zip(spatial, axes)})
    index = tuple(map(renamed, start.indices))
    store = Store(start.buffer, index, select(is_summed, total[index], renamed(start.value)))
    body: Body = (Block(name, tuple(axes), (store,)),)
    for axis in reversed(axes):
        assert isinstance(axis.value, Var)
        body = (For(axis.value, axis.extent, body),)
    return body
