"""Primitives that stage a buffer through a copy."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import Footprint, footprint
from treadle.analysis.coverage import fresh_depth, is_always_fresh
from treadle.analysis.regions import swept_region
from treadle.analysis.sites import Access
from treadle.ir.expr import Buffer
from treadle.ir.stmt import Allocate, Block, Body, For, PrimFunc, Stmt
from treadle.ir.visit import replace_buffers
from treadle.scheduling.legality.dataflow import Stretch, scope_footprint
from treadle.scheduling.primitives.buffers import nth_buffer, with_allocation, with_declarations
from treadle.scheduling.primitives.stages import copy_stage
from treadle.scheduling.tree import (
    Refusal,
    current,
    path_to,
    plain_position,
    replaced,
    replaced_in,
    statements,
    unused_name,
)


def cache_read(
    func: PrimFunc, block: Block, index: int, storage: str, consumers: Sequence[Block]
) -> tuple[PrimFunc, Block]:
    buffer, scope = nth_buffer(block, index, write=False), plain_position(func, block).scope
    found = _footprint_with(func, scope, buffer)
    consumers = list(dict.fromkeys(consumers)) or _fellow_readers(func, found, block, buffer)
    for consumer in consumers:
        if plain_position(func, consumer).scope is not scope:
            reason = f'blocks "{block.name}" and "{consumer.name}" are not in the same scope'
            raise Refusal(reason, consumer, "Give it a cache_read of its own.")
    reads = _accesses(found, consumers, buffer)
    if not reads:
        raise Refusal(f"none of the consumer blocks reads {buffer.name}", block, "Name one that does.")
    if write := _write_during_use(func, found, consumers, buffer):
        advice = "Name the blocks that can share one copy in consumer_blocks."
        raise Refusal(f"{write.author} changes {buffer.name} while the copy is in use", write.site.path[-1], advice)
    depth = _read_depth(func, found, reads)
    first, cache = reads[0].site.path[depth], _cache_for(func, buffer, storage)
    stage, copy = copy_stage(cache.name, cache, buffer, swept_region(reads, depth), reads[0].site.outer(depth))
    changes: dict[Stmt, Body] = {consumer: replace_buffers((consumer,), {buffer: cache}) for consumer in consumers}
    inside = {stmt: new for stmt, new in changes.items() if first in path_to(func, stmt)}
    changes[first] = (*stage, *replaced_in(first, inside))
    result = with_declarations(func, replaced(func, changes), buffer, cache)
    return with_allocation(result, scope, cache), copy


def cache_write(
    func: PrimFunc, block: Block, index: int, storage: str, consumers: Sequence[Block] = ()
) -> tuple[PrimFunc, Block]:
    buffer = nth_buffer(block, index, write=True)
    result, cache, (copy, *_) = _with_write_back(func, block, buffer, storage, always_fill=False)
    for consumer in dict.fromkeys(consumers):
        result = _reading_cache(result, current(result, consumer), copy, buffer, cache)
    return with_declarations(func, result, buffer, cache), copy


def cache_inplace(func: PrimFunc, block: Block, index: int, storage: str) -> tuple[PrimFunc, Block, Block]:
    buffer = nth_buffer(block, index, write=False)
    if not footprint(block).writes(buffer):
        raise Refusal(f'block "{block.name}" reads {buffer.name}, but does not write it', block)
    result, cache, (write_back, fill) = _with_write_back(func, block, buffer, storage, always_fill=True)
    return with_declarations(func, result, buffer, cache), fill, write_back


def _with_write_back(
    func: PrimFunc, block: Block, buffer: Buffer, storage: str, always_fill: bool
) -> tuple[PrimFunc, Buffer, list[Block]]:
    """Has the block work in a cache. Gives that too, the block that copies it back, and any that fills it first."""
    scope = plain_position(func, block).scope
    found = _footprint_with(func, scope, buffer)
    site = found.instances[block.identity].site
    others = [access for access in found.by_buffer[buffer] if block not in access.site.path]
    depth = max([owning_depth(func, buffer, site.path), *(site.shared_depth(access.site) for access in others)])
    child, cache = site.path[depth], _cache_for(func, buffer, storage)
    accesses = _accesses(found, [child], buffer)
    written = swept_region([access for access in accesses if access.is_write], depth)
    write_back, copy = copy_stage(cache.name, buffer, cache, written, site.outer(depth))
    staged = (*replace_buffers((child,), {buffer: cache}), *write_back)
    result = with_allocation(replaced(func, {child: staged}), scope, cache)
    after = scope_footprint(result, scope)
    if always_fill or not is_always_fresh(after, cache, depth):
        # The block reads the old contents, or leaves some of the box as it was.
        name = unused_name(result, f"{cache.name}_fill")
        fill, filler = copy_stage(name, cache, buffer, swept_region(accesses, depth), site.outer(depth))
        return with_allocation(replaced(func, {child: (*fill, *staged)}), scope, cache), cache, [copy, filler]
    return result, cache, [copy]


def _reading_cache(func: PrimFunc, consumer: Block, write_back: Block, buffer: Buffer, cache: Buffer) -> PrimFunc:
    """Has a consumer read the cache, which must hold what the write-back has put in the buffer."""
    scope, advice = plain_position(func, write_back).scope, "Leave it out of consumer_blocks."
    found = scope_footprint(func, scope)
    reads = _accesses(found, [consumer], buffer) if plain_position(func, consumer).scope is scope else []
    if not reads or any(read.is_write for read in reads):
        raise Refusal(f'block "{consumer.name}" is not a consumer of {buffer.name} in the same scope', consumer, advice)
    copied = _accesses(found, [write_back], buffer)
    for read in reads:
        depth = fresh_depth(copied, read)
        if depth is None:
            raise Refusal(f"{read.author} may read elements of {buffer.name} that the cache lacks", consumer, advice)
        stretch = Stretch.around(found, depth, [copied[0].site, read.site])
        for write in stretch.writes(buffer):
            if write_back not in write.site.path:
                raise Refusal(f"{write.author} changes {buffer.name}, but not its cache", write.site.path[-1], advice)
    return replaced(func, {consumer: replace_buffers((consumer,), {buffer: cache})})


def _footprint_with(func: PrimFunc, scope: Block | None, buffer: Buffer) -> Footprint:
    found = scope_footprint(func, scope)
    for access in found.by_buffer[buffer] if buffer.strides else ():
        if access.is_foreign:
            reason = f"{access.author} passes on the address of {buffer.name}, whose strides a copy would not have"
            raise Refusal(reason, access.site.path[-1], "Declare it without strides.")
    return found


def _accesses(found: Footprint, stmts: Sequence[Stmt], buffer: Buffer) -> list[Access]:
    return [access for access in found.under(*stmts) if access.buffer is buffer]


def _fellow_readers(func: PrimFunc, found: Footprint, block: Block, buffer: Buffer) -> list[Block]:
    """`block`, and the other blocks of its scope that can read from the same copy."""
    scope, readers = plain_position(func, block).scope, [block]
    for read in found.reads(buffer):
        reader = next((stmt for stmt in read.site.path if not isinstance(stmt, For)), None)
        in_body = scope is None or read.site.path[0] in scope.body
        if not isinstance(reader, Block) or reader in readers or not in_body:
            continue
        if not _write_during_use(func, found, [*readers, reader], buffer):
            readers.append(reader)
    return readers


def _write_during_use(func: PrimFunc, found: Footprint, consumers: Sequence[Block], buffer: Buffer) -> Access | None:
    """A write from the copy's place to the end of the last statement there that uses it."""
    reads = _accesses(found, consumers, buffer)
    depth = _read_depth(func, found, reads)
    crossed = found.under(reads[0].site.path[depth], reads[-1].site.path[depth])
    return next((w for w in found.writes(buffer) if crossed[0].position <= w.position <= crossed[-1].position), None)


def _read_depth(func: PrimFunc, found: Footprint, reads: Sequence[Access]) -> int:
    """How many loops go around a copy for these reads: those that a writer shares with them all."""
    buffer, site = reads[0].buffer, reads[0].site
    depth = max((site.shared_depth(write.site) for write in found.writes(buffer)), default=0)
    plain = next(index for index, stmt in enumerate(site.path) if not isinstance(stmt, For))
    depth = min(depth, plain, site.shared_depth(*(read.site for read in reads)))
    return max(depth, owning_depth(func, buffer, site.path))


def owning_depth(func: PrimFunc, buffer: Buffer, path: Sequence[Stmt]) -> int:
    """How many statements of a path lie around the buffer's allocation."""
    allocation = next((s for s in statements(func.body) if isinstance(s, Allocate) and s.buffer is buffer), None)
    return len(set(path_to(func, allocation)) & set(path)) if allocation else 0


def _cache_for(func: PrimFunc, buffer: Buffer, storage: str) -> Buffer:
    name = unused_name(func, f"{buffer.name}_{storage}")
    return replace(buffer, name=name, scope=storage, strides=None, elem_offset=None)
