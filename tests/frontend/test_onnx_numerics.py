"""Operators whose function body or plain formula loses digits, against their definitions in float64 or in fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support.onnx_models import Fixed, assert_agrees, single, written

import treadle as td

TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-6, "float64": 1e-13}


def run(op_type, *inputs, **attributes):
    model, feeds = single(op_type, *inputs, **attributes)
    return td.compile(model)(*feeds.values())


def assert_close(found, wanted, dtype):
    """Each element to its own scale."""
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype("float64"), wanted, rtol=TOLERANCES[found.dtype.name], atol=0)


@pytest.mark.parametrize(
    ("dtype", "offset", "step"),
    [("float32", 1e4, 0.1), ("float32", 0, 1e30), ("float16", 1e4, 8), ("float64", 1e12, 0.1), ("bfloat16", 512, 4)],
)
@pytest.mark.parametrize("opset", [9, 13, 29])
def test_mean_variance_normalization_far_from_zero(dtype, offset, step, opset):
    x = (offset + step * np.array([[0, 1, 2, 3], [1, 1, 1, 1]])).astype(getattr(ml_dtypes, dtype, dtype))
    near = x.astype("float64") - x[:, :1].astype("float64")
    wanted = (near - near.mean(1, keepdims=True)) / (near.std(1, keepdims=True) + 1e-9)
    assert_close(run("MeanVarianceNormalization", x, axes=[1], opset=opset), wanted, x.dtype)


def test_mean_variance_normalization_by_channel():
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), "float32")
    assert_agrees(single("MeanVarianceNormalization", x)[0], [x])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
@pytest.mark.parametrize(("lambd", "bias"), [(0.5, 1.5), (2.5, 4.25), (300.0, 1.0), (1.5, -2.5)])
def test_shrink_of_integers(dtype, lambd, bias):
    numbers = {"int8": [-88, -3, -2, 0, 1, 3, 88], "uint8": [0, 5, 88, 250], "int64": [-(2**62) - 1, -3, 3, 2**62 + 1]}
    shrunk = [x + Fraction(bias) if x < -lambd else x - Fraction(bias) if x > lambd else 0 for x in numbers[dtype]]
    assert run("Shrink", np.array(numbers[dtype], dtype), lambd=lambd, bias=bias).tolist() == list(map(int, shrunk))


def test_a_threshold_is_not_rounded_to_the_type_of_the_input():
    x = np.array([0.3, 0.2998, np.nan], "float16")  # the first is 0.30005
    np.testing.assert_array_equal(run("ThresholdedRelu", x, alpha=0.3), [x[0], 0, 0])
    np.testing.assert_array_equal(run("Shrink", x, lambd=0.3), [x[0], 0, 0])


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1, 2, 3, 4, 0, -1])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_constant_exponent_keeps_the_special_cases_of_pow(exponent, dtype):
    x = np.array([-np.inf, -4, -0.0, 0.0, 4, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        wanted = np.power(x.astype("float64"), np.full(len(x), float(exponent)))
    found = run("Pow", x, Fixed(np.array(exponent, dtype)))
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize(
    ("op_type", "attributes", "formula"),
    [
        ("Elu", {}, lambda x: np.where(x < 0, np.expm1(x), x)),
        ("Selu", {"alpha": 1.5, "gamma": 1.25}, lambda x: 1.25 * np.where(x < 0, 1.5 * np.expm1(x), x)),
        ("Celu", {"alpha": 0.5}, lambda x: np.maximum(x, 0) + np.minimum(0.5 * np.expm1(x / 0.5), 0)),
        ("Celu", {"alpha": -8.0}, lambda x: np.maximum(x, 0) + np.minimum(-8 * np.expm1(x / -8), 0)),
        ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
        ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_activations_near_zero_and_far_from_it(op_type, attributes, formula, dtype):
    x = np.array([-9, -1, -1e-4, 0, 1e-4, 2, 21, 300], dtype)
    assert_close(run(op_type, x, opset=28, **attributes), formula(x.astype("float64")), dtype)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_whose_squares_are_out_of_range(scale):
    x = (np.array([[[3, -4]]]) * scale).astype("float32")
    assert_close(run("ReduceL2", x), 5 * scale, "float32")
    assert_close(run("GlobalLpPool", x), 5 * scale, "float32")
    assert_close(run("LpPool", x, kernel_shape=[2]), 5 * scale, "float32")
    assert_close(run("LpNormalization", x), [[[0.6, -0.8]]], "float32")


def test_half_precision_does_not_overflow_between_the_steps_of_an_operator():
    large = np.array([[6e4]], "float16")
    assert_close(run("Sum", large, large, -large), large, "float16")
    assert_close(run("Gemm", large, large, alpha=2.0**-20), 6e4**2 / 2**20, "float16")
    scores, labels, weights = np.zeros((70_000, 3), "float16"), np.zeros(70_000, "int64"), np.ones(3, "float16")
    assert_close(run("SoftmaxCrossEntropyLoss", scores, labels, weights), math.log(3), "float16")
    assert_close(run("NegativeLogLikelihoodLoss", scores - 2, labels, ignore_index=1), 2, "float16")


def test_gemm_of_integers_is_rounded_once():
    three, one, large = (np.array([[x]], "int64") for x in (3, 1, 2**60 + 1))
    assert run("Gemm", three, one, one, alpha=0.5, beta=0.5).item() == 2
    assert run("Gemm", large, one, one, alpha=2.0, beta=-1.0).item() == 2**61 + 1


@pytest.mark.parametrize(("op_type", "window"), [("HannWindow", np.hanning), ("BlackmanWindow", np.blackman)])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows_in_float64(op_type, window, periodic):
    found = run(op_type, np.array(400), periodic=periodic, output_datatype=TensorProto.DOUBLE)
    np.testing.assert_allclose(found, window(400 + periodic)[:400], rtol=0, atol=1e-14)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 3, 2, 4)])
def test_affine_grid(size, aligned):
    theta = np.random.default_rng(0).standard_normal((size[0], len(size) - 2, len(size) - 1), "float32")
    assert_agrees(single("AffineGrid", theta, np.array(size), align_corners=aligned)[0], [theta, np.array(size)])


def test_affine_grid_of_one_row_is_finite():
    found = run("AffineGrid", np.eye(2, 3, dtype="float32")[None], Fixed([1, 1, 1, 3]), align_corners=1)
    assert found.tolist() == [[[[-1, -1], [0, -1], [1, -1]]]]


@pytest.mark.parametrize("opset", [11, 16])
def test_layer_normalization_before_its_opset(opset):
    text = "(float[2, n, 4] x) => (y) { y = LayerNormalization<axis = -1, epsilon = 0.01, stash_type = 1>(x, g, b) }"
    x = np.random.default_rng(0).standard_normal((2, 3, 4), "float32")
    assert_agrees(written(text, opset, g=[1.0, 2, 3, 4], b=[0.5, 0, 1, 2]), [x])
