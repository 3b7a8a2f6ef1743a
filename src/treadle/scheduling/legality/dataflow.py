"""Conditions under which a computation can move: every read must still see the value that it saw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from treadle.analysis.accesses import Footprint, footprint
from treadle.analysis.coverage import fresh_depth, reaches_all
from treadle.analysis.dependence import disjoint, distances, iterations_since
from treadle.analysis.sites import Access, Site
from treadle.analysis.views import views_stand_alone
from treadle.ir.expr import Buffer, conjunction, only_of_sizes
from treadle.ir.stmt import Allocate, AxisKind, Block, PrimFunc
from treadle.scheduling.legality.instances import require_pure
from treadle.scheduling.legality.sums import is_summed_by, loops_feeding
from treadle.scheduling.tree import Refusal, current

SEPARATE_BUFFERS = "Give each stage a buffer of its own."


def scope_footprint(func: PrimFunc, scope: Block | None) -> Footprint:
    """The accesses of a scope, in terms of what its statements can see. `scope` may be from an earlier version."""
    if scope is None:
        return footprint(func)
    scope = current(func, scope)
    return footprint(replace(scope, matches=()) if scope.matches and views_stand_alone(func, scope) else scope)


@dataclass(frozen=True)
class Stretch:
    """The statements that a move crosses, in one iteration of the `depth` loops around them all."""

    found: Footprint
    depth: int
    first: int
    last: int
    _trusted: set[Block] = field(default_factory=set, init=False)  # the blocks that `_require_repeatable` has passed

    @staticmethod
    def around(found: Footprint, depth: int, sites: Sequence[Site]) -> Stretch:
        """From the first to the last of the sites, which share `depth` loops, and all of any nest that they are in."""
        inside = found.under(*(site.path[min(depth, len(site.path) - 1)] for site in sites))
        positions = [access.position for access in inside]
        return Stretch(found, depth, min(positions, default=0), max(positions, default=-1))

    def accesses(self, buffer: Buffer) -> list[Access]:
        return [access for access in self.found.by_buffer.get(buffer, ()) if self.first <= access.position <= self.last]

    def writes(self, buffer: Buffer) -> list[Access]:
        return [access for access in self.accesses(buffer) if access.is_write]

    def require_settled(self, read: Access) -> None:
        """The read sees the value that its element has when the stretch ends, or one computed in the same way."""
        for write in self.writes(read.buffer):
            if self._is_over_by(write, read) or disjoint(write, read, self.depth):
                continue
            if write.position > read.position:
                reason = f"{write.author} writes {read.buffer.name} after {read.author} reads it"
                raise Refusal(reason, write.site.path[-1])
            self.require_recomputed(read)

    def _is_over_by(self, write: Access, read: Access) -> bool:
        """Whether the write never touches an element after the read has: in no shared loop is its iteration later."""
        if write.position > read.position:
            return False
        shared = read.site.loops[self.depth : write.site.shared_depth(read.site)]
        in_each = not shared or all(
            distance == 0 or (read.site.conditions and read.site.analyzer.prove(var >= start + extent - 1))
            for (var, start, extent), distance in zip(shared, distances(write, read, self.depth, len(shared)))
        )
        return in_each or (bool(read.site.conditions) and is_summed_by(self.found, write, read, self.depth))

    def require_recomputed(self, read: Access) -> None:
        """The read sees a finished result of one pure block, whose own inputs are settled."""
        name, first = read.buffer.name, self.writes(read.buffer)[0]
        producer = next((stmt for stmt in first.site.path if isinstance(stmt, Block)), None)
        if producer is None:
            raise Refusal(f"{first.author} writes {name}", first.site.path[-1], "Put it in a block.")
        self._require_repeatable(producer)
        instance = self.found.instances[producer.identity]
        summed = loops_feeding(instance, producer, AxisKind.REDUCE)
        for var, _, _ in instance.site.loops[: instance.site.shared_depth(read.site)]:
            if var in summed:
                raise Refusal(f'block "{producer.name}" is still summing {name} over loop {var.name}', producer)
        # If a sum is empty its block writes nothing, wherever it is.
        lengths = (extent for var, _, extent in instance.site.loops if var in summed)
        terms = conjunction(length > 0 for length in lengths if length.vars and only_of_sizes(length))
        if not self.is_produced(replace(read, site=read.site.assuming(terms))):
            reason = f'{read.author} may read elements of {name} that block "{producer.name}" has not written'
            raise Refusal(reason, producer)

    def _require_repeatable(self, producer: Block) -> None:
        """An instance of the block leaves the same values whenever it runs in the stretch."""
        if producer in self._trusted:
            return
        outputs = footprint(producer).outside(write=True)
        for buffer in outputs:
            require_sole_writer(self.writes(buffer), producer)
        require_pure(self.found, producer)
        self.require_settled_inputs(producer)
        self._trusted.add(producer)

    def require_settled_inputs(self, block: Block) -> None:
        written = {access.buffer for access in self.found.under(block) if access.is_write}
        for access in self.found.under(block):
            if access.buffer not in written:
                self.require_settled(access)

    def is_produced(self, read: Access) -> bool:
        """Whether the element that is read has been written earlier in the stretch."""
        writes = self.writes(read.buffer)
        is_fresh = fresh_depth(writes, read, least=self.depth) is not None
        return is_fresh or any(self._has_swept_past(write, read) for write in writes)

    def _has_swept_past(self, write: Access, read: Access) -> bool:
        """Whether a write goes through the whole buffer, in loops that the read shares, and is never behind it."""
        shared = write.site.shared_depth(read.site)
        if write.position > read.position or shared <= self.depth or not all(x.exact for x in read.indices):
            return False
        lead = iterations_since(write, read.indices, self.depth, shared)
        return lead is not None and read.site.analyzer.prove(lead >= 0) and reaches_all(write, self.depth)


def require_sole_writer(writes: Sequence[Access], block: Block) -> None:
    for write in writes:
        if block not in write.site.path:
            reason = f'{write.author} writes {write.buffer.name} too, not only block "{block.name}"'
            raise Refusal(reason, write.site.path[-1], f"{SEPARATE_BUFFERS} Use decompose_reduction last.")


def require_intermediate(func: PrimFunc, scope: Block | None, block: Block, buffer: Buffer) -> None:
    """Nothing outside the scope can see the buffer."""
    owner = func if scope is None else scope
    if not any(isinstance(stmt, Allocate) and stmt.buffer is buffer for stmt in owner.body):
        what = "a parameter of the function" if buffer in func.buffers else "not allocated in its scope"
        raise Refusal(f'block "{block.name}" writes {buffer.name}, which is {what}', block)
