import numpy as np
import pytest
from support.graph_sketch import Sketch, checked, operators
from support.onnx_models import assert_agrees, written

import treadle as td
from treadle.passes.simplify.batch_norm_folding import fold_batch_norms


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_norms_fold_into_a_convolution(bias, groups):
    s = Sketch()
    y = s.batch_norm(s.batch_norm(s.conv(s.input(1, 4, 4, 4), 4, 3, groups, bias)))
    graph = checked(fold_batch_norms, s.graph(y))
    assert operators(graph) == ["nn.conv2d", "add"]
    assert {source for each in graph.bindings for source in each.sources} == {f"node{i}" for i in range(3 + bias)}


def test_batch_norm_folds_into_a_matmul():
    s = Sketch()
    assert operators(checked(fold_batch_norms, s.graph(s.batch_norm(s.dense(s.input(3, 4), 5))))) == ["matmul", "add"]


def test_alone_it_is_a_multiply_and_an_add():
    s = Sketch()
    assert operators(checked(fold_batch_norms, s.graph(s.batch_norm(s.input(2, 3, 4))))) == ["multiply", "add"]


def test_a_product_that_is_read_elsewhere_is_not_repeated():
    s = Sketch()
    product = s.conv(s.input(1, 2, 3, 3), 2, bias=False)
    graph = s.graph(s("multiply", s("add", product, s.weight(2, 1, 1)), s.weight(2, 1, 1)), product)
    assert operators(checked(fold_batch_norms, graph)) == ["nn.conv2d", "add", "multiply"]


@pytest.mark.parametrize("scale", [[[1], [2], [3]], [1, np.inf, 2], np.ones((2, 1, 3))])
def test_other_scales_stay(scale):
    s = Sketch()
    graph = s.graph(s("multiply", s.dense(s.input(3, 3), 3), np.array(scale, np.float32)))
    assert operators(checked(fold_batch_norms, graph)) == ["matmul", "add", "multiply"]


def test_rounding_by_adding_a_large_number_survives():
    s = Sketch()
    graph = s.graph(s("add", s("add", s.input(8), 12582912.0), -12582912.0))
    assert operators(checked(fold_batch_norms, graph)) == ["add", "add"]


def test_a_scale_that_would_make_the_weights_overflow_stays_after_the_product():
    text = "(float[1,2] x) => (float[1,2] y) { p = MatMul(x, w)  y = Mul(p, scale) }"
    assert_agrees(written(text, w=[[1e20, 2e20], [3e20, 4e20]], scale=1e20), [np.full((1, 2), 1e-20, "float32")])


def test_a_mean_of_many_deviations_is_taken_off_exactly():
    statistics = {"gamma": [1.0], "beta": [0.0], "mean": [10000.0], "variance": [0.01]}
    text = """(float[1,1,3] x) => (float[1,1,3] y) {
        y = BatchNormalization<epsilon=0.0>(x, gamma, beta, mean, variance) }"""
    found = td.compile(written(text, **statistics))(np.float32([[[10000, 10000.125, 9999.75]]]))
    np.testing.assert_allclose(found.ravel(), [0, 1.25, -2.5], rtol=1e-6)
