"""The primitive that asks for memory before it is needed. A hint changes no result, wherever it points."""

import math
from dataclasses import replace

from treadle import dtype as dt
from treadle.analysis.regions import swept_region
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ZERO, Address, Call, ceildiv, product
from treadle.ir.stmt import Block, Evaluate, For, LoopKind, PrimFunc
from treadle.ir.visit import substitute
from treadle.schedule.caching import nth_buffer
from treadle.schedule.dataflow import scope_footprint
from treadle.schedule.tree import Refusal, plain_position, replaced

_LINE_BYTES = 64


def prefetch(func: PrimFunc, block: Block, index: int, loop: For, at: For, offset: int) -> PrimFunc:
    buffer, position = nth_buffer(block, index, write=False), plain_position(func, block)
    loops = position.loops
    if loop not in loops or at not in loops[loops.index(loop) :]:
        raise Refusal(f'both loops must be around block "{block.name}", the second inside the first', block)
    depth = loops.index(loop) + 1
    spread = loops[depth : loops.index(at) + 1]
    if any(each.kind is LoopKind.VECTORIZED for each in loops[: loops.index(at) + 1]):
        raise Refusal("the requests would be made inside a vectorised loop", at)
    reads = [read for read in scope_footprint(func, position.scope).under(block) if read.buffer is buffer]
    if not reads:
        raise Refusal(f"{buffer.name} is a view", block)
    region = swept_region(reads, depth)
    reach = sum(((extent - 1) * stride for extent, stride in zip(region.extents, buffer.element_strides)), ZERO) + 1
    size = simplify(reach * dt.itemsize(buffer.dtype))
    if size is not simplify(product(region.extents) * dt.itemsize(buffer.dtype)):
        advice = "Pack it first, with cache_read and transform_layout."
        raise Refusal(
            f"what one iteration of loop {loop.var.name} reads of {buffer.name} is not contiguous", loop, advice
        )
    step = simplify(ceildiv(size, product(each.extent for each in spread)))
    turn = ZERO
    for each in spread:
        turn = turn * each.extent + (each.var - each.start)
    ahead = Address(buffer, [simplify(substitute(start, {loop.var: loop.var + offset})) for start in region.starts])
    lines = 1 if step.vars else min(math.ceil(int(step) / _LINE_BYTES), 16)  # type: ignore[call-overload]
    hints = (
        Evaluate(Call("prefetch", (ahead, simplify(turn * step + line * _LINE_BYTES)), "int32"))
        for line in range(lines)
    )
    return replaced(func, {at: (replace(at, body=(*hints, *at.body)),)})
