"""Choosing, adding and removing buffers, and keeping true what blocks declare about them."""

from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.analysis.regions import outside_accesses, undeclared_access
from treadle.ir.expr import ZERO, Address, Buffer
from treadle.ir.stmt import Allocate, Block, Body, Evaluate, PrimFunc, Region, Stmt
from treadle.ir.visit import map_statements, updated
from treadle.scheduling.tree import Refusal, blocks, current, replaced, statements


def nth_buffer(block: Block, index: int, write: bool) -> Buffer:
    accesses, verb = outside_accesses(block, write), "writes" if write else "reads"
    buffers = list(accesses)
    advice = f"It {verb} {', '.join(f'{number}: {buffer.name}' for number, buffer in enumerate(buffers)) or 'nothing'}."
    if not 0 <= index < len(buffers):
        raise Refusal(f'block "{block.name}" has no buffer {index}', block, advice)
    if not accesses[buffers[index]]:
        raise Refusal(f'block "{block.name}" only says that it {verb} {buffers[index].name}', block, advice)
    return buffers[index]


def with_allocation(func: PrimFunc, scope: Block | None, buffer: Buffer) -> PrimFunc:
    """Allocates a buffer after the others of a scope. Lowering finds the innermost loop that can own it."""

    def extended(body: Body) -> Body:
        count = leading_allocations(body)
        return (*body[:count], Allocate(buffer), *body[count:])

    if scope is None:
        return replace(func, body=extended(func.body))
    scope = current(func, scope)
    return replaced(func, {scope: (replace(scope, body=extended(scope.body)),)})


def leading_allocations(body: Body) -> int:
    return next((index for index, stmt in enumerate(body) if not isinstance(stmt, Allocate)), len(body))


def without_buffer(func: PrimFunc, buffer: Buffer) -> PrimFunc:
    """Removes what is left of a buffer that is no longer read or written: its allocation, hints and regions."""

    def is_leftover(stmt: Stmt) -> bool:
        hinted = stmt.value.operands if isinstance(stmt, Evaluate) else ()
        is_hint = any(isinstance(operand, Address) and operand.buffer is buffer for operand in hinted)
        return is_hint or (isinstance(stmt, Allocate) and stmt.buffer is buffer)

    func = replaced(func, {stmt: () for stmt in statements(func.body) if is_leftover(stmt)})
    return with_declarations(func, func, buffer, None)


def without_false_declarations(func: PrimFunc) -> PrimFunc:
    """Drops the regions of each block that no longer keeps to them, as when a copy inside it covers a whole box."""
    stale = {block.identity for block in blocks(func.body) if undeclared_access(block)}

    def forget(stmt: Stmt) -> Stmt:
        is_stale = isinstance(stmt, Block) and stmt.identity in stale
        return updated(stmt, declared_reads=None, declared_writes=None) if is_stale else stmt

    return replace(func, body=map_statements(func.body, forget)) if stale else func


def with_declarations(old: PrimFunc, new: PrimFunc, buffer: Buffer, successor: Buffer | None) -> PrimFunc:
    """Gives blocks the regions that they declared in `old`, which number their buffers, with one buffer replaced.

    A block declares the successor if it uses that instead. Without a successor, the buffer's regions are dropped.
    """
    declaring = {block.identity: block for block in blocks(old.body) if block.declared_reads or block.declared_writes}

    def regions(declared: tuple[Region, ...] | None, used: list[Buffer]) -> tuple[Region, ...] | None:
        if declared is None or all(region.buffer is not buffer for region in declared):
            return declared
        if successor is None:
            return tuple(region for region in declared if region.buffer is not buffer)
        if buffer in used or (successor not in used and successor.shape is buffer.shape):
            return declared
        whole = Region(successor, (ZERO,) * len(successor.shape), successor.shape)
        moved = (replace(r, buffer=successor) if successor.shape is buffer.shape else whole for r in declared)
        return tuple(new if region.buffer is buffer else region for region, new in zip(declared, moved))

    def redeclare(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Block) or stmt.identity not in declaring:
            return stmt
        before, used = declaring[stmt.identity], list(footprint(stmt).by_buffer)
        reads, writes = regions(before.declared_reads, used), regions(before.declared_writes, used)
        return updated(stmt, declared_reads=reads, declared_writes=writes)

    return replace(new, body=map_statements(new.body, redeclare)) if declaring else new
