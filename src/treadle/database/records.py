"""The tuning database as its users see it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.database.selection import applied, select
from treadle.database.store import Row, Status, Store
from treadle.database.traces import decode, encode, require_safe, require_same_parameters
from treadle.database.workload import Workload
from treadle.errors import InputError
from treadle.runtime.files import as_path, require_writable, write_file
from treadle.scheduling.schedule import BaseSchedule
from treadle.scheduling.trace import Trace


@dataclass(frozen=True)
class Record:
    """A schedule of a task. `status` is "pinned", "winner", "measured" or "failed", and a failure has an `error`.

    `seconds` is the time of one call, and `default_seconds` that with the default schedule. Neither a pin nor a
    failure has them.
    """

    status: str
    seconds: float | None
    default_seconds: float | None
    error: str | None
    _schedule: Callable[[], BaseSchedule | None] = field(repr=False, compare=False)
    _file: Path = field(repr=False, compare=False)

    @cached_property
    def trace(self) -> Trace | None:
        """In the names of the task that was asked about. It prints as a Python function, `apply_trace(sch)`."""
        sch = self._schedule()
        return None if sch is None else sch.trace

    def export(self, path: str | os.PathLike | None = None) -> str:
        """The schedule as Python that defines `apply_trace(sch)`. It is also written to `path`, if that is given."""
        if self.trace is None:
            raise InputError(f"this record has no schedule to export: {self.error or 'it no longer applies'}")
        if path is not None:
            require_writable(as_path(path), [self._file])
            write_file(as_path(path), str(self.trace).encode())
        return str(self.trace)


class Database:
    """Tuning records in a SQLite file, which is made if it is not there. With no path they last as long as this object.

    Schedules with `unsafe_` steps are neither stored nor used, unless `allow_unsafe` is set.
    """

    def __init__(self, path: str | os.PathLike | None = None, allow_unsafe: bool = False) -> None:
        if path is None or path == ":memory:":
            self._folder = tempfile.TemporaryDirectory(prefix="treadle-")
            path = Path(self._folder.name, "tuning.db")
        self.store, self.allow_unsafe = Store(path, create=True), allow_unsafe

    @property
    def path(self) -> Path:
        return self.store.path

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        """The number of records: one for each trial and each pin."""
        return self.store.count()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Database({str(self.path)!r})"

    def best(self, task: Workload) -> Record | None:
        """What `compile` would use for the task: its pin, or else its fastest confirmed schedule."""
        found = select(self.store.usable_rows(workload=_checked(task).workload_key), task, self.allow_unsafe)
        return None if found is None else self._record(found[0], lambda: found[1])

    def records(self, task: Workload) -> list[Record]:
        """Every trial and pin of the task's computation for its target, oldest first."""

        def record(row: Row) -> Record:
            return self._record(row, lambda: applied(row, task, self.allow_unsafe) if row.trace else None)

        return list(map(record, self.store.rows(workload=_checked(task).workload_key, target=str(task.target))))

    def summary(self, task: Workload) -> dict[str, Any]:
        """The task's number of `trials`, and its best `seconds` and `default_seconds`, which may be None."""
        rows = [row for row in self.store.rows_under(_checked(task).conditions) if row.status != Status.PINNED]
        winners = (row for row in rows if row.status == Status.WINNER and row.has_time)
        best = min(winners, key=lambda row: row.ratio, default=None)
        return {"trials": len(rows), "seconds": best and best.seconds, "default_seconds": best and best.default_seconds}

    def pin(self, task: Workload, schedule: Callable[[Any], Any] | Trace | BaseSchedule) -> Record:
        """Records a hand schedule for the task's computation. It is always used, and never measured.

        `schedule` is a function of a `Schedule` of `task.func`, or a trace. A later pin replaces an earlier one.
        """
        _checked(task)
        if isinstance(schedule, BaseSchedule):
            schedule = schedule.trace
        if not isinstance(schedule, Trace):
            if not callable(schedule):
                raise InputError(f"pin takes a function of a Schedule, or a trace, not {type(schedule).__name__}")
            schedule = scheduled_by(schedule, task.new_schedule()).trace
        require_safe(schedule, self.allow_unsafe)
        text = encode(schedule, task)
        sch = decode(text, task, self.allow_unsafe)
        row = Row(task.conditions, Status.PINNED, text)
        self.store.add([row])
        return self._record(row, lambda: sch)

    def unpin(self, task: Workload) -> None:
        self.store.remove(workload=_checked(task).workload_key, target=str(task.target), status=Status.PINNED)

    def merge(self, *others: Database | str | os.PathLike) -> int:
        """Adds the records of other databases that this one lacks, and returns how many there were."""
        return self.store.add([row for other in others for row in Store(other, create=False).rows()])

    def _record(self, row: Row, schedule: Callable[[], BaseSchedule | None]) -> Record:
        return Record(str(row.status), row.seconds, row.default_seconds, row.error, schedule, self.path)


def scheduled_by(function: Callable[[Any], Any], sch: BaseSchedule) -> BaseSchedule:
    """A user's function changes the schedule that it is given, or returns one that it made from it."""
    result = function(sch)
    sch = result if isinstance(result, BaseSchedule) else sch
    if "main" in sch.mod:
        require_same_parameters(sch)
    return sch


def _checked(task: Any) -> Workload:
    if not isinstance(task, Workload):
        raise InputError(f"expected a tune.Task, not {type(task).__name__}; make one with tune.Task(func)")
    return task
