"""Operators that a user registers, and those that a user appends."""

import numpy as np
import pytest
from support.onnx_models import assert_same, written

import treadle as td
from treadle import te
from treadle.frontend.onnx.custom import DEFINITIONS
from treadle.script import R

X = np.arange(-3, 9, dtype="float32").reshape(4, 3)
SCALED = "(float[n, 3] x) => (y, same) { h = Relu(x) y, same = my.Scale<factor = 2.0>(h, , x) }"


@pytest.fixture(autouse=True)
def no_definitions():
    yield
    DEFINITIONS.clear()


def test_a_registered_operator_is_compiled_and_the_cache_sees_it_change():
    for offset in (0, 1):

        @td.register_onnx_op("Scale", domain="my")
        def scale(x, missing, other, factor, offset=offset):
            assert missing is None
            return te.compute(x.shape, lambda i, j: x[i, j] * factor + offset), other

        model = td.compile(written(SCALED))
        for x in (X, X[:1]):
            assert_same(model(x), [np.maximum(x, 0) * 2 + offset, x])
    assert ("Scale",) in [tuple(kernel.ops) for kernel in model.kernels]


def test_a_registered_operator_replaces_a_standard_one_that_was_cached():
    model = written("(float[n, 3] x) => (y) { y = Neg(x) }")
    assert_same(td.compile(model)(X), [-X])
    td.register_onnx_op("Neg", lambda x: te.compute(x.shape, lambda i, j: 1 - x[i, j]))
    assert_same(td.compile(model)(X), [1 - X])


def test_a_definition_that_does_not_fit_is_refused():
    td.register_onnx_op("Scale", lambda x, missing, other: x)
    with pytest.raises(td.UnsupportedError, match="'factor'"):
        td.from_onnx(written(SCALED))
    td.register_onnx_op("Scale", lambda *inputs, factor: 3)
    with pytest.raises(td.ModelError, match="must return a te tensor"):
        td.from_onnx(written(SCALED))


def test_pooling_is_appended_to_a_model():
    mod = td.from_onnx(written("(float[n, 3] x, float[n, 1] mask) => (y) { y = Relu(x) }"))
    pooled = td.append(mod, lambda y, *, mask: {"mean": R.sum(y * mask, axis=0) / R.sum(mask), "y": y})
    mask = np.float32([[1], [0], [1], [0]])
    found = td.compile(pooled).run({"x": X, "mask": mask})
    assert list(found) == ["mean", "y"]
    assert_same(tuple(found.values()), [np.maximum(X, 0)[::2].mean(0), np.maximum(X, 0)])
    with pytest.raises(td.InputError, match=r"must take the outputs \['y'\]"):
        td.append(mod, lambda y, z: y)
