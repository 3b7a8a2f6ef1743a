"""Primitives that move a block into another nest: compute_at and reverse_compute_at."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from treadle.analysis.accesses import Access, Footprint, Site, footprint, symbol
from treadle.analysis.coverage import conditions_to_reach, reaches
from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import simplify
from treadle.arith.inverse import solve
from treadle.arith.spans import clip, sweep, union
from treadle.ir.expr import ONE, Buffer, Expr, Var, conjunction, conjuncts
from treadle.ir.stmt import AxisKind, Block, For, PrimFunc
from treadle.ir.visit import substitute, substitution
from treadle.schedule.dataflow import (
    SEPARATE_BUFFERS,
    Stretch,
    require_intermediate,
    require_sole_writer,
    scope_footprint,
)
from treadle.schedule.instances import conditions_to_run, covers_domain, require_pure
from treadle.schedule.stages import loops_over
from treadle.schedule.sums import with_guarded_terms
from treadle.schedule.tree import Refusal, nest, plain_position, replaced


class _Move:
    """What the two directions share: the block, the loop that it goes into, and what lies between."""

    def __init__(self, func: PrimFunc, block: Block, loop: For) -> None:
        here, there = plain_position(func, block), plain_position(func, loop)
        if here.scope is not there.scope:
            reason = f'block "{block.name}" and loop {loop.var.name} are not in the same block'
            raise Refusal(reason, loop, "Move the block around it instead.")
        if loop in here.between:
            reason = f'block "{block.name}" is already inside loop {loop.var.name}'
            raise Refusal(reason, loop, "Choose a loop that is not around it.")
        guarded = with_guarded_terms(scope_footprint(func, here.scope).instances[block.identity], block)
        if guarded is not block:
            func, block = replaced(func, {block: (guarded,)}), guarded
        self.func, self.block, self.loop, self.scope = func, block, loop, here.scope
        self.found = scope_footprint(func, here.scope)
        self.instance, self.site = self.found.instances[block.identity], self.found.loop_sites[loop.var]
        depth = self.instance.site.shared_depth(self.site)
        self.stretch = Stretch.around(self.found, depth, [self.instance.site, self.site])
        self.outputs = footprint(block).outside(write=True)
        self.inputs = [buffer for buffer in footprint(block).outside(write=False) if buffer not in self.outputs]
        require_pure(self.found, block)
        self.stretch.require_settled_inputs(block)

    def loops_for(self, accesses: Sequence[Access], write: bool, keep_unit_loops: bool) -> tuple[list[For], Block]:
        """Loops over the instances whose writes, or reads, are what `accesses` touch in one iteration of the loop."""
        return self._loops_through([(access, self._axes_at(access, write)) for access in accesses], keep_unit_loops)

    def loops_behind(self, write: Access, keep_unit_loops: bool) -> tuple[list[For], Block]:
        """Loops over the instances whose window of reads ends at what a producer writes in one iteration."""
        reads = footprint(self.block).reads(write.buffer)
        summed = {axis.var: (axis.start, axis.extent) for axis in self.block.axes_of(AxisKind.REDUCE)}
        equations = []
        for axis in range(len(write.indices)):
            if span := union([sweep(r.site.analyzer, r.indices[axis], summed | r.site.running(0)) for r in reads]):
                equations.append(((span.first + span.width).expr(), symbol(axis)))
        spatial = [axis.var for axis in self.block.axes_of(AxisKind.SPATIAL)]
        guess = solve(reads[0].site.outer(0).analyzer, equations, spatial)
        there = substitution({symbol(axis): index for axis, index in enumerate(write.indices)})
        return self._loops_through([(write, {var: there(value) for var, value in guess.items()})], keep_unit_loops)

    def _loops_through(
        self, needs: Sequence[tuple[Access, dict[Var, Expr]]], keep_unit_loops: bool
    ) -> tuple[list[For], Block]:
        """Loops over a box that holds the instance given for each access, in one iteration of the loop."""
        outer = self.site.outer(len(self.site.loops))
        box = []
        for axis in self.block.axes:
            spans = [
                sweep(a.site.analyzer, axes[axis.var], a.site.running(len(outer.loops))) if axis.var in axes else None
                for a, axes in needs
            ]
            span = clip(outer.analyzer, union(spans), axis.extent, axis.start)
            box.append((span.start, span.extent))
        return loops_over(self.block, box, outer, keep_unit_loops)

    def loops_like(self, write: Access) -> tuple[list[For], Block]:
        """Copies of the loops that choose the element of a producer's write, around the instances that read it."""
        values: dict[Var, Expr] = {}
        ranges = []
        for var, start, extent in write.site.loops[len(self.site.loops) :]:
            start, extent = substitute(start, values), substitute(extent, values)
            if any(var in index.vars for index in write.indices):
                ranges.append((Var(var.name), start, extent))
                start = ranges[-1][0]
            values[var] = start
        here, axes = substitution(values), self._axes_at(write, write=False)
        around = Site(self.site.given, (*self.site.loops, *ranges))
        tidy = around.analyzer.simplify
        box = [(tidy(here(axes[a.var])), ONE) if a.var in axes else (a.start, a.extent) for a in self.block.axes]
        inner, moved = loops_over(self.block, box, around, keep_unit_loops=False)
        guards = [guard for guard in map(here, write.site.conditions) if not around.analyzer.prove(guard)]
        copies = [For(var, extent, (), start=start) for var, start, extent in ranges]
        return [*copies, *inner], _with_conditions(moved, guards)

    def _axes_at(self, access: Access, write: bool) -> dict[Var, Expr]:
        """A guess at the instance of the block that writes, or reads, the element of another block's access."""
        own = next(each for each in footprint(self.block).by_buffer[access.buffer] if each.is_write == write)
        axes, symbols = [axis.var for axis in self.block.axes], list(map(symbol, range(len(access.indices))))
        guess = solve(own.site.analyzer, list(zip(own.indices, symbols)), [*axes, *own.site.running(0)])
        return {var: substitute(guess[var], dict(zip(symbols, access.indices))) for var in axes if var in guess}

    def place(self, loops: Sequence[For], moved: Block, index: int) -> tuple[PrimFunc, Stretch]:
        """The function with the block taken out and its new nest put into the loop, and the same stretch of that."""
        position = self._position(index)
        body = (*self.loop.body[:position], *nest(loops, (moved,)), *self.loop.body[position:])
        func = replaced(self.func, {self.block: (), self.loop: (replace(self.loop, body=body),)})
        found = scope_footprint(func, self.scope)
        # What comes before and after the stretch is as it was.
        grown = len(found.accesses) - len(self.found.accesses)
        return func, replace(self.stretch, found=found, last=self.stretch.last + grown)

    def _position(self, index: int) -> int:
        earliest = max(self._children_touching(self.inputs, write=True), default=-1) + 1
        latest = min(self._children_touching(self.outputs, write=False), default=len(self.loop.body))
        if earliest > latest:
            reason = f'in loop {self.loop.var.name}, a consumer of block "{self.block.name}" precedes a producer'
            raise Refusal(reason, self.loop, "Choose a loop further in, or further out.")
        position = {-1: latest, -2: earliest}.get(index, index)
        if not earliest <= position <= latest:
            advice = f"Give an index from {earliest} to {latest}, or -1 or -2."
            raise Refusal(f"index {index} is not a legal place in loop {self.loop.var.name}", self.loop, advice)
        return position

    def _children_touching(self, buffers: Sequence[Buffer], write: bool) -> list[int]:
        """Which statements of the loop's body write, or read, any of the buffers."""
        accesses = (a for a in self.found.inside(self.loop) if a.is_write == write and a.buffer in buffers)
        return [self.loop.body.index(access.site.path[len(self.site.path)]) for access in accesses]

    def ran_before(self, new: Access) -> bool:
        """Whether each of the new instances also ran in the old place."""
        depth = self.stretch.depth
        return covers_domain(self.found, self.block, depth) or reaches(self.instance, new, depth, in_order=False)


