"""What a schedule keeps between steps: the module, the handles into it, and the trace."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any, ParamSpec, Self, TypeVar

from treadle.analysis.edge_cases import with_edge_cases
from treadle.analysis.naming import naming_faults
from treadle.analysis.regions import with_regions
from treadle.analysis.verifier import first_race, verify
from treadle.errors import ScheduleError
from treadle.ir.expr import TooDeep
from treadle.ir.module import Module
from treadle.ir.printer import print_script
from treadle.ir.stmt import SCHEDULED, Allocate, Block, For, Let, PrimFunc
from treadle.scheduling.advice import tried_advice
from treadle.scheduling.arguments import Parameters, plain
from treadle.scheduling.primitives.buffers import leading_allocations, without_false_declarations
from treadle.scheduling.trace import (
    AT_ROOT,
    INLINED,
    BlockLike,
    BlockRV,
    ExprRV,
    Handle,
    LoopRV,
    Step,
    Trace,
    handles_in,
    map_handles,
)
from treadle.scheduling.tree import Reference, Refusal, blocks, find, identity, path_to, paths_in, statements

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def step(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a method a step: it enters the trace if it succeeds, and changes nothing if it is refused."""
    name, parameters = method.__name__, Parameters(method)

    @functools.wraps(method)
    def run(self: ScheduleState, /, *args: Any, **kwargs: Any) -> Any:
        given, named = plain(args), plain(kwargs)
        self._step, self._recorded_as, self._decision = name, {}, None
        try:
            args, kwargs = map_handles(given, self._resolved), named and map_handles(named, self._resolved)
            parameters.check(args, kwargs)
            result = method(self, *args, **kwargs)  # type: ignore[arg-type]
        except Refusal as refusal:
            explain = functools.partial(self._twin()._explain, refusal.with_traceback(None), Step(name, given, named))
            raise ScheduleError(_LazyText(explain)) from None
        except TooDeep as error:
            raise ScheduleError(f"cannot {name}: {error}.\nKeep one of the stages in a buffer.") from None
        at = {parameters.names.index(key): value for key, value in self._recorded_as.items()}
        args = tuple(at.get(position, value) for position, value in enumerate(given))
        kwargs = {key: self._recorded_as.get(key, value) for key, value in named.items()}
        if self._decision is not None:  # which is always the last parameter
            args, kwargs = args[: len(parameters) - 1], {**kwargs, "decision": self._decision}
        self._steps.append(Step(name, args, kwargs, plain(result), tuple(map(self._hint, handles_in(result)))))
        self._handles.update(result if isinstance(result, list) else [result])
        return result

    run.is_step = True  # type: ignore[attr-defined]
    return run  # type: ignore[return-value]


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


