"""The sizes of a matrix product's tiles and blocks, from its shape and from the target's registers and caches."""

import math

from treadle import dtype as dt
from treadle.schedules.context import Context, size, stride, volume
from treadle.schedules.steps.gemm import Gemm
from treadle.schedules.steps.tiling import Blocking, Order, Tile

_LATENCY = 4
"""Cycles from one multiply-add to the next on the same register. Two start in each cycle, and so do two loads."""

_TALLEST = 14

ENOUGH_TASKS = 8
"""Fewer tasks than this share out badly among threads."""


def plan_blocking(ctx: Context, gemm: Gemm, lanes: int, may_unroll: bool) -> Blocking:
    rows = size(gemm.m.extent) if gemm.m else 1
    columns, item = gemm.group or size(gemm.n.extent), dt.itemsize(gemm.b.dtype)
    tile, cache = choose_tile(ctx, rows, columns, lanes, most_rows(gemm)), ctx.target.l2_bytes
    tiles, panels = -(-rows // tile.rows), -(-size(gemm.n.extent) // tile.columns)
    batch, images = volume(gemm.batch), volume(gemm.images)
    left_bytes, right_bytes = (size(*load.buffer.shape) * item for load in (gemm.a, gemm.b))
    panel_bytes = volume(gemm.k) * tile.columns * item
    # The panel in use, the next one and the left operand share the cache.
    blocks = panel_bytes * 8 // cache if panel_bytes * 3 > cache and tiles > 1 else 1
    blocks = ctx.choose("blocks", blocks, [n for n in (1, 2, 4, 8, 16) if n == 1 or panel_bytes >= n * 8192])
    unroll = plan_unrolling(ctx) if may_unroll else 1

    # A right operand that changes is better packed by the task that uses its panel.
    is_stored = gemm.a.buffer in ctx.func.buffers and ctx.is_constant(gemm.b.buffer)
    if gemm.m and gemm.m.extent.vars and is_stored and batch * images == 1 and panels * 2 >= ENOUGH_TASKS:
        # A typical number of rows is one chunk. Far more would leave the cache between one panel and the next.
        return Blocking(tile, Order.ROWS, ctx.choose("chunk", tiles, (tiles // 2, tiles * 2)), blocks, unroll, True)

    by_rows = right_bytes < left_bytes and tiles * images >= ENOUGH_TASKS
    order = Order.BATCH if batch >= ENOUGH_TASKS else Order.ROWS if by_rows else Order.PANELS
    order = ctx.choose("order", order, [Order.PANELS, *[Order.ROWS] * (tiles > 1), *[Order.BATCH] * (batch > 1)])
    prefetch, chunk = tiles * images > 1, 0
    if order is Order.ROWS:
        # A chunk's rows of the left operand and of the result stay in the cache for all the panels. If the right
        # operand does not stay there too, the chunk must be large enough to pay for fetching it.
        tile_bytes = tile.rows * (left_bytes // (batch * images * rows) + size(gemm.n.extent) * item)
        prefetch = right_bytes * 3 > cache
        most = min(max(cache // 4 // tile_bytes, 16 if prefetch else 1), tiles * images * batch // ENOUGH_TASKS // 2)
        chunks = (even_part(tiles, n) for n in (1, 2, 4, 8, 16, 32, 64))
        chunk = ctx.choose("chunk", even_part(tiles, max(most, 1)), chunks)
    elif order is Order.PANELS:
        pieces = min(tiles, -(-ENOUGH_TASKS // max(panels * batch, 1)))
        pieces = ctx.choose("pieces", pieces, (n for n in (1, 2, 4) if n <= tiles))
        chunk = -(-tiles // pieces) if pieces > 1 else 0
    return Blocking(tile, order, chunk, blocks, unroll, ctx.choose("prefetch", prefetch, (False, True)))


def choose_tile(ctx: Context, rows: int, columns: int, lanes: int, tallest: int) -> Tile:
    """The options are the next few, and the best of any other width however tall, since caches favour some."""
    best, *others = register_tiles(rows, columns, lanes, tile_registers(ctx), tallest)
    ranked = register_tiles(rows, columns, lanes, tile_registers(ctx), _TALLEST)
    widths = {tile.columns: tile for tile in reversed(ranked) if tile.columns > lanes}
    return ctx.choose("tile", best, [*others[:3], *widths.values()])


def plan_unrolling(ctx: Context) -> int:
    """How many steps of the sum. The loop's own instructions count most when two threads share a core."""
    return ctx.choose("unroll", 4, (1, 2, 8))


def most_rows(gemm: Gemm) -> int:
    """Rows a multiple of 4,096 bytes apart share a set of the first-level cache, which may have only 8 ways.

    Rows that are not a fixed distance apart each need a register for their address.
    """
    apart = stride(gemm.a, gemm.m.var) if gemm.m else None
    if not apart:
        return 8
    return min(6 * 4096 // math.gcd(apart * dt.itemsize(gemm.a.dtype), 4096), _TALLEST)


def tile_registers(ctx: Context) -> int:
    """NEON multiplies by a lane of a register, never from memory, so two more are kept for the left operand."""
    return ctx.target.vector_registers - 2 * (ctx.target.architecture == "aarch64")


def register_tiles(rows: int, columns: int, lanes: int, registers: int, tallest: int) -> list[Tile]:
    """The tiles that fit, from the fewest cycles over the whole matrix, its remainders included, to the most."""
    vectors = -(-columns // lanes)

    def cycles(r: int, v: int) -> float:
        # Loads are charged a little even where they overlap, which favours the squarer of two full tiles.
        return max(r * v / 2, (r + v) / 2, _LATENCY) + (r + 2 * v) / 16 + 0.25 if r and v else 0

    def total(tile: tuple[int, int]) -> float:
        r, v = tile
        heights, widths = ((r, rows // r), (rows % r, 1)), ((v, vectors // v), (vectors % v, 1))
        return sum(cycles(height, width) * m * n for height, m in heights for width, n in widths)

    tallest = min(tallest, 8) if columns % lanes else tallest  # a narrower vector needs broadcasts of its own
    # Beside the sums, registers hold each vector of the right operand and a broadcast of the left, and one is spare.
    fitting = [
        (r, v)
        for r in range(1, min(max(rows, 1), tallest) + 1)
        for v in range(1, min(max(vectors, 1), 4 if rows > 2 else 8) + 1)
        if r * v + (v if r > 1 else 1) + 2 <= registers
    ]
    return [Tile(r, min(v * lanes, max(columns, 1))) for r, v in sorted(fitting, key=total) or [(1, 1)]]


def even_part(extent: int, most: int) -> int:
    """The smallest part of at most `most` that covers `extent` in the fewest steps."""
    steps = -(-max(extent, 1) // most)
    return -(-max(extent, 1) // steps)
