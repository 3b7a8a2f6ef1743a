"""Spelling out what every proof about a function would overlook, before it is scheduled or lowered."""

from treadle.analysis.empty_sums import guard_empty_sums
from treadle.analysis.wrapping import mark_wrapping
from treadle.ir.stmt import PrimFunc


def with_edge_cases(func: PrimFunc) -> PrimFunc:
    """The function itself, if it has none. The library's operators see to their own, and never mean to wrap."""
    return func if "fused_ops" in func.attrs else guard_empty_sums(mark_wrapping(func))
