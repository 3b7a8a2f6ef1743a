"""A kernel as its computation alone, so that equal work has one key however it was written."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import contraction, loads_in, sole_store
from treadle.ir.equality import structural_digest
from treadle.ir.expr import ONE, TRUE, ZERO, Buffer, Element, Load
from treadle.ir.stmt import Allocate, Block, PrimFunc, Stmt, Store
from treadle.ir.visit import (
    blocks_in,
    map_statements,
    own_expressions,
    replace_buffers,
    same,
    subexpressions,
    substitute_body,
    walk,
)


@dataclass(frozen=True)
class Canonical:
    """`params` are the kernel's own, in the order in which its work first uses them.

    A stage that only transposes a matmul's weights is packing, and so no part of the computation. `transposers` has
    those, by the number of their parameter in `params`. `func` lacks them, and takes their results as parameters.
    """

    func: PrimFunc
    params: tuple[Buffer, ...]
    transposers: Mapping[int, Block]

    @property
    def key(self) -> str:
        body = map_statements(self.func.body, _without_unit_axes)
        return structural_digest(replace(self.func, body=body))[:32]


def canonical(func: PrimFunc) -> Canonical:
    stages = {nest: found for nest in func.body if (found := _transposition(func, nest))}
    stand_ins = {result: replace(result, scope=source.scope) for _, source, result in stages.values()}
    body = tuple(stmt for stmt in func.body if stmt not in stages and not isinstance(stmt, Allocate))
    body = replace_buffers(body, stand_ins) if stages else body
    own = {buffer: buffer for buffer in func.buffers}
    for _, source, result in stages.values():
        own[stand_ins[result]] = own.pop(source)
    ordered = [buffer for buffer in dict.fromkeys([*_in_order_of_use(body), *own]) if buffer in own]
    params = tuple(own[buffer] for buffer in ordered)
    scalars = (param for param in func.params if not isinstance(param, Buffer))
    transposers = {params.index(source): block for block, source, _ in stages.values()}
    return Canonical(PrimFunc((*ordered, *scalars), body, annotations=func.annotations), params, transposers)


def _in_order_of_use(body: tuple[Stmt, ...]) -> list[Buffer]:
    buffers: list[Buffer] = []
    for stmt in walk(body):
        buffers += (expr.buffer for expr in subexpressions(*own_expressions(stmt)) if isinstance(expr, Element))
        buffers += [stmt.buffer] if isinstance(stmt, Store) else []
    return buffers


def _without_unit_axes(stmt: Stmt) -> Stmt:
    """An axis of one element may be written as its variable or as 0."""
    if not isinstance(stmt, Block):
        return stmt
    zeros = {axis.var: ZERO for axis in stmt.axes if axis.extent is ONE and axis.start is ZERO}
    return replace(stmt, init=substitute_body(stmt.init, zeros), body=substitute_body(stmt.body, zeros))


def _transposition(func: PrimFunc, nest: Stmt) -> tuple[Block, Buffer, Buffer] | None:
    """The block, the parameter and the copy, if a nest only transposes the B of one matmul."""
    blocks = blocks_in([nest])
    store = sole_store(blocks[0]) if len(blocks) == 1 and blocks[0].predicate is TRUE else None
    if store is None or not isinstance(load := store.value, Load):
        return None
    if load.buffer not in func.buffers or store.buffer in func.buffers or same(load.indices, store.indices):
        return None
    axes = {(axis.var, axis.extent) for axis in blocks[0].axes}
    for each in (load, store):
        if len(each.indices) != len(axes) or set(zip(each.indices, each.buffer.shape)) != axes:
            return None
    accesses = footprint(func)
    readers = {read.site.block for read in accesses.reads(store.buffer)}
    if len(accesses.by_buffer[load.buffer]) != 1 or len(accesses.writes(store.buffer)) != 1 or len(readers) != 1:
        return None
    (reader,) = readers
    matmul = reader and contraction(reader)
    if not matmul or any(operand.buffer is store.buffer for operand in loads_in(matmul.left)):
        return None
    return blocks[0], load.buffer, store.buffer
