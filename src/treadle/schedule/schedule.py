"""The public face of scheduling: each method finds its handles and calls one primitive."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.expr import Buffer
from treadle.ir.graph import Graph, KernelCall
from treadle.ir.stmt import Block, LoopKind
from treadle.ir.visit import blocks_in
from treadle.schedule import caching, inlining, kinds, layout, loops, placement, prefetching, reduction
from treadle.schedule.buffers import nth_buffer
from treadle.schedule.dataflow import scope_footprint
from treadle.schedule.methods.padding import PaddingMethods
from treadle.schedule.methods.staging import StagingMethods
from treadle.schedule.methods.storage import StorageMethods
from treadle.schedule.state import step
from treadle.schedule.trace import BlockRV, LoopRV
from treadle.schedule.tree import Refusal, position_of

BlockLike = BlockRV | str


class Schedule(PaddingMethods, StagingMethods, StorageMethods):
    """Rewrites the functions of a module step by step. A step keeps the answer, or raises `ScheduleError`.

    A block can be given by its handle or by its name.
    """

    @step
    def work_on(self, func_name: str) -> None:
        """Chooses the function in which blocks are looked for by name."""
        self._function = self._name(func_name)

    @step
    def get_block(self, name: str, func_name: str | None = None) -> BlockRV:
        """The block of this name. "root" is the whole function."""
        function = self._name(func_name)
        if name == "root" and all(block.name != name for block in self._blocks(function)):
            return BlockRV(function, None)
        return BlockRV(function, self._named_block(name, function).identity)

    get_sblock = get_block

    @step
    def get_loops(self, block: BlockLike) -> list[LoopRV]:
        """The loops around a block, the outermost first, up to any block around it."""
        if self._is_root(block):
            return []
        function, found = self._block(block)
        return [LoopRV(function, loop.var) for loop in position_of(self.mod[function], found).loops]

    @step
    def get_child_blocks(self, block_or_loop: BlockLike | LoopRV) -> list[BlockRV]:
        """The outermost blocks inside a block or a loop."""
        if isinstance(block_or_loop, LoopRV):
            function, body = block_or_loop.function, self._loop(block_or_loop).body
        elif isinstance(block_or_loop, BlockRV) and self._is_root(block_or_loop):
            function, body = block_or_loop.function, self.mod[block_or_loop.function].body
        else:
            function, block = self._block(block_or_loop)
            body = block.body
        nested = {inner for outer in blocks_in(body) for inner in blocks_in((*outer.init, *outer.body))}
        return [BlockRV(function, block.identity) for block in blocks_in(body) if block not in nested]

    @step
    def get_producers(self, block: BlockLike) -> list[BlockRV]:
        """The earlier blocks of its scope that write what it reads."""
        return self._neighbours(block, producers=True)

    @step
    def get_consumers(self, block: BlockLike) -> list[BlockRV]:
        """The later blocks of its scope that read what it writes."""
        return self._neighbours(block, producers=False)

    @step
    def split(self, loop: LoopRV, factors: Sequence[int | None], preserve_unit_iters: bool = True) -> list[LoopRV]:
        """Makes a nest of one loop. One factor may be None. If they overshoot, the blocks inside get a predicate."""
        found = self._loop(loop)
        func, parts = loops.split(self.mod[loop.function], found, factors)
        self._commit(loop.function, func)
        return [LoopRV(loop.function, part) for part in parts]

    @step
    def fuse(self, *nest: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        """Makes one loop of perfectly nested ones."""
        function = self._function_of(nest)
        func, fused = loops.fuse(self.mod[function], [self._loop(loop, function) for loop in nest])
        self._commit(function, func)
        return LoopRV(function, fused)

    @step
    def reorder(self, *ordered_loops: LoopRV) -> None:
        """Puts loops of one perfect nest in this order. Those not named keep their places."""
        function = self._function_of(ordered_loops)
        ordered = [self._loop(loop, function) for loop in ordered_loops]
        self._commit(function, loops.reorder(self.mod[function], ordered))

    @step
    def parallel(self, loop: LoopRV) -> None:
        """Shares a loop's iterations among threads."""
        self._set_kind(loop, LoopKind.PARALLEL)

    @step
    def vectorize(self, loop: LoopRV) -> None:
        """Runs a loop of constant extent in vector lanes, in as many vectors as that takes."""
        self._set_kind(loop, LoopKind.VECTORIZED)

    @step
    def unroll(self, loop: LoopRV) -> None:
        """Writes out each iteration of a loop of constant extent."""
        self._set_kind(loop, LoopKind.UNROLLED)

    @step
    def cache_read(
        self,
        block: BlockLike,
        read_buffer_index: int | str | Buffer,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Copies the block's n-th input to a new buffer, which its readers use instead. Returns the copying block."""
        function, found = self._block(block)
        consumers = [self._block(consumer)[1] for consumer in consumer_blocks or ()]
        index = self._buffer_number(found, read_buffer_index, write=False)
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
        """
        function, found = self._block(block)
        consumers = [self._block(consumer)[1] for consumer in consumer_blocks or ()]
        index = self._buffer_number(found, write_buffer_index, write=True)
        func, copy = caching.cache_write(self.mod[function], found, index, storage_scope, consumers)
        self._commit(function, func)
        return BlockRV(function, copy.identity)

    @step
    def compute_at(self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1) -> None:
        """Moves a producer into a loop of its consumers, to compute just what each iteration needs.

        Its buffer then shrinks to that, and is private to a thread. `index` is its place in the loop's body: -1 is
        the last that is legal, and -2 the first.
        """
        function, found = self._block(block)
        target = self._loop(loop, function)
        self._commit(function, placement.compute_at(self.mod[function], found, target, preserve_unit_loops, index))

    @step
    def reverse_compute_at(
        self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a consumer into a loop of its producers, to use just what each iteration has finished."""
        function, found = self._block(block)
        target = self._loop(loop, function)
        func = placement.reverse_compute_at(self.mod[function], found, target, preserve_unit_loops, index)
        self._commit(function, func)

    @step
    def compute_inline(self, block: BlockLike) -> None:
        """Puts a block's formula wherever its result is read, and removes the block and its buffer."""
        function, found = self._block(block)
        self._commit(function, inlining.compute_inline(self.mod[function], found), mark=False)

    @step
    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Has a block's producer compute its result directly, and removes the block and the buffer between them."""
        function, found = self._block(block)
        self._commit(function, inlining.reverse_compute_inline(self.mod[function], found), mark=False)

    @step
    def decompose_reduction(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Moves a reduction's init to a block just before `loop`, and returns that. The rest becomes `NAME_update`."""
        function, found = self._block(block)
        func, init = reduction.decompose_reduction(self.mod[function], found, self._loop(loop, function))
        self._commit(function, func)
        return BlockRV(function, init.identity)

    @step
    def rfactor(self, loop: LoopRV, factor_axis: int) -> BlockRV:
        """Keeps one partial result for each iteration of a reduce loop, which can then be parallel or vectorised.

        They lie along `factor_axis` of a new buffer. Returns their block; the old one now combines them.
        """
        found = self._loop(loop)
        func, partial = reduction.rfactor(self.mod[loop.function], found, factor_axis)
        self._commit(loop.function, func)
        return BlockRV(loop.function, partial.identity)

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
        """
        function, found = self._block(block)
        func, (write, index) = self.mod[function], self._buffer_use(found, buffer)
        target = nth_buffer(found, index, write)
        if target in func.buffers and self._is_called(function):
            advice = "Use cache_read or cache_write first, and change the layout of the copy."
            raise Refusal(
                f"{target.name} is a parameter, and the graph that calls {function} fixes its layout", found, advice
            )
        mapping = self._index_map(function, found, index_map, len(target.shape))
        padding = self._pad_value(function, found, pad_value, target.dtype, len(mapping.indices))
        self._commit(
            function, layout.transform_layout(func, found, target, mapping, padding, assume_injective_transform)
        )
        if target in func.buffers:
            self._layouts += ((function, func.params.index(target), mapping),)

    @step
    def transform_block_layout(self, block: BlockLike, index_map: Callable[..., Any]) -> None:
        """Gives a block the axes `index_map(*axes)`, one to one with its old ones, and a new loop for each."""
        function, found = self._block(block)
        mapping = self._index_map(function, found, index_map, len(found.axes))
        self._commit(function, layout.transform_block_layout(self.mod[function], found, mapping))

    @step
    def prefetch(
        self, block: BlockLike, read_buffer_index: int, loop: LoopRV, at: LoopRV | None = None, offset: int = 1
    ) -> None:
        """While one iteration of `loop` runs, fetches what the block reads of its n-th input `offset` iterations on.

        That must be contiguous. The requests are made in the body of `at`, a loop further in, spread evenly over its
        iterations and those of the loops between; at most 16 cache lines each time.
        """
        function, found = self._block(block)
        outer, inner = self._loop(loop, function), self._loop(at or loop, function)
        func = prefetching.prefetch(self.mod[function], found, read_buffer_index, outer, inner, offset)
        self._commit(function, func, moves_work=False)

    def _function_of(self, handles: Sequence[LoopRV]) -> str:
        if not handles:
            raise Refusal("no loop is given", advice="Give the loops as separate arguments.")
        self._loop(handles[0])
        return handles[0].function

    def _is_called(self, function: str) -> bool:
        graphs = (func for func in self.mod.functions.values() if isinstance(func, Graph))
        calls = (binding.call for graph in graphs for binding in graph.bindings)
        return any(isinstance(call, KernelCall) and call.kernel == function for call in calls)

    def _set_kind(self, loop: LoopRV, kind: LoopKind) -> None:
        found = self._loop(loop)
        self._commit(loop.function, kinds.set_kind(self.mod[loop.function], found, kind), moves_work=False)

    def _neighbours(self, block: BlockLike, producers: bool) -> list[BlockRV]:
        function, found = self._block(block)
        accesses = scope_footprint(self.mod[function], position_of(self.mod[function], found).scope)
        identities = {}
        for mine in accesses.under(found):
            for other in accesses.by_buffer[mine.buffer]:
                write, read = (other, mine) if producers else (mine, other)
                owner = next((stmt for stmt in other.site.path if isinstance(stmt, Block)), found)
                if write.is_write and not read.is_write and write.position < read.position and owner is not found:
                    identities[owner.identity] = other.position
        return [BlockRV(function, identity) for identity in sorted(identities, key=identities.__getitem__)]
