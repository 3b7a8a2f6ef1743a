"""Replaying a trace one step at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.ir.module import Module
from treadle.ir.stmt import PrimFunc
from treadle.scheduling.handles import Step
from treadle.scheduling.schedule import BaseSchedule


@dataclass(frozen=True)
class TakenStep:
    """The handles in `step` stand for the blocks and loops of these two modules."""

    step: Step
    before: Module
    after: Module


def take_steps(apply_trace: Callable[[Any], None], start: Module | PrimFunc) -> list[TakenStep]:
    watcher = _Watcher(BaseSchedule(start))
    apply_trace(watcher)
    return watcher.taken


class _Watcher:
    """Stands in for a schedule, and notes what each step does to it."""

    def __init__(self, sch: BaseSchedule) -> None:
        self._sch = sch
        self.taken: list[TakenStep] = []

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._sch, name)

        def take(*args: Any, **kwargs: Any) -> Any:
            before, result = self._sch.mod, method(*args, **kwargs)
            self.taken.append(TakenStep(Step(name, args, kwargs, result), before, self._sch.mod))
            return result

        return take if getattr(method, "is_step", False) else method
