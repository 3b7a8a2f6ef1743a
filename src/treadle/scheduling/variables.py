"""The Python variables that hold a trace's handles when it is printed."""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import TypeVar

Handle = TypeVar("Handle")

_RESERVED = frozenset(("sch", "float", "_", "__debug__", *keyword.kwlist))


def variables_for(
    steps: Sequence[tuple[Sequence[Handle], Sequence[Handle]]], hints: Mapping[Handle, str]
) -> dict[Handle, str]:
    """Each step is the handles that it uses and those that it makes. A name is free again after its last use.

    Of several that one step makes, those that are never used are `_`.
    """
    last_use = {handle: position for position, (used, _) in enumerate(steps) for handle in used}
    held_until: dict[str, int] = {}
    variables = {}
    for position, (_, made) in enumerate(steps):
        is_any_used = any(handle in last_use for handle in made)
        for handle in made:
            if is_any_used and handle not in last_use:
                variables[handle] = "_"
                continue
            stem = _identifier(hints[handle])
            names = chain([stem], (f"{stem}_v{number}" for number in count(2)))
            variables[handle] = next(name for name in names if held_until.get(name, position) <= position)
            held_until[variables[handle]] = max(last_use.get(handle, 0), position + 1)
    return variables


def _identifier(hint: str) -> str:
    name = re.sub(r"\W", "_", hint, flags=re.ASCII)
    return name if name.isidentifier() and name not in _RESERVED else f"v_{name}"
