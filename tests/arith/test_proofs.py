"""What the analyzer must be able to show, since schedules and unchecked accesses depend on it."""

import pytest

from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import ZERO, Buffer, Const, DataVar, SizeVar, Var, ceildiv, maximum, minimum

n, m, i, j, f = SizeVar("n"), SizeVar("m"), Var("i"), Var("j"), Var("f")
LOOPS = Analyzer().within((i, ZERO, ceildiv(n, 8)), (j, ZERO, Const(8)), (f, ZERO, n * m))
datum = Buffer("A", (n,), "int64")[i]


@pytest.mark.parametrize(
    ("index", "simpler"),
    [((i * 8 + j) // 8, i), ((i * 8 + j) % 8, j), (f // m * m + f % m, f), (minimum(j, 7), j), (j // 8, ZERO)],
)
def test_digits_are_taken_apart_and_put_together(index, simpler):
    assert LOOPS.simplify(index) is simpler


@pytest.mark.parametrize("claim", [i * 8 < n, f // m < n, f % m < m, n > 0])
def test_loops_bound_their_indices(claim):
    assert LOOPS.prove(claim)


def test_clamped_data_is_in_range():
    clamped = LOOPS.linear(minimum(maximum(datum, 0), n - 1))
    assert LOOPS.nonnegative(clamped) and LOOPS.nonnegative(LOOPS.linear(n - 1) - clamped)


@pytest.mark.parametrize("x", [datum, DataVar("x"), Var("y", "float32").astype("int64"), j * 2**62])
def test_nothing_is_assumed_of_what_may_wrap(x):
    assert not LOOPS.prove(x + 1 > x)
    assert LOOPS.simplify(x * 6 % 3) is not ZERO
