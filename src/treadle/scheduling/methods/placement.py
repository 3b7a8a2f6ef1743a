"""Steps that choose where a block is computed."""

from treadle.scheduling.primitives import inlining, ordering, placement
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import AT_ROOT, INLINED, BlockLike, LoopRV
from treadle.scheduling.tree import Refusal


class PlacementMethods(ScheduleState):
    @step
    def compute_at(self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1) -> None:
        """Moves a producer into a loop of its consumers, to compute just what each iteration needs.

        Its buffer then shrinks to that, and is private to a thread. `index` is its place in the loop's body: -1 is
        the last that is legal, and -2 the first.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0

        Step::

            sch.compute_at("B", sch.get_loops("C")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0
        """
        function, found = self._block(block)
        self._require_own(loop)
        if loop.var is AT_ROOT:
            return
        if loop.var is INLINED:
            self._commit(function, inlining.compute_inline(self.mod[function], found), mark=False)
            return
        target = self._loop(loop, function)
        self._commit(function, placement.compute_at(self.mod[function], found, target, preserve_unit_loops, index))

    @step
    def reverse_compute_at(
        self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a consumer into a loop of its producers, to use just what each iteration has finished.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0

        Step::

            sch.reverse_compute_at("C", sch.get_loops("B")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0
        """
        function, found = self._block(block)
        target = self._loop(loop, function)
        func = placement.reverse_compute_at(self.mod[function], found, target, preserve_unit_loops, index)
        self._commit(function, func)

    @step
    def compute_inline(self, block: BlockLike) -> None:
        """Puts a block's formula wherever its result is read, and removes the block and its buffer.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0

        Step::

            sch.compute_inline("B")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = A[vi] * 2.0 + 1.0
        """
        function, found = self._block(block)
        self._commit(function, inlining.compute_inline(self.mod[function], found), mark=False)

    @step
    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Has a block's producer compute its result directly, and removes the block and the buffer between them.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0

        Step::

            sch.reverse_compute_inline("C")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = A[vi] * 2.0 + 1.0
        """
        function, found = self._block(block)
        self._commit(function, inlining.reverse_compute_inline(self.mod[function], found), mark=False)

    @step
    def move_after(self, block: BlockLike, other: BlockLike) -> None:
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
        (function, found), (elsewhere, later) = self._block(block), self._block(other)
        if elsewhere != function:
            raise Refusal(f"the blocks are in {function} and in {elsewhere}", advice="Give blocks of one function.")
        self._commit(function, ordering.move_after(self.mod[function], found, later), mark=False, moves_work=False)
