"""Steps that renumber the elements of a buffer, or the instances of a block."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.expr import Buffer
from treadle.ir.graph import Graph, KernelCall
from treadle.scheduling.methods.operands import Operands
from treadle.scheduling.primitives import layout
from treadle.scheduling.primitives.buffers import nth_buffer
from treadle.scheduling.state import step
from treadle.scheduling.trace import BlockLike
from treadle.scheduling.tree import Refusal


class LayoutMethods(Operands):
    @step
    def transform_layout(
        self,
        block: BlockLike,
        buffer: tuple[str, int] | str | Buffer,
        index_map: Callable[..., Any],
        pad_value: int | float | Callable[..., Any] | None = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Stores each element of a buffer at `index_map(*indices)`. Gaps in the new shape are never read.

        `buffer` is ("read", n) or ("write", n), or one of the block's buffers or its name. After `cache_read`, this
        packs weights: a copy that reads only constants runs once, when the model is compiled.

        If the function writes the buffer, it fills the gaps with `pad_value`: a number, or a function of the new
        indices. Nothing is assumed: `assume_injective_transform` has the map tried on every element instead of proved.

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

            sch.transform_layout("B", ("write", 0), lambda i: (i % 2, i // 2))

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((2, 4))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi % 2, vi // 2] = A[vi] * 2.0
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi % 2, vi // 2] + 1.0
        """
        function, found = self._block(block)
        func, (write, index) = self.mod[function], self._buffer_use(found, buffer)
        target = nth_buffer(found, index, write)
        if target in func.buffers and self._is_called(function):
            raise Refusal(f"{target.name} is a parameter, and the graph that calls {function} fixes its layout", found)
        mapping = self._index_map(function, found, index_map, len(target.shape))
        padding = self._pad_value(function, found, pad_value, target.dtype, len(mapping.indices))
        self._commit(
            function, layout.transform_layout(func, found, target, mapping, padding, assume_injective_transform)
        )
        if target in func.buffers:
            self._layouts += ((function, func.params.index(target), mapping),)

    @step
    def transform_block_layout(self, block: BlockLike, index_map: Callable[..., Any]) -> None:
        """Gives a block the axes `index_map(*axes)`, one to one with its old ones, and a new loop for each.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0

        Step::

            sch.transform_block_layout("B", lambda i, j: (i * 6 + j,))

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for ax0 in range(24):
                    with T.block("B"):
                        v0 = T.axis.spatial(24, ax0)
                        B[v0 // 6, v0 % 6] = A[v0 // 6, v0 % 6] * 2.0
        """
        function, found = self._block(block)
        mapping = self._index_map(function, found, index_map, len(found.axes))
        self._commit(function, layout.transform_block_layout(self.mod[function], found, mapping))

    @step
    def reorder_block_iter_var(self, block: BlockLike, new_order: Sequence[int]) -> None:
        """Lists a block's axes in another order, given by their old positions. Its loops stay as they are.

        Before::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        B[vi, vj] = A[vi, vj] * 2.0

        Step::

            sch.reorder_block_iter_var("B", [1, 0])

        After::

            @T.prim_func
            def main(A: T.Buffer((4, 6)), B: T.Buffer((4, 6))):
                for i, j in T.grid(4, 6):
                    with T.block("B"):
                        vj, vi = T.axis.remap("SS", [j, i])
                        B[vi, vj] = A[vi, vj] * 2.0
        """
        function, found = self._block(block)
        self._commit(function, layout.reorder_axes(self.mod[function], found, new_order), mark=False, moves_work=False)

    def _is_called(self, function: str) -> bool:
        graphs = (func for func in self.mod.functions.values() if isinstance(func, Graph))
        calls = (binding.call for graph in graphs for binding in graph.all_bindings)
        return any(isinstance(call, KernelCall) and call.kernel == function for call in calls)
