"""Collecting garbage seldom while compiling, which makes many small objects and few cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Of several at once, only the first changes the setting and restores it."""
    usual, *older = gc.get_threshold()
    if not 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
        yield
    finally:
        gc.set_threshold(usual, *older)
