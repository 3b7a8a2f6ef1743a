"""The schedule for reductions whose neighbouring results read neighbouring elements.

Depthwise convolution, pooling and sums over leading axes are such: each vector lane has its own sum, and a few
pixels are summed at once, so that they share what they load and hide each other's latency.
"""

from treadle.analysis.structure import accumulation, contraction, loads_in
from treadle.ir.expr import ONE, Load, Select, static
from treadle.ir.stmt import AxisKind
from treadle.ir.visit import subexpressions
from treadle.schedule.trace import BlockRV
from treadle.schedules.blocking import even_part
from treadle.schedules.kernel import Kernel, block_loads, size, stride, volume
from treadle.schedules.packing import can_pack, fill_panels, pack
from treadle.schedules.steps import epilogue_of, fused, is_worth_threads, run_on_threads, unroll_tile

_UNROLLED_TAPS = 9


def is_window(kernel: Kernel, handle: BlockRV) -> bool:
    block = kernel.block(handle)
    spatial = [axis for axis in block.axes_of(AxisKind.SPATIAL) if axis.extent is not ONE]
    summed = [axis for axis in block.axes_of(AxisKind.REDUCE) if axis.extent is not ONE]
    loads = block_loads(block)
    if not (block.init and spatial and loads and accumulation(block)):
        return False
    largest = max(loads, key=lambda load: len(load.vars))
    along_rows = (
        bool(summed) and stride(largest, summed[-1].var) == 1 and size(summed[-1].extent) >= kernel.lanes(handle)
    )
    return not along_rows and (stride(largest, spatial[-1].var) == 1 or volume(summed) <= 64)


def window(kernel: Kernel, handle: BlockRV) -> None:
    sch, lanes, registers = kernel.sch, kernel.lanes(handle), kernel.target.vector_registers
    found = contraction(kernel.block(handle))
    weights = loads_in(found.right)[0] if found else None
    for load in block_loads(kernel.block(handle)):
        if load is not weights and (padding := kernel.producer(load.buffer, handle)) and _only_pads(kernel, padding):
            kernel.take(padding)
            sch.compute_inline(padding)
    epilogue = epilogue_of(kernel, handle)
    block = kernel.block(handle)
    *others, across = (axis for axis in block.axes_of(AxisKind.SPATIAL) if axis.extent is not ONE)
    summed_axes = block.axes_of(AxisKind.REDUCE)
    sliding = bool(others) and any(
        others[-1].var in index.vars and summed_axes[-1].var in index.vars
        for load in block_loads(block)
        for index in load.indices
    )
    taps = size(summed_axes[-1].extent)
    if sliding:
        pixels, width = even_part(size(others[-1].extent), max(2, min(registers - 2 * taps - 2, 14))), lanes
    else:
        pixels, width = 1, lanes * even_part(-(-size(across.extent) // lanes), 8)
    width = min(width, static(across.extent) or width)
    threaded = is_worth_threads(kernel, handle, cost=2)

    packer = None
    if weights is not None and kernel.is_constant(weights.buffer) and can_pack(weights, across.var):
        packer = pack(kernel, handle, weights, across.var, width, summed_axes)
    loop_of = dict(zip(block.axes, sch.get_loops(handle)))
    outer = [loop_of[axis] for axis in block.axes_of(AxisKind.SPATIAL) if axis is not across]
    vectors, lane = sch.split(loop_of[across], [None, width])
    *summed, last_tap = (loop_of[axis] for axis in summed_axes)
    if sliding:
        outer.remove(loop_of[others[-1]])
        tiles, pixel = sch.split(loop_of[others[-1]], [None, pixels])
        inner, tile = [tiles, vectors], [pixel, last_tap] if taps <= _UNROLLED_TAPS else [last_tap, pixel]
    else:
        outer, inner, tile = [*outer, vectors], [], [last_tap]
    if not outer or size(*map(kernel.extent, outer)) == 1:
        outer, inner = outer + inner[:1], inner[1:]
    sch.reorder(*outer, *inner, *summed, *tile, lane)
    sch.reverse_compute_at(epilogue, (outer + inner)[-1])
    task = fused(kernel, outer)
    init = sch.decompose_reduction(handle, (summed + tile)[0])

    if packer is not None and weights is not None:
        fill_panels(kernel, packer, weights, across.var, width)
    for each in (init, epilogue):
        unroll_tile(kernel, each, len(sch.get_loops(each)) - 1 - len(inner))
    # One row of the window is written out. All of it would take a copy of the code for each corner and edge.
    unroll_tile(kernel, handle, (taps <= _UNROLLED_TAPS) + sliding + 1)
    if threaded:
        run_on_threads(kernel, task)


def _only_pads(kernel: Kernel, handle: BlockRV) -> bool:
    """Whether a stage does no arithmetic on what it reads, and so costs nothing to repeat for each tap."""
    (store,) = kernel.block(handle).body
    parts = subexpressions(store.value)  # type: ignore[attr-defined]
    return all(part.pure or isinstance(part, Load | Select) for part in parts)
