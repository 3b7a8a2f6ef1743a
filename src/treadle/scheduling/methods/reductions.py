"""Steps that take a reduction apart."""

from treadle.scheduling.primitives import reduction
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import BlockLike, BlockRV, LoopRV


class ReductionMethods(ScheduleState):
    @step
    def decompose_reduction(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Moves a reduction's init to a block just before `loop`, and returns that. The rest becomes `NAME_update`.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4,))):
                for i, k in T.grid(4, 6):
                    with T.block("B"):
                        vi, vk = T.axis.remap("SR", [i, k])
                        with T.init():
                            B[vi] = 0.0
                        B[vi] = B[vi] + A[vi, vk]

        Step::

            sch.decompose_reduction("B", sch.get_loops("B")[1])

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4,))):
                for i in range(4):
                    with T.block("B_init"):
                        vi = T.axis.spatial(4, i)
                        B[vi] = 0.0
                    for k in range(6):
                        with T.block("B_update"):
                            vi, vk = T.axis.remap("SR", [i, k])
                            B[vi] = B[vi] + A[vi, vk]
        """
        function, found = self._block(block)
        func, init = reduction.decompose_reduction(self.mod[function], found, self._loop(loop, function))
        self._commit(function, func)
        return BlockRV(function, init.identity)

    @step
    def rfactor(self, loop: LoopRV, factor_axis: int) -> BlockRV:
        """Keeps one partial result for each iteration of a reduce loop, which can then be parallel or vectorised.

        They lie along `factor_axis` of a new buffer. Returns their block; the old one now combines them.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4,))):
                for i, k in T.grid(4, 6):
                    with T.block("B"):
                        vi, vk = T.axis.remap("SR", [i, k])
                        with T.init():
                            B[vi] = 0.0
                        B[vi] = B[vi] + A[vi, vk]

        Step::

            sch.rfactor(sch.get_loops("B")[1], 0)

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4,))):
                B_rf = T.alloc_buffer((6, 4))
                for i, k in T.grid(4, 6):
                    with T.block("B_rf"):
                        vk, vi = T.axis.remap("SS", [k, i])
                        B_rf[vk, vi] = A[vi, vk]
                for i, k in T.grid(4, 6):
                    with T.block("B"):
                        vk, vi = T.axis.remap("RS", [k, i])
                        with T.init():
                            B[vi] = 0.0
                        B[vi] = B[vi] + B_rf[vk, vi]
        """
        found = self._loop(loop)
        func, partial = reduction.rfactor(self.mod[loop.function], found, factor_axis)
        self._commit(loop.function, func)
        return BlockRV(loop.function, partial.identity)
