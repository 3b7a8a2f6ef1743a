"""Users' schedules for kinds of blocks, which hold for the whole process."""

from collections.abc import Callable
from typing import Any

from treadle.errors import ScheduleError
from treadle.schedules.kinds import KINDS, kind_of
from treadle.schedules.rules import Rule
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target
from treadle.target.registered import RULES

BlockSchedule = Callable[[BaseSchedule, BlockRV, Target], Any]


def register(kind: str, device: str) -> Callable[[BlockSchedule], BlockSchedule]:
    """Makes the decorated `function(sch, block, target)` the schedule for one kind of block.

    `device` is a target's `--device`, or a kind of target, such as "cpu". The function becomes a `Rule` of its own
    name, so it may leave a block to the library by returning `NotImplemented`.
    """
    if kind not in KINDS:
        raise ScheduleError(f"there is no kind of block named {kind!r}; the kinds are {', '.join(KINDS)}")
    if not isinstance(device, str) or not device:
        raise ScheduleError(f'device is a name, such as "mydevice" in "c --device=mydevice", not {device!r}')

    def record(function: BlockSchedule) -> BlockSchedule:
        RULES.setdefault(device, {})[kind] = Rule(
            getattr(function, "__name__", kind),
            lambda ctx, block: kind_of(ctx.block(block)) == kind,
            lambda ctx, block: function(ctx.sch, block, ctx.target),
        )
        return function

    return record
