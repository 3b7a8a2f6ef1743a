"""Whose schedule each kernel of a model gets: the one it has by hand, else a database's, else the default."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.target import Target

if TYPE_CHECKING:
    from treadle.database.store import Row
    from treadle.ir.stmt import PrimFunc
    from treadle.scheduling.schedule import Schedule


@dataclass(frozen=True)
class Scheduler:
    """`database` is a tuning database or its path."""

    target: Target
    threads: int
    precision: str = "float32"
    database: Any = None

    def fingerprint(self) -> str | None:
        """Of all that its choices depend on, the target and Treadle's source aside. None if that cannot be known."""
        rows = self._rows
        registry = sys.modules.get("treadle.schedules.registry")  # nothing is registered until it is imported
        if registry and registry.is_customized(self.target):
            return None
        if any('"tensorize"' in str(row.trace) for row in rows):  # the record has only the intrinsic's name
            return None
        if not rows:
            return self.precision
        return hashlib.sha256(ascii((self.precision, self.threads, self._allow_unsafe, rows)).encode()).hexdigest()

    def schedule(self, func: PrimFunc, constants: Sequence[int]) -> tuple[Schedule, str]:
        """The schedule and its origin. The parameters at the positions `constants` are constant."""
        from treadle import schedules
        from treadle.scheduling.schedule import Schedule

        sch = Schedule(func)
        if func.is_scheduled:
            return sch, "hand"
        if self._rows:
            from treadle.database.selection import select
            from treadle.database.workload import Workload

            workload = Workload(func, self.target, constants, self.threads, self.precision)
            if found := select(self._rows, workload, self._allow_unsafe):
                return found[1], "database"
        schedules.apply(sch, self.target, constants=tuple(constants))
        return sch, "default"

    @cached_property
    def _rows(self) -> list[Row]:
        """Read once, so that the fingerprint is that of the records used even while a tuner adds more."""
        if self.database is None:
            return []
        from treadle.database.store import Store

        return Store(self.database, create=False).usable_rows(target=str(self.target), precision=self.precision)

    @property
    def _allow_unsafe(self) -> bool:
        return bool(getattr(self.database, "allow_unsafe", False))
