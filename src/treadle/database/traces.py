"""Traces in the form that a record keeps, in which nothing is found by its name.

Blocks are numbered as they first appear: the computation's own, and then those that steps make. A block that transposes
weights goes by its parameter's number, since another kernel with the same key may lack it. Sizes are numbered too.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, get_args

from treadle.analysis.accesses import footprint
from treadle.analysis.regions import outside_accesses
from treadle.database.workload import Workload
from treadle.errors import ScheduleError
from treadle.ir.expr import Var
from treadle.ir.stmt import Block
from treadle.ir.visit import blocks_in, same, substitution
from treadle.scheduling.handles import BlockRV, Handle, Step, map_handles
from treadle.scheduling.index_map import IndexMap
from treadle.scheduling.schedule import BaseSchedule
from treadle.scheduling.trace import Trace

_LOOKUPS = ("get_block", "get_sblock")


def encode(trace: Trace, workload: Workload) -> str:
    """The stored form of a trace of the workload's function. It may come from a schedule of a whole module."""
    steps = [_in_any_function(step) for step in trace if step.name != "work_on"]
    labels = _Labels(workload, BaseSchedule(workload.func))
    if _can_be_read_off(steps):
        stored = [_with_blocks(step, labels.of_name) for step in steps]
    else:
        stored = []
        for taken in _replay(steps, labels.sch, lambda step: step):
            stored.append(_with_numbered_sizes(_with_blocks(taken, labels.of_name), workload))
            labels.update()
    data = Trace(tuple(stored)).as_json() | {"transposed": sorted(workload.canonical.transposers)}
    del data["names"]
    return json.dumps(data, separators=(",", ":"))


def decode(text: str, workload: Workload, allow_unsafe: bool = False) -> BaseSchedule:
    """The workload's function after a stored trace. Raises `ScheduleError` if that is malformed or does not apply."""
    try:
        data = json.loads(text)
        trace, transposed = Trace.from_json(data), {int(number) for number in data["transposed"]}
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ScheduleError(f"not a valid trace: {type(error).__name__}: {error}") from None
    require_safe(trace, allow_unsafe)
    sch, present = BaseSchedule(workload.func), workload.canonical.transposers
    labels = _Labels(workload, sch)
    for number in sorted(transposed - present.keys()):
        labels.add_transposer(number, _copy_parameter(sch, workload, number))

    def named(step: Step) -> Step:
        return _with_own_sizes(_with_blocks(step, labels.name_of), workload)

    for _ in _replay(list(trace), sch, named):
        labels.update()
    for number in sorted(present.keys() - transposed):
        # A transposition of constants runs once. Any other joins the copy that packs it, if the trace made one.
        if workload.func.params.index(workload.canonical.params[number]) not in workload.constant_positions:
            with suppress(ScheduleError):
                sch.compute_inline(labels.name_of(f"transposer{number}"))
    require_same_parameters(sch)
    return sch


def require_safe(trace: Trace, allow_unsafe: bool) -> None:
    for step in () if allow_unsafe else trace:
        if step.name.startswith("unsafe_"):
            cure = "open the database with Database(path, allow_unsafe=True) to accept it"
            raise ScheduleError(f"{step.name} may change the kernel's answer; {cure}")


def require_same_parameters(sch: BaseSchedule, name: str = "main") -> None:
    if not same(sch.mod[name].params, sch.original[name].params):
        raise ScheduleError(
            "the schedule changes the layout of a parameter, which the kernel's caller fixes; "
            "use cache_read or cache_write first, and change the layout of the copy"
        )


class _Labels:
    """The label of each block that a schedule has had, and the names of those that it has now."""

    def __init__(self, workload: Workload, sch: BaseSchedule) -> None:
        self.sch, self._count = sch, 0
        self._labels = {block.identity: f"transposer{n}" for n, block in workload.canonical.transposers.items()}
        self.update()

    def update(self) -> None:
        self._blocks = blocks_in(self.sch.mod["main"].body)
        for block in self._blocks:
            if block.identity not in self._labels:
                self._labels[block.identity], self._count = f"block{self._count}", self._count + 1

    def add_transposer(self, number: int, handle: BlockRV) -> None:
        self._labels[handle.identity] = f"transposer{number}"
        self.update()

    def of_name(self, name: str) -> str:
        return self._find(name, lambda block: block.name, lambda block: self._labels[block.identity])

    def name_of(self, label: str) -> str:
        return self._find(label, lambda block: self._labels[block.identity], lambda block: block.name)

    def _find(self, wanted: str, given: Callable[[Block], str], result: Callable[[Block], str]) -> str:
        found = next((block for block in self._blocks if given(block) == wanted), None)
        if found is None and wanted != "root":
            raise ScheduleError(f"the trace does not fit: the kernel has no block {wanted!r}")
        return wanted if found is None else result(found)


