"""Primitives that say how a loop runs, and leave its shape alone."""

from dataclasses import replace

from treadle.analysis.dependence import races
from treadle.analysis.structure import accumulations
from treadle.ir.stmt import For, LoopKind, PrimFunc
from treadle.scheduling.tree import Refusal, replaced


def set_kind(func: PrimFunc, loop: For, kind: LoopKind) -> PrimFunc:
    if kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED):
        require_constant_extent(loop)
    new = replace(loop, kind=kind, thread=None)
    if new.is_concurrent:
        require_independent_iterations(func, loop)
    return replaced(func, {loop: (new,)})


def require_constant_extent(loop: For) -> None:
    if loop.extent.vars or not loop.extent.pure:
        raise Refusal(f"its extent, {loop.extent}, is not a constant", loop)


def require_independent_iterations(func: PrimFunc, loop: For, thread: str | None = None) -> None:
    dependence = next(races(func, loop, thread), None)
    if dependence is None:
        return
    block = dependence.write.site.block
    if block and block is dependence.other.site.block and accumulations(block):
        raise Refusal(
            f'block "{block.name}" sums over it, so two iterations may write the same {dependence.write}', loop
        )
    raise Refusal(str(dependence), loop)
