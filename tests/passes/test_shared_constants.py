"""One constant that two calls read in different ways, or two constants that Python holds equal."""

import numpy as np
import pytest
from support.graph_sketch import Sketch
from support.onnx_models import assert_agrees, written

import treadle as td
from treadle.ir.graph import Constant


@pytest.mark.parametrize(("channels", "side"), [(64, 28), (8, 6)], ids=["winograd", "direct"])
def test_one_kernel_in_two_layouts(channels, side):
    rng, s = np.random.default_rng(0), Sketch()
    x, w = rng.standard_normal((1, channels, side, side), "float32"), rng.standard_normal((channels, channels, 3, 3))
    image, weight = s.input(*x.shape), Constant.of(w.astype("float32"))
    graph = s.graph(*(s("nn.conv2d", image, weight, kernel_layout=layout) for layout in ("OIHW", "IOHW")))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    for found, layout in zip(td.compile(td.Module({"main": graph}))(x), ("oi", "io"), strict=True):
        np.testing.assert_allclose(found, np.einsum(f"niyxhw,{layout}hw->noyx", windows, w, optimize=True), atol=2e-3)


def test_one_weight_plain_transposed_and_scaled():
    text = """(float[8, 32] x, float[1, 32, 4, 4] image) => (a, b, c, d, e) {
        a = Gemm(x, w)  b = Gemm<transB = 1>(x, w)  c = Gemm<alpha = 2.0>(x, w)
        d = Conv(image, taps)  e = ConvTranspose(image, taps)
    }"""
    rng = np.random.default_rng(0)
    w, x, image = (rng.standard_normal(shape, "float32") for shape in ((32, 32), (8, 32), (1, 32, 4, 4)))
    assert_agrees(written(text, w=w, taps=w.reshape(32, 32, 1, 1)), [x, image])


def test_zeros_of_two_signs():
    text = """(float[2] x) => (a, b, c, d) {
        a = Mul(x, plus)  b = Mul(x, minus)  c = LeakyRelu<alpha = 0.0>(x)  d = LeakyRelu<alpha = -0.0>(x)
    }"""
    found = td.compile(written(text, plus=0.0, minus=-0.0))(np.full(2, -1, "float32"))
    assert np.signbit(found)[:, 0].tolist() == [True, False, True, False]
