"""Telling the user how a search is getting on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.status_line import StatusLine

_SECONDS_BETWEEN_LINES = 5.0


@dataclass(frozen=True)
class Progress:
    """The state of a search after a trial. The two times are sums over the tasks measured so far, by their weights."""

    elapsed: float
    trials: int
    failures: int
    default_seconds: float
    best_seconds: float
    is_final: bool = False

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.best_seconds if self.best_seconds else 1.0

    def __str__(self) -> str:
        trials = f"{self.trials} trials" + f", {self.failures} failed" * bool(self.failures)
        times = f"{self.default_seconds * 1e3:.4g} ms -> {self.best_seconds * 1e3:.4g} ms"
        return f"[{self.elapsed:5.1f} s] {trials}: {times}, {self.speedup:.2f} times as fast as the default"


@contextmanager
def printed_progress() -> Iterator[Callable[[Progress], None]]:
    """Gives a callback that reports on stderr, where the final state stays."""

    def report(progress: Progress) -> None:
        if progress.is_final:
            status.close()
            print(progress, file=sys.stderr, flush=True)
        else:
            status.show(str(progress))

    with StatusLine(_SECONDS_BETWEEN_LINES) as status:
        yield report
