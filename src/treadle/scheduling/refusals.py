"""The error for a refused step: why, the statement at fault underlined, and what would work."""

import functools
from collections.abc import Callable
from typing import Any

from treadle.errors import ScheduleError
from treadle.ir.printer import print_script
from treadle.ir.stmt import PrimFunc
from treadle.scheduling.advice import tried_advice
from treadle.scheduling.handles import BlockRV, LoopRV, Step
from treadle.scheduling.tree import Refusal, blocks, find, identity


def schedule_error(schedule: Any, refusal: Refusal, refused: Step) -> ScheduleError:
    """`schedule` is a copy of the `Schedule` as it was before the step, and is used up."""
    return ScheduleError(_LazyText(functools.partial(_explain, schedule, refusal.with_traceback(None), refused)))


class _LazyText:
    """A message that is written when it is first read. Rules and the tuner pass over most refusals."""

    def __init__(self, write: Callable[[], str]) -> None:
        self._write = functools.cache(write)

    def __str__(self) -> str:
        return self._write()

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple:
        return str, (str(self),)


def _explain(schedule: Any, refusal: Refusal, refused: Step) -> str:
    args = (*refused.args, *refused.kwargs.values())
    subject = next((f" loop {arg.var.name}" for arg in args[:1] if isinstance(arg, LoopRV)), "")
    lines = [f"cannot {refused.name}{subject}: {refusal.reason}."]
    handles = (arg for arg in args if isinstance(arg, BlockRV | LoopRV))
    # The statement may be from the rejected result. If there is none like it here, an argument is underlined.
    wanted = [identity(refusal.at)] if refusal.at else []
    wanted += [h.var if isinstance(h, LoopRV) else h.identity for h in handles if refusal.at]
    funcs = [func for func in schedule.mod.functions.values() if isinstance(func, PrimFunc)]
    names = {arg for arg in args if isinstance(arg, str) and refusal.at}
    wanted += [block.identity for func in funcs if names for block in blocks(func.body) if block.name in names]
    if path := next(filter(None, (find(func, each) for each in wanted for func in funcs)), None):
        lines.append(print_script(path[0], underline=path[-1]).rstrip())
    advice = [refusal.advice, *(tried_advice(schedule, refused) if refusal.at else ())]
    return "\n".join([*lines, " ".join(filter(None, advice)) or "Leave it as it is."])
