"""The record of a schedule's steps, which prints as Python, goes to and from JSON, and replays."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import ScheduleError
from treadle.ir.expr import Var
from treadle.schedule.index_map import IndexMap

FORMAT_VERSION = 1
_DEEPEST = 4
"""How deep lists may nest in a stored step."""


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


@dataclass(frozen=True, eq=False)
class ExprRV:
    """A handle to a sampled number, which steps take in place of one."""

    value: int | None


Handle = BlockRV | LoopRV | ExprRV
BlockLike = BlockRV | str

AT_ROOT, INLINED = Var("root"), Var("inline")
"""What a sampled location has in place of a loop's variable, if its block is to stay where it is or be inlined."""

_LETTERS = {BlockRV: "b", LoopRV: "l", ExprRV: "v"}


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


def _is_not_finite(value: Any) -> bool:
    """Neither Python nor JSON has a literal for such a float."""
    return isinstance(value, float) and not math.isfinite(value)


def map_handles(value: Any, rewrite: Callable[[Handle], Any], depth: int = _DEEPEST) -> Any:
    if isinstance(value, list | tuple) and depth:
        return (list if isinstance(value, list) else tuple)(map_handles(item, rewrite, depth - 1) for item in value)
    if isinstance(value, dict) and depth:
        return {key: map_handles(item, rewrite, depth - 1) for key, item in value.items()}
    return rewrite(value) if isinstance(value, Handle) else value


class Trace:
    def __init__(self, steps: tuple[Step, ...] = ()) -> None:
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def _names(self) -> dict[Handle, str]:
        made = [handle for step in self.steps for handle in _handles(step.result)]
        return {handle: f"{_LETTERS[type(handle)]}{number}" for number, handle in enumerate(made)}

    def __str__(self) -> str:
        """Python that defines `apply_trace(sch)`."""
        names = self._names()

        def text(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, tuple):
                return f"({', '.join(map(text, value))}{',' * (len(value) == 1)})"
            if isinstance(value, dict):
                return "{" + ", ".join(f"{text(key)}: {text(item)}" for key, item in value.items()) + "}"
            if isinstance(value, str) and value.isascii():
                return json.dumps(value)
            if _is_not_finite(value):
                return f'float("{value}")'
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

    def apply_to_schedule(self, sch: Any, remove_postproc: bool = False) -> None:
        """Takes the same steps on another schedule. If one is refused, those before it remain.

        TVM requires `remove_postproc`. No step here is post-processing, so it changes nothing.
        """
        handles: dict[Handle, Handle] = {}
        for step in self.steps:
            args, kwargs = (map_handles(part, handles.__getitem__) for part in (step.args, step.kwargs))
            made = _handles(getattr(sch, step.name)(*args, **kwargs))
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
            if isinstance(value, dict):
                return {"dict": {key: encode(item) for key, item in value.items()}}
            if isinstance(value, Handle):
                return {"handle": names[value]}
            if _is_not_finite(value):
                return {"float": str(value)}
            return value.as_json() if isinstance(value, IndexMap) else value

        steps = [
            [step.name, encode(step.args), {k: encode(v) for k, v in step.kwargs.items()}, encode(step.result)]
            for step in self.steps
        ]
        return {"version": FORMAT_VERSION, "steps": steps}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Trace:
        """Reads what `as_json` gave. Nothing in the data is run: it can only name steps and their arguments."""
        try:
            if data["version"] != FORMAT_VERSION:
                raise ScheduleError(f"the trace has format {data['version']!r}; this Treadle reads {FORMAT_VERSION}")
            handles: dict[str, Handle] = {}
            return Trace(tuple(_read_step(handles, *step) for step in _require_list(data["steps"])))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ScheduleError(f"not a valid trace: {type(error).__name__}: {error}") from None


def _require_list(data: Any) -> list[Any]:
    if not isinstance(data, list):
        raise TypeError(f"expected a list, not {type(data).__name__}")
    return data


def _read_step(handles: dict[str, Handle], name: str, args: Any, kwargs: Any, result: Any) -> Step:
    from treadle.schedule.schedule import Schedule  # which needs this module

    if not getattr(getattr(Schedule, name, None), "is_step", False) or not all(map(str.isidentifier, kwargs)):
        raise ValueError(f"{name!r} with {list(kwargs)} is not a step of a schedule")

    def read(value: Any, depth: int) -> Any:
        if isinstance(value, list) and depth < _DEEPEST:
            return [read(item, depth + 1) for item in value]
        if isinstance(value, dict) and "float" in value:
            return float(value["float"])
        if isinstance(value, dict) and "dict" in value and depth < _DEEPEST:
            return {key: read(item, depth + 1) for key, item in value["dict"].items()}
        if isinstance(value, dict):
            return handles[value["handle"]] if "handle" in value else IndexMap.from_json(**value)
        if value is not None and not isinstance(value, int | float | str):
            raise ValueError("an argument is not a number or a string, or is nested too deeply")
        return value

    arguments, keywords = tuple(read(_require_list(args), 0)), {key: read(value, 1) for key, value in kwargs.items()}
    for made in result if isinstance(result, list) else [] if result is None else [result]:
        label = made["handle"]
        kinds: dict[str, Handle] = {"b": BlockRV("", None), "l": LoopRV("", Var(label)), "v": ExprRV(None)}
        handles[label] = kinds[label[0]]
    return Step(name, arguments, keywords, read(result, 0))
