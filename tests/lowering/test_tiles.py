"""What lowering takes out of a loop over tiles: checks that do not change, and tiles with no rows."""

import numpy as np
import pytest
from support.native_runs import agrees

import treadle as td
from treadle import te


def tiled_lookup():
    """Rows of `x` by the matrix that `which` picks, in blocks of eight tiles of two rows."""
    rows, k = te.var("rows"), te.reduce_axis((0, 5), "k")
    x, table, which = (
        te.placeholder((rows, 5), "int32"),
        te.placeholder((3, 5, 8), "int32"),
        te.placeholder((1,), "int64"),
    )
    y = te.compute((rows, 8), lambda i, j: te.sum(x[i, k] * table[which[0], k, j], k), "y")
    sch = td.Schedule(te.create_prim_func([x, table, which, y]))
    i, j, summed = sch.get_loops("y")
    block, tile, row = sch.split(i, [None, 8, 2])
    sch.reorder(block, tile, summed, row, j)
    sch.decompose_reduction("y", summed)
    sch.unroll(row)
    sch.vectorize(j)
    return sch.mod["main"]


def arguments(rows, which):
    x, table = (np.arange(np.prod(shape), dtype="int32").reshape(shape) for shape in ((rows, 5), (3, 5, 8)))
    return x, table, np.array([which]), np.zeros((rows, 8), "int32")


def test_every_number_of_rows_is_right():
    agrees(tiled_lookup(), *(arguments(rows, rows % 3) for rows in (0, 1, 2, 15, 16, 17, 35)))


def test_an_index_is_checked_only_if_some_row_uses_it():
    function = td.build(tiled_lookup())
    function(*arguments(0, 3))
    with pytest.raises(td.InputError, match="index 3 is out of range"):
        function(*arguments(1, 3))


def test_the_sum_has_no_check_and_the_last_block_is_short():
    lines = td.lower(tiled_lookup()).script(wrap=False).splitlines()
    depths = {
        word: [len(x) - len(x.lstrip()) for x in lines if x.lstrip().startswith(word)] for word in ("assert", "for k")
    }
    assert depths["assert"] == depths["for k"] and not any("range(8)" in line for line in lines)
