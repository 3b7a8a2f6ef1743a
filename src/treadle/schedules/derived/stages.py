"""Which stages are inlined, and in what order the others are scheduled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from treadle.analysis.structure import contraction, loads_in
from treadle.errors import ScheduleError
from treadle.ir.stmt import AxisKind, PrimFunc
from treadle.ir.visit import blocks_in
from treadle.schedules.context import Kernel, block_loads, is_injective, volume
from treadle.schedules.default import open_kernel
from treadle.schedules.derived import cpu, gpu
from treadle.schedules.steps.inlining import inline_cheap_stages
from treadle.scheduling.schedule import Schedule
from treadle.scheduling.trace import BlockRV
from treadle.target import Target
from treadle.target.gpu import GPUTarget

_MOST_INLINED_LOADS = 100


def is_well_served(func: PrimFunc) -> bool:
    """Whether the largest block is a plain product, which the library's schedules were written for."""
    largest = max(blocks_in(func.body), key=lambda block: volume(block.axes), default=None)
    product = contraction(largest) if largest and largest.init else None
    return product is not None and len(loads_in(product.left)) == len(loads_in(product.right)) == 1


def derive_schedule(sch: Schedule, target: Target, constants: Sequence[int], choose: Callable[..., Any]) -> None:
    """Blocks that it does not touch are left for the library."""
    kernel = open_kernel(sch, target, constants=constants, choose=choose)
    blocks = blocks_in(kernel.func.body)
    names = [block.name for block in blocks]
    irregular = [sch.get_block(b.name) for b in blocks if not kernel.handle(b) and names.count(b.name) == 1]
    inline_cheap_stages(kernel)
    _inline_further(kernel)
    device = gpu if isinstance(target, GPUTarget) else cpu
    while kernel.pending:
        handle = _next_anchor(kernel)
        kernel.take(handle)
        with suppress(ScheduleError):  # every step so far was legal, so the kernel is right, if slower
            device.schedule_block(kernel, handle)
    for handle in irregular:
        device.mark_loops(kernel, handle)


def _inline_further(kernel: Kernel) -> None:
    """Inlining a stage that is read several times repeats its work, and saves its trip through memory."""
    for handle in reversed(list(kernel.pending)):
        block, readers = kernel.block(handle), kernel.readers(handle)
        if is_injective(block) and all(map(kernel.handle, readers)):
            outputs = kernel.outputs(handle)
            uses = sum(load.buffer in outputs for reader in readers if reader for load in block_loads(reader))
            if uses * len(block_loads(block)) <= _MOST_INLINED_LOADS and kernel.choose("inline", False, [True]):
                with suppress(ScheduleError):
                    kernel.sch.compute_inline(handle)
                    kernel.take(handle)


def _next_anchor(kernel: Kernel) -> BlockRV:
    """The last block, or the reduction whose epilogue that can be."""
    last = kernel.block(kernel.pending[-1])
    for handle in reversed(kernel.pending[:-1]) if is_injective(last) else ():
        block = kernel.block(handle)
        same_size = volume(block.axes_of(AxisKind.SPATIAL)) == volume(last.axes)
        reads = [load for load in block_loads(last) if load.buffer not in kernel.func.buffers]
        if block.init and same_size and len(reads) == 1 and kernel.readers(handle) == [last]:
            return handle
    return kernel.pending[-1]
