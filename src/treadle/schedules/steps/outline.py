"""Shaping how a trace prints: calls of public steps, sizes and loops by name, and sections under comments."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from treadle.errors import ScheduleError
from treadle.ir.stmt import Block
from treadle.scheduling.arguments import plain
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.notes import Call, Size
from treadle.scheduling.schedule import BaseSchedule
from treadle.scheduling.tree import find

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def public_step(
    function: Callable[Concatenate[BaseSchedule, Arguments], Result],
) -> Callable[Concatenate[BaseSchedule, Arguments], Result]:
    """A trace prints it as one call. If one of its primitives is refused, all are undone."""
    signature = inspect.signature(function)
    _, *parameters = signature.parameters.values()

    @functools.wraps(function)
    def run(sch: BaseSchedule, /, *args: Any, **kwargs: Any) -> Result:
        if not isinstance(sch, BaseSchedule):
            raise ScheduleError(f"{function.__name__} takes a td.Schedule first, not a {type(sch).__name__}")
        given, start = signature.bind(sch, *args, **kwargs).arguments, len(sch.trace)
        with sch.atomically():
            result = function(sch, *plain(args), **plain(kwargs))
        shown = {p.name: v if isinstance(v := given.get(p.name, p.default), Size) else plain(v) for p in parameters}
        required = tuple(shown[p.name] for p in parameters if p.default is p.empty)
        options = {p.name: shown[p.name] for p in parameters if p.default not in (p.empty, shown[p.name])}
        taken = sch.trace.steps[start:] if all(map(_is_printable, shown.values())) else ()
        call = Call(f"steps.{function.__name__}", required, options, result, sum(not s.is_lookup for s in taken))
        for step in taken:
            step.notes.call = call
        return result

    return run


def _is_printable(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_printable, [*value.items()] if isinstance(value, dict) else value))
    return isinstance(value, BlockRV | LoopRV | int | str | None)


@contextmanager
def section(sch: BaseSchedule, comment: str) -> Iterator[None]:
    """The steps of the `with` statement print under this comment, unless they are in a section of their own."""
    start = len(sch.trace)
    yield
    for step in sch.trace.steps[start:]:
        step.notes.section = step.notes.section or comment


def name_result(sch: BaseSchedule, *names: str) -> None:
    """Names the handles that the last step made."""
    sch.trace.steps[-1].notes.names = names


def split(sch: BaseSchedule, loop: LoopRV, factor: int, outer: str, inner: str) -> list[LoopRV]:
    """`sch.split` into loops of these names, which keeps the name of a `factor` that is a `Size`."""
    loops = sch.split(loop, [None, factor])
    name_result(sch, outer, inner)
    sch.trace.steps[-1].notes.call = Call("sch.split", (loop, [None, factor]), {}, list(loops), changes=1)
    return loops


def statement_of(sch: BaseSchedule, block: BlockLike) -> Block:
    """Quicker than `sch.get`, which works out the block's regions."""
    path = find(sch.mod[block.function], block.identity) if isinstance(block, BlockRV) and block.identity else None
    found = path[-1] if path else sch.get(block)
    if not isinstance(found, Block):
        raise ScheduleError(f"expected a block or its name, not {type(block).__name__}")
    return found
