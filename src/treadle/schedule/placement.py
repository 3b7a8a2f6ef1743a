"""Primitives that move a block into another nest: compute_at and reverse_compute_at."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import Access, Footprint, Site
from treadle.analysis.coverage import conditions_to_reach, reaches
from treadle.analysis.regions import outer_site
from treadle.arith.inverse import solve
from treadle.arith.spans import clip, sweep, union
from treadle.ir.expr import Buffer, Expr, Var, conjunction, conjuncts
from treadle.ir.stmt import Block, Body, For, PrimFunc
from treadle.ir.visit import substitute
from treadle.schedule.dataflow import (
    Stretch,
    block_name,
    outside_buffers,
    require_intermediate,
    require_sole_writer,
    scope_footprint,
)
from treadle.schedule.instances import covers_domain, require_pure
from treadle.schedule.stages import loops_over
from treadle.schedule.tree import Refusal, nest, plain_position, replaced


class _Move:
    """What the two directions share: the block, the loop that it goes into, and what lies between."""

    def __init__(self, func: PrimFunc, block: Block, loop: For) -> None:
        here, there = plain_position(func, block), plain_position(func, loop)
        if here.scope is not there.scope:
            raise Refusal(f'block "{block.name}" and loop {loop.var.name} are not in the same block', loop)
        if loop in here.between:
            raise Refusal(f'block "{block.name}" is already inside loop {loop.var.name}', loop)
        self.func, self.block, self.loop, self.scope = func, block, loop, here.scope
        self.found = scope_footprint(func, here.scope)
        self.instance, self.site = self.found.instances[block.identity], self.found.loop_sites[loop.var]
        self.stretch = Stretch.around(
            self.found, self.instance.site.shared_depth(self.site), [self.instance.site, self.site]
        )
        own = self.found.under(block)
        self.outputs = outside_buffers(block, own, write=True)
        self.inputs = [buffer for buffer in outside_buffers(block, own, write=False) if buffer not in self.outputs]
        require_pure(self.found, block)
        self.require_settled_inputs(self.stretch, block)

    def require_settled_inputs(self, stretch: Stretch, block: Block) -> None:
        for access in stretch.found.under(block):
            if access.buffer in self.inputs:
                stretch.require_settled(access)

    def loops_for(self, accesses: Sequence[Access], write: bool, keep_unit_loops: bool) -> tuple[list[For], Block]:
        """Loops over the instances whose writes, or reads, are what `accesses` touch in one iteration of the loop."""
        depth, inside = len(self.site.loops), Footprint(self.block)
        axes = [axis.var for axis in self.block.axes]
        spans: dict[Var, list] = {var: [] for var in axes}
        for access in accesses:
            own = next(each for each in inside.by_buffer[access.buffer] if each.is_write == write)
            unknowns = [*axes, *own.site.running(0)]
            symbols = [Var("index") for _ in access.indices]
            guess = solve(own.site.analyzer, list(zip(own.indices, symbols)), unknowns)
            for var in axes:
                value = substitute(guess[var], dict(zip(symbols, access.indices))) if var in guess else None
                spans[var].append(
                    None if value is None else sweep(access.site.analyzer, value, access.site.running(depth))
                )
        outer = outer_site(self.site, depth)
        box = []
        for axis in self.block.axes:
            span = clip(outer.analyzer, union(spans[axis.var]), axis.extent, axis.start)
            box.append((span.start, span.extent))
        return loops_over(self.block, box, outer, keep_unit_loops)

    def place(self, new: Body, earliest: int, latest: int, index: int) -> tuple[PrimFunc, Stretch]:
        """The function with the block taken out and `new` put into the loop, and the same stretch of that."""
        position = {-1: latest, -2: earliest}.get(index, index)
        if earliest > latest:
            raise Refusal(
                f'in loop {self.loop.var.name}, a consumer of block "{self.block.name}" precedes a producer', self.loop
            )
        if not earliest <= position <= latest:
            raise Refusal(f"index {index} is not among the legal places, {earliest} to {latest}", self.loop)
        body = (*self.loop.body[:position], *new, *self.loop.body[position:])
        func = replaced(self.func, {self.block: (), self.loop: (replace(self.loop, body=body),)})
        found = scope_footprint(func, self.scope)
        # The accesses have only changed places within the stretch, unless the new loops guard some.
        grown = len(found.accesses) - len(self.found.accesses)
        return func, replace(self.stretch, found=found, last=self.stretch.last + grown)

    def children_touching(self, buffers: Sequence[Buffer], write: bool) -> list[int]:
        """Which statements of the loop's body write, or read, any of the buffers."""
        accesses = (a for buffer in buffers for a in self.found.by_buffer[buffer] if a.is_write == write)
        depth = len(self.site.path)
        return [self.loop.body.index(a.site.path[depth]) for a in accesses if self.loop in a.site.path[:-1]]

    def legal_places(self) -> tuple[int, int]:
        earliest = max(self.children_touching(self.inputs, write=True), default=-1) + 1
        return earliest, min(self.children_touching(self.outputs, write=False), default=len(self.loop.body))


