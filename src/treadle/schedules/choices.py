"""The decisions of a schedule that only its speed depends on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import ScheduleError


@dataclass(frozen=True)
class Choice:
    """`value` is the one of `options` that was taken. The first option is the rule's own."""

    value: Any
    options: tuple[Any, ...]


def plain_value(value: Any) -> Any:
    """As JSON would give it back, but with tuples for lists, so that it compares equal after saving."""
    if isinstance(value, tuple | list):
        return tuple(map(plain_value, value))
    return str(value) if isinstance(value, str) else value


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def require_chosen(choices: Mapping[str, Choice], wanted: Mapping[str, Any]) -> None:
    """Which choices there are, and their options, can depend on earlier ones, so this is known only afterwards."""
    for name, value in wanted.items():
        if name not in choices:
            raise ScheduleError(f"there is no choice named {name!r}; the choices are {', '.join(choices) or 'none'}")
        if choices[name].value != plain_value(value):
            options = ", ".join(map(repr, choices[name].options))
            raise ScheduleError(f"{value!r} is not an option of {name!r}; the options are {options}")
