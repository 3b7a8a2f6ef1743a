"""What a schedule keeps between steps: the module, the handles into it, and the trace."""

from __future__ import annotations

import copy
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from treadle.analysis.verifier import describe, first_race, verify
from treadle.errors import ScheduleError
from treadle.ir.expr import Const
from treadle.ir.module import Module
from treadle.ir.printer import print_script
from treadle.ir.stmt import SCHEDULED, Block, For, PrimFunc
from treadle.ir.visit import blocks_in, walk
from treadle.schedule.trace import STEPS, BlockRV, LoopRV, Step, Trace
from treadle.schedule.tree import Refusal, find, find_block, find_loop

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _plain(value: Any) -> Any:
    """An argument as a trace keeps it: copied, and with NumPy's and the IR's integers as Python's."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    is_integer = isinstance(value, numbers.Integral | Const) and not isinstance(value, bool)
    return int(value) if is_integer else value


def step(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a method a step: it enters the trace if it succeeds, and changes nothing if it is refused."""
    name, signature = method.__name__, inspect.signature(method)
    STEPS.add(name)

    @functools.wraps(method)
    def run(self: ScheduleState, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _plain(args), {key: _plain(value) for key, value in kwargs.items()}
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            raise ScheduleError(f"cannot {name}: {error}") from None
        self._step, self._recorded_as = name, {}
        try:
            result = method(self, *args, **kwargs)  # type: ignore[arg-type]
        except Refusal as refusal:
            raise ScheduleError(self._explain(refusal, (*args, *kwargs.values()))) from None
        args = tuple(self._recorded_as.get(id(value), value) for value in args)
        kwargs = {key: self._recorded_as.get(id(value), value) for key, value in kwargs.items()}
        self._steps.append(Step(name, args, kwargs, _plain(result)))
        self._handles.update(result if isinstance(result, list) else [result])
        return result

    return run  # type: ignore[return-value]


class ScheduleState:
    def __init__(self, mod: Module | PrimFunc, *, debug_mask: str | int = "none") -> None:
        """Starts from a module, or from a function, which becomes "main". `debug_mask="all"` verifies every step."""
        if not isinstance(mod, Module | PrimFunc):
            raise ScheduleError(f"a Schedule starts from a Module or a PrimFunc, not a {type(mod).__name__}")
        self._mod = Module({"main": mod}) if isinstance(mod, PrimFunc) else mod
        self._debug = debug_mask not in ("none", 0)
        self._function: str | None = None
        self._verified: set[str] = set()
        self._steps: list[Step] = []
        self._handles: set[object] = set()
        self._removed_by: dict[object, str] = {}
        self._step = ""
        self._recorded_as: dict[int, Any] = {}  # what the trace keeps in place of this step's arguments, by their ids

    @property
    def mod(self) -> Module:
        return self._mod

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self._steps))

    def show(self) -> None:
        self._mod.show()

    def copy(self) -> Self:
        """An independent schedule, in which the handles made so far work too."""
        other = copy.copy(self)
        other._verified, other._steps = set(self._verified), list(self._steps)
        other._handles, other._removed_by = set(self._handles), dict(self._removed_by)
        return other

    def get(self, handle: BlockRV | LoopRV) -> Any:
        """The block or the loop that a handle stands for now."""
        try:
            return self._loop(handle) if isinstance(handle, LoopRV) else self._block(handle)[1]
        except Refusal as refusal:
            raise ScheduleError(refusal.reason) from None

    def _name(self, given: str | None = None) -> str:
        """The function to work on, verified the first time."""
        kernels = [name for name, func in self._mod.functions.items() if isinstance(func, PrimFunc)]
        name = given or self._function or ("main" if "main" in kernels else kernels[0] if len(kernels) == 1 else None)
        if name is None or name not in kernels:
            reason = "no function is chosen" if name is None else f"there is no PrimFunc named {name!r}"
            raise Refusal(
                reason, advice=f"Call work_on with one of: {', '.join(kernels) or 'none; run the pipeline first'}."
            )
        if name not in self._verified:
            verify(self._mod[name])
            self._verified.add(name)
        return name

    def _named_block(self, name: str, function: str) -> Block:
        blocks = blocks_in(self._mod[function].body)
        found = [block for block in blocks if block.name == name]
        if len(found) != 1:
            listed = ", ".join(block.name for block in blocks)
            raise Refusal(
                f'{function} has {len(found) or "no"} blocks named "{name}"', advice=f"Its blocks are: {listed}."
            )
        return found[0]

    def _require_handle(self, handle: Any, kind: type, what: str) -> None:
        if not isinstance(handle, kind):
            raise Refusal(f"expected {what}, not {type(handle).__name__}")
        if handle not in self._handles:
            raise Refusal("the handle belongs to another schedule")

    def _block(self, handle: BlockRV | str) -> tuple[str, Block]:
        if isinstance(handle, str):
            return self._name(), self._named_block(handle, self._name())
        self._require_handle(handle, BlockRV, "a block or its name")
        if handle.identity is None:
            raise Refusal("the root block is the whole function; choose a block inside it")
        block = find_block(self._mod[handle.function], handle.identity)
        if block is None:
            raise Refusal(f"the block no longer exists: {self._removed_by[handle.identity]} removed it")
        return handle.function, block

    def _loop(self, handle: LoopRV, function: str | None = None) -> For:
        self._require_handle(handle, LoopRV, "a loop")
        if function not in (None, handle.function):
            raise Refusal(f"loop {handle.var.name} is in {handle.function}, not in {function}")
        loop = find_loop(self._mod[handle.function], handle.var)
        if loop is None:
            advice = "Use the loops that it returned, or call get_loops again."
            raise Refusal(
                f"loop {handle.var.name} no longer exists: {self._removed_by[handle.var]} replaced it", None, advice
            )
        return loop

    def _commit(self, function: str, new: PrimFunc, *, mark: bool = True, moves_work: bool = True) -> None:
        """Takes the result of a primitive. Work that moved must not have made a parallel loop into a race."""
        old = self._mod[function]
        if moves_work and (race := first_race(new)):
            advice = "Mark loops as parallel or vectorised last."
            raise Refusal(
                f"loop {race[0].var.name} runs its iterations at once, and then {describe(race[1])}", None, advice
            )
        if self._debug:
            verify(new)
        gone, come = (
            [stmt for stmt in old.body if stmt not in new.body],
            [stmt for stmt in new.body if stmt not in old.body],
        )
        for stmt in walk(gone):
            if isinstance(stmt, For | Block):  # only consulted for those that are not found again
                self._removed_by[stmt.var if isinstance(stmt, For) else stmt.identity] = self._step
        if mark:
            marked = {*new.attrs.get(SCHEDULED, ()), *(block.name for block in blocks_in(come))}
            new = new.with_attr(SCHEDULED, tuple(block.name for block in blocks_in(new.body) if block.name in marked))
        self._mod = Module({**self._mod.functions, function: new}, self._mod.attrs)

    def _explain(self, refusal: Refusal, args: tuple[Any, ...]) -> str:
        subject = next((f" loop {arg.var.name}" for arg in args[:1] if isinstance(arg, LoopRV)), "")
        lines = [f"cannot {self._step}{subject}: {refusal.reason}."]
        at = refusal.at
        for func in self._mod.functions.values() if at is not None else ():
            # The statement may be from the rejected result, so it is looked for by its identity.
            path = find(func.body, lambda stmt: _same_thing(stmt, at)) if isinstance(func, PrimFunc) else None
            if path:
                lines.append(print_script(path[0], underline=path[-1]).rstrip())
                break
        return "\n".join([*lines, refusal.advice]).rstrip()


def _same_thing(a: object, b: object) -> bool:
    if isinstance(a, Block) and isinstance(b, Block):
        return a.identity is b.identity
    return a.var is b.var if isinstance(a, For) and isinstance(b, For) else a is b
