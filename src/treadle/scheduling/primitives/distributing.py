"""The primitive that gives each statement of a loop a loop of its own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from treadle.analysis.accesses import Footprint, footprint, written_buffers
from treadle.analysis.coverage import private_depth
from treadle.analysis.dependence import disjoint, distances
from treadle.analysis.sites import Access
from treadle.analysis.structure import has_effects, loads_in
from treadle.arith.analyzer import simplify
from treadle.ir.expr import Address, Buffer, DataVar, Expr, Var, maximum
from treadle.ir.stmt import Allocate, Assert, Block, Body, For, Let, LoopKind, PrimFunc, Stmt
from treadle.ir.visit import bodies, expressions_in, map_bodies, redirect_accesses, substitute_body, walk
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.primitives.buffers import with_allocation, without_buffer
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, path_to, replaced


def distribute(state: ScheduleState, loop: LoopRV) -> list[LoopRV]:
    """Gives each statement of a loop's body a copy of the loop, and returns those. It is the reverse of `merge`.

    A buffer that passes values between them, afresh in each iteration, gets a dimension for the loop.

    Before::

        @T.prim_func
        def main(A: T.Buffer((4,)), B: T.Buffer((4,))):
            t = T.alloc_buffer(())
            for i in range(4):
                with T.block("t"):
                    vi = T.axis.spatial(4, i)
                    t[()] = A[vi] * 2.0
                with T.block("B"):
                    vi = T.axis.spatial(4, i)
                    B[vi] = t[()] + 1.0

    Step::

        sch.distribute(sch.get_loops("B")[0])

    After::

        @T.prim_func
        def main(A: T.Buffer((4,)), B: T.Buffer((4,))):
            t = T.alloc_buffer((4,))
            for i in range(4):
                with T.block("t"):
                    vi = T.axis.spatial(4, i)
                    t[vi] = A[vi] * 2.0
            for i in range(4):
                with T.block("B"):
                    vi = T.axis.spatial(4, i)
                    B[vi] = t[vi] + 1.0
    """
    func, found = state.mod[loop.function], state.loop(loop)
    _require_plain(found)
    parts = [stmt for stmt in found.body if not isinstance(stmt, Let | Allocate)]
    expanded = {buffer: _expanded(func, found, buffer) for buffer in _passed_buffers(func, found, parts)}
    loops = [_own_loop(found, part, expanded) for part in parts]
    result = replaced(func, {found: tuple(loops)})
    for buffer, larger in expanded.items():
        result = with_allocation(without_buffer(result, buffer), None, larger)
    state.commit(loop.function, result)
    return [LoopRV(loop.function, each.var) for each in loops]


def _require_plain(loop: For) -> None:
    if loop.kind is LoopKind.THREAD or not (loop.start.pure and loop.extent.pure):
        raise Refusal(f"loop {loop.var.name} is bound to threads, or its range is read from memory", loop)
    if has_effects(loop.body) or any(isinstance(stmt, Assert) for stmt in walk(loop.body)):
        raise Refusal(f"loop {loop.var.name} makes calls or assertions, whose order shows", loop)
    written = written_buffers(loop.body)
    for let in (stmt for stmt in loop.body if isinstance(stmt, Let)):
        if any(load.buffer in written for load in loads_in(let.value)):
            raise Refusal(f"{let.var.name} names a value that the loop changes", let, "Keep it in a buffer instead.")


def _passed_buffers(func: PrimFunc, loop: For, parts: Sequence[Stmt]) -> list[Buffer]:
    """Those that need a dimension for the loop. Any other that its parts share keeps the order of its accesses."""
    found = footprint(func)
    depth, own = len(found.loop_sites[loop.var].loops), {s.buffer for s in loop.body if isinstance(s, Allocate)}
    by_part = [found.under(part) for part in parts]
    passed = []
    for buffer in dict.fromkeys(access.buffer for accesses in by_part for access in accesses):
        users = [used for accesses in by_part if (used := [each for each in accesses if each.buffer is buffer])]
        pairs = (pair for n, first in enumerate(users) for later in users[n + 1 :] for pair in product(first, later))
        crossed = next((pair for pair in pairs if buffer in own or not _stays_in_order(*pair, depth - 1)), None)
        if crossed and buffer not in own and not _is_private(func, found, loop, buffer):
            first, second = crossed
            reason = f"{second.author} may use an element of {buffer.name} before a later iteration of {first.author}"
            raise Refusal(reason, loop, "Those two must share their loop.")
        passed += [buffer] if crossed else []
    return passed


def _stays_in_order(first: Access, second: Access, depth: int) -> bool:
    """Whether the later statement never meets an element in an earlier iteration than the first does."""
    if not (first.is_write or second.is_write):
        return True
    write, other, sign = (first, second, 1) if first.is_write else (second, first, -1)
    (distance,) = distances(write, other, depth, 1)
    return (distance is not None and distance * sign >= 0) or disjoint(write, other, depth)


def _is_private(func: PrimFunc, found: Footprint, loop: For, buffer: Buffer) -> bool:
    is_inside = all(loop in access.site.path for access in found.by_buffer[buffer])
    depth = len(found.loop_sites[loop.var].loops)
    return buffer not in func.buffers and is_inside and private_depth(found, buffer) >= depth


def _expanded(func: PrimFunc, loop: For, buffer: Buffer) -> Buffer:
    shape = (simplify(maximum(loop.extent, 0)), *buffer.shape)
    views = (match.source.buffer for stmt in walk(loop.body) if isinstance(stmt, Block) for match in stmt.matches)
    is_exposed = buffer in views or any(isinstance(x, Address) and x.buffer is buffer for x in expressions_in([loop]))
    is_nested = any(isinstance(stmt, Block) for stmt in path_to(func, loop))
    if is_exposed or is_nested or buffer.strides or not all(size.vars <= {*func.sizes} for size in shape):
        reason = f"{buffer.name} cannot have a dimension for loop {loop.var.name}"
        raise Refusal(reason, loop, "That needs a dense buffer with no views, and a fixed range outside any block.")
    return replace(buffer, shape=shape)


def _own_loop(loop: For, part: Stmt, expanded: dict[Buffer, Buffer]) -> For:
    """With those of the loop's definitions that the part needs."""
    body: Body = (part,)
    for stmt in reversed(loop.body[: loop.body.index(part)]):
        if isinstance(stmt, Let) and any(stmt.var in x.vars for x in (*expressions_in(body), *_shapes_in(body))):
            var = (Var if stmt.var.exact else DataVar)(stmt.var.name, stmt.var.dtype)
            body = (Let(var, stmt.value), *substitute_body(body, {stmt.var: var}))
        elif isinstance(stmt, Allocate) and stmt.buffer not in expanded and stmt.buffer in Footprint(body).by_buffer:
            if any(size.vars for size in stmt.buffer.shape):
                raise Refusal(f"the shape of {stmt.buffer.name} is not constant", stmt, "Allocate it further in.")
            body = (stmt, *body)
    var = Var(loop.var.name)
    body = tuple(_indexed(stmt, loop.var, loop.start, expanded) for stmt in body)
    return replace(loop, var=var, body=substitute_body(body, {loop.var: var}))


def _shapes_in(body: Body) -> list[Expr]:
    return [size for stmt in walk(body) if isinstance(stmt, Allocate) for size in stmt.buffer.shape]


def _indexed(stmt: Stmt, var: Var, start: Expr, expanded: dict[Buffer, Buffer]) -> Stmt:
    """A block indexes the new dimension by its own axis, if it has one for the loop."""
    if isinstance(stmt, Block):
        var = next((axis.var for axis in stmt.axes if axis.value is var), var)
    elif bodies(stmt):
        stmt = map_bodies(stmt, lambda inner: tuple(_indexed(each, var, start, expanded) for each in inner))

    def redirect(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        return (expanded[buffer], (simplify(var - start), *indices)) if buffer in expanded else (buffer, indices)

    return redirect_accesses((stmt,), redirect)[0]
