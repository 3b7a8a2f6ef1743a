"""Giving a loop to the blocks or threads of a device."""

from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.ir.stmt import For, LoopKind, PrimFunc
from treadle.ir.visit import walk
from treadle.scheduling.primitives.kinds import require_independent_iterations
from treadle.scheduling.tree import Refusal, path_to, replaced

_THREAD_AXES = (*(f"{level}.{axis}" for level in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"), "vthread")


def bind(func: PrimFunc, loop: For, thread: str) -> PrimFunc:
    if thread not in _THREAD_AXES:
        raise Refusal(f"there is no thread axis {thread!r}", loop, f"Give one of: {', '.join(_THREAD_AXES)}.")
    require_independent_iterations(func, loop, thread)
    _require_free_axis(func, loop, thread)
    return replaced(func, {loop: (replace(loop, kind=LoopKind.THREAD, thread=thread),)})


def _require_free_axis(func: PrimFunc, loop: For, thread: str) -> None:
    """A nest uses each axis of the hardware once, but for threads that fill shared memory together."""
    if thread.startswith("vthread"):
        return
    around = [(stmt, loop) for stmt in path_to(func, loop)[:-1] if isinstance(stmt, For) and stmt.thread == thread]
    inside = [(stmt, stmt) for stmt in walk(loop.body) if isinstance(stmt, For) and stmt.thread == thread]
    for other, inner in around + inside:
        written = (access.buffer for access in footprint(func).inside(inner) if access.is_write)
        if not (thread.startswith("threadIdx") and all(buffer.scope.startswith("shared") for buffer in written)):
            reason = f"loop {other.var.name}, in the same nest, is already bound to {thread}"
            raise Refusal(reason, other, "Fuse the two loops before binding either, or choose another axis.")
