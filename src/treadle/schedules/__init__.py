"""The default schedules: ordinary functions over the public primitives, which look at structure and never at names."""

from treadle.schedules import steps
from treadle.schedules.choices import Choice
from treadle.schedules.context import Context
from treadle.schedules.default import apply
from treadle.schedules.kinds import KINDS
from treadle.schedules.library import (
    schedule_conv,
    schedule_injective,
    schedule_matmul,
    schedule_reduction,
    schedule_window,
)
from treadle.schedules.registry import register
from treadle.schedules.report import Report
from treadle.schedules.rules import Rule
from treadle.schedules.steps.gpu import (
    bind_blocks,
    bind_threads,
    cooperative_load,
    fill_together,
    sum_across_threads,
    tile_threads,
)
from treadle.target.devices import Device, register_device

__all__ = [
    "KINDS",
    "Choice",
    "Context",
    "Device",
    "Report",
    "Rule",
    "apply",
    "bind_blocks",
    "bind_threads",
    "cooperative_load",
    "fill_together",
    "register",
    "register_device",
    "schedule_conv",
    "schedule_injective",
    "schedule_matmul",
    "schedule_reduction",
    "schedule_window",
    "steps",
    "sum_across_threads",
    "tile_threads",
]
