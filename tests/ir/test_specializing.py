import numpy as np
import pytest

import treadle as td
from treadle.script import T


@T.prim_func
def scaled(a: T.handle, b: T.handle, scale: T.float32):
    m, n = T.int64(), T.int64()
    A, B = T.match_buffer(a, (m, n), "float32"), T.match_buffer(b, (m, n + 1), "float32")
    doubled = T.alloc_buffer((m, n), "float32")
    for i, j in T.grid(m, n):
        doubled[i, j] = A[i, j] * 2.0
    for i, j in T.grid(m, n):
        B[i, j + 1] = doubled[i, j] * scale


@pytest.mark.parametrize("sizes", [{"m": 2, "n": 3}, {scaled.params[0]: np.empty((2, 3))}, {"B": (2, 4), "n": 3}])
def test_sizes_and_scalars_become_constants(sizes):
    func = scaled.specialize({**sizes, "scale": 1.5})
    assert not func.sizes and td.structural_equal(td.parse(func.script()), func)
    td.build(func)(a := np.arange(6, dtype="float32").reshape(2, 3), b := np.zeros((2, 4), "float32"))
    assert np.array_equal(b[:, 1:], 3 * a)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"k": 1}, "are A, B, scale, m, n"),
        ({"A": (2,)}, "takes 2 sizes"),
        ({"m": 1.5}, "a constant of type int64"),
        ({"A": (2, 3), "B": (2, 3)}, r"n \+ 1 to 3: it is 4"),
        ({"A": (2, 3), "m": 5}, "m to 2: it is 5"),
        ({"m": -1}, "negative"),
    ],
)
def test_what_does_not_fit_is_refused(given, message):
    with pytest.raises(td.ScriptError, match=message):
        scaled.specialize(given)
