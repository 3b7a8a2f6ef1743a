"""Kernels that differ only in the names of their sizes are one function."""

import numpy as np
import pytest

import treadle as td
from treadle.script import R


@R.function
def joined(a: R.Tensor(("m", 2), "float32"), b: R.Tensor(("n", 2), "float32"), c: R.Tensor(("k", 2), "float32")):
    return R.concat([a, b]), R.concat([a, c]), R.concat([b, c]), R.concat([a, a])


@pytest.mark.parametrize(("typical_sizes", "units"), [(None, 2), ({"k": 4096}, 3)])
def test_each_call_binds_the_sizes_anew(typical_sizes, units):
    model = td.compile(joined, typical_sizes=typical_sizes)
    assert len({kernel.unit for kernel in model.kernels}) == units
    a, b, c = (np.random.default_rng(rows).random((rows, 2), "float32") for rows in (1, 3, 6))
    expected = tuple(map(np.concatenate, ([a, b], [a, c], [b, c], [a, a])))
    np.testing.assert_equal(model(a, b, c), expected)
    np.testing.assert_equal(tuple(td.interpret(model.mod, a, b, c)), expected)
