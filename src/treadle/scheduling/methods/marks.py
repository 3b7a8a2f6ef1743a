"""Steps that say how a loop runs, or leave a hint."""

from treadle.ir.stmt import For, LoopKind
from treadle.scheduling.primitives import annotations, kinds, prefetching, threads
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import BlockLike, LoopRV


class MarkingMethods(ScheduleState):
    @step
    def parallel(self, loop: LoopRV) -> None:
        """Shares a loop's iterations among threads.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.parallel(sch.get_loops("B")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in T.parallel(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
        """
        self._set_kind(loop, LoopKind.PARALLEL)

    @step
    def vectorize(self, loop: LoopRV) -> None:
        """Runs a loop of constant extent in vector lanes, in as many vectors as that takes.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.vectorize(sch.get_loops("B")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in T.vectorized(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
        """
        self._set_kind(loop, LoopKind.VECTORIZED)

    @step
    def unroll(self, loop: LoopRV) -> None:
        """Writes out each iteration of a loop of constant extent.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.unroll(sch.get_loops("B")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in T.unroll(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
        """
        self._set_kind(loop, LoopKind.UNROLLED)

    @step
    def bind(self, loop: LoopRV, thread_axis: str) -> None:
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
        found = self._loop(loop)
        self._commit(loop.function, threads.bind(self.mod[loop.function], found, thread_axis), moves_work=False)

    @step
    def prefetch(
        self, block: BlockLike, read_buffer_index: int, loop: LoopRV, at: LoopRV | None = None, offset: int = 1
    ) -> None:
        """While one iteration of `loop` runs, fetches what the block reads of its n-th input `offset` iterations on.

        That must be contiguous. The requests are made in the body of `at`, a loop further in, spread evenly over its
        iterations and those of the loops between; at most 16 cache lines each time. Where a symbolic size leaves an
        unrolled tile fewer than three rows, that tile makes none.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0

        Step::

            sch.prefetch("B", 0, sch.get_loops("B")[0])

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i in range(4):
                    T.evaluate(T.prefetch(T.address_of(A[i + 1, 0]), 0))
                    for j in range(6):
                        with T.block("B"):
                            vi, vj = T.axis.remap("SS", [i, j])
                            B[vi, vj] = A[vi, vj] * 2.0
        """
        function, found = self._block(block)
        outer, inner = self._loop(loop, function), self._loop(at or loop, function)
        func = prefetching.prefetch(self.mod[function], found, read_buffer_index, outer, inner, offset)
        self._commit(function, func, moves_work=False)

    @step
    def annotate(self, block_or_loop: BlockLike | LoopRV, ann_key: str, ann_val: object) -> None:
        """Sets a hint on a loop, a block or the root block: a string, a number, or a list or a dict of those.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            sch.annotate(sch.get_loops("B")[0], "hint", 4)

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in T.serial(8, annotations={"hint": 4}):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
        """
        function, found = self._statement(block_or_loop)
        func = annotations.annotate(self.mod[function], found, ann_key, ann_val)
        self._commit(function, func, mark=isinstance(found, For), moves_work=False)

    @step
    def unannotate(self, block_or_loop: BlockLike | LoopRV, ann_key: str) -> None:
        """Removes a hint.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        T.block_attr({"hint": 4})
                        B[vi] = A[vi] * 2.0

        Step::

            sch.unannotate("B", "hint")

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
        """
        function, found = self._statement(block_or_loop)
        self._commit(function, annotations.unannotate(self.mod[function], found, ann_key), mark=False)

    def _set_kind(self, loop: LoopRV, kind: LoopKind) -> None:
        found = self._loop(loop)
        self._commit(loop.function, kinds.set_kind(self.mod[loop.function], found, kind), moves_work=False)
