"""Checked reading of what a model's file says about it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from treadle.errors import ModelError, UnsupportedError

MOST_FEATURES = 1 << 14
"""Of a head. There is a frequency for each pair, so an absurd count must be refused before they are made."""


@dataclass(frozen=True)
class Metadata:
    """A null counts as absent, and a key with no default must be there."""

    values: Mapping[str, Any]
    path: Path
    prefix: str = ""
    """What the file has before each key."""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self._value(key, default)
        if type(value) is not int or not least <= value <= most:
            self.reject(key, f"a whole number from {least} to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            self.reject(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self._value(key, default)) is not bool:
            self.reject(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if type(value := self._value(key, default)) is not str:
            self.reject(key, "a string")
        return value

    def list_of(self, kind: type, key: str, default: list | None = None) -> list:
        if type(value := self._value(key, default)) is not list or set(map(type, value)) - {kind}:
            self.reject(key, f"a list of {kind.__name__}")
        return value

    def table(self, key: str) -> "Metadata":
        if type(value := self._value(key, {})) is not dict:
            self.reject(key, "an object")
        return Metadata(value, self.path, f"{self.prefix}{key}.")

    def require_neutral(self, neutral: Mapping[str, tuple]) -> None:
        """Each of these keys would change the answer, unless it is absent or has one of its values."""
        for key, allowed in neutral.items():
            if key in self and self.values[key] not in allowed:
                self.refuse(key, f"only {' or '.join(map(repr, allowed))} is" if allowed else "")

    def reject(self, key: str, expected: str) -> NoReturn:
        raise ModelError(f"{self._quote(key)}, which should be {expected}")

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise UnsupportedError(f"{self._quote(key)}, which is not supported; {advice}".removesuffix("; "))

    def _quote(self, key: str) -> str:
        return f"{self.path} has {self.prefix}{key:.80} = {self.values.get(key)!r:.80}"

    def _value(self, key: str, default: Any) -> Any:
        if key not in self and default is None:
            raise ModelError(f"{self.path} does not give {self.prefix}{key}")
        return self.values[key] if key in self else default


def head_counts(metadata: Metadata, heads_key: str, groups_key: str) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    heads = metadata.count(heads_key)
    groups = metadata.count(groups_key, heads)
    if heads % groups:
        metadata.reject(groups_key, f"a divisor of the {heads} heads")
    return heads, groups


def rotary_frequencies(metadata: Metadata, base: float, rotated: int) -> np.ndarray:
    """Before any scaling."""
    if rotated % 2:
        raise ModelError(f"{metadata.path} rotates {rotated} features of each head, which do not make pairs")
    return base ** -(np.arange(0, rotated, 2) / rotated)
