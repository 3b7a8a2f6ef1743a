"""Steps that take padding out of a block's formula, or add it to a block's domain."""

from collections.abc import Sequence

from treadle.scheduling.primitives import einsum_padding
from treadle.scheduling.primitives.padding import decompose_padding
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import BlockLike, BlockRV, LoopRV


class PaddingMethods(ScheduleState):
    @step
    def decompose_padding(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Writes a padding block's constant everywhere, just before `loop`, and leaves the block only the interior.

        Returns the new block, `NAME_pad_const`.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,), "float32"), B: T.Buffer((12,), "float32")):
                for i in range(12):
                    with T.block("B"):
                        vi = T.axis.spatial(12, i)
                        B[vi] = T.if_then_else(2 <= vi and vi < 10, A[vi - 2], 0)

        Step::

            sch.decompose_padding("B", sch.get_loops("B")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,), "float32"), B: T.Buffer((12,), "float32")):
                T.func_attr({"scheduled_blocks": ("B_pad_const", "B")})
                for i in range(12):
                    with T.block("B_pad_const"):
                        vi = T.axis.spatial(12, i)
                        B[vi] = T.float32(0.0)
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi + 2] = A[vi]
        """
        function, found = self._block(block)
        func, fill = decompose_padding(self.mod[function], found, self._loop(loop, function))
        self._commit(function, func)
        return BlockRV(function, fill.identity)

    def can_decompose_padding(self, block: BlockLike, loop: LoopRV) -> bool:
        """Whether `decompose_padding` would be accepted."""
        return self._accepts(PaddingMethods.decompose_padding, block, loop)

    @step
    def pad_einsum(self, block: BlockLike, padding: Sequence[int]) -> None:
        """Rounds each axis of a block up to a multiple of its entry in `padding`, so that tiles divide it.

        The block then uses copies named `A_pad`, whose extra elements are zeros. Where zeros could change the result of
        a reduction, as in a maximum or beside an infinite factor, its update skips them.

        Before::

            @T.prim_func
            def main(A: T.Buffer((3, 7), "float32"), B: T.Buffer((3,), "float32")):
                for i, k in T.grid(3, 7):
                    with T.block("B"):
                        vi, vk = T.axis.remap("SR", [i, k])
                        with T.init():
                            B[vi] = 0
                        B[vi] = B[vi] + A[vi, vk]

        Step::

            sch.pad_einsum("B", [4, 8])

        After::

            @T.prim_func
            def main(A: T.Buffer((3, 7), "float32"), B: T.Buffer((3,), "float32")):
                T.func_attr({"scheduled_blocks": ("A_pad", "B", "B_pad")})
                B_pad = T.alloc_buffer((4,), "float32")
                A_pad = T.alloc_buffer((4, 8), "float32")
                for i0, i1 in T.grid(4, 8):
                    with T.block("A_pad"):
                        v0, v1 = T.axis.remap("SS", [i0, i1])
                        A_pad[v0, v1] = T.if_then_else(v0 < 3 and v1 < 7, A[v0, v1], T.float32(0.0))
                for i, k in T.grid(4, 8):
                    with T.block("B"):
                        vi, vk = T.axis.remap("SR", [i, k])
                        with T.init():
                            B_pad[vi] = T.float32(0.0)
                        B_pad[vi] = B_pad[vi] + A_pad[vi, vk]
                for i0 in range(3):
                    with T.block("B_pad"):
                        v0 = T.axis.spatial(3, i0)
                        B[v0] = B_pad[v0]
        """
        function, found = self._block(block)
        self._commit(function, einsum_padding.pad_einsum(self.mod[function], found, padding))
