"""Writing for a person: safe text, tables, progress and mistakes."""

from __future__ import annotations

import io
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from treadle.errors import TreadleError
from treadle.explore.text import visible
from treadle.status_line import StatusLine

if TYPE_CHECKING:
    from rich.console import RenderableType

QUIET_SECONDS = 1.0
"""Work that is over this soon shows no progress."""
SECONDS_BETWEEN_LINES = 2.0


class UsageError(TreadleError):
    """The command line is malformed."""


def printable(text: str) -> str:
    """`text` with escapes for control characters, so that a name from a model cannot drive the terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    return visible(text).encode(encoding, "backslashreplace").decode(encoding)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Cells fold to fit a terminal. Elsewhere a row is one line, however long."""
    if not rows:
        return
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(*(Column(overflow="fold") for _ in rows[0]), padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for line in _rendered(table).removesuffix("\n").split("\n"):
        print(line.rstrip())


def print_code(text: str, language: str) -> None:
    """Highlighted on a terminal, unless the user has asked for no colour. `language` is a name that Pygments knows."""
    text = "".join(printable(line.expandtabs()) + "\n" for line in text.rstrip("\n").split("\n"))
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        from rich.syntax import Syntax

        text = _rendered(Syntax(text, language, theme="ansi_light").highlight(text), soft_wrap=True, end="")
    print(text, end="")


def _rendered(renderable: RenderableType, **options: Any) -> str:
    """The text for stdout. If rich wrote it there, a closed pipe would end the command in rich's own way."""
    from rich.console import Console

    file, is_terminal = io.StringIO(), sys.stdout.isatty()
    console = Console(file=file, force_terminal=is_terminal, force_jupyter=False)
    if not is_terminal:
        console.width = sys.maxsize
    console.print(renderable, **options)
    return file.getvalue()


def for_json(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


@contextmanager
def progress_report() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a callback that reports on stderr."""
    start = time.monotonic()

    def report(phase: str, done: int, total: int) -> None:
        elapsed = time.monotonic() - start
        if elapsed >= QUIET_SECONDS and done < total:
            text = f"{phase} {done}/{total}" if total > 1 else phase
            status.show(f"[{elapsed:4.1f} s] {text}", phase, done, total)

    with StatusLine(SECONDS_BETWEEN_LINES) as status:
        yield report
