"""The table of rules: the order in which users' and the library's are tried."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import ScheduleError
from treadle.ir.visit import blocks_in
from treadle.schedules.context import Context, is_untouched
from treadle.schedules.cpu import rules as cpu
from treadle.schedules.gpu import rules as gpu
from treadle.schedules.rules import Rule
from treadle.scheduling.handles import BlockRV
from treadle.target import Target
from treadle.target.gpu import GPUTarget
from treadle.target.registered import registered_rules


@dataclass(frozen=True)
class UserRules:
    """Those that were given to one call; those registered for reductions; and the one registered for formulas."""

    given: Sequence[Rule] = ()
    reductions: Sequence[Rule] = ()
    formulas: Sequence[Rule] = ()

    @staticmethod
    def of(target: Target, given: Iterable[Rule] = ()) -> UserRules:
        listed = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(rule, Rule) for rule in listed):
            raise ScheduleError(f"rules is a list of schedules.Rule(name, matches, schedule), not {given!r}")
        kinds = registered_rules(target)
        formulas = [kinds.pop("injective")] if "injective" in kinds else []
        return UserRules(*(list(map(_taking_what_it_moves, rules)) for rules in (listed, kinds.values(), formulas)))

    @property
    def names(self) -> set[str]:
        return {rule.name for rule in (*self.given, *self.reductions, *self.formulas)}


def rule_table(target: Target, users: UserRules) -> list[Rule]:
    """Reductions come before formulas, which they may take as their epilogues and stages."""
    library: Any = gpu if isinstance(target, GPUTarget) else cpu
    reductions = [*library.TRANSFORMED, *users.reductions, *library.REDUCTIONS]
    return [*users.given, *reductions, *users.formulas, *library.FORMULAS]


def _taking_what_it_moves(rule: Rule) -> Rule:
    """A user's rule need not say which other blocks it has scheduled."""

    def schedule(ctx: Context, handle: BlockRV) -> Any:
        result = rule.schedule(ctx, handle)
        untouched = {block.identity for block in blocks_in(ctx.func.body) if is_untouched(ctx.func, block)}
        ctx.pending[:] = [other for other in ctx.pending if other.identity in untouched]
        return result

    return replace(rule, schedule=schedule)
