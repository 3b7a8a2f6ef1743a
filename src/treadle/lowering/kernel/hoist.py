"""Splitting off the part of a scheduled kernel that depends only on constants, so that it can run once.

That is how weights are packed: a schedule copies them into the layout that it wants, and the copy is hoisted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from treadle.analysis.accesses import written_buffers
from treadle.analysis.coverage import covers_buffer
from treadle.analysis.dependence import dependences
from treadle.ir.expr import Buffer, Call, Const, Element, Load, Var
from treadle.ir.stmt import Allocate, Block, Body, For, Let, LoopKind, PrimFunc, Stmt, Store
from treadle.ir.visit import blocks_in, expressions_in, map_statements, walk
from treadle.lowering.kernel.workspace import given_variables


@dataclass(frozen=True)
class Hoisted:
    """`prepare` takes the constants in `sources`, then the `prepared` buffers, which must start as zeros.

    `kernel` takes the `prepared` buffers, then the original parameters but for the constants that it no longer reads.
    """

    kernel: PrimFunc
    prepare: PrimFunc | None = None
    sources: tuple[Buffer, ...] = ()
    prepared: tuple[Buffer, ...] = ()
    nests: Mapping[Buffer, Stmt] = field(default_factory=dict)
    """The statement that fills each prepared buffer."""


def hoist_constants(func: PrimFunc, constants: Collection[int]) -> Hoisted:
    """Hoists the top-level loop nests that need nothing but the parameters at the positions `constants`."""
    constant = {param for index in constants if isinstance(param := func.params[index], Buffer) and _is_fixed(param)}
    allocated = (stmt.buffer for stmt in func.body if isinstance(stmt, Allocate))
    # A copy in a device's own memory must be made on the device.
    local = {b for b in allocated if _is_fixed(b) and b.scope.partition(".")[0] in ("global", "local")}
    if not constant or not local:
        return Hoisted(func)
    variables = given_variables(func)
    variables.update(stmt.var for stmt in func.body if isinstance(stmt, Let))
    mentions = {stmt: _outer_buffers(stmt) for stmt in func.body}
    writes = {stmt: set(written_buffers([stmt])) & mentions[stmt] for stmt in func.body}
    writers = Counter(buffer for written in writes.values() for buffer in written)

    nests: dict[Buffer, Stmt] = {}
    hoisted: list[Stmt] = []
    for stmt in func.body:
        read = mentions[stmt] - writes[stmt]
        owns_results = writes[stmt] and all(buffer in local and writers[buffer] == 1 for buffer in writes[stmt])
        if owns_results and read and read <= constant | nests.keys() and _is_closed(stmt, variables):
            hoisted.append(stmt)
            nests |= dict.fromkeys(writes[stmt], stmt)
    if not hoisted:
        return Hoisted(func)

    allocations = [stmt for stmt in func.body if isinstance(stmt, Allocate) and stmt.buffer in nests]
    rest = tuple(stmt for stmt in func.body if stmt not in hoisted and stmt not in allocations)
    needed = set[Buffer]().union(*(mentions[stmt] for stmt in rest))
    sources = tuple(b for b in func.buffers if any(b in mentions[stmt] for stmt in hoisted))
    prepared = tuple(stmt.buffer for stmt in allocations if stmt.buffer in needed)
    temporaries = [stmt for stmt in allocations if stmt.buffer not in needed]
    kept = [param for param in func.params if isinstance(param, Var) or param in needed or param not in constant]
    kernel = replace(func, params=(*prepared, *kept), body=rest)
    prepare = PrimFunc((*sources, *prepared), without_bindings((*temporaries, *hoisted)))  # it runs on the host
    return Hoisted(kernel, prepare, sources, prepared, nests)


def without_bindings(body: Body) -> Body:
    """A loop that is bound to a GPU's threads means what it would if it were serial."""

    def unbind(stmt: Stmt) -> Stmt:
        return replace(stmt, kind=LoopKind.SERIAL, thread=None) if isinstance(stmt, For) and stmt.thread else stmt

    return map_statements(body, unbind)


def reversed_copy(nest: Stmt) -> PrimFunc | None:
    """If a nest only copies all of one buffer into another, the function of (copy, original) that undoes it."""
    stmts = list(walk([nest]))
    loops, store = [stmt for stmt in stmts if isinstance(stmt, For)], stmts[-1]
    if not isinstance(store, Store) or not isinstance(load := store.value, Load):
        return None
    if not all(isinstance(s, For) or (isinstance(s, Block) and not s.init and not s.matches) for s in stmts[:-1]):
        return None
    if any(not expr.pure and expr is not load for expr in expressions_in([nest])):
        return None
    forward = PrimFunc((load.buffer, store.buffer), (nest,))
    overwrites = any(next(dependences(forward, [loop]), None) for loop in loops)
    if overwrites or not covers_buffer([nest], load.buffer, write=False):
        return None

    def reverse(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, For):  # an element that was copied twice is now written twice
            return replace(stmt, kind=LoopKind.SERIAL, thread=None)
        if isinstance(stmt, Block):
            return replace(stmt, declared_reads=None, declared_writes=None)
        return Store(load.buffer, load.indices, Load(store.buffer, store.indices))

    return PrimFunc((store.buffer, load.buffer), map_statements((nest,), reverse))


def _is_fixed(buffer: Buffer) -> bool:
    """Whether it is dense, and its size is known now."""
    return not buffer.strides and buffer.elem_offset is None and all(isinstance(size, Const) for size in buffer.shape)


def _outer_buffers(stmt: Stmt) -> set[Buffer]:
    """The buffers that a statement names and does not itself declare, even if it only prefetches them."""
    matches = [match for block in blocks_in([stmt]) for match in block.matches]
    named = {expr.buffer for expr in expressions_in([stmt]) if isinstance(expr, Element)}
    named.update(inner.buffer for inner in walk([stmt]) if isinstance(inner, Store))
    named.update(match.source.buffer for match in matches)
    declared = {inner.buffer for inner in walk([stmt]) if isinstance(inner, Allocate)}
    return named - declared - {match.buffer for match in matches}


def _is_closed(stmt: Stmt, variables: set[Var]) -> bool:
    """Whether it uses none of the variables, and calls no foreign code."""
    sizes = [size for inner in walk([stmt]) if isinstance(inner, Allocate) for size in inner.buffer.shape]
    return all(
        expr.vars.isdisjoint(variables) and not (isinstance(expr, Call) and expr.op == "call_extern")
        for expr in (*expressions_in([stmt]), *sizes)
    )
