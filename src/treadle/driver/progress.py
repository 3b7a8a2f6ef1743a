"""How a compile reports that it is getting on."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Is told the phase, how many of its steps are done, and how many it has."""


def no_progress(phase: str, done: int, total: int) -> None:
    pass
