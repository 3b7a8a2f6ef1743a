"""Primitives that change how a buffer is stored, and leave its indices alone: its scope, its type, its strides."""

from dataclasses import replace

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.views import corner, matches_in
from treadle.errors import UnsupportedError
from treadle.ir.expr import Buffer
from treadle.ir.stmt import STRIDE_ALIGNMENT, Block, PrimFunc, Region, Stmt
from treadle.ir.visit import blocks_in, map_statements, replace_buffers, updated
from treadle.scheduling.primitives.buffers import nth_buffer
from treadle.scheduling.tree import Refusal, replaced


def set_scope(func: PrimFunc, block: Block, index: int, scope: str) -> PrimFunc:
    views = _views_of(func, _allocated_output(func, block, index))
    return _exchanged(func, {view: replace(view, scope=scope) for view in views})


def set_dtype(func: PrimFunc, block: Block, index: int, dtype: str) -> PrimFunc:
    buffer = _allocated_output(func, block, index)
    try:
        dtype = dt.canonical(dtype)
    except UnsupportedError:
        raise Refusal(f"there is no dtype {dtype!r}", block, f"The dtypes are: {', '.join(dt.BITS)}.") from None
    _require_no_foreign_use(func, buffer, "type")
    return _exchanged(func, {view: replace(view, dtype=dtype) for view in _views_of(func, buffer)})


def storage_align(func: PrimFunc, block: Block, index: int, axis: int, factor: int, offset: int) -> PrimFunc:
    buffer = _allocated_output(func, block, index)
    rank = len(buffer.shape)
    if not -rank <= axis < rank:
        raise Refusal(f"{buffer.name} has no axis {axis}", block, f"It has {rank} dimensions.")
    if not 0 < factor < 2**31:
        raise Refusal(f"the factor is {factor}", block, "Give a positive one, below 2**31.")
    _require_no_foreign_use(func, buffer, "strides")
    own = nth_buffer(block, index, write=True)
    if own is not buffer or any(view.strides for view in _views_of(func, buffer)):
        reason = f"the strides of {own.name} are declared, or are those of a buffer that it views"
        raise Refusal(reason, block)
    earlier = block.annotations.get(STRIDE_ALIGNMENT, ())
    if not (isinstance(earlier, tuple) and all(isinstance(entry, tuple) for entry in earlier)):
        raise Refusal(f'the annotation "{STRIDE_ALIGNMENT}" is malformed', block, "Remove it with unannotate.")
    entry = (index, axis % rank, factor, offset % factor)
    entries = (*(other for other in earlier if other[:2] != entry[:2]), entry)
    return replaced(func, {block: (replace(block, annotations={**block.annotations, STRIDE_ALIGNMENT: entries}),)})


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
