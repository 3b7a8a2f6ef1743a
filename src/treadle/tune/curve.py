"""Drawing how the tasks' time fell as the trials went by."""

import io
import os
from collections.abc import Iterable
from typing import Any

from treadle.database.records import Database
from treadle.database.store import Status, Store
from treadle.errors import InputError, require_extra
from treadle.runtime.files import as_path, require_writable, write_file
from treadle.tune.task import Task, distinct_tasks


def plot_curve(
    database: Database | str | os.PathLike, tasks: Iterable[Task] | Task, path: str | os.PathLike | None = None
) -> Any:
    """A matplotlib figure of the tasks' total time after each of their trials, in every run that the database holds.

    It is also saved to `path`, in the format that the suffix names.
    """
    figure = new_figure(path, database)
    points = _curve(Store(database, create=False), distinct_tasks(tasks))
    axes = figure.add_subplot(xlabel="trials", ylabel="time of the kernels, ms")
    axes.step(range(len(points)), [seconds * 1e3 for seconds in points], where="post", label="best so far")
    axes.axhline(points[0] * 1e3, color="gray", linestyle="--", label="default schedules")
    axes.set_title(f"{points[0] / points[-1] if points[-1] else 1:.2f} times as fast after {len(points) - 1} trials")
    axes.legend()
    if path is not None:
        figure.savefig(picture := io.BytesIO(), format=as_path(path).suffix[1:])
        write_file(as_path(path), picture.getvalue())
    return figure


def new_figure(path: str | os.PathLike | None, database: Any) -> Any:
    """Refuses a path that the figure could not be saved to, so that a search can find that out before it starts."""
    figure = require_extra("matplotlib.figure", "tune", "plotting").Figure(figsize=(7, 4), layout="constrained")
    if path is not None:
        formats = figure.canvas.get_supported_filetypes()
        if as_path(path).suffix[1:].lower() not in formats:
            raise InputError(f"cannot save a plot as {path}: the name must end in one of .{', .'.join(formats)}")
        require_writable(as_path(path), [as_path(database)] if isinstance(database, str | os.PathLike) else [])
    return figure


def _curve(store: Store, tasks: list[Task]) -> list[float]:
    """Before the first trial, and after each."""
    weights = {task.conditions: task.weight for task in tasks}
    rows = [row for conditions in weights for row in store.rows_under(conditions) if row.status != Status.PINNED]
    rows.sort(key=lambda row: row.created)
    defaults = {row.conditions: row.default_seconds or 0 for row in reversed(rows) if row.has_time}
    ratios = dict.fromkeys(defaults, 1.0)

    def total() -> float:
        return sum(weights[each] * seconds * ratios[each] for each, seconds in defaults.items())

    points = [total()]
    for row in rows:
        if row.status == Status.WINNER and row.has_time:
            ratios[row.conditions] = min(ratios[row.conditions], row.ratio)
        points.append(total())
    return points
