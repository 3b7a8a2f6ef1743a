"""What a trace knows of its steps only in order to print them for a person. Replaying needs none of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class Size(int):
    """A number that a printed trace states once, under its `name`."""

    name: str

    @staticmethod
    def named(name: str, value: int) -> Size:
        size = Size(value)
        size.name = name
        return size


@dataclass(frozen=True, eq=False)
class Call:
    """Printed in place of the steps that it took, of which `changes` did more than look something up."""

    function: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any
    changes: int = 0


@dataclass
class Notes:
    """`names` are for the handles that the step makes, and `section` is the comment that it comes under."""

    names: tuple[str, ...] = ()
    section: str | None = None
    call: Call | None = None
