"""Script: kernels and graphs written in Python's syntax, with TVMScript's spellings."""

from treadle.script.decorators import ir_module
from treadle.script.namespaces import I, R, T

ir, relax, tir, tirx = I, R, T, T

__all__ = ["I", "R", "T", "ir", "ir_module", "relax", "tir", "tirx"]
