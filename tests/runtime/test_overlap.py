"""An array that is written may not have two elements in one place."""

import itertools

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from support.onnx_models import written

import treadle as td
from treadle.runtime.signature import Parameter, require_disjoint
from treadle.script import T


@T.prim_func
def number(b: T.handle):
    m, n, s, t = T.int64(), T.int64(), T.int64(), T.int64()
    B = T.match_buffer(b, (m, n), "int32", strides=(s, t))
    for i, j in T.grid(m, n):
        B[i, j] = i * n + j


@pytest.mark.parametrize("run", [lambda: td.build(number), lambda: lambda x: td.interpret(number, x)])
def test_just_the_arrays_whose_elements_overlap_are_refused(run):
    function, memory = run(), np.zeros(64, "int32")
    for shape in ((3, 2), (1, 3), (0, 2), (3, 4)):
        for steps in itertools.product(range(5), repeat=2):
            array = as_strided(memory, shape, [4 * step for step in steps])
            if len({np.dot(index, steps) for index in np.ndindex(shape)}) < array.size:
                with pytest.raises(td.InputError, match="elements overlap"):
                    function(array)
            else:
                function(array)
                assert array.ravel().tolist() == list(range(array.size))


@pytest.mark.parametrize(
    "out",
    [
        as_strided(np.zeros(8, "float32"), (2, 3), (0, 4)),
        as_strided(np.zeros(8, "float32")[4:], (2, 3), (-4, 4)),
        as_strided(np.zeros(8, "float32"), (2, 3), (12, 2)),
        torch.zeros(3).expand(2, 3),
    ],
    ids=["broadcast", "backward", "half an element", "DLPack"],
)
def test_it_may_be_an_input_but_no_output(out):
    model = td.compile(written("(float[2, 3] x) => (y) { y = Neg(x) }"))
    assert not model(out).any()
    with pytest.raises(td.InputError, match="elements overlap"):
        model.run({"x": np.ones((2, 3), "float32")}, out={"y": out})


def test_one_overlap_is_found_among_many_written_arrays():
    read, changed = (Parameter("x", (4,), "uint8", is_written=each) for each in (False, True))
    memory = np.zeros(64, "uint8")
    apart = [*((changed, memory[start : start + 4]) for start in range(8, 48, 8)), *[(read, memory[:8])] * 2]
    require_disjoint([*apart, (read, memory[12:16])])
    for parameter, start in ((read, 11), (read, 13), (changed, 2), (changed, 40)):
        with pytest.raises(td.InputError, match="overlaps"):
            require_disjoint([*apart, (parameter, memory[start : start + 4])])
