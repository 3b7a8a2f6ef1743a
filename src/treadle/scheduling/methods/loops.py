"""Steps that reshape loops."""

from collections.abc import Sequence

from treadle.scheduling.primitives import loops, merging, partitioning
from treadle.scheduling.primitives.loops import tile as tile_loops
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import BlockLike, LoopRV
from treadle.scheduling.tree import Refusal


class LoopMethods(ScheduleState):
    @step
    def split(
        self,
        loop: LoopRV,
        factors: Sequence[int | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopRV]:
        """Makes a nest of one loop. One factor may be None. If they overshoot, the blocks inside get a predicate.

        That is left out wherever it is proved to be true, and nowhere else, whatever `disable_predication` says.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.split(sch.get_loops("B")[0], [None, 3])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i_0, i_1 in T.grid(3, 3):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i_0 * 3 + i_1)
                        T.where(i_0 * 3 + i_1 < 8)
                        B[vi] = A[vi] * 2.0
        """
        found = self._loop(loop)
        func, parts = loops.split(self.mod[loop.function], found, factors)
        self._commit(loop.function, func)
        return [LoopRV(loop.function, part) for part in parts]

    @step
    def fuse(self, *nest: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        """Makes one loop of perfectly nested ones.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0

        Step::

            sch.fuse(*sch.get_loops("B"))

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i_j_fused in range(24):
                    with T.block("B"):
                        vi = T.axis.spatial(4, i_j_fused // 6)
                        vj = T.axis.spatial(6, i_j_fused % 6)
                        B[vi, vj] = A[vi, vj] * 2.0
        """
        function = self._function_of(nest)
        func, fused = loops.fuse(self.mod[function], [self._loop(loop, function) for loop in nest])
        self._commit(function, func)
        return LoopRV(function, fused)

    @step
    def reorder(self, *ordered_loops: LoopRV) -> None:
        """Puts loops of one perfect nest in this order. Those not named keep their places.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0

        Step::

            i, j = sch.get_loops("B")
            sch.reorder(j, i)

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for j, i in T.grid(6, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0
        """
        if not ordered_loops:
            return
        function = self._function_of(ordered_loops)
        ordered = [self._loop(loop, function) for loop in ordered_loops]
        self._commit(function, loops.reorder(self.mod[function], ordered))

    @step
    def tile(self, loops: Sequence[LoopRV], factors: Sequence[int]) -> list[LoopRV]:
        """Splits each loop by its factor, and puts the outer parts before the inner. Returns them in that order.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0

        Step::

            sch.tile(sch.get_loops("B"), [2, 3])

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i_0, j_0, i_1, j_1 in T.grid(2, 2, 2, 3):
                    with T.block("B"):
                        vi = T.axis.spatial(4, i_0 * 2 + i_1)
                        vj = T.axis.spatial(6, j_0 * 3 + j_1)
                        B[vi, vj] = A[vi, vj] * 2.0
        """
        function = self._function_of(loops)
        func, parts = tile_loops(self.mod[function], [self._loop(loop, function) for loop in loops], factors)
        self._commit(function, func)
        return [LoopRV(function, part) for part in parts]

    @step
    def merge(self, *siblings: LoopRV) -> LoopRV:
        """Makes one loop of several with the same range, and so of the loops around them. Bodies keep their order.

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

            sch.merge(sch.get_loops("B")[0], sch.get_loops("C")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i_m in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i_m)
                        B[vi] = A[vi] * 2.0
                    with T.block("C"):
                        vi = T.axis.spatial(8, i_m)
                        C[vi] = B[vi] + 1.0
        """
        function = self._function_of(siblings)
        func, merged = merging.merge(self.mod[function], [self._loop(loop, function) for loop in siblings])
        self._commit(function, func)
        return LoopRV(function, merged)

    @step
    def loop_partition(
        self, loop: LoopRV, factors: Sequence[int | None], preserve_unit_iters: bool = True
    ) -> list[LoopRV]:
        """Cuts a loop into consecutive ones of these lengths. What is left goes to a None, or else to a last loop.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.loop_partition(sch.get_loops("B")[0], [None, 3])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                with T.block("B_i_common"):
                    with T.block("B_i0_partition"):
                        for i0 in range(5):
                            with T.block("B_i0"):
                                vi = T.axis.spatial(5, i0)
                                B[vi] = A[vi] * 2.0
                    with T.block("B_i1_partition"):
                        for i1 in range(5, 8):
                            with T.block("B_i1"):
                                vi = T.axis.spatial((5, 8), i1)
                                B[vi] = A[vi] * 2.0
        """
        found = self._loop(loop)
        func, parts = partitioning.loop_partition(self.mod[loop.function], found, factors)
        self._commit(loop.function, func)
        return [LoopRV(loop.function, part) for part in parts]

    @step
    def add_unit_loop(self, block_or_loop: BlockLike | LoopRV) -> LoopRV:
        """Puts a loop of one iteration around a block or a loop.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.add_unit_loop("B")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i, u in T.grid(8, 1):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
        """
        function, found = self._block_or_loop(block_or_loop)
        func, unit = loops.add_unit_loop(self.mod[function], found)
        self._commit(function, func)
        return LoopRV(function, unit)

    def _function_of(self, handles: Sequence[LoopRV]) -> str:
        if not handles:
            raise Refusal("no loop is given", advice="Give the loops as separate arguments.")
        self._loop(handles[0])
        return handles[0].function
