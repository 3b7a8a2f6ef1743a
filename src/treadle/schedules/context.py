"""What the default schedules ask about the kernel that they are working on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, NamedTuple, TypeVar

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.regions import outside_accesses
from treadle.analysis.structure import loads_in, sole_store
from treadle.analysis.typical import typical
from treadle.arith.analyzer import Analyzer
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, Load, Var
from treadle.ir.indexing import strided_offset
from treadle.ir.stmt import SCHEDULED, Axis, AxisKind, Block, LoopKind, PrimFunc
from treadle.ir.visit import expressions_in, same, substitute
from treadle.schedules.choices import Choice, is_plain, plain_value
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.schedule import BaseSchedule
from treadle.scheduling.tree import find, own_loops, path_to
from treadle.target import Target

Option = TypeVar("Option")
Chooser = Callable[[str, Any, Sequence[Any]], Any]
"""Given a decision's name, the library's own answer and all the sensible answers, it returns one of those."""


def size(*extents: Expr) -> int:
    """The product of the extents, as far as it can be guessed."""
    return math.prod(map(typical, extents))


def volume(axes: Iterable[Axis]) -> int:
    return size(*(axis.extent for axis in axes))


def moving_axes(block: Block, kind: AxisKind) -> list[Axis]:
    return [axis for axis in block.axes_of(kind) if axis.extent is not ONE]


def stride(load: Load, var: Var) -> int | None:
    """How many elements further on `load` is when `var` grows by one. None if that is not a constant."""
    flat = Analyzer().linear(strided_offset(load.indices, load.buffer.element_strides))
    if any(var in atom.vars and atom is not var for atom in flat.terms):
        return None
    return flat.terms.get(var, 0)


def is_far_apart(load: Load, var: Var, elements: int) -> bool:
    """Whether `var` moves `load` by at least so many, or by whole rows of a symbolic length."""
    if (step := stride(load, var)) is not None:
        return abs(step) >= elements
    return any(index is var for index in load.indices[:-1]) and var not in load.indices[-1].vars


def block_loads(block: Block) -> list[Load]:
    """What a block reads of other buffers than its own result."""
    store = sole_store(block)
    loads = loads_in(*expressions_in(block.body))
    return [load for load in loads if store is None or load.buffer is not store.buffer]


def input_index(block: Block, buffer: Buffer) -> int:
    """The number by which primitives know one of a block's inputs."""
    return list(outside_accesses(block, write=False)).index(buffer)


def read_at(block: Block, load: Load, point: Sequence[Expr]) -> list[Expr]:
    """The indices of one of a block's loads, where its axes have these values."""
    values = {axis.var: value for axis, value in zip(block.axes, point)}
    return [substitute(index, values) for index in load.indices]


class Refused(NamedTuple):
    rule: str
    block: Block
    error: ScheduleError


