"""Steps that stage a buffer through a copy which is indexed by a block's own axes."""

from collections.abc import Callable
from typing import Any

from treadle.ir.expr import Buffer
from treadle.scheduling.methods.operands import Operands
from treadle.scheduling.primitives import reindexing
from treadle.scheduling.state import step
from treadle.scheduling.trace import BlockLike, BlockRV


class ReindexingMethods(Operands):
    @step
    def reindex(self, block: BlockLike, buffer: tuple[str, int] | str | Buffer) -> BlockRV:
        """Has the block index a copy of a buffer by its axes alone, in their order. Returns the copying block.

        `buffer` is ("read", n) or ("write", n), or one of the block's buffers or its name. The block must use it at one
        place. On a convolution's input, this is im2col.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 4), "float32")):
                for i, j in T.grid(8, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vj, vi] * 2

        Step::

            sch.reindex("B", ("read", 0))

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 4), "float32")):
                T.func_attr({"scheduled_blocks": ("A_reindex", "B")})
                A_reindex = T.alloc_buffer((8, 4), "float32")
                for ax0, ax1 in T.grid(8, 4):
                    with T.block("A_reindex"):
                        vi, vj = T.axis.remap("SS", [ax0, ax1])
                        A_reindex[vi, vj] = A[vj, vi]
                for i, j in T.grid(8, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A_reindex[vi, vj] * T.float32(2.0)
        """
        function, found = self._block(block)
        write, index = self._buffer_use(found, buffer)
        func, copy = reindexing.reindex(self.mod[function], found, index, write)
        self._commit(function, func)
        return BlockRV(function, copy.identity)

    @step
    def reindex_cache_read(
        self, block: BlockLike, read_buffer_index: int, storage_scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        """Has the block read its n-th input from a copy, at `index_map(*axes)`. Returns the copying block.

        That gets loops like those of the block that it needs.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 4), "float32")):
                for i, j in T.grid(8, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vj, vi] * 2

        Step::

            sch.reindex_cache_read("B", 0, "local", lambda vi, vj: (vi // 2, vj, vi % 2))

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 4), "float32")):
                T.func_attr({"scheduled_blocks": ("A_local", "B")})
                A_local = T.alloc_buffer((4, 4, 2), "float32", scope="local")
                for i, j in T.grid(8, 4):
                    with T.block("A_local"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        A_local[vi // 2, vj, vi % 2] = A[vj, vi]
                for i, j in T.grid(8, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A_local[vi // 2, vj, vi % 2] * T.float32(2.0)
        """
        return self._reindex_cache(block, read_buffer_index, storage_scope, index_map, write=False)

    @step
    def reindex_cache_write(
        self, block: BlockLike, write_buffer_index: int, storage_scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        """Has the block write its n-th output to a new buffer, at `index_map(*axes)`. Returns the copying block.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 4), "float32")):
                for i, j in T.grid(8, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vj, vi] * 2

        Step::

            sch.reindex_cache_write("B", 0, "local", lambda vi, vj: (vj, vi))

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 4), "float32")):
                T.func_attr({"scheduled_blocks": ("B", "B_local")})
                B_local = T.alloc_buffer((4, 8), "float32", scope="local")
                for i, j in T.grid(8, 4):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B_local[vj, vi] = A[vj, vi] * T.float32(2.0)
                for i, j in T.grid(8, 4):
                    with T.block("B_local"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = B_local[vj, vi]
        """
        return self._reindex_cache(block, write_buffer_index, storage_scope, index_map, write=True)

    def _reindex_cache(
        self, block: BlockLike, index: int, storage: str, index_map: Callable[..., Any], write: bool
    ) -> BlockRV:
        function, found = self._block(block)
        mapping = self._index_map(function, found, index_map, len(found.axes))
        func, copy = reindexing.reindex_cache(self.mod[function], found, index, write, storage, mapping)
        self._commit(function, func)
        return BlockRV(function, copy.identity)
