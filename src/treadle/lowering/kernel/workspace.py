"""Giving each buffer its place: small ones on the stack, the rest in the workspace that the caller passes."""

import math
from dataclasses import replace

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import UnsupportedError
from treadle.ir.expr import ZERO, Buffer, Call, Const, Expr, Var, ceildiv, maximum, product, static
from treadle.ir.graph import require_countable
from treadle.ir.indexing import strided_length
from treadle.ir.stmt import Allocate, Body, For, LoopKind, PrimFunc, Stmt
from treadle.ir.visit import map_bodies
from treadle.runtime.abi import ALIGNMENT

_STACK_BUFFER_BYTES = 4096
"""The largest buffer on the stack: enough for any register tile, and safe in a thread with a small stack."""


def element_count(buffer: Buffer) -> Expr:
    """With the gaps that its strides and its offset leave."""
    sizes = [size.value for size in buffer.shape if isinstance(size, Const)]
    count = Const(math.prod(sizes)) if len(sizes) == len(buffer.shape) else product(buffer.shape)
    if buffer.strides:
        count = strided_length(buffer.shape, buffer.strides)
    count += buffer.elem_offset if buffer.elem_offset is not None else 0
    return maximum(count, 0)


def allocated_bytes(buffer: Buffer) -> Expr:
    """Rounded up to the alignment."""
    return simplify(ceildiv(element_count(buffer) * dt.itemsize(buffer.dtype), ALIGNMENT) * ALIGNMENT)


def given_variables(func: PrimFunc) -> set[Var]:
    return {param for param in (*func.params, *func.implicit_sizes) if isinstance(param, Var)}


def reserved_bytes(buffer: Buffer, given: set[Var]) -> Expr:
    """Room is reserved before the call, when only the `given` variables are known."""
    require_countable(f"the buffer {buffer.name}", buffer.shape)
    size = allocated_bytes(buffer)
    if not size.pure or not size.vars <= given:
        raise UnsupportedError(f"the shape of {buffer.name} varies within the call; give it its largest")
    return size


def place_buffers(body: Body, func: PrimFunc) -> tuple[Body, Expr]:
    """The body with offsets on its large allocations, and the size of the workspace.

    Each thread has its own part for what a parallel loop allocates. A parallel loop inside another becomes serial.
    """
    body, size = _place(body, ZERO, given_variables(func), False)
    return body, simplify(size)


def _place(body: Body, base: Expr, given: set[Var], threaded: bool) -> tuple[Body, Expr]:
    """Lays buffers out from `base` on, like a stack. Also gives the bytes needed."""
    result: list[Stmt] = []
    used: Expr = ZERO
    peak: Expr = ZERO

    def nested(inner: Body) -> Body:
        nonlocal peak
        inner, size = _place(inner, base if used is ZERO else base + used, given, threaded)
        peak = maximum(peak, used + size) if size is not ZERO else peak
        return inner

    for stmt in body:
        if isinstance(stmt, Allocate):
            size = reserved_bytes(stmt.buffer, given)
            if size.vars or (static(size) or 0) > _STACK_BUFFER_BYTES:
                stmt, used = Allocate(stmt.buffer, simplify(base + used)), used + size
        elif isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL and not threaded:
            inner, share = _place(stmt.body, ZERO, given, True)
            if share is not ZERO:
                inner = _place(stmt.body, base + used + Call("thread_index", (), dt.INDEX) * share, given, True)[0]
                peak = maximum(peak, used + Call("thread_count", (), dt.INDEX) * share)
            stmt = replace(stmt, body=inner)
        elif isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL:
            stmt = replace(stmt, kind=LoopKind.SERIAL, body=nested(stmt.body))
        else:
            stmt = map_bodies(stmt, nested)
        result.append(stmt)
    return tuple(result), used if peak is ZERO else simplify(maximum(peak, used))
