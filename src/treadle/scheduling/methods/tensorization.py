"""Steps that treat a tile as one operation."""

from collections.abc import Sequence

from treadle.scheduling.primitives import blockizing, tensorizing
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import BlockLike, BlockRV, LoopRV
from treadle.scheduling.tree import Refusal


class TensorizationMethods(ScheduleState):
    @step
    def blockize(self, target: LoopRV | Sequence[BlockLike], preserve_unit_iters: bool = True) -> BlockRV:
        """Wraps a loop, or consecutive blocks, in a new block, and returns that.

        A loop must be a perfect nest around one block. The new one, `NAME_o`, has an instance for each tile, and
        takes over the init.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i, j in T.grid(2, 4):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i * 4 + j)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.blockize(sch.get_loops("B")[1])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(2):
                    with T.block("B_o"):
                        vi_o = T.axis.spatial(2, i)
                        for j in range(4):
                            with T.block("B"):
                                vi_i = T.axis.spatial(4, j)
                                B[vi_o * 4 + vi_i] = A[vi_o * 4 + vi_i] * 2.0
        """
        if isinstance(target, LoopRV):
            function, loop = target.function, self._loop(target)
            func, outer = blockizing.blockize_loop(self.mod[function], loop, preserve_unit_iters)
        else:
            found = list(map(self._block, target))
            if len({function for function, _ in found}) != 1:
                raise Refusal("it takes one or more blocks of one function", advice="Give such a list, or a loop.")
            function = found[0][0]
            func, outer = blockizing.blockize_blocks(self.mod[function], [block for _, block in found])
        self._commit(function, func)
        return BlockRV(function, outer.identity)

    @step
    def tensorize(
        self, block_or_loop: BlockLike | LoopRV, tensor_intrin: str, preserve_unit_iters: bool = True
    ) -> None:
        """Replaces a block's body, which must be the description of a `TensorIntrin`, by its implementation.

        A loop is blockized first.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i, j in T.grid(2, 4):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i * 4 + j)
                        B[vi] = A[vi] * 2.0

        Step::

            @T.prim_func
            def description(X: T.Buffer((4,)), Y: T.Buffer((4,))):
                for j in range(4):
                    with T.block("Y"):
                        vj = T.axis.spatial(4, j)
                        Y[vj] = X[vj] * 2.0

            @T.prim_func
            def implementation(X: T.Buffer((4,)), Y: T.Buffer((4,))):
                for j in T.vectorized(4):
                    Y[j] = X[j] + X[j]

            td.TensorIntrin.register("double", description, implementation, override=True)
            sch.tensorize(sch.get_loops("B")[1], "double")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(2):
                    with T.block("B_o"):
                        vi_o = T.axis.spatial(2, i)
                        X = T.match_buffer(A[vi_o * 4:vi_o * 4 + 4], (4,))
                        Y = T.match_buffer(B[vi_o * 4:vi_o * 4 + 4], (4,))
                        for j in T.vectorized(4):
                            Y[j] = X[j] + X[j]
        """
        function, found = self._block_or_loop(block_or_loop)
        self._commit(function, tensorizing.tensorize(self.mod[function], found, tensor_intrin, preserve_unit_iters))
