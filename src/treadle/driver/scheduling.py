"""Whose schedule each kernel of a model gets: the one it has by hand, else a database's, else the default."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.driver.extensions import NO_EXTENSIONS, Extensions
from treadle.target import Target
from treadle.target.registered import FORMATS, is_customized

if TYPE_CHECKING:
    from treadle.database.store import Row
    from treadle.ir.stmt import PrimFunc
    from treadle.schedules import Report
    from treadle.scheduling.schedule import BaseSchedule


@dataclass(frozen=True)
class _Records:
    """A database that has been read."""

    rows: list[Row]
    allow_unsafe: bool


@dataclass(frozen=True)
class Scheduler:
    """`database` is a tuning database or its path. `choices` are taken wherever they are among the options."""

    target: Target
    threads: int
    precision: str = "float32"
    database: Any = None
    extensions: Extensions = NO_EXTENSIONS
    typical_sizes: Mapping[str, int] = field(default_factory=dict)
    choices: Mapping[str, Any] = field(default_factory=dict)

    def fingerprint(self) -> str | None:
        """Of all that its choices depend on, the target and Treadle's source aside. None if that cannot be known."""
        rows = self._rows
        if self.extensions or self.choices or is_customized(self.target):
            return None
        if any('"tensorize"' in str(row.trace) for row in rows):  # the record has only the intrinsic's name
            return None
        tuning = (self.threads, self._allow_unsafe, rows) if rows else ()
        formats = sorted((name, each.values, each.size, repr(each.formula)) for name, each in FORMATS.items())
        settings = self.precision, sorted(self.typical_sizes.items()), tuning, formats
        return hashlib.sha256(ascii(settings).encode()).hexdigest()

    def for_workers(self) -> Scheduler | None:
        """One that schedules alike in another process. None if users' code has a say."""
        if self.fingerprint() is None:
            return None
        return replace(self, database=_Records(self._rows, self._allow_unsafe))

    def schedule(self, func: PrimFunc, constants: Sequence[int]) -> tuple[BaseSchedule, str, Report]:
        """The schedule, its origin and what to say of it. The parameters at the positions `constants` are constant."""
        from treadle.analysis.typical import typically

        with typically(self.typical_sizes), self.extensions.naming_intrinsics():
            return self._schedule(func, constants)

    def _schedule(self, func: PrimFunc, constants: Sequence[int]) -> tuple[BaseSchedule, str, Report]:
        from treadle.schedules.default import give_blocks, open_context, schedule_pending
        from treadle.schedules.review import review_as_it_is
        from treadle.schedules.table import UserRules
        from treadle.scheduling.schedule import BaseSchedule

        sch = BaseSchedule(func)
        if func.is_scheduled:
            return sch, "hand", review_as_it_is(func, self.target, constants)
        if self._rows:
            from treadle.database.selection import select
            from treadle.database.workload import Workload

            workload = Workload(func, self.target, constants, self.threads, self.precision)
            if found := select(self._rows, workload, self._allow_unsafe):
                return found[1], "database", review_as_it_is(found[1].mod["main"], self.target, constants)
        give_blocks(sch)
        ctx = replace(open_context(sch, self.target, constants=constants), wanted=self.choices)
        users = UserRules.of(self.target, self.extensions.rules)
        return sch, "default", schedule_pending(ctx, users, {}, is_whole=True)

    @cached_property
    def _rows(self) -> list[Row]:
        """Read once, so that the fingerprint is that of the records used even while a tuner adds more."""
        if self.database is None:
            return []
        if isinstance(self.database, _Records):
            return self.database.rows
        from treadle.database.store import Store

        return Store(self.database, create=False).usable_rows(target=str(self.target), precision=self.precision)

    @property
    def _allow_unsafe(self) -> bool:
        return bool(getattr(self.database, "allow_unsafe", False))
