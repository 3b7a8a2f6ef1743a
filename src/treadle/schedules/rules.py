"""What a rule is, and the one driver that tries rules on blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from treadle.errors import ScheduleError
from treadle.schedules.context import Context, Refused
from treadle.scheduling.handles import BlockRV


@dataclass(frozen=True)
class Rule:
    """`schedule(ctx, block)` is called for each block that is still to be scheduled, if `matches(ctx, block)`.

    If it raises `ScheduleError`, its steps are undone, the kernel gets a warning, and the next rule is tried. It may
    also return `NotImplemented`, which does the same with no warning.
    """

    name: str
    matches: Callable[[Context, BlockRV], bool]
    schedule: Callable[[Context, BlockRV], Any]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and callable(self.matches) and callable(self.schedule)):
            raise ScheduleError("a Rule is a name, a function matches(ctx, block) and a function schedule(ctx, block)")


class _Declined(ScheduleError):
    """Undoes the steps of a rule that returned `NotImplemented`."""


def apply_rules(ctx: Context, rules: Iterable[Rule]) -> None:
    """Each rule sees the last block first, so that it can take that block's producers with it."""
    for rule in rules:
        for handle in reversed(list(ctx.pending)):
            apply_rule(ctx, rule, handle)


def apply_rule(ctx: Context, rule: Rule, handle: BlockRV) -> None:
    if handle not in ctx.pending or not rule.matches(ctx, handle):
        return
    block, pending = ctx.block(handle), list(ctx.pending)
    try:
        with ctx.atomically():
            ctx.take(handle)
            if rule.schedule(ctx, handle) is NotImplemented:
                raise _Declined
    except _Declined:
        return
    except ScheduleError as error:
        ctx.refusals.append(Refused(rule.name, block, error))
        return
    ctx.taken_by |= {each: rule.name for each in pending if each not in ctx.pending}
