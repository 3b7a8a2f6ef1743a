"""Steps that several schedules share."""

from collections.abc import Sequence

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import sole_store
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, static
from treadle.schedules.context import Kernel, block_loads, size, volume
from treadle.scheduling.trace import BlockRV, LoopRV

MEMORY_COST = 8
"""An element that goes through memory takes about as long as this many multiply-adds in a register tile."""
_THREADED_WORK = 160_000
"""In multiply-adds. Below this, handing work to other threads costs more than it saves."""


def fused(kernel: Kernel, loops: Sequence[LoopRV]) -> LoopRV:
    return loops[0] if len(loops) == 1 else kernel.sch.fuse(*loops)


def is_worth_threads(kernel: Kernel, handle: BlockRV, cost: int = 1) -> bool:
    """`cost` is how many multiply-adds one instance of the block is worth."""
    work = volume(kernel.block(handle).axes) * cost
    is_close = _THREADED_WORK // 16 < work < _THREADED_WORK * 4
    return kernel.choose("threads", work >= _THREADED_WORK, (False, True) if is_close else ())


def run_on_threads(kernel: Kernel, loop: LoopRV | None) -> None:
    if loop is not None and size(kernel.extent(loop)) > 1:
        kernel.sch.parallel(loop)


def epilogue_of(kernel: Kernel, handle: BlockRV) -> BlockRV:
    """The block that takes each finished sum out of its register: the sole consumer, or else a new copy."""
    return take_epilogue(kernel, handle) or kernel.sch.cache_write(handle, 0, "local")


def take_epilogue(kernel: Kernel, handle: BlockRV) -> BlockRV | None:
    """The sole consumer, if it reads each result once. The block then runs after the consumer's other producers."""
    if (consumer := kernel.consumer(handle)) is None:
        return None
    loads, (result,) = block_loads(kernel.block(consumer)), kernel.outputs(handle)
    if sum(load.buffer is result for load in loads) != 1 or not _reads_each_once(kernel, consumer, handle):
        return None
    if handle not in kernel.takers.get(consumer, [handle]):
        return None
    writes = (write for load in loads for write in footprint(kernel.func).writes(load.buffer))
    last = max(writes, key=lambda write: write.position)
    if last.buffer is not result:
        if last.site.block is None:
            return None
        try:
            kernel.sch.move_after(handle, kernel.sch.get_block(last.site.block.name))
        except ScheduleError:
            return None
    kernel.take(consumer)
    return consumer


def _reads_each_once(kernel: Kernel, consumer: BlockRV, producer: BlockRV) -> bool:
    """Whether the consumer's axes are the producer's in some order, with the last one last."""
    block, store = kernel.block(consumer), sole_store(kernel.block(producer))
    assert store is not None
    (load,) = (load for load in block_loads(block) if load.buffer is store.buffer)
    read = [(index, extent) for index, extent in zip(load.indices, store.buffer.shape) if extent is not ONE]
    axes = [(axis.var, axis.extent) for axis in block.axes if axis.extent is not ONE]
    return len(read) == len(axes) and set(read) == set(axes) and read[-1:] == axes[-1:]


def unroll_tile(kernel: Kernel, handle: BlockRV, count: int) -> None:
    """Writes out the innermost `count` loops around a block, with the last in vector lanes."""
    loops = kernel.sch.get_loops(handle)
    for loop in loops[len(loops) - count :]:
        if static(kernel.extent(loop)) is not None:
            (kernel.sch.vectorize if loop is loops[-1] else kernel.sch.unroll)(loop)
