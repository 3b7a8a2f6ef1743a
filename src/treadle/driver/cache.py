"""The compile cache: a folder of artifacts, each named by a hash of everything that went into it.

It only ever saves time. An entry that is missing, damaged or stale is a miss, and failing to write one is no error.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from treadle.errors import ModelError
from treadle.runtime.artifact import Artifact, read_artifact

_MOST_BYTES = 8 << 30
_SMALL_FILE_BYTES = 4 << 20
_SETTLED_NANOSECONDS = 2 * 10**9
"""A file changed more recently could change again within one tick of its file system's clock."""
_ABANDONED_SECONDS = 3600


def cache_folder() -> Path:
    if chosen := os.environ.get("TREADLE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treadle")


def entry_path(*ingredients: Any) -> Path:
    """Where the artifact belongs that this compiler makes from these ingredients, which are JSON data."""
    return cache_folder() / f"{_hash(_compiler_digest(), *ingredients)}.treadle"


def load(path: Path) -> Artifact | None:
    try:
        artifact = read_artifact(path)
    except (OSError, ModelError):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by the time of last use
    return artifact


def store(path: Path | None, write: Callable[[IO[bytes]], Artifact]) -> Artifact:
    """Has `write` fill an entry. With no path, or if the disk refuses, it fills a file in memory."""
    if path is not None:
        with suppress(OSError):
            with _replacing(path) as file:
                artifact = write(file)
            with suppress(OSError):
                _evict(path)
            return artifact
    with open(os.memfd_create("treadle"), "w+b") as file:
        return write(file)


def file_state(path: Path) -> list[int] | None:
    """What changes whenever a file does. None unless it is a regular file."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] if path.is_file() else None


def file_digest(path: Path) -> str | None:
    """A hash of a file's contents, remembered for a large file while it is untouched. None if it cannot be read."""
    state = file_state(path)
    if state is None:
        return None
    note = cache_folder() / f"{_hash(str(path.absolute()))}.digest"
    with suppress(OSError, ValueError):
        digest, _, seal = note.read_text().partition(" ")
        if seal == _hash(digest, state):
            return digest
    *_, size, _, changed = state
    settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
    try:
        with path.open("rb") as source:
            digest = hashlib.file_digest(source, "sha256").hexdigest()
    except OSError:
        return None
    if settled and size > _SMALL_FILE_BYTES:
        with suppress(OSError), _replacing(note) as file:
            file.write(f"{digest} {_hash(digest, state)}".encode())
    return digest


def _hash(*data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:40]


@cache
def _compiler_digest() -> str:
    """Of Treadle's source, and of the versions of what it compiles and folds constants with."""
    import llvmlite
    import numpy

    root = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{llvmlite.__version__} {numpy.__version__}".encode())
    for path in sorted(root.rglob("*.py")):
        digest.update(f"\0{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` at once when it is whole, so that no reader sees a part of it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "w+b") as file:
            yield file
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _evict(newest: Path) -> None:
    """Removes what killed writers left, and the entries used longest ago once the folder is over its limit."""

    def with_stats(paths: Iterable[Path]) -> list[tuple[os.stat_result, Path]]:
        return sorted(((path.stat(), path) for path in paths), key=lambda pair: -pair[0].st_mtime)

    for stat, path in with_stats(newest.parent.glob("tmp????????.partial")):
        if time.time() - stat.st_mtime > _ABANDONED_SECONDS:
            path.unlink()
    total = 0
    for stat, path in with_stats(newest.parent.glob("[0-9a-f]" * len(newest.stem) + ".treadle")):
        total += stat.st_size
        if total > _MOST_BYTES and path != newest:
            path.unlink()
