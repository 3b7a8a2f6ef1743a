"""Conditions under which a computation can move: every read must still see the value that it saw."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treadle.analysis.accesses import Access, Footprint, Site, footprint
from treadle.analysis.coverage import fresh_depth
from treadle.analysis.dependence import disjoint, distances
from treadle.ir.expr import Buffer
from treadle.ir.stmt import Allocate, AxisKind, Block, PrimFunc
from treadle.ir.visit import walk
from treadle.schedule.instances import loops_feeding, require_pure
from treadle.schedule.tree import Refusal, find_block


def scope_footprint(func: PrimFunc, scope: Block | None) -> Footprint:
    """The accesses of a scope, in terms of what its statements can see. `scope` may be from an earlier version."""
    return footprint(func if scope is None else find_block(func, scope.identity) or scope)


def outside_buffers(block: Block, accesses: Iterable[Access], write: bool) -> list[Buffer]:
    local = {stmt.buffer for stmt in walk((block,)) if isinstance(stmt, Allocate)}
    return list(dict.fromkeys(a.buffer for a in accesses if a.is_write == write and a.buffer not in local))


def block_name(access: Access) -> str:
    return f'block "{access.site.block.name}"' if access.site.block else "a statement outside any block"


@dataclass(frozen=True)
class Stretch:
    """The statements that a move crosses, in one iteration of the `depth` loops around them all."""

    found: Footprint
    depth: int
    first: int
    last: int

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
        writes = [write for write in self.writes(read.buffer) if not disjoint(write, read, self.depth)]
        for write in writes:
            if write.position > read.position:
                raise Refusal(
                    f"{block_name(write)} writes {read.buffer.name} after {block_name(read)} reads it", write.site.block
                )
        shared = [write.site.shared_depth(read.site) - self.depth for write in writes]
        if not all(
            distance == 0 for w, n in zip(writes, shared) if n > 0 for distance in distances(w, read, self.depth, n)
        ):
            self.require_recomputed(read)

    def require_recomputed(self, read: Access) -> None:
        """The read sees a finished result of one pure block, whose own inputs are settled."""
        writes = self.writes(read.buffer)
        name, reader = read.buffer.name, block_name(read)
        producer = next((stmt for stmt in writes[0].site.path if isinstance(stmt, Block)), None)
        if producer is None or any(producer not in write.site.path for write in writes):
            raise Refusal(f"more than one block writes {name}, so {reader} may see it unfinished", read.site.block)
        require_pure(self.found, producer)
        instance = self.found.instances[producer.identity]
        summed = loops_feeding(instance, producer, AxisKind.REDUCE)
        for var, _, _ in instance.site.loops[: instance.site.shared_depth(read.site)]:
            if var in summed:
                advice = "Use a loop outside the reduction, or reorder the reduction inward."
                raise Refusal(f'block "{producer.name}" is still summing {name} over loop {var.name}', producer, advice)
        if not self.is_produced(read):
            raise Refusal(
                f'{reader} may read elements of {name} that block "{producer.name}" has not written', producer
            )
        for access in self.found.under(producer):
            if not access.is_write and not any(producer in write.site.path for write in self.writes(access.buffer)):
                self.require_settled(access)

    def is_produced(self, read: Access) -> bool:
        return fresh_depth(self.writes(read.buffer), read, least=self.depth) is not None


def require_sole_writer(found: Footprint, block: Block, buffer: Buffer) -> None:
    for write in found.writes(buffer):
        if block not in write.site.path:
            raise Refusal(
                f'{block_name(write)} writes {buffer.name} too, not only block "{block.name}"', write.site.block
            )


def require_intermediate(func: PrimFunc, scope: Block | None, block: Block, buffer: Buffer) -> None:
    """Nothing outside the scope can see the buffer."""
    owner = func if scope is None else scope
    if not any(isinstance(stmt, Allocate) and stmt.buffer is buffer for stmt in owner.body):
        advice = "Use cache_write first, or move its producers with the reverse_ primitives."
        what = "a parameter of the function" if buffer in func.buffers else "not allocated in its scope"
        raise Refusal(f'block "{block.name}" writes {buffer.name}, which is {what}', block, advice)
