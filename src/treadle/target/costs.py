"""The figures that schedules weigh their options by. Only speed depends on them, and each is an option of a target."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from treadle.errors import TargetError


@dataclass(frozen=True)
class Costs:
    """Those of a recent x86 server. Work is counted in the multiply-adds of a register tile."""

    most_cores: int = 64
    """Work is cut finely enough for this many, however many the compiling machine has."""
    threaded_work: int = 160_000
    """Below this, handing work to other threads costs more than it saves."""
    memory_work: int = 8
    """What an element that goes through memory is worth."""
    scalar_work: int = 32
    """What a scalar statement is worth."""
    fma_latency: int = 4
    """Cycles from one multiply-add to the next on the same register. Two start in each cycle, and so do two loads."""
    fetch_cycles: float = 0.85
    """For four bytes of weights to come from memory, in the cycles of one core."""
    spill_cycles: float = 5
    """For one vector of sums to be made, stored and read again."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(each.name for each in fields(cls))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        figures: dict[str, Any] = {}
        for each in (each for each in fields(cls) if each.name in options):
            text, is_whole = str(options[each.name]), each.type == "int"
            if not re.fullmatch(r"[0-9]{1,9}" + r"(\.[0-9]{1,4})?" * (not is_whole), text) or not float(text):
                wanted = "a positive whole number" if is_whole else "a positive number such as 0.85"
                raise TargetError(f"{each.name} must be {wanted}, not {options[each.name]!r}")
            figures[each.name] = int(text) if is_whole else float(text)
        return cls(**figures)

    def __str__(self) -> str:
        """Only the options that were changed, so that a new figure leaves tuning records' targets as they are."""
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return "".join(f" --{name.replace('_', '-')}={getattr(self, name)}" for name in changed)


@dataclass(frozen=True)
class GPUCosts(Costs):
    """Those of an A100, from its data sheet."""

    multiprocessors: int = 108
    multiprocessor_registers: int = 65536
    multiply_adds: int = 64
    """What a multiprocessor does in a cycle."""
    shared_floats: int = 64
    """Likewise, reads of shared memory. A warp's threads read many of the same floats, and those count once."""
    cache_bandwidth: int = 2000
    """The bytes that the second-level cache delivers in a cycle, to all the multiprocessors together."""
    load_cycles: int = 700
    barrier_cycles: int = 120
    launch_cycles: int = 5000

    @property
    def busy_threads(self) -> int:
        """About as many as it takes to hide the latency of memory."""
        return self.multiprocessors * 512
