"""Compiling a kernel once for several models of one process, as for the graphs that `torch.compile` cuts from one."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from treadle.driver.progress import Progress
from treadle.driver.scheduling import Scheduler
from treadle.driver.unit import Job, Packing, Unit
from treadle.driver.unit_pool import compile_units
from treadle.ir.equality import fingerprint
from treadle.ir.names import NameSupply

_MOST_UNITS = 4096
"""Each takes some tens of kilobytes."""


class SharedUnits:
    """A unit's code has its name, so no two of these have one name."""

    def __init__(self) -> None:
        self._units: dict[Hashable, tuple[Unit, Packing]] = {}
        self._names, self._lock = NameSupply(["main"]), threading.Lock()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For models that are compiled whole, and so have no units but these."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)

    def _compile(self, jobs: Sequence[Job], scheduler: Scheduler, progress: Progress) -> list[tuple[Unit, Packing]]:
        settings = str(scheduler.target), scheduler.fingerprint(), scheduler.threads
        keys = [(settings, fingerprint(job.func), job.constants, job.arg_count) for job in jobs]
        with self._lock:
            if len(self._units) > _MOST_UNITS:
                self._units.clear()
            new = {
                key: replace(job, name=self._names.fresh(job.name))
                for key, job in zip(keys, jobs)
                if key not in self._units
            }
            self._units.update(zip(new, compile_units(list(new.values()), scheduler, progress)))
            return [self._units[key] for key in keys]


_IN_USE: ContextVar[SharedUnits | None] = ContextVar("shared units", default=None)


def compile_or_share(jobs: Sequence[Job], scheduler: Scheduler, progress: Progress) -> list[tuple[Unit, Packing]]:
    """`compile_units`, of those jobs alone that the `SharedUnits` in use lack."""
    if (shared := _IN_USE.get()) is None or scheduler.fingerprint() is None:
        return compile_units(jobs, scheduler, progress)
    return shared._compile(jobs, scheduler, progress)
