"""Giving a loop to the blocks or threads of a device."""

from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.ir.stmt import For, LoopKind, PrimFunc
from treadle.ir.visit import walk
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.primitives.kinds import require_independent_iterations
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, path_to, replaced

_THREAD_AXES = (*(f"{level}.{axis}" for level in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"), "vthread")


def bind(state: ScheduleState, loop: LoopRV, thread_axis: str) -> None:
    """Gives a loop's iterations to an axis of a GPU: `blockIdx`, `threadIdx` or `vthread`, with .x, .y or .z.

    A loop that a block sums over can be given only to `threadIdx`, whose threads can combine their terms.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0

    Step::

        sch.bind(sch.get_loops("B")[0], "threadIdx.x")

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in T.thread_binding(8, thread="threadIdx.x"):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
    """
    found, func = state.loop(loop), state.mod[loop.function]
    if thread_axis not in _THREAD_AXES:
        raise Refusal(f"there is no thread axis {thread_axis!r}", found, f"Give one of: {', '.join(_THREAD_AXES)}.")
    require_independent_iterations(func, found, thread_axis)
    _require_free_axis(func, found, thread_axis)
    bound = replace(found, kind=LoopKind.THREAD, thread=thread_axis)
    state.commit(loop.function, replaced(func, {found: (bound,)}), moves_work=False)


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
