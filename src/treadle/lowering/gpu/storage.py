"""Deciding where each buffer of a launch lives, and how small it can be.

In the program, each iteration of a loop that carries no value in a buffer has a copy of it. In the hardware, a thread
has its own local memory, a block has its own shared memory, and there is one global memory. Where the hardware has
fewer copies than the program, the iterations must fill theirs alike, or use different parts; where it has more, each
must keep to the elements that it wrote.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle import dtype as dt
from treadle.analysis.coverage import private_depth
from treadle.analysis.dependence import distances
from treadle.analysis.sites import Access, Site
from treadle.analysis.structure import loads_in, sole_store
from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import ZERO, Buffer, Const, Expr, Var, product, static
from treadle.ir.gpu_builtins import FRAGMENT_SCOPES, is_warp_operation
from treadle.ir.stmt import For
from treadle.ir.visit import same
from treadle.lowering.gpu.nests import AXES, BLOCK_AXES, THREAD_AXES, LaunchError, Nest, is_virtual
from treadle.lowering.gpu.variation import Variations
from treadle.lowering.kernel.alignment import Alignment, aligned
from treadle.lowering.kernel.compaction import smallest_box

_MOST_IMPLICIT_LOCAL_BYTES = 4096
"""The largest buffer of a thread's own that becomes local without being asked to."""
_MOST_LOCAL_BYTES = 512 << 10


