"""Keeping the memory of finished calls for later ones, until calls stop needing it."""

from collections.abc import Callable
from typing import Generic, TypeVar

Spare = TypeVar("Spare")

_NEGLIGIBLE_BYTES = 4 << 20
_SMALL_SHARE = 4
"""A call is small if the largest has needed this many times its memory."""
_LEAST_PATIENCE, _MOST_PATIENCE = 4, 256
_WINDOW = 64
"""A spare that none of this many calls has taken is surplus."""


class Spares(Generic[Spare]):
    """Arenas or sessions, which only grow. All are dropped after a run of small calls, and any that is surplus.

    That run must be twice as long each time that the memory is needed again, so a steady mix of large and small calls
    soon stops faulting it in. There is no lock: a race miscounts a call, but never lends one spare twice.
    """

    def __init__(self, make: Callable[[], Spare]) -> None:
        self._make = make
        self._idle: list[Spare] = []
        self._largest = self._dropped_bytes = self._small_calls = self._calls = self._untaken = 0
        self._patience = _LEAST_PATIENCE

    def take(self) -> tuple[Spare, list[Spare]]:
        """A spare, and the shelf to put it back on. One that is out while the rest are dropped goes with its shelf."""
        shelf = self._idle
        try:
            return shelf.pop(), shelf
        except IndexError:
            return self._make(), shelf

    def put(self, spare: Spare, shelf: list[Spare], needed_bytes: int) -> None:
        """`needed_bytes` is the largest piece of memory that the call has used."""
        shelf.append(spare)
        if needed_bytes > _NEGLIGIBLE_BYTES or self._largest:
            self._count(needed_bytes)

    def _count(self, needed_bytes: int) -> None:
        if needed_bytes * _SMALL_SHARE > self._dropped_bytes > 0:
            self._patience, self._dropped_bytes = min(2 * self._patience, _MOST_PATIENCE), 0
        self._largest = max(self._largest, needed_bytes)
        self._small_calls = self._small_calls + 1 if needed_bytes * _SMALL_SHARE <= self._largest else 0
        self._calls, self._untaken = self._calls + 1, min(self._untaken, len(self._idle) - 1)
        if self._small_calls >= self._patience:
            self._idle, self._dropped_bytes, self._largest = [], self._largest, 0
            self._small_calls = self._calls = self._untaken = 0
        elif self._calls >= _WINDOW:
            del self._idle[: max(self._untaken, 0)]
            self._calls, self._untaken = 0, len(self._idle)
