"""Scheduling's names where TVM has them, so that `from tvm import tir` needs only its first word changed."""

from treadle.driver.checking import Schedule
from treadle.errors import ScheduleError
from treadle.ir.math import if_then_else
from treadle.ir.stmt import PrimFunc
from treadle.scheduling.intrinsics.registry import TensorIntrin
from treadle.scheduling.trace import Trace

__all__ = ["PrimFunc", "Schedule", "ScheduleError", "TensorIntrin", "Trace", "if_then_else"]
