"""Users' own schedules for their devices, which take the place of the library's."""

from collections.abc import Callable
from typing import Any

from treadle.errors import ScheduleError
from treadle.schedules.kinds import KINDS
from treadle.scheduling.schedule import Schedule
from treadle.scheduling.trace import BlockRV
from treadle.target import Target

BlockSchedule = Callable[[Schedule, BlockRV, Target], Any]

_schedules: dict[tuple[str | None, str | None], BlockSchedule] = {}


def register(kind: str, device: str) -> Callable[[BlockSchedule], BlockSchedule]:
    """Makes the decorated `function(sch, block, target)` the schedule for one kind of block.

    `device` is a target's `--device`, or a kind of target, such as "cpu". The function may leave a block to the
    library, by returning `NotImplemented` before it changes anything.
    """
    if kind not in KINDS:
        raise ScheduleError(f"there is no kind of block named {kind!r}; the kinds are {', '.join(KINDS)}")
    if not isinstance(device, str) or not device:
        raise ScheduleError(f'device is a name, such as "mydevice" in "c --device=mydevice", not {device!r}')

    def record(function: BlockSchedule) -> BlockSchedule:
        _schedules[kind, device] = function
        return function

    return record


def registered(kind: str | None, target: Target) -> BlockSchedule | None:
    return next((_schedules[kind, name] for name in (target.device, target.kind) if (kind, name) in _schedules), None)


def is_customized(target: Target) -> bool:
    """Whether users' code has a say in how models are compiled for this target."""
    return target.device is not None or any(registered(kind, target) for kind in KINDS)
