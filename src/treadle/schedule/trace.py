"""The record of a schedule's steps, which prints as Python, goes to and from JSON, and replays."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import ScheduleError
from treadle.ir.expr import Var
from treadle.schedule.index_map import IndexMap

FORMAT_VERSION = 1

STEPS: set[str] = set()
"""The methods of `Schedule` that a trace may call."""


@dataclass(frozen=True, eq=False)
class BlockRV:
    """A handle to a block, which follows it through later steps. The root block has no identity."""

    function: str
    identity: object


@dataclass(frozen=True, eq=False)
class LoopRV:
    """A handle to a loop, good until a step replaces that loop."""

    function: str
    var: Var


Handle = BlockRV | LoopRV


@dataclass(frozen=True)
class Step:
    """One call. Its arguments and its result are handles, index maps, plain data and lists of those."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any = None


def _handles(value: Any) -> list[Handle]:
    if isinstance(value, list | tuple):
        return [handle for item in value for handle in _handles(item)]
    return [value] if isinstance(value, Handle) else []


def _map(value: Any, leaf: Any) -> Any:
    return type(value)(_map(item, leaf) for item in value) if isinstance(value, list | tuple) else leaf(value)


class Trace:
    def __init__(self, steps: tuple[Step, ...] = ()) -> None:
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def _names(self) -> dict[Handle, str]:
        made = [handle for step in self.steps for handle in _handles(step.result)]
        return {handle: f"{'b' if isinstance(handle, BlockRV) else 'l'}{number}" for number, handle in enumerate(made)}

    def __str__(self) -> str:
        """Python that defines `apply_trace(sch)`."""
        names = self._names()

        def text(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, tuple):
                return f"({', '.join(map(text, value))}{',' * (len(value) == 1)})"
            if isinstance(value, str) and value.isascii():
                return json.dumps(value)
            return names[value] if isinstance(value, Handle) else repr(value)

        lines = []
        for step in self.steps:
            arguments = [*map(text, step.args), *(f"{key}={text(value)}" for key, value in step.kwargs.items())]
            several = isinstance(step.result, list) and len(step.result) > 1
            target = text(step.result)[1:-1] if several else text(step.result)
            lines.append(f"{target} = " * bool(_handles(step.result)) + f"sch.{step.name}({', '.join(arguments)})")
        return "\n    ".join(["def apply_trace(sch):", *(lines or ["pass"])]) + "\n"

    __repr__ = __str__

    def show(self) -> None:
        print(self)

    def apply_to_schedule(self, sch: Any) -> None:
        """Takes the same steps on another schedule. If one is refused, those before it remain."""
        handles: dict[Handle, Handle] = {}

        def current(value: Any) -> Any:
            return handles[value] if isinstance(value, Handle) else value

        for step in self.steps:
            kwargs = {key: _map(value, current) for key, value in step.kwargs.items()}
            made = _handles(getattr(sch, step.name)(*_map(step.args, current), **kwargs))
            if len(made) != len(expected := _handles(step.result)):
                raise ScheduleError(
                    f"the trace does not fit: {step.name} gave {len(made)} handles, not {len(expected)}"
                )
            handles.update(zip(expected, made))

    def as_json(self) -> dict[str, Any]:
        """Plain data, for `json.dump`."""
        names = self._names()

        def encode(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(encode, value))
            if isinstance(value, Handle):
                return {"handle": names[value]}
            return value.as_json() if isinstance(value, IndexMap) else value

        steps = [
            [step.name, encode(step.args), {k: encode(v) for k, v in step.kwargs.items()}, encode(step.result)]
            for step in self.steps
        ]
        return {"version": FORMAT_VERSION, "steps": steps}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Trace:
        handles: dict[str, Handle] = {}

        def decode(value: Any, define: bool = False, depth: int = 0) -> Any:
            if isinstance(value, list) and depth < 4:
                return [decode(item, define, depth + 1) for item in value]
            if isinstance(value, dict) and "handle" in value:
                name = value["handle"]
                if define:
                    handles[name] = BlockRV("", None) if name.startswith("b") else LoopRV("", Var(name))
                return handles[name]
            if isinstance(value, dict):
                return IndexMap.from_json(**value)
            if value is not None and not isinstance(value, int | float | str):
                raise ValueError("an argument is nested too deeply")
            return value

        try:
            if data["version"] != FORMAT_VERSION:
                raise ScheduleError(
                    f"the trace has format {data['version']!r}, and this Treadle reads {FORMAT_VERSION}"
                )
            steps = []
            for name, args, kwargs, result in data["steps"]:
                if name not in STEPS or not all(key.isidentifier() for key in kwargs):
                    raise ValueError(f"{name!r} with {list(kwargs)} is not a step of a schedule")
                arguments, keywords = tuple(decode(list(args))), {key: decode(value) for key, value in kwargs.items()}
                steps.append(Step(name, arguments, keywords, decode(result, define=True)))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ScheduleError(f"not a valid trace: {type(error).__name__}: {error}") from None
        return Trace(tuple(steps))
