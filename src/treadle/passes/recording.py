"""Watching the passes run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the driver asks `is_recording` even when a cache hit spares it loading the IR
    from treadle.ir.module import Module


@dataclass(frozen=True)
class PassRecord:
    """One run of a pass, with the module that it was given and the one that it returned."""

    name: str
    seconds: float
    before: Module = field(repr=False)
    after: Module = field(repr=False)


_recordings: ContextVar[tuple[list[PassRecord], ...]] = ContextVar("recordings", default=())


@contextmanager
def record_passes() -> Iterator[list[PassRecord]]:
    """Gives a list, to which each pass that this thread runs within the `with` block is added."""
    records: list[PassRecord] = []
    token = _recordings.set((*_recordings.get(), records))
    try:
        yield records
    finally:
        _recordings.reset(token)


def is_recording() -> bool:
    """Whether anyone is watching, and so would miss the passes if a cached result were used."""
    return bool(_recordings.get())


def run_pass(name: str, transform: Callable[[Module], Module], before: Module) -> Module:
    start = time.perf_counter()
    after = transform(before)
    record = PassRecord(name, time.perf_counter() - start, before, after)
    for records in _recordings.get():
        records.append(record)
    return after
