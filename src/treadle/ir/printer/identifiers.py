"""Choosing a valid Python identifier for each variable, buffer and tensor."""

import keyword
import re
from collections.abc import Iterator
from contextlib import contextmanager

_RESERVED = frozenset({*keyword.kwlist, "I", "R", "T", "Module", "cls", "float", "range"})
_NOT_A_WORD = re.compile(r"[^A-Za-z0-9_]+")


class Identifiers:
    """No two things in scope share an identifier. One that has gone out of scope is free again."""

    def __init__(self) -> None:
        self.bound: dict[object, str] = {}
        self._taken, self._ever_taken = set(_RESERVED), set(_RESERVED)
        self._suffixes: dict[str, int] = {}
        self._scopes: list[list[tuple[object, str | None]]] = [[]]

    def fresh(self, hint: str) -> str:
        """An identifier like `hint` that is valid in all of the function, even in the scopes that have ended."""
        return self._take(hint, self._ever_taken)

    def _take(self, hint: str, avoided: set[str]) -> str:
        stem = _NOT_A_WORD.sub("_", hint)
        if not stem or stem[0].isdigit() or f"{stem}_".startswith("__"):  # Python mangles `__x` inside a class
            stem = f"v{stem}"
        name = stem
        while name in avoided:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        self._ever_taken.add(name)
        return name

    def bind(self, thing: object, hint: str) -> str:
        """Names `thing` until the current scope ends."""
        self._scopes[-1].append((thing, self.bound.get(thing)))
        name = self.bound[thing] = self._take(hint, self._taken)
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append([])
        yield
        for thing, outer in reversed(self._scopes.pop()):
            self._taken.remove(self.bound.pop(thing))
            if outer is not None:
                self.bound[thing] = outer
        self._suffixes.clear()
