"""Primitives that change how a buffer is stored, and leave its indices alone: its scope, its type, its strides."""

from dataclasses import replace

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.views import corner, matches_in
from treadle.errors import UnsupportedError
from treadle.ir.expr import Buffer
from treadle.ir.stmt import STRIDE_ALIGNMENT, Block, PrimFunc, Region, Stmt
from treadle.ir.visit import blocks_in, map_statements, replace_buffers, updated
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.primitives.buffers import nth_buffer
from treadle.scheduling.primitives.operands import buffer_number
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced


def set_scope(state: ScheduleState, block: BlockLike, buffer_index: int | str | Buffer, storage_scope: str) -> None:
    """Moves the block's n-th output, with its views, to another memory. On a CPU all scopes are alike.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8), "float32")
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj] * 2
            for i, j in T.grid(8, 8):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = B[vi, vj] + 1

    Step::

        sch.set_scope("B", 0, "shared")

    After::

        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8), "float32", scope="shared")
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj] * T.float32(2.0)
            for i, j in T.grid(8, 8):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = B[vi, vj] + T.float32(1.0)
    """
    function, found = state.block(block)
    func = state.mod[function]
    index = buffer_number(state, found, "buffer_index", buffer_index, write=True)
    views = _views_of(func, _allocated_output(func, found, index))
    result = _exchanged(func, {view: replace(view, scope=storage_scope) for view in views})
    state.commit(function, result, mark=False, moves_work=False)


def unsafe_set_dtype(state: ScheduleState, block: BlockLike, buffer_index: int, dtype: str) -> None:
    """Stores the block's n-th output in another type, with a cast at each write and read, through views too.

    This changes the answer, and `check` tells by how much. A sum is rounded after every term. To round it once,
    use `cache_write` first, and set the type on the block that copies it back.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8), "float32")
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj] * 2
            for i, j in T.grid(8, 8):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = B[vi, vj] + 1

    Step::

        sch.unsafe_set_dtype("B", 0, "float16")

    After::

        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8), "float16")
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = T.Cast("float16", A[vi, vj] * T.float32(2.0))
            for i, j in T.grid(8, 8):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = T.Cast("float32", B[vi, vj]) + T.float32(1.0)
    """
    function, found = state.block(block)
    func = state.mod[function]
    buffer = _allocated_output(func, found, buffer_index)
    try:
        dtype = dt.canonical(dtype)
    except UnsupportedError:
        raise Refusal(f"there is no dtype {dtype!r}", found, f"The dtypes are: {', '.join(dt.BITS)}.") from None
    _require_no_foreign_use(func, buffer, "type")
    result = _exchanged(func, {view: replace(view, dtype=dtype) for view in _views_of(func, buffer)})
    state.commit(function, result, mark=False, moves_work=False)


def storage_align(
    state: ScheduleState, block: BlockLike, buffer_index: int, axis: int, factor: int, offset: int
) -> None:
    """Pads the block's n-th output so that the stride of `axis` is `k * factor + offset` elements.

    Lowering applies it after the buffer has shrunk to a tile. Here the rows come to lie 17 elements apart.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8), "float32")
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj] * 2
            for i, j in T.grid(8, 8):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = B[vi, vj] + 1

    Step::

        sch.storage_align("B", 0, axis=0, factor=16, offset=1)

    After::

        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8), "float32")
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    T.block_attr({"buffer_dim_align": ((0, 0, 16, 1),)})
                    B[vi, vj] = A[vi, vj] * T.float32(2.0)
            for i, j in T.grid(8, 8):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = B[vi, vj] + T.float32(1.0)
    """
    function, found = state.block(block)
    func = state.mod[function]
    buffer = _allocated_output(func, found, buffer_index)
    rank = len(buffer.shape)
    if not -rank <= axis < rank:
        raise Refusal(f"{buffer.name} has no axis {axis}", found, f"It has {rank} dimensions.")
    if not 0 < factor < 2**31:
        raise Refusal(f"the factor is {factor}", found, "Give a positive one, below 2**31.")
    _require_no_foreign_use(func, buffer, "strides")
    own = nth_buffer(found, buffer_index, write=True)
    if own is not buffer or any(view.strides for view in _views_of(func, buffer)):
        reason = f"the strides of {own.name} are declared, or are those of a buffer that it views"
        raise Refusal(reason, found)
    earlier = found.annotations.get(STRIDE_ALIGNMENT, ())
    if not (isinstance(earlier, tuple) and all(isinstance(entry, tuple) for entry in earlier)):
        raise Refusal(f'the annotation "{STRIDE_ALIGNMENT}" is malformed', found, "Remove it with unannotate.")
    entry = (buffer_index, axis % rank, factor, offset % factor)
    entries = (*(other for other in earlier if other[:2] != entry[:2]), entry)
    aligned = replace(found, annotations={**found.annotations, STRIDE_ALIGNMENT: entries})
    state.commit(function, replaced(func, {found: (aligned,)}), mark=False, moves_work=False)


def _allocated_output(func: PrimFunc, block: Block, index: int) -> Buffer:
    """The block's n-th output, or the buffer of which that is a view."""
    buffer, _ = corner(matches_in(func), nth_buffer(block, index, write=True))
    if buffer in func.buffers:
        reason = f'block "{block.name}" writes {buffer.name}, a parameter, whose storage is the caller\'s'
        raise Refusal(reason, block)
    return buffer


def _views_of(func: PrimFunc, buffer: Buffer) -> list[Buffer]:
    """The buffer itself, and every view of it or of a view of it."""
    matches = matches_in(func)
    return [buffer, *(view for view in matches if corner(matches, view)[0] is buffer)]


def _require_no_foreign_use(func: PrimFunc, buffer: Buffer, what: str) -> None:
    for access in footprint(func).by_buffer[buffer]:
        if access.is_foreign:
            reason = f"{access.author} passes the address of {buffer.name} to code that relies on its {what}"
            raise Refusal(reason, access.site.path[-1])


def _exchanged(func: PrimFunc, buffers: dict[Buffer, Buffer]) -> PrimFunc:
    """Puts buffers of the same shape in place of some, in declared regions too."""
    before = {block.identity: block for block in blocks_in(func.body)}

    def regions(declared: tuple[Region, ...] | None) -> tuple[Region, ...] | None:
        return declared and tuple(updated(each, buffer=buffers.get(each.buffer, each.buffer)) for each in declared)

    def redeclare(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Block):
            return stmt
        old = before[stmt.identity]
        return updated(stmt, declared_reads=regions(old.declared_reads), declared_writes=regions(old.declared_writes))

    return replace(func, body=map_statements(replace_buffers(func.body, buffers), redeclare))