@dataclass(frozen=True)
class Home:
    """`tile` holds the old buffer from `origin` on. `buffer` has a tile for each value of `copies`."""

    buffer: Buffer
    tile: Buffer
    origin: tuple[Expr, ...]
    copies: tuple[Expr, ...] = ()
    owner: Var | None = None
    """The loop that it is allocated in, if it is local and that is not the whole kernel."""
    merged: frozenset[For] = frozenset()
    """The bound loops whose iterations had a copy each, and now have one between them."""

    def element(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        return (*self.copies, *(index - start for index, start in zip(indices, self.origin)))


def level_of(buffer: Buffer) -> str:
    """Which memory a buffer's scope asks for: "global", "shared" or "local"."""
    level = "local" if buffer.scope.startswith(FRAGMENT_SCOPES) else buffer.scope.partition(".")[0]
    if level not in ("global", "shared", "local"):
        raise LaunchError(f'{buffer.name} has the scope {buffer.scope!r}; a GPU has "global", "shared" and "local"')
    return level


def copied_axes(buffer: Buffer) -> tuple[str, ...]:
    """The axes along which the hardware has a copy of the buffer for each index."""
    return {"global": (), "shared": BLOCK_AXES, "local": AXES}[level_of(buffer)]


def plan_home(nest: Nest, variations: Variations, buffer: Buffer, own_depth: int, alignment: Alignment | None) -> Home:
    """For a buffer that is allocated inside `own_depth` loops, and is no parameter."""
    accesses, everywhere = nest.by_buffer[buffer], nest.found.by_buffer[buffer]
    host_depth, is_global = nest.host_depth(accesses[0]), level_of(buffer) == "global"
    depth = max(own_depth, private_depth(nest.found, buffer))
    if len(accesses) < len(everywhere) or depth < host_depth:
        if not is_global:
            raise _outlives_launch(buffer, everywhere)
        depth = 0
    private = {var for var, _, _ in accesses[0].site.loops[host_depth:depth]}
    loops = [stmt for stmt in accesses[0].site.path if isinstance(stmt, For) and stmt.var in private]
    bound = [loop for loop in loops if loop.thread]
    if is_global and not bound:
        return Home(buffer, buffer, (ZERO,) * len(buffer.shape))

    merged = [loop for loop in bound if loop.thread not in BLOCK_AXES] if level_of(buffer) == "shared" else []
    for loop in merged:
        _require_one_copy_suffices(nest, variations, loop, accesses)
    for axis in copied_axes(buffer):
        _require_own_elements(nest, axis, private, accesses)
    axes = [loop.thread for loop in bound] if is_global else copied_axes(buffer)
    fixed = {index for axis, index in nest.indices.items() if axis in axes}
    fixed |= private - {loop.var for loop in merged}
    tile, origin = _tile(nest, accesses, fixed)
    tile = tile if is_global else replace(tile, shape=tuple(map(_constant_if_bounded, tile.shape)))
    tile = aligned(tile, alignment) if alignment else tile

    if is_global and _can_be_local(nest, tile, bound):
        tile = replace(tile, scope="local")
    if level_of(tile) == "global":
        counted = [loop for loop in bound if is_virtual(loop) or loop is nest.loop_on(accesses[0], str(loop.thread))]
    else:
        _require_fixed_size(tile, accesses)
        counted = [loop for loop in bound if is_virtual(loop) and loop not in merged and buffer in variations[loop]]
    owners = [loop.var for loop in loops if not loop.thread and level_of(tile) == "local"]
    counts = [nest.extents.get(str(loop.thread), loop.extent) for loop in counted]
    copies = tuple(nest.unify(loop.var - nest.range_of(loop)[0]) for loop in counted)
    return Home(_stacked(tile, counts), tile, origin, copies, owners[-1] if owners else None, frozenset(merged))


def _tile(nest: Nest, accesses: Sequence[Access], fixed: set[Var]) -> tuple[Buffer, tuple[Expr, ...]]:
    """The box that is touched while the `fixed` variables stand still."""
    buffer = accesses[0].buffer
    escapes = any(access.is_foreign and not is_warp_operation(access.site.path[-1]) for access in accesses)
    if buffer.strides or escapes:
        return buffer, (ZERO,) * len(buffer.shape)
    ordered = []
    for access in map(nest.unified, accesses):
        loops = sorted(access.site.loops, key=lambda loop: loop[0] not in fixed)
        site = Site((), (*access.site.given, *loops), access.site.conditions, access.site.path)
        ordered.append(replace(access, site=site))
    depth = sum(var in fixed for var, _, _ in nest.unified(accesses[0]).site.loops) + nest.host_depth(accesses[0])
    return smallest_box(ordered, depth)


def _constant_if_bounded(size: Expr) -> Expr:
    """One such as `12 - k`, which is less than a tile, is reserved at its largest."""
    analyzer = Analyzer()
    most = analyzer.bounds(analyzer.linear(size))[1]
    return Const(max(int(most), 0)) if most <= _MOST_LOCAL_BYTES else size


def _stacked(tile: Buffer, counts: Sequence[Expr]) -> Buffer:
    if not counts:
        return tile
    strides = tile.strides
    if strides:
        size = strides[0] * tile.shape[0]
        strides = (*(product(counts[axis + 1 :]) * size for axis in range(len(counts))), *strides)
    return replace(tile, shape=(*counts, *tile.shape), strides=strides)


def _bytes(buffer: Buffer) -> int | None:
    return static(product(buffer.shape) * dt.itemsize(buffer.dtype))


def _can_be_local(nest: Nest, tile: Buffer, bound: Sequence[For]) -> bool:
    """Whether a buffer of no special scope is small, and one thread's alone."""
    size, axes = _bytes(tile), {loop.thread for loop in bound}
    return size is not None and size <= _MOST_IMPLICIT_LOCAL_BYTES and axes >= nest.indices.keys()


def _require_fixed_size(tile: Buffer, accesses: Sequence[Access]) -> None:
    size, author = _bytes(tile), accesses[0].author
    cure = "Split its loops by constants, and move it further in with compute_at"
    if size is None:
        raise LaunchError(f"{author} keeps {tile.name} in {tile.scope} memory, but its size is symbolic. {cure}")
    if level_of(tile) == "local" and size > _MOST_LOCAL_BYTES:
        raise LaunchError(f"{author} needs {size:,} bytes of local memory in each thread for {tile.name}. {cure}")


def _outlives_launch(buffer: Buffer, accesses: Sequence[Access]) -> LaunchError:
    return LaunchError(
        f"{accesses[0].author} writes {buffer.name} in one launch and {accesses[-1].author} uses it in another, but "
        f"{buffer.scope} memory lasts only for one. Bring the two into one nest with compute_at or "
        'reverse_compute_at, or use the scope "global"'
    )


def _require_one_copy_suffices(nest: Nest, variations: Variations, loop: For, accesses: Sequence[Access]) -> None:
    if accesses[0].buffer not in variations[loop] or _is_plain_copy(nest, accesses):
        return
    depth = len(nest.found.loop_sites[loop.var].loops) - 1
    for write in (access for access in accesses if access.is_write):
        if any(distances(write, other, depth, 1) != (0,) for other in accesses):
            raise LaunchError(
                f"{write.author} has a race: the threads of loop {loop.var.name} ({loop.thread}) may put different "
                f'values in the same {write} of shared memory. Use the scope "local" for what is each thread\'s own, '
                "or bind the loops before compute_at, so that the threads fill one tile together"
            )


def _is_plain_copy(nest: Nest, accesses: Sequence[Access]) -> bool:
    """Whether each element gets the same value whichever thread writes it, so that their tiles may overlap."""
    writes = [access for access in accesses if access.is_write]
    block = writes[0].site.block if len(writes) == 1 else None
    store = block and sole_store(block)
    if not (block and store):
        return False
    axes = [axis.var for axis in block.axes]
    is_constant = not any(a.is_write for load in loads_in(store.value) for a in nest.by_buffer.get(load.buffer, ()))
    inner = {var for var, _, _ in writes[0].site.loops} | nest.found.locals
    return same(store.indices, axes) and is_constant and store.value.vars.isdisjoint(inner)


def _require_own_elements(nest: Nest, axis: str, private: set[Var], accesses: Sequence[Access]) -> None:
    """What is written in a loop on the axis, and outlasts the iteration, is read by the same index of that axis."""
    for write in (access for access in accesses if access.is_write):
        loop = nest.loop_on(write, axis)
        if loop is None or loop.var in private or static(nest.extents[axis]) == 1:
            continue
        for other in accesses:
            level = nest.level(axis)
            if distances(nest.unified(write), nest.unified(other), 0, level + 1)[level] != 0:
                who, scope = ("thread", "shared") if axis in THREAD_AXES else ("block", "global")
                raise LaunchError(
                    f"{other.author} may use elements of {write.buffer.name} that {write.author} wrote in another "
                    f"{who} ({axis}), but each {who} has its own {write.buffer.scope} memory. Use the scope "
                    f'"{scope}", or move the producer inside loop {loop.var.name} with compute_at'
                )