def compute_at(func: PrimFunc, block: Block, loop: For, keep_unit_loops: bool, index: int) -> PrimFunc:
    move = _Move(func, block, loop)
    block = move.block
    for buffer in move.outputs:
        require_intermediate(func, move.scope, block, buffer)
        require_sole_writer(move.found.writes(buffer), block)
    reads = _reads_by_others(move.found, block, move.outputs)
    _require_consumers_inside(block, loop, reads)
    for read in reads:
        move.stretch.require_recomputed(read)
    loops, moved = move.loops_for(reads, True, keep_unit_loops)
    moved = _with_conditions(moved, _shared_guards(reads, move.site))
    result, stretch = move.place(loops, moved, index)
    for read in _reads_by_others(stretch.found, moved, move.outputs):
        stretch.require_recomputed(read)
    if not (_cannot_fail(block) or move.ran_before(stretch.found.instances[block.identity])):
        reason = f'block "{block.name}" would run where it is skipped now, and might index out of range there'
        raise Refusal(reason, block, "Shrink its axes to what it computes.")
    return result


def reverse_compute_at(func: PrimFunc, block: Block, loop: For, keep_unit_loops: bool, index: int) -> PrimFunc:
    move = _Move(func, block, loop)
    writes = [access for access in move.found.inside(loop) if access.is_write and access.buffer in move.inputs]
    if not writes or writes[0].position >= move.instance.position:
        advice = "To move a producer to its consumers, use compute_at."
        raise Refusal(f'loop {loop.var.name} holds no producer of block "{block.name}"', loop, advice)
    _require_undisturbed_outputs(move)
    last = writes[-1]
    try:
        return _place_consumer(move, *move.loops_for([last], False, keep_unit_loops), last.buffer, index)
    except Refusal:
        with suppress(Refusal):  # what an iteration produces may be no box, as after fuse and split
            return _place_consumer(move, *move.loops_like(last), last.buffer, index)
        with suppress(Refusal):  # a stencil also reads what earlier iterations have produced
            return _place_consumer(move, *move.loops_behind(last, keep_unit_loops), None, index)
        raise


