"""Placing a graph's intermediate tensors in one arena, so that those never alive together share memory.

The arena is a row of slots, each as large as its largest tenant. That holds for any values of the symbolic sizes, so
guesses at those values only steer the choice of slot.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import UnsupportedError
from treadle.ir.expr import ZERO, Const, Expr, Var, ceildiv, maximum, static
from treadle.ir.graph import Graph, KernelCall, OpCall, OpKind, TensorType, Value
from treadle.ir.stmt import Let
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


def storage_owners(graph: Graph) -> dict[Value, Value]:
    """For each view, the tensor whose memory it is."""
    owners: dict[Value, Value] = {}
    for binding in graph.bindings:
        if isinstance(binding.call, OpCall):
            if binding.call.op.kind is not OpKind.RESHAPE:
                raise UnsupportedError(f"R.{binding.call.op.name} has no kernel yet; run get_pipeline() first")
            viewed = binding.call.args[0]
            owners[binding.result] = owners.get(viewed, viewed)
    return owners


def plan_memory(graph: Graph) -> MemoryPlan:
    """Places every kernel's results, but for the graph's outputs, which are written straight to the caller's arrays."""
    owners = storage_owners(graph)
    outputs = {owners.get(value, value) for value in graph.outputs}
    calls = [binding for binding in graph.bindings if isinstance(binding.call, KernelCall)]
    touched = [dict.fromkeys(owners.get(v, v) for v in (*call.call.args, *call.results)) for call in calls]
    last_use = {value: step for step, values in enumerate(touched) for value in values}

    measure = cache(_measure)
    slots: dict[Value, _Slot] = {}
    free: list[_Slot] = []
    for step, call in enumerate(calls):
        for result in call.results:
            if result not in outputs:
                size, typical = measure(result.type)
                slot = slots[result] = _take_slot(free, typical)
                slot.typical_bytes = max(slot.typical_bytes, typical)
                slot.sizes.append(size)
        free += (slots[value] for value in touched[step] if value in slots and last_use[value] == step)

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


def _measure(tensor: TensorType) -> tuple[Expr, int]:
    """A tensor's aligned size in bytes, and a guess at its value."""
    size = ceildiv(tensor.size * dt.itemsize(tensor.dtype), ALIGNMENT) * ALIGNMENT
    typical = static(simplify(substitute(size, dict.fromkeys(size.vars, _TYPICAL_SIZE))))
    return size, max(typical or 0, ALIGNMENT)


def _take_slot(free: list[_Slot], size: int) -> _Slot:
    """The latest freed slot that fits, as it is likeliest to be in cache; else the one that grows least."""
    recent = range(len(free) - 1, max(len(free) - _CANDIDATES, 0) - 1, -1)
    usable = [index for index in recent if free[index].typical_bytes < size * _MOST_WASTE]
    if not usable:
        return _Slot()
    return free.pop(max(usable, key=lambda index: min(free[index].typical_bytes, size)))
