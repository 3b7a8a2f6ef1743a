"""Changing the order of a function's nests."""

from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, path_to


def move_after(state: ScheduleState, block: BlockLike, other: BlockLike) -> None:
    """Runs a block's whole nest right after the later nest of `other`.

    A consumer of both can then go into the loops of `block`, with `reverse_compute_at`.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,)), C: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
            for i in range(8):
                with T.block("C"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = A[vi] + 1.0

    Step::

        sch.move_after("B", "C")

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,)), C: T.Buffer((8,))):
            for i in range(8):
                with T.block("C"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = A[vi] + 1.0
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
    """
    (function, earlier), (elsewhere, later) = state.block(block), state.block(other)
    if elsewhere != function:
        raise Refusal(f"the blocks are in {function} and in {elsewhere}", advice="Give blocks of one function.")
    func = state.mod[function]
    here, there = (func.body.index(path_to(func, each)[0]) for each in (earlier, later))
    if there <= here:
        reason = f'block "{later.name}" is not in a later nest than block "{earlier.name}"'
        raise Refusal(reason, earlier, "Give the earlier block first.")
    nest, passed, found = func.body[here], func.body[here + 1 : there + 1], footprint(func)
    own = found.under(nest)
    used, written = {access.buffer for access in own}, {access.buffer for access in own if access.is_write}
    for access in found.under(*passed):
        if access.buffer in (used if access.is_write else written):
            reason = f"{access.author} {'writes' if access.is_write else 'reads'} {access.buffer.name} on the way there"
            raise Refusal(reason, access.site.path[-1], "It can go only as far as that block.")
    body = (*func.body[:here], *passed, nest, *func.body[there + 1 :])
    state.commit(function, replace(func, body=body), mark=False, moves_work=False)
