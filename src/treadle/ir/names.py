"""Handing out names that are not yet taken."""

from collections.abc import Iterable


class NameSupply:
    """Gives a name as asked the first time, and then with `_1`, `_2` and so on."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._suffixes:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._suffixes[name] = 0
        return name
