"""Steps that change how a block's result is stored."""

from treadle.ir.expr import Buffer
from treadle.scheduling.methods.operands import Operands
from treadle.scheduling.primitives import rolling, storage
from treadle.scheduling.state import step
from treadle.scheduling.trace import BlockLike


class StorageMethods(Operands):
    _rolled: rolling.Rolled | None = None

    @step
    def set_scope(self, block: BlockLike, buffer_index: int | str | Buffer, storage_scope: str) -> None:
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
        function, found = self._block(block)
        index = self._buffer_number(found, "buffer_index", buffer_index, write=True)
        func = storage.set_scope(self.mod[function], found, index, storage_scope)
        self._commit(function, func, mark=False, moves_work=False)

    @step
    def unsafe_set_dtype(self, block: BlockLike, buffer_index: int, dtype: str) -> None:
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
        function, found = self._block(block)
        func = storage.set_dtype(self.mod[function], found, buffer_index, dtype)
        self._commit(function, func, mark=False, moves_work=False)

    @step
    def storage_align(self, block: BlockLike, buffer_index: int, axis: int, factor: int, offset: int) -> None:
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
        function, found = self._block(block)
        func = storage.storage_align(self.mod[function], found, buffer_index, axis, factor, offset)
        self._commit(function, func, mark=False, moves_work=False)

    @step
    def rolling_buffer(self, block: BlockLike, write_buffer_index: int) -> None:
        """Has a producer that computes overlapping tiles skip the overlap, and keep its n-th output in a ring.

        The ring is along the dimension that the outermost of those loops moves over. They can no longer be parallel.

        Before::

            @T.prim_func
            def main(A: T.Buffer((10,), "float32"), C: T.Buffer((8,), "float32")):
                B = T.alloc_buffer((10,), "float32")
                for t in range(2):
                    for i in range(6):
                        with T.block("B"):
                            vi = T.axis.spatial(10, t * 4 + i)
                            B[vi] = A[vi] * 2
                    for i in range(4):
                        with T.block("C"):
                            vi = T.axis.spatial(8, t * 4 + i)
                            C[vi] = B[vi] + B[vi + 2]

        Step::

            sch.rolling_buffer("B", 0)

        After::

            @T.prim_func
            def main(A: T.Buffer((10,), "float32"), C: T.Buffer((8,), "float32")):
                T.func_attr({"scheduled_blocks": ("B", "C")})
                B = T.alloc_buffer((6,), "float32")
                for t in range(2):
                    for i in range(6):
                        with T.block("B"):
                            vi = T.axis.spatial(10, t * 4 + i)
                            T.where(1 > t or i >= 2)
                            B[vi % 6] = A[vi] * T.float32(2.0)
                    for i in range(4):
                        with T.block("C"):
                            vi = T.axis.spatial(8, t * 4 + i)
                            C[vi] = B[vi % 6] + B[(vi + 2) % 6]
        """
        function, found = self._block(block)
        rolled = rolling.rolling_buffer(self.mod[function], found, write_buffer_index, self._rolled)
        self._commit(function, rolled.result)
        self._rolled = rolled._replace(result=self.mod[function])
