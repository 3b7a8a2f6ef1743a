"""Primitives that stage a buffer through a copy."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import Access, Footprint, Site
from treadle.analysis.coverage import fresh_depth
from treadle.analysis.regions import outer_site, outside_accesses, swept_region
from treadle.ir.expr import Buffer
from treadle.ir.stmt import Allocate, Block, Body, For, PrimFunc, Stmt
from treadle.ir.visit import replace_buffers, walk
from treadle.schedule.dataflow import block_name, scope_footprint
from treadle.schedule.stages import copy_stage
from treadle.schedule.tree import Refusal, plain_position, position_of, replaced, unused_name, with_allocation


def nth_buffer(block: Block, index: int, write: bool) -> Buffer:
    buffers = list(outside_accesses(block, write))
    if not 0 <= index < len(buffers):
        listed = ", ".join(f"{number}: {buffer.name}" for number, buffer in enumerate(buffers)) or "nothing"
        raise Refusal(
            f'block "{block.name}" has no buffer {index}; it {"writes" if write else "reads"} {listed}', block
        )
    return buffers[index]


def cache_read(
    func: PrimFunc, block: Block, index: int, storage: str, consumers: Sequence[Block]
) -> tuple[PrimFunc, Block]:
    buffer, scope = nth_buffer(block, index, write=False), plain_position(func, block).scope
    found = _footprint_with(func, scope, buffer)
    consumers = list(dict.fromkeys(consumers)) or _fellow_readers(found, block, buffer)
    for consumer in consumers:
        if plain_position(func, consumer).scope is not scope:
            raise Refusal(f'blocks "{block.name}" and "{consumer.name}" are not in the same scope', consumer)
    reads = [access for access in found.under(*consumers) if access.buffer is buffer]
    if not reads:
        raise Refusal(f"none of the consumer blocks reads {buffer.name}", block)
    depth = _depth_for(func, reads[0], [*reads, *found.writes(buffer)], buffer)
    first, last = reads[0].site.path[depth], reads[-1].site.path[depth]
    crossed = found.under(first, last)
    for write in found.writes(buffer):
        if crossed[0].position <= write.position <= (
            reads[-1].position if last in consumers else crossed[-1].position
        ) or (not set(consumers).isdisjoint(write.site.path)):
            advice = "Name the blocks that can share one copy in consumer_blocks."
            raise Refusal(
                f"{block_name(write)} changes {buffer.name} while the copy is in use", write.site.block, advice
            )
    cache = _cache_for(func, buffer, storage)
    stage, copy = copy_stage(cache.name, cache, buffer, swept_region(reads, depth), outer_site(reads[0].site, depth))
    changes: dict[Stmt, Body] = {consumer: replace_buffers((consumer,), {buffer: cache}) for consumer in consumers}
    changes[first] = (*stage, *replaced(PrimFunc((), (first,)), changes).body)
    return with_allocation(replaced(func, changes), scope, cache), copy


def cache_write(func: PrimFunc, block: Block, index: int, storage: str) -> tuple[PrimFunc, Block]:
    buffer, scope = nth_buffer(block, index, write=True), plain_position(func, block).scope
    found = _footprint_with(func, scope, buffer)
    site = found.instances[block.identity].site
    others = [access for access in found.by_buffer[buffer] if block not in access.site.path]
    depth = max(site.shared_depth(access.site) for access in others) if others else 0
    depth = max(depth, _depth_for(func, found.under(block)[0], [], buffer))
    child = site.path[depth]
    accesses = [access for access in found.under(child) if access.buffer is buffer]
    cache = _cache_for(func, buffer, storage)
    outer = outer_site(site, depth)
    region = swept_region([access for access in accesses if access.is_write], depth)
    write_back, copy = copy_stage(cache.name, buffer, cache, region, outer)
    staged = (*replace_buffers((child,), {buffer: cache}), *write_back)
    result = with_allocation(replaced(func, {child: staged}), scope, cache)
    after = scope_footprint(result, scope)
    if any(fresh_depth(after.writes(cache), read, least=depth) is None for read in after.reads(cache)):
        # The block reads the old contents, or leaves some of the box as it was.
        fill, _ = copy_stage(
            unused_name(result, f"{cache.name}_fill"), cache, buffer, swept_region(accesses, depth), outer
        )
        result = with_allocation(replaced(func, {child: (*fill, *staged)}), scope, cache)
    return result, copy


def _footprint_with(func: PrimFunc, scope: Block | None, buffer: Buffer) -> Footprint:
    found = scope_footprint(func, scope)
    if buffer not in found.by_buffer or any(access.is_foreign for access in found.by_buffer[buffer] if buffer.strides):
        raise Refusal(f"{buffer.name} is a view, or is used by address with strides of its own", scope)
    return found


def _fellow_readers(found: Footprint, block: Block, buffer: Buffer) -> list[Block]:
    """The blocks of the scope that read what `block` does, with no write in between."""
    mine = next(access.position for access in found.under(block) if access.buffer is buffer)
    writes = [write.position for write in found.writes(buffer)]
    writers = {stmt for write in found.writes(buffer) for stmt in write.site.path}
    readers = {block: None}
    for read in found.reads(buffer):
        reader = next((stmt for stmt in read.site.path if not isinstance(stmt, For)), None)
        undisturbed = not any(min(mine, read.position) < write < max(mine, read.position) for write in writes)
        if isinstance(reader, Block) and reader not in writers and undisturbed:
            readers[reader] = None
    return list(readers)


def _depth_for(func: PrimFunc, anchor: Access, accesses: Sequence[Access], buffer: Buffer) -> int:
    """How many loops go around a copy: those that the buffer's writers share with it, or that hold the buffer."""
    sites: list[Site] = [access.site for access in accesses if access.is_write]
    depth = max((anchor.site.shared_depth(site) for site in sites), default=0)
    depth = min(depth, anchor.site.shared_depth(*(access.site for access in accesses if not access.is_write)))
    allocation = next((s for s in walk(func.body) if isinstance(s, Allocate) and s.buffer is buffer), None)
    holders = set(position_of(func, allocation).between) & set(anchor.site.path) if allocation else set()
    block = next(index for index, stmt in enumerate(anchor.site.path) if not isinstance(stmt, For))
    return min(max(depth, len(holders)), block)


def _cache_for(func: PrimFunc, buffer: Buffer, storage: str) -> Buffer:
    name = unused_name(func, f"{buffer.name}_{storage}")
    return replace(buffer, name=name, scope=storage, strides=None, elem_offset=None)
