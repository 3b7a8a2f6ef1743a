"""Placing a graph's intermediate tensors in one arena, so that those never alive together share memory.

The arena is a row of slots, each as large as its largest tenant. That holds for any values of the symbolic sizes, so
guesses at those values only steer the choice of slot. A tensor whose shape depends on data is in a further arena: that
of the last size that it waits for.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import UnsupportedError
from treadle.ir.expr import ZERO, Const, Expr, Var, ceildiv, maximum, static
from treadle.ir.graph import Constant, Graph, KernelCall, OpCall, OpKind, RegionCall, TensorType, Value
from treadle.ir.stmt import Let, PrimFunc
from treadle.ir.visit import substitute
from treadle.runtime.abi import ALIGNMENT

_TYPICAL_SIZE = Const(64)
_CANDIDATES = 32
"""How many of the latest freed slots are considered, which keeps planning linear."""
_MOST_WASTE = 16
"""A tensor does not take a slot that is this many times its size: a large one may need it meanwhile."""


@dataclass(frozen=True)
class MemoryPlan:
    """Byte offsets and the arena's size, in terms of the graph's sizes and the variables that `lets` define."""

    lets: tuple[Let, ...]
    offsets: Mapping[Value, Expr]
    size: Expr


@dataclass(eq=False)
class _Slot:
    typical_bytes: int = 0
    sizes: list[Expr] = field(default_factory=list)


class _Step(NamedTuple):
    """A moment of the run: the tensors that need a slot from now on, and those that are in use."""

    created: Iterable[Value]
    used: Iterable[Value]


def constant_positions(func: PrimFunc, call: KernelCall, owners: Mapping[Value, Value]) -> tuple[int, ...]:
    """The parameters to which a call passes constants, or views of them. `owners` are the graph's `storage_owners`."""
    fixed = {buffer for buffer, arg in zip(func.buffers, call.args) if isinstance(owners.get(arg, arg), Constant)}
    return tuple(index for index, param in enumerate(func.params) if param in fixed)


def storage_owners(graph: Graph) -> dict[Value, Value]:
    """For each view, and each parameter of a region that a loop does not carry, the tensor whose memory it is."""
    owners: dict[Value, Value] = {}
    for binding in graph.all_bindings:
        call = binding.call
        if isinstance(call, OpCall):
            if call.op.kind is not OpKind.RESHAPE:
                raise UnsupportedError(f"R.{call.op.name} has no kernel yet; run get_pipeline() first")
            owners[binding.result] = owners.get(call.args[0], call.args[0])
        elif isinstance(call, RegionCall):
            for region in call.regions:
                passed = zip(region.params[call.carried :], call.args[call.carried :])
                owners.update({param: owners.get(arg, arg) for param, arg in passed})
    return owners


def plan_memory(graph: Graph, owners: Mapping[Value, Value]) -> dict[Var | None, MemoryPlan]:
    """The plan of the first arena, under None, and that of the arena of each size that comes from data.

    The outputs of a region have no place, since they are written straight to its call's results. Neither have those
    of the graph, which are the caller's arrays, unless their shapes depend on data. A loop's iterations write by turns
    to the place of a result and to that of the tensor that it starts from, so the two last equally long.
    Nor has a tensor that is in the memory of one of its `owners`.
    """
    given = [value for value in graph.outputs if graph.last_size(value.shape) is None]
    starts: dict[Value, Value] = {}
    for binding in graph.all_bindings:
        if isinstance(binding.call, RegionCall):
            given += (value for region in binding.regions for value in region.outputs)
            carried = binding.call.args[: binding.call.carried]
            starts.update(zip(binding.results, (owners.get(value, value) for value in carried)))
    unplaced = {owners.get(value, value) for value in given}

    steps = [*_steps(graph), _Step((), graph.outputs)]
    stored = ([owners.get(value, value) for value in step.used] for step in steps)
    touched = [dict.fromkeys((*values, *(starts.get(value, value) for value in values))) for values in stored]
    last_use = {value: time for time, values in enumerate(touched) for value in values}

    measure = cache(_measure)
    slots: dict[Var | None, dict[Value, _Slot]] = {size: {} for size in (None, *graph.data_sizes)}
    free: dict[Var | None, list[_Slot]] = {size: [] for size in slots}
    arenas: dict[Value, Var | None] = {}
    for time, step in enumerate(steps):
        for value in step.created:
            if value not in unplaced and value not in owners:
                arena = arenas[value] = graph.last_size(value.shape)
                size, typical = measure(value.type, value not in graph.producers)
                slot = slots[arena][value] = _take_slot(free[arena], typical)
                slot.typical_bytes = max(slot.typical_bytes, typical)
                slot.sizes.append(size)
        for value in touched[time]:
            if value in arenas and last_use[value] == time:
                free[arenas[value]].append(slots[arenas[value]][value])
    return {size: _lay_out(tenants) for size, tenants in slots.items()}


def _steps(graph: Graph) -> Iterator[_Step]:
    """A call's arguments and results last for as long as its regions, whose own tensors never outlive one run."""
    for binding in graph.bindings:
        if not isinstance(binding.call, OpCall):
            used = (*binding.call.args, *binding.results)
            yield _Step(binding.results, used)
            for region in binding.regions:
                yield from _steps(region)
                yield _Step((), used)


def _lay_out(slots: Mapping[Value, _Slot]) -> MemoryPlan:
    sizes = {slot: greatest(slot.sizes) for slot in dict.fromkeys(slots.values())}
    lets: list[Let] = []
    starts = {}
    end: Expr = ZERO
    for slot in sorted(sizes, key=lambda slot: static(sizes[slot]) is None):
        starts[slot], end = end, end + sizes[slot]
        if static(end) is None:
            lets.append(Let(Var(f"end{len(lets)}"), end))
            end = lets[-1].var
    return MemoryPlan(tuple(lets), {value: starts[slot] for value, slot in slots.items()}, end)


def greatest(sizes: Iterable[Expr]) -> Expr:
    """The maximum, as a balanced tree so that thousands of sizes do not nest deeply. It is 0 if there are none."""
    distinct = dict.fromkeys(sizes)
    level = [size for size in distinct if not isinstance(size, Const)]
    if fixed := [size.value for size in distinct if isinstance(size, Const)]:
        level.append(Const(max(fixed)))
    while len(level) > 1:
        level = [maximum(a, b) for a, b in zip(level[::2], level[1::2])] + level[len(level) // 2 * 2 :]
    return level[0] if level else ZERO


def _measure(tensor: TensorType, is_nested: bool) -> tuple[Expr, int]:
    """A tensor's aligned size in bytes, and a guess at its value. A region that never runs may have negative sizes."""
    count = maximum(tensor.size, 0) if is_nested else tensor.size
    size = ceildiv(count * dt.itemsize(tensor.dtype), ALIGNMENT) * ALIGNMENT
    typical = static(simplify(substitute(size, dict.fromkeys(size.vars, _TYPICAL_SIZE))))
    return size, max(typical or 0, ALIGNMENT)


def _take_slot(free: list[_Slot], size: int) -> _Slot:
    """The latest freed slot that fits, as it is likeliest to be in cache; else the one that grows least."""
    recent = range(len(free) - 1, max(len(free) - _CANDIDATES, 0) - 1, -1)
    usable = [index for index in recent if free[index].typical_bytes < size * _MOST_WASTE]
    if not usable:
        return _Slot()
    return free.pop(max(usable, key=lambda index: min(free[index].typical_bytes, size)))
