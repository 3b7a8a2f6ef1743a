"""Steps that stage a buffer through a copy."""

from collections.abc import Sequence

from treadle.ir.expr import Buffer
from treadle.scheduling.methods.operands import Operands
from treadle.scheduling.primitives import caching
from treadle.scheduling.state import step
from treadle.scheduling.trace import BlockLike, BlockRV


class CacheMethods(Operands):
    @step
    def cache_read(
        self,
        block: BlockLike,
        read_buffer_index: int | str | Buffer,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Copies the block's n-th input to a new buffer, which its readers use instead. Returns the copying block.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.cache_read("B", 0, "local")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                A_local = T.alloc_buffer((8,), scope="local")
                for ax0 in range(8):
                    with T.block("A_local"):
                        v0 = T.axis.spatial(8, ax0)
                        A_local[v0] = A[v0]
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A_local[vi] * 2.0
        """
        function, found = self._block(block)
        consumers = [self._block(consumer)[1] for consumer in consumer_blocks or ()]
        index = self._buffer_number(found, "read_buffer_index", read_buffer_index, write=False)
        func, copy = caching.cache_read(self.mod[function], found, index, storage_scope, consumers)
        self._commit(function, func)
        return BlockRV(function, copy.identity)

    @step
    def cache_write(
        self,
        block: BlockLike,
        write_buffer_index: int | str | Buffer,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Has the block write its n-th output to a new buffer. Returns the block that copies that back.

        The `consumer_blocks` read the new buffer too, and other consumers the old one.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.cache_write("B", 0, "local")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                B_local = T.alloc_buffer((8,), scope="local")
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B_local[vi] = A[vi] * 2.0
                for ax0 in range(8):
                    with T.block("B_local"):
                        v0 = T.axis.spatial(8, ax0)
                        B[v0] = B_local[v0]
        """
        function, found = self._block(block)
        consumers = [self._block(consumer)[1] for consumer in consumer_blocks or ()]
        index = self._buffer_number(found, "write_buffer_index", write_buffer_index, write=True)
        func, copy = caching.cache_write(self.mod[function], found, index, storage_scope, consumers)
        self._commit(function, func)
        return BlockRV(function, copy.identity)

    @step
    def cache_inplace(
        self, block: BlockLike, read_buffer_index: int | str | Buffer, storage_scope: str
    ) -> list[BlockRV]:
        """Has a block update a copy of its n-th input. Returns the block that fills that, and the one that empties it.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,), "float32")):
                for i in range(7):
                    with T.block("sum"):
                        vi = T.axis.scan(7, i)
                        A[vi + 1] = A[vi] + A[vi + 1]

        Step::

            sch.cache_inplace("sum", 0, "local")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,), "float32")):
                T.func_attr({"scheduled_blocks": ("A_local_fill", "sum", "A_local")})
                A_local = T.alloc_buffer((8,), "float32", scope="local")
                for ax0 in range(8):
                    with T.block("A_local_fill"):
                        v0 = T.axis.spatial(8, ax0)
                        A_local[v0] = A[v0]
                for i in range(7):
                    with T.block("sum"):
                        vi = T.axis.scan(7, i)
                        A_local[vi + 1] = A_local[vi] + A_local[vi + 1]
                for ax0 in range(7):
                    with T.block("A_local"):
                        v0 = T.axis.spatial(8, ax0 + 1)
                        A[v0] = A_local[v0]
        """
        function, found = self._block(block)
        index = self._buffer_number(found, "read_buffer_index", read_buffer_index, write=False)
        func, *copies = caching.cache_inplace(self.mod[function], found, index, storage_scope)
        self._commit(function, func)
        return [BlockRV(function, copy.identity) for copy in copies]
