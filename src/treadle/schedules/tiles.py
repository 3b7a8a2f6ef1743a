"""Sizing a register tile from the target's registers and the matrix's shape."""

from typing import NamedTuple

_LATENCY = 4
"""Cycles from one multiply-add to the next on the same register. Two start in each cycle, and so do two loads."""

_MOST_ROWS = 8
"""Rows whose distance is a multiple of 4,096 bytes share a set of the first-level cache, which has 8 ways or so."""


class Tile(NamedTuple):
    rows: int
    columns: int


def register_tile(rows: int, columns: int, lanes: int, registers: int) -> Tile:
    """The tile that takes the fewest cycles over the whole matrix, its remainders included."""
    vectors = -(-columns // lanes)

    def cycles(r: int, v: int) -> float:
        # Loads are charged a little even where they overlap, which favours the squarer of two full tiles.
        return max(r * v / 2, (r + v) / 2, _LATENCY) + (r + 2 * v) / 16 + 0.25 if r and v else 0

    def total(tile: tuple[int, int]) -> float:
        r, v = tile
        heights, widths = ((r, rows // r), (rows % r, 1)), ((v, vectors // v), (vectors % v, 1))
        return sum(cycles(height, width) * m * n for height, m in heights for width, n in widths)

    # Beside the sums, a register holds each vector of the right operand, and one more a broadcast of the left.
    fitting = [
        (r, v)
        for r in range(1, min(max(rows, 1), _MOST_ROWS) + 1)
        for v in range(1, min(max(vectors, 1), 8) + 1)
        if r * v + (v if r > 1 else 1) + 1 <= registers
    ]
    r, v = min(fitting, key=total)
    return Tile(r, min(v * lanes, max(columns, 1)))


def even_tile(extent: int, most: int) -> int:
    """The smallest tile of at most `most` that covers `extent` in the fewest steps."""
    steps = -(-max(extent, 1) // most)
    return -(-max(extent, 1) // steps)
