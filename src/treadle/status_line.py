"""Reporting progress on stderr, for the command and the tuner."""

from __future__ import annotations

import math
import sys
import time
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.live import Live

_SECONDS_BETWEEN_FRAMES = 0.1
_BAR_WIDTH = 30


class StatusLine(ExitStack):
    """On a terminal, one changing line that is erased on exit. Elsewhere, a plain line now and then."""

    def __init__(self, seconds_between_lines: float) -> None:
        super().__init__()
        self._seconds_between_lines = seconds_between_lines
        self._shown_at, self._phase = -math.inf, ""

    def show(self, text: str, phase: str = "", done: int = 0, total: int = 0) -> None:
        """A new phase is shown at once. One that has several parts gets a bar."""
        now, live = time.monotonic(), self._live
        interval = _SECONDS_BETWEEN_FRAMES if live else self._seconds_between_lines
        if phase == self._phase and now - self._shown_at < interval:
            return
        self._shown_at, self._phase = now, phase
        if live is None:
            print(text, file=sys.stderr, flush=True)
            return
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        row.add_row(Text(text), ProgressBar(total, done, _BAR_WIDTH) if total > 1 else None)
        live.update(row, refresh=True)

    @cached_property
    def _live(self) -> Live | None:
        if not sys.stderr.isatty():
            return None
        from rich.console import Console
        from rich.live import Live

        # Warnings pass through this console, to appear above the line.
        console = Console(stderr=True, force_jupyter=False, markup=False, emoji=False, highlight=False)
        if not console.is_interactive:
            return None
        # A thread that refreshed the line would disturb the tuner's timings.
        return self.enter_context(Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False))
