"""The primitive that lengthens a loop to a whole number of vectors or tiles: round_up."""

from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import has_effects
from treadle.arith.analyzer import prove, simplify
from treadle.ir.expr import (
    INTEGER_DIVISIONS,
    TRUE,
    ZERO,
    Binary,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    ceildiv,
    only_of_sizes,
    select,
)
from treadle.ir.stmt import Block, For, LoopKind, PrimFunc, Stmt, Store
from treadle.ir.visit import bottom_up, expressions_in, map_expressions, map_statements, walk
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.primitives.layout import require_plain_accesses, with_layout
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, blocks, path_to, replaced


def round_up(state: ScheduleState, loop: LoopRV, multiple: int) -> None:
    """Lengthens a loop to a multiple, so that splitting it leaves no remainder. Nothing reads the extra results.

    The buffers that it writes grow to hold them, so they cannot be parameters. Where an input is too short, the extra
    iterations read 0. Round the stages of a chain in their order, and only the first has such a test.

    Before::

        @T.prim_func
        def main(A: T.Buffer((7,)), C: T.Buffer((7,))):
            B = T.alloc_buffer((7,))
            for i in range(7):
                with T.block("B"):
                    vi = T.axis.spatial(7, i)
                    B[vi] = A[vi] * 2.0
            for i in range(7):
                with T.block("C"):
                    vi = T.axis.spatial(7, i)
                    C[vi] = B[vi] + 1.0

    Step::

        sch.round_up(sch.get_loops("B")[0], 4)

    After::

        @T.prim_func
        def main(A: T.Buffer((7,)), C: T.Buffer((7,))):
            B = T.alloc_buffer((8,))
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = T.if_then_else(vi < 7, A[vi], T.float32(0.0)) * 2.0
            for i in range(7):
                with T.block("C"):
                    vi = T.axis.spatial(7, i)
                    C[vi] = B[vi] + 1.0
    """
    found, func = state.loop(loop), state.mod[loop.function]
    if not 0 < multiple < 2**20:
        raise Refusal(f"the multiple {multiple} must be positive, and below 2**20", found)
    _require_harmless(func, found)
    longer = simplify(ceildiv(found.extent, multiple) * multiple)
    if longer is not found.extent:
        for buffer, axis in _dimensions_written(func, found).items():
            shape = (*buffer.shape[:axis], longer, *buffer.shape[axis + 1 :])
            func = with_layout(func, buffer, replace(buffer, shape=shape), lambda *indices: indices)
        state.commit(loop.function, _lengthened(func, path_to(func, found)[-1], longer))


def _require_harmless(func: PrimFunc, loop: For) -> None:
    """A further iteration can do nothing but store, whatever it reads."""
    if loop.kind is not LoopKind.SERIAL or loop.start is not ZERO or not only_of_sizes(loop.extent):
        raise Refusal(f"loop {loop.var.name} must be serial, start at 0, and have a length that never varies", loop)
    if not all(isinstance(outer, For) for outer in path_to(func, loop)):
        raise Refusal(f"loop {loop.var.name} is inside a block or a branch", loop, "Round it up before blockize.")
    for stmt in walk(loop.body):
        is_loop = isinstance(stmt, For) and all(x.pure and loop.var not in x.vars for x in (stmt.start, stmt.extent))
        is_block = isinstance(stmt, Block) and stmt.predicate is TRUE and not stmt.matches
        if not (is_loop or is_block or isinstance(stmt, Store)):
            advice = "Round a loop up before splitting it, or moving blocks into it."
            raise Refusal(f"loop {loop.var.name} holds more than plain loops, blocks and stores", stmt, advice)
    divisors = (x.b for x in expressions_in(loop.body) if isinstance(x, Binary) and x.op in INTEGER_DIVISIONS)
    is_indirect = any(not index.pure for access in footprint(func).inside(loop) for index in access.indices)
    if has_effects(loop.body) or is_indirect or not all(map(only_of_sizes, divisors)):
        raise Refusal(f"loop {loop.var.name} calls foreign code, or indexes or divides by data", loop)
    for block in blocks(loop.body):
        for axis in block.axes:
            is_own = axis.value is loop.var and axis.start is ZERO and axis.extent is loop.extent
            if loop.var in axis.value.vars and not is_own:
                raise Refusal(f'loop {loop.var.name} is not a whole axis of block "{block.name}"', block)


def _dimensions_written(func: PrimFunc, loop: For) -> dict[Buffer, int]:
    """The dimension of each result that the loop runs along. An iteration keeps to its own place in it."""
    found, dimensions = footprint(func), {}
    inside = found.inside(loop)
    for write in (access for access in inside if access.is_write):
        buffer, own = write.buffer, [access for access in inside if access.buffer is write.buffer]
        if buffer in func.buffers or write.site.block is None:
            advice = "Write to a cache first, from a block."
            raise Refusal(f"{write.author} writes {buffer.name}, which cannot grow", write.site.path[-1], advice)
        along = (n for n, size in enumerate(buffer.shape) if size is loop.extent)
        axis = next((n for n in along if all(access.indices[n] is loop.var for access in own)), None)
        if axis is None:
            reason = f"loop {loop.var.name} does not run along a whole dimension of {buffer.name}"
            raise Refusal(reason, write.site.path[-1], "Choose a spatial loop.")
        require_plain_accesses(func, write.site.block, buffer)
        dimensions[buffer] = axis
    return dimensions


def _lengthened(func: PrimFunc, loop: Stmt, longer: Expr) -> PrimFunc:
    assert isinstance(loop, For)
    own = {loop.var, *(axis.var for block in blocks(loop.body) for axis in block.axes if axis.value is loop.var)}

    def guarded(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        reads = ((index, size) for index, size in zip(expr.indices, expr.buffer.shape) if index.vars & own)
        if all(index in own and prove(longer <= size) for index, size in reads):
            return expr
        var: Var = min(expr.vars & own, key=lambda each: each.serial)
        return select(Binary("<", var, loop.extent), expr, Const(0, expr.dtype))

    def widened(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Block):
            return stmt
        axes = tuple(replace(axis, extent=longer) if axis.var in own else axis for axis in stmt.axes)
        return replace(stmt, axes=axes, declared_reads=None, declared_writes=None)

    body = map_statements(map_expressions(loop.body, bottom_up(guarded)), widened)
    return replaced(func, {loop: (replace(loop, extent=longer, body=body),)})