class ScheduleState:
    def __init__(
        self,
        mod: Module | PrimFunc,
        *,
        seed: int | None = None,
        debug_mask: str | int = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        """Starts from a module, or from a function, which becomes "main". `debug_mask="all"` verifies every step.

        The last two are TVM's, and change nothing: every step is checked, and every refusal explained.
        """
        if not isinstance(mod, Module | PrimFunc):
            raise ScheduleError(f"a Schedule starts from a Module or a PrimFunc, not a {type(mod).__name__}")
        self._mod = Module({"main": mod}) if isinstance(mod, PrimFunc) else mod
        self._original = self._mod
        self._debug = debug_mask not in ("none", 0)
        self._function: str | None = None
        self._verified: set[str] = set()
        self._steps: list[Step] = []
        self._handles: set[object] = set()
        self._removed_by: dict[object, str] = {}
        self._step = ""
        self._recorded_as: dict[str, Any] = {}  # what the trace keeps in place of this step's arguments, by name
        self._decision: object = None
        self.seed(seed)

    @property
    def mod(self) -> Module:
        """The module as the steps so far have left it."""
        return self._mod

    @property
    def original(self) -> Module:
        """The module before the first step."""
        return self._original

    @property
    def func_working_on(self) -> str | None:
        """The name that `work_on` was given."""
        return self._function

    @property
    def trace(self) -> Trace:
        """The steps that have succeeded."""
        return Trace(tuple(self._steps))

    def show(self, *args: Any, **options: Any) -> None:
        """Prints the module."""
        self._mod.show(*args, **options)

    def seed(self, seed: int | None) -> None:
        """Makes the sampling steps repeatable. None or -1 takes a seed from the system."""
        seed = plain(seed)
        if seed is not None and not isinstance(seed, int):
            raise ScheduleError(f"cannot seed: expected an integer or None, not {type(seed).__name__}")
        self._random = Random(None if seed == -1 else seed)

    def fork_seed(self) -> int:
        """A seed for another schedule, drawn from this one's random numbers."""
        return self._random.getrandbits(31) + 1

    def copy(self) -> Self:
        """An independent schedule, in which the handles made so far work too."""
        return self._twin(self.fork_seed())

    def _twin(self, seed: int = 0) -> Self:
        other = copy.copy(self)
        other._verified, other._steps = set(self._verified), list(self._steps)
        other._handles, other._removed_by = set(self._handles), dict(self._removed_by)
        other.seed(seed)
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """If a `ScheduleError` ends the `with` statement, all the steps in it are undone."""
        changing = "_steps", "_handles", "_removed_by", "_verified"
        before = vars(self) | {name: copy.copy(vars(self)[name]) for name in changing}
        try:
            yield
        except ScheduleError:
            self.__dict__ = before
            raise

    def get_sref(self, handle: BlockLike | LoopRV | Reference) -> Reference:
        """A block or a loop as it is now, linked to those around it."""
        if isinstance(handle, Reference):
            return handle
        stmt = self.get(handle)
        if not isinstance(stmt, Block | For):
            raise ScheduleError("cannot get_sref: a sampled number is no statement.\nUse get.")
        function, found = self._statement(handle)
        reference = Reference(self._root(function), None)
        for each in path_to(self._mod[function], found) if found else ():
            if isinstance(each, Block | For):
                reference = Reference(with_regions(each) if isinstance(each, Block) else each, reference)
        return reference

    def _root(self, function: str) -> Block:
        func = self._mod[function]
        return with_regions(Block("root", (), func.body, annotations=func.annotations))

    def get(self, handle: Handle | Reference | str) -> Any:
        """The block, the loop or the sampled number that a handle stands for now. A block declares its regions."""
        if isinstance(handle, Reference):
            return handle.stmt
        if not isinstance(handle, Handle | str):
            raise ScheduleError(f"cannot get: expected a block or a loop, not {type(handle).__name__}")
        try:
            if isinstance(handle, ExprRV):
                return self._resolved(handle)
            function, stmt = self._statement(handle)
            return with_regions(stmt) if isinstance(stmt, Block) else stmt or self._root(function)
        except Refusal as refusal:
            raise ScheduleError(f"cannot get: {refusal.reason}.\n{refusal.advice}") from None

    def _hint(self, handle: Handle) -> str:
        """What a printed trace calls it."""
        if isinstance(handle, BlockRV):
            path = None if handle.identity is None else find(self._mod[handle.function], handle.identity)
            return path[-1].name if path and isinstance(path[-1], Block) else "root"
        return re.sub(r".*_fused", "fused", handle.var.name) if isinstance(handle, LoopRV) else "sampled"

    def _accepts(self, primitive: Callable[..., Any], *args: Any) -> bool:
        try:
            primitive(self.copy(), *args)
        except ScheduleError:
            return False
        return True

    def _name(self, given: str | None = None) -> str:
        """The function to work on. The first time, it is verified and has its edge cases spelled out."""
        kernels = [name for name, func in self._mod.functions.items() if isinstance(func, PrimFunc)]
        sole = "main" if "main" in kernels else kernels[0] if len(kernels) == 1 else None
        name = (self._function or sole) if given is None else given
        if name is None or name not in kernels:
            reason = "no function is chosen" if name is None else f"there is no PrimFunc named {name!r}"
            listed = ", ".join(kernels) or "none; run the pipeline first"
            raise Refusal(reason, advice=f"Call work_on with one of: {listed}.")
        if name not in self._verified:
            verify(self._mod[name])
            self._verified.add(name)
            if (explicit := with_edge_cases(self._mod[name])) is not self._mod[name]:
                self._mod = self._mod.with_func(name, explicit)
        return name

    def _blocks(self, function: str) -> list[Block]:
        return blocks(self._mod[function].body)

    def _named_block(self, name: str, function: str) -> Block:
        every = self._blocks(function)
        found = [block for block in every if block.name == name]
        if len(found) != 1:
            advice = f"Its blocks are: {', '.join(block.name for block in every)}."
            raise Refusal(f'{function} has {len(found) or "no"} blocks named "{name}"', advice=advice)
        return found[0]

    def _require_own(self, handle: Handle) -> None:
        if handle not in self._handles:
            raise Refusal("the handle belongs to another schedule", advice="Use get_block and get_loops on this one.")

    def _resolved(self, handle: Handle) -> Any:
        if not isinstance(handle, ExprRV):
            return handle
        self._require_own(handle)
        return handle.value

    def _block(self, handle: BlockRV | str) -> tuple[str, Block]:
        if isinstance(handle, str):
            return self._name(), self._named_block(handle, self._name())
        self._require_own(handle)
        if handle.identity is None:
            raise Refusal("the root block is the whole function", advice="Choose a block inside it.")
        path = find(self._mod[handle.function], handle.identity)
        if path is None or not isinstance(block := path[-1], Block):
            reason = f"the block no longer exists: {self._removed_by[handle.identity]} removed it"
            raise Refusal(reason, advice="Schedule the block that took over its work.")
        return handle.function, block

    def _loop(self, handle: LoopRV, function: str | None = None) -> For:
        self._require_own(handle)
        if handle.var is AT_ROOT or handle.var is INLINED:
            raise Refusal("the sampled location is not a loop", advice="Give it to compute_at.")
        if function not in (None, handle.function):
            reason = f"loop {handle.var.name} is in {handle.function}, not in {function}"
            raise Refusal(reason, advice="Give blocks and loops of one function.")
        path = find(self._mod[handle.function], handle.var)
        if path is None or not isinstance(loop := path[-1], For):
            reason = f"loop {handle.var.name} no longer exists: {self._removed_by[handle.var]} replaced it"
            raise Refusal(reason, advice="Use the loops that it returned, or call get_loops again.")
        return loop

    def _block_or_loop(self, handle: BlockLike | LoopRV) -> tuple[str, Block | For]:
        return (handle.function, self._loop(handle)) if isinstance(handle, LoopRV) else self._block(handle)

    def _statement(self, handle: BlockLike | LoopRV) -> tuple[str, Block | For | None]:
        """Also takes the root block, for which it gives None."""
        if isinstance(handle, BlockRV) and handle.identity is None and handle in self._handles:
            return handle.function, None
        if handle == "root" and all(block.name != handle for block in self._blocks(self._name())):
            return self._name(), None
        return self._block_or_loop(handle)

    def _commit(self, function: str, new: PrimFunc, *, mark: bool = True, moves_work: bool = True) -> None:
        """Takes the result of a primitive, after the checks that all of them share."""
        old, new = self._mod[function], without_false_declarations(new)
        _require_visible_names(new)
        if moves_work:
            _require_no_race(new)
        if self._debug:
            verify(new)
        for nest in set(old.body) - set(new.body):  # only consulted for those that are not found again
            self._removed_by.update(dict.fromkeys(paths_in(nest).keys() - statements((nest,)), self._step))
        if mark:
            new = _marked(old, new)
        self._mod = Module({**self._mod.functions, function: new}, self._mod.attrs)

    def _explain(self, refusal: Refusal, refused: Step) -> str:
        args = (*refused.args, *refused.kwargs.values())
        subject = next((f" loop {arg.var.name}" for arg in args[:1] if isinstance(arg, LoopRV)), "")
        lines = [f"cannot {self._step}{subject}: {refusal.reason}."]
        handles = (arg for arg in args if isinstance(arg, BlockRV | LoopRV))
        # The statement may be from the rejected result. If there is none like it here, an argument is underlined.
        wanted = [identity(refusal.at)] if refusal.at else []
        wanted += [h.var if isinstance(h, LoopRV) else h.identity for h in handles if refusal.at]
        funcs = [func for func in self._mod.functions.values() if isinstance(func, PrimFunc)]
        names = {arg for arg in args if isinstance(arg, str) and refusal.at}
        wanted += [block.identity for func in funcs if names for block in blocks(func.body) if block.name in names]
        if path := next(filter(None, (find(func, each) for each in wanted for func in funcs)), None):
            lines.append(print_script(path[0], underline=path[-1]).rstrip())
        advice = [refusal.advice, *(tried_advice(self._twin(), refused) if refusal.at else ())]
        return "\n".join([*lines, " ".join(filter(None, advice)) or "Leave it as it is."])


def _require_visible_names(func: PrimFunc) -> None:
    """Nothing has moved out of sight of a name. The primitives see to loops, and to buffers allocated at the top."""
    rest = func.body[leading_allocations(func.body) :]
    sizes = {var for stmt in func.body if isinstance(stmt, Allocate) for size in stmt.buffer.shape for var in size.vars}
    has_locals = not {Let, Allocate}.isdisjoint(map(type, statements(rest))) or any(b.matches for b in blocks(rest))
    if has_locals or (sizes and not sizes <= {*func.params, *func.implicit_sizes}):
        for stmt, fault in naming_faults(func):
            raise Refusal(f"afterwards {fault}", stmt, "Define it at the top of the function, or inside its block.")


def _require_no_race(func: PrimFunc) -> None:
    """Work that moved has not made a parallel loop into a race."""
    has_threads = any(isinstance(stmt, For) and stmt.is_concurrent for stmt in statements(func.body))
    if has_threads and (race := first_race(func)):
        reason = f"loop {race[0].var.name} runs its iterations at once, and then {race[1]}"
        raise Refusal(reason, race[0], "Mark loops as parallel or vectorised last.")


def _marked(old: PrimFunc, new: PrimFunc) -> PrimFunc:
    """Adds the blocks of the nests that changed to those that are scheduled by hand."""
    changed = blocks([nest for nest in new.body if nest not in old.body])
    names = {*new.attrs.get(SCHEDULED, ()), *(block.name for block in changed)}
    marked = tuple(block.name for block in blocks(new.body) if block.name in names)
    return new if marked == new.attrs.get(SCHEDULED) else new.with_attr(SCHEDULED, marked)
