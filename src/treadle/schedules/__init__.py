"""The default schedules: ordinary functions over the public primitives, which look at structure and never at names."""

from treadle.schedules.default import apply

__all__ = ["apply"]
