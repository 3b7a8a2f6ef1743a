"""The kind of a block, judged by its structure."""

from treadle.analysis.structure import contraction, loads_in
from treadle.ir.stmt import AxisKind, Block
from treadle.ir.visit import expressions_in
from treadle.schedules.context import is_injective
from treadle.schedules.steps.gemm import gemm_of

KINDS = ("matmul", "conv", "window", "reduction", "injective")
"""Matmuls, plain or batched; convolutions, ordinary or grouped; depthwise convolutions and pools; all other
reductions; and one formula for each element."""


def kind_of(block: Block) -> str | None:
    """None for a block of plain loops, such as a sort."""
    if is_injective(block):
        return "injective"
    if not block.init:
        return None
    found = contraction(block)
    if found and (found.columns or gemm_of(block) or not _slides(block)):
        return "conv" if _slides(block) else "matmul"
    return "window" if _slides(block) else "reduction"


def _slides(block: Block) -> bool:
    """Whether some index has both a spatial axis and a reduce axis in it."""
    spatial, summed = ({axis.var for axis in block.axes_of(kind)} for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
    loads = loads_in(*expressions_in(block.body))
    return any(index.vars & spatial and index.vars & summed for load in loads for index in load.indices)