@dataclass
class Context:
    """What a rule is given: the schedule `sch`, the `target`, and answers about the kernel.

    `pending` are the blocks that are still to be scheduled, in the order in which they run.
    """

    sch: BaseSchedule
    target: Target
    function: str
    pending: list[BlockRV]
    constants: set[Buffer] = field(default_factory=set)
    chooser: Chooser | None = None
    takers: dict[BlockRV, list[BlockRV]] = field(default_factory=dict)
    """For a block that the user has promised as an epilogue, the only ones that may take it."""
    wanted: Mapping[str, Any] = field(default_factory=dict)
    """Values for choices, by name. Each is taken if it is among the options."""
    choices: dict[str, Choice] = field(default_factory=dict)
    taken_by: dict[BlockRV, str] = field(default_factory=dict)
    refusals: list[Refused] = field(default_factory=list)
    left_serial: dict[str, ScheduleError] = field(default_factory=dict)
    """By the name of a block, why a rule could not give it threads."""

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """If a step is refused, the schedule, the pending blocks and the choices go back to what they were."""
        pending, choices, taken_by = list(self.pending), dict(self.choices), dict(self.taken_by)
        try:
            with self.sch.atomically():
                yield
        except ScheduleError:
            self.pending[:], self.choices, self.taken_by = pending, choices, taken_by
            raise

    def attempt(self, way: Callable[..., object], *args: object) -> bool:
        """Calls `way(ctx, *args)`. Nothing stays of it if it is refused, or returns false."""
        try:
            with self.atomically():
                if not way(self, *args):
                    raise ScheduleError("it does not apply")
        except ScheduleError:
            return False
        return True

    def choose(self, name: str, default: Option, others: Iterable[Option]) -> Option:
        """A decision that only speed depends on, which the user or a search may overrule.

        Options are numbers, strings, booleans or tuples of those. A name that comes again is listed as `name_2`.
        """
        by_value = {plain_value(option): option for option in (default, *others)}
        if not (isinstance(name, str) and all(map(is_plain, by_value))):
            raise ScheduleError(f"the options of {name!r} must be numbers, strings, booleans or tuples of those")
        if len(by_value) == 1:
            return default
        key = next(key for key in chain([name], (f"{name}_{n}" for n in count(2))) if key not in self.choices)
        wishes = [plain_value(self.wanted[key])] if key in self.wanted else []
        if found := [option for value, option in by_value.items() if value in wishes]:
            chosen = found[0]
        else:
            chosen = self.chooser(name, default, list(by_value.values())) if self.chooser else default
        self.choices[key] = Choice(plain_value(chosen), tuple(by_value))
        return chosen

    @property
    def func(self) -> PrimFunc:
        return self.sch.mod[self.function]

    def block(self, handle: BlockRV) -> Block:
        """The very statement that is in the function, which accesses refer to."""
        path = find(self.func, handle.identity)
        assert path is not None and isinstance(path[-1], Block)
        return path[-1]

    def extent(self, loop: LoopRV) -> Expr:
        return self.sch.get(loop).extent

    def take(self, handle: BlockRV) -> None:
        """Notes that a block is being scheduled."""
        if handle in self.pending:
            self.pending.remove(handle)

    def lanes(self, handle: BlockRV) -> int:
        """How many of a block's results fill a vector. Narrow types are computed in 32 bits."""
        return self.target.lanes(max(["float32", *(out.dtype for out in self.outputs(handle))], key=dt.itemsize))

    def outputs(self, handle: BlockRV) -> list[Buffer]:
        return list(dict.fromkeys(a.buffer for a in footprint(self.func).under(self.block(handle)) if a.is_write))

    def read_index(self, handle: BlockRV, buffer: Buffer) -> int:
        return input_index(self.block(handle), buffer)

    def readers(self, handle: BlockRV) -> list[Block | None]:
        """The other blocks that read what this one writes. None stands for the caller, or a loose statement."""
        found, own = footprint(self.func), self.block(handle)
        outputs = self.outputs(handle)
        readers = [read.site.block for buffer in outputs for read in found.reads(buffer) if own not in read.site.path]
        return list(dict.fromkeys(readers + [None] * any(buffer in self.func.buffers for buffer in outputs)))

    def handle(self, block: Block | None) -> BlockRV | None:
        """The handle of a block that is still pending."""
        return next((handle for handle in self.pending if block and handle.identity is block.identity), None)

    def consumer(self, handle: BlockRV) -> BlockRV | None:
        """The pending elementwise block that alone reads what this one writes."""
        readers = self.readers(handle)
        reader = self.handle(readers[0]) if len(readers) == 1 else None
        return reader if reader is not None and is_injective(self.block(reader)) else None

    def producer(self, buffer: Buffer, reader: BlockRV) -> BlockRV | None:
        """The pending elementwise block that computes `buffer` for `reader` alone."""
        writes = footprint(self.func).writes(buffer)
        handle = self.handle(writes[0].site.block) if len(writes) == 1 else None
        if handle is None or not is_injective(self.block(handle)):
            return None
        return handle if self.readers(handle) == [self.block(reader)] else None

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether the buffer is a constant parameter, or computed from those alone."""
        sources = [buffer]
        for source in sources:
            if source in self.func.buffers:
                if source not in self.constants:
                    return False
            elif writes := footprint(self.func).writes(source):
                if (block := writes[0].site.block) is None:
                    return False
                sources += {load.buffer for load in block_loads(block)}.difference(sources)
        return True


def is_untouched(func: PrimFunc, block: Block) -> bool:
    """Whether a block is unmarked, and has a plain nest of its own with one loop for each axis."""
    loops = own_loops(func, block)
    if block.name in func.attrs.get(SCHEDULED, ()) or len(path_to(func, block)) != len(loops) + 1:
        return False
    plain = all(loop.kind is LoopKind.SERIAL and loop.start is ZERO and not loop.annotations for loop in loops)
    direct = same([axis.value for axis in block.axes], [loop.var for loop in loops])
    return plain and direct and block.predicate is TRUE


def is_injective(block: Block) -> bool:
    """Whether a block is one formula for each element."""
    return sole_store(block) is not None and all(axis.kind is AxisKind.SPATIAL for axis in block.axes)
