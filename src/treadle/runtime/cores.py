"""How many threads to run on."""

import math
import os
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path

from treadle.errors import InputError

MAX_THREADS = 256


def choose_threads(threads: int | None) -> int:
    """The number that a user asked for, or by default the usable cores."""
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, or None, not {threads!r}")
    return int(threads)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a control group limits its CPU time."""
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of this process's control group and of those above it, under cgroup v2 or v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        leaf = Path(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            words = " ".join(_read(root / "sys/fs/cgroup" / controllers / folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