def compute_at(func: PrimFunc, block: Block, loop: For, keep_unit_loops: bool, index: int) -> PrimFunc:
    move = _Move(func, block, loop)
    for buffer in move.outputs:
        require_intermediate(func, move.scope, block, buffer)
        require_sole_writer(move.found, block, buffer)
    reads = _reads_by_others(move.found, block, move.outputs)
    if not reads:
        raise Refusal(f'nothing reads what block "{block.name}" writes', block)
    for read in reads:
        if loop not in read.site.path[:-1]:
            advice = "Choose a loop around every consumer, or move this one there first."
            raise Refusal(
                f"{block_name(read)} reads {read.buffer.name} outside loop {loop.var.name}", read.site.block, advice
            )
        move.stretch.require_recomputed(read)
    loops, moved = move.loops_for(reads, True, keep_unit_loops)
    moved = _with_conditions(moved, _shared_guards(reads, move.site))
    result, stretch = move.place(nest(loops, (moved,)), *move.legal_places(), index)
    for read in _reads_by_others(stretch.found, moved, move.outputs):
        stretch.require_recomputed(read)
    return result


def reverse_compute_at(func: PrimFunc, block: Block, loop: For, keep_unit_loops: bool, index: int) -> PrimFunc:
    move = _Move(func, block, loop)
    writes = [write for buffer in move.inputs for write in move.found.writes(buffer) if loop in write.site.path]
    if not writes or writes[0].position > move.instance.position:
        advice = "To move a producer to its consumers, use compute_at."
        raise Refusal(f'loop {loop.var.name} holds no producer of block "{block.name}"', loop, advice)
    for access in (access for buffer in move.outputs for access in move.stretch.accesses(buffer)):
        if block not in access.site.path:
            verb = "writes" if access.is_write else "reads"
            raise Refusal(f"{block_name(access)} {verb} {access.buffer.name} on the way there", access.site.block)
    if not covers_domain(move.found, block, move.stretch.depth):
        raise Refusal(f'block "{block.name}" runs on only a part of its domain', block)
    last = writes[-1]
    loops, moved = move.loops_for([last], False, keep_unit_loops)
    result, stretch = move.place(nest(loops, (moved,)), *move.legal_places(), index)
    if missing := _conditions_for_inputs(stretch, moved, last.buffer, len(move.site.loops)):
        moved = _with_conditions(moved, missing)
        result, stretch = move.place(nest(loops, (moved,)), *move.legal_places(), index)
    require_pure(stretch.found, moved)
    move.require_settled_inputs(stretch, moved)
    if not covers_domain(stretch.found, moved, stretch.depth):
        raise Refusal(f'loop {loop.var.name} does not produce all that block "{block.name}" needs', loop)
    return result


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
    return missing