def _replay(steps: list[Step], sch: BaseSchedule, adapt: Callable[[Step], Step]) -> Iterator[Step]:
    """Takes the steps one at a time, and gives each as the schedule recorded it."""
    handles: dict[Handle, Handle] = {}
    for step in map(adapt, steps):
        args, kwargs = (map_handles(part, handles.__getitem__) for part in (step.args, step.kwargs))
        made, expected = _as_list(getattr(sch, step.name)(*args, **kwargs)), _as_list(step.result)
        if len(made) != len(expected):
            raise ScheduleError(f"the trace does not fit: {step.name} gave {len(made)} handles, not {len(expected)}")
        handles.update(zip(expected, made))
        yield sch.trace.steps[-1]


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [] if result is None else [result]


def _copy_parameter(sch: BaseSchedule, workload: Workload, number: int) -> BlockRV:
    """A plain copy stands in for a transposition that this kernel does not need."""
    params = workload.canonical.params[number : number + 1] if number >= 0 else ()
    readers = [read.site.block for param in params for read in footprint(sch.mod["main"]).reads(param)]
    if not readers or readers[0] is None:
        raise ScheduleError(f"the trace does not fit: no block reads parameter {number}")
    return sch.cache_read(readers[0].name, list(outside_accesses(readers[0], write=False)).index(params[0]), "global")


def _in_any_function(step: Step) -> Step:
    if step.name not in _LOOKUPS:
        return step
    return replace(step, args=step.args[:1], kwargs={k: v for k, v in step.kwargs.items() if k != "func_name"})


def _can_be_read_off(steps: list[Step]) -> bool:
    """Whether it names only what the function has at the start, so that there is no need to replay it."""
    first_change = next((n for n, step in enumerate(steps) if not step.name.startswith("get_")), len(steps))
    for step in steps[first_change:]:
        for key, value in (*enumerate(step.args), *step.kwargs.items()):
            if isinstance(value, IndexMap) and value.sizes:
                return False
            if key in _block_parameters(step.name) and any(isinstance(each, str) for each in _as_list(value)):
                return False
    return True


@cache
def _block_parameters(method: str) -> frozenset[int | str]:
    """The positions and the names of the parameters that take a block's name."""

    def takes_block(annotation: Any) -> bool:
        return annotation is BlockRV or any(map(takes_block, get_args(annotation)))

    parameters = list(inspect.signature(getattr(BaseSchedule, method)).parameters.values())[1:]
    found = [(n, each.name) for n, each in enumerate(parameters) if takes_block(each.annotation)]
    return frozenset(key for pair in ([(0, "name")] if method in _LOOKUPS else found) for key in pair)


def _with_arguments(step: Step, rewrite: Callable[[int | str, Any], Any]) -> Step:
    args = tuple(rewrite(position, value) for position, value in enumerate(step.args))
    return replace(step, args=args, kwargs={name: rewrite(name, value) for name, value in step.kwargs.items()})


def _with_blocks(step: Step, rename: Callable[[str], str]) -> Step:
    def renamed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(renamed, value))
        return rename(value) if isinstance(value, str) else value

    return _with_arguments(step, lambda key, value: renamed(value) if key in _block_parameters(step.name) else value)


def _with_numbered_sizes(step: Step, workload: Workload) -> Step:
    def numbered(_: int | str, value: Any) -> Any:
        if not isinstance(value, IndexMap):
            return value
        return replace(value, sizes={n: var for n, var in _sizes(workload).items() if var in set(value.sizes.values())})

    return _with_arguments(step, numbered)


def _with_own_sizes(step: Step, workload: Workload) -> Step:
    def own(_: int | str, value: Any) -> Any:
        if not isinstance(value, IndexMap) or not value.sizes:
            return value
        sizes = {value.sizes[name]: var for name, var in _sizes(workload).items() if name in value.sizes}
        return IndexMap(value.variables, tuple(map(substitution(sizes), value.indices)))

    return _with_arguments(step, own)


def _sizes(workload: Workload) -> dict[str, Var]:
    return {f"size{number}": var for number, var in enumerate(workload.canonical.func.sizes)}
