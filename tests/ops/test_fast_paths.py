"""Operators at the sizes and types for which they take a way of their own, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import Fixed, assert_same, expected, single

import treadle as td

RNG = np.random.default_rng(0)


def floats(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


CASES = {
    "many parts": single("Concat", *(floats(3, 1 + n % 3) for n in range(70)), axis=1),
    "tiles": single("Tile", floats(5, 19), Fixed([2, 3])),
    "reflected": single("Pad", floats(6, 41), Fixed([2, 5, 1, 7]), mode="reflect"),
    "wrapped": single("Pad", floats(6, 41), Fixed([2, 5, 1, 7]), mode="wrap"),
    "squares": single("Transpose", floats(3, 43, 29), perm=[0, 2, 1]),
    "squares of integers": single("Transpose", RNG.integers(-9, 9, (24, 40), "int32")),
    "every third": single("Slice", floats(4, 99), Fixed([0]), Fixed([999]), Fixed([1]), Fixed([3])),
    "backwards": single("Slice", floats(4, 99), Fixed([-1]), Fixed([-999]), Fixed([1]), Fixed([-2])),
    "a large window": single("MaxPool", floats(1, 8, 5, 6), kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1),
    "one row": single("MatMul", floats(1, 301) / 16, floats(301, 1100)),
    "one filter": single("Conv", floats(1, 1, 900), Fixed(floats(1, 1, 33))),
}


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "symbolic"])
def compiled(request):
    def compile_copy(source):
        model = type(source).FromString(source.SerializeToString())
        for dim in (dim for each in model.graph.input for dim in each.type.tensor_type.shape.dim):
            if request.param and dim.dim_value > 1:
                dim.dim_param = f"n{dim.dim_value}"
        return td.compile(model)

    return compile_copy


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_onnx_runtimes(name, compiled):
    source, feeds = CASES[name]
    assert_same(compiled(source)(*feeds.values()), expected(source, feeds))


def test_float16_is_summed_in_float32(compiled):
    """ONNX Runtime is no oracle for this, since on Arm it sums in float16."""
    x, weights = floats(9, 40, dtype="float16"), floats(40, 24, dtype="float16")
    source, _ = single("MatMul", x, Fixed(weights))
    assert_same(compiled(source)(x), [(x.astype("float64") @ weights).astype("float16")])