def _place_consumer(move: _Move, loops: Sequence[For], moved: Block, source: Buffer | None, index: int) -> PrimFunc:
    """However its loops were guessed, a consumer keeps its answer if the same instances run, on finished inputs.

    Guards keep it to what this iteration has written of `source`, and to the instances that ran before.
    """
    result, stretch = move.place(loops, moved, index)
    if source and (missing := _conditions_for_inputs(stretch, moved, source, len(move.site.loops))):
        moved = _with_conditions(moved, missing)
        result, stretch = move.place(loops, moved, index)
    if not move.ran_before(new := stretch.found.instances[moved.identity]):
        here = substitution({axis.var: axis.value for axis in moved.axes})
        limits = map(here, conditions_to_run(move.found, move.block, stretch.depth) or ())
        moved = _with_conditions(moved, [simplify(limit) for limit in limits if not new.site.analyzer.prove(limit)])
        result, stretch = move.place(loops, moved, index)
    require_pure(stretch.found, moved)
    stretch.require_settled_inputs(moved)
    _require_same_instances(move, stretch.found, moved)
    return result


def _require_consumers_inside(block: Block, loop: For, reads: Sequence[Access]) -> None:
    if not reads:
        raise Refusal(f'nothing reads what block "{block.name}" writes', block, "Use reverse_compute_at instead.")
    for read in reads:
        if loop not in read.site.path[:-1]:
            reason = f"{read.author} reads {read.buffer.name} outside loop {loop.var.name}"
            advice = "Choose a loop around every consumer, or move this one there first."
            raise Refusal(reason, read.site.path[-1], advice)


def _require_undisturbed_outputs(move: _Move) -> None:
    for access in (access for buffer in move.outputs for access in move.stretch.accesses(buffer)):
        if move.block not in access.site.path:
            reason = f"{access.author} {'writes' if access.is_write else 'reads'} {access.buffer.name} on the way there"
            raise Refusal(reason, access.site.path[-1], SEPARATE_BUFFERS)


def _require_same_instances(move: _Move, found: Footprint, moved: Block) -> None:
    new, depth = found.instances[moved.identity], move.stretch.depth
    if not move.ran_before(new):
        advice = "Shrink its axes to what it computes."
        raise Refusal(f'block "{moved.name}" runs on only a part of its domain', moved, advice)
    if not (covers_domain(found, moved, depth) or reaches(new, move.instance, depth, in_order=False)):
        reason = f'loop {move.loop.var.name} does not produce all that block "{moved.name}" needs'
        raise Refusal(reason, move.loop, "Choose a loop further out, or use compute_at on the producer.")


def _cannot_fail(block: Block) -> bool:
    """Whether an instance whose result nobody reads does no harm, whatever its inputs hold."""
    return sole_store(block) is not None and all(access.is_always_in_bounds for access in footprint(block).accesses)


def _reads_by_others(found: Footprint, block: Block, buffers: Sequence[Buffer]) -> list[Access]:
    return [read for buffer in buffers for read in found.reads(buffer) if block not in read.site.path]


def _with_conditions(block: Block, conditions: Sequence[Expr]) -> Block:
    return replace(block, predicate=conjunction(dict.fromkeys((*conditions, *conjuncts(block.predicate)))))


def _shared_guards(reads: Sequence[Access], site: Site) -> list[Expr]:
    """The conditions on the outer loops alone under which all the reads happen: elsewhere nothing is needed."""
    inner = {var for read in reads for var in read.site.running(len(site.loops))}
    guards = (c for c in reads[0].site.conditions if c.pure and c.vars.isdisjoint(inner))
    return [guard for guard in guards if all(any(guard is c for c in read.site.conditions) for read in reads)]


def _conditions_for_inputs(stretch: Stretch, consumer: Block, buffer: Buffer, depth: int) -> list[Expr]:
    """The guards that keep a consumer to the elements that this iteration has produced."""
    write = [each for each in stretch.writes(buffer) if consumer not in each.site.path][-1]
    visible = {var for var, _, _ in stretch.found.instances[consumer.identity].site.loops}
    missing = []
    for read in stretch.found.reads(buffer):
        if consumer in read.site.path and not reaches(write, read, depth):
            hidden = set(read.site.running(0)) - visible
            needed = (read.site.analyzer.simplify(c) for c in conditions_to_reach(write, read, depth) if c.pure)
            missing += [part for c in needed for part in conjuncts(c) if part.vars.isdisjoint(hidden)]
    # A condition on sizes alone, such as that a sum is not empty, tells no element from another.
    return [condition for condition in missing if not condition.vars.isdisjoint(visible)]
