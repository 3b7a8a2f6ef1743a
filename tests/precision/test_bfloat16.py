"""`precision="bfloat16"`, against ONNX Runtime's float32 on operands that were rounded beforehand."""

import warnings

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.emulated_x86 import TARGETS, runnable
from support.onnx_models import Fixed, expected, single, written

import treadle as td

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, "float32")


def rounded(x):
    return x.astype(bfloat16).astype("float32")


def compiled(source, target):
    with warnings.catch_warnings(action="ignore" if "avx512bf16" not in target.features else "error"):
        return td.compile(source, target, precision="bfloat16")


@pytest.mark.parametrize("name", ["avx2", "bf16", "amx"])
@pytest.mark.parametrize(
    ("operator", "data", "weight", "attributes"),
    [
        ("MatMul", (2, 37, 67), (67, 45), {}),
        ("Gemm", (1, 50), (21, 50), {"transB": 1}),
        ("Conv", (1, 5, 20, 21), (16, 5, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ("Conv", (1, 24, 20, 17), (40, 24, 3, 3), {"pads": [1, 1, 1, 1]}),
        ("Conv", (2, 32, 21, 57), (40, 32, 3, 2), {"strides": [2, 2], "pads": [1, 0, 1, 1]}),
    ],
)
def test_operands_are_rounded_and_sums_are_not(name, operator, data, weight, attributes):
    x, w = noise(*data), noise(*weight)
    with runnable(name) as target:
        model = compiled(single(operator, x, Fixed(w), **attributes)[0], target)
        y = model(x)
    (wanted,) = expected(*single(operator, rounded(x), Fixed(rounded(w)), **attributes))
    np.testing.assert_allclose(y, wanted, atol=2e-6 * np.abs(wanted).max())
    steps = "".join(str(kernel.trace) for kernel in model.kernels)
    on_tiles = name == "amx" and data[1] > 5 and operator != "Gemm"
    assert ("tdpbf16ps" in steps, "vdpbf16ps" in steps) == (on_tiles, name != "avx2" and not on_tiles)


@pytest.mark.parametrize("name", ["bf16", "amx"])
def test_what_is_not_finite_stays_in_its_row(name):
    x, w = noise(9, 33), noise(33, 17)
    x[3, 32], x[8, 0] = np.inf, np.nan
    with runnable(name) as target:
        y = compiled(single("MatMul", x, w)[0], target)(x, w)
    np.testing.assert_allclose(y, np.einsum("ik,kj", rounded(x), rounded(w)), atol=1e-4)


@pytest.mark.parametrize("name", ["bf16", "amx"])
def test_a_transformer_layer_with_symbolic_rows(name):
    weights = {letter: noise(32, 32) / 6 for letter in ("wq", "wk", "wv", "wo")}
    source = written(
        """(float[1, n, 32] x) => (float[1, n, 32] y) {
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  t = Transpose<perm=[0, 2, 1]>(k)
            s = MatMul(q, t)  u = Mul(s, c)  p = Softmax(u)  a = MatMul(p, v)  o = MatMul(a, wo)  y = Add(o, x) }""",
        c=np.float32(0.2),
        **weights,
    )
    with runnable(name) as target:
        model = compiled(source, target)
        for rows in (5, 40):
            x = noise(1, rows, 32)
            (wanted,) = expected(source, {"x": x})
            assert 1e-5 < np.abs(model(x) - wanted).max() < 0.03
    (attention,) = (kernel for kernel in model.kernels if "nn.softmax" in kernel.ops)
    assert attention.ops.count("matmul") == 2 and "tensorize" not in str(attention.trace)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 8)])
def test_shallow_convolutions_stay_in_float32(channels, groups):
    source, feeds = single("Conv", noise(1, channels, 6, 6), Fixed(noise(8, channels // groups, 3, 3)), group=groups)
    np.testing.assert_allclose(compiled(source, td.Target())(*feeds.values()), expected(source, feeds)[0], atol=1e-5)


def test_it_is_never_chosen_silently():
    source, _ = single("MatMul", noise(32, 64), Fixed(noise(64, 32)))
    (kernel,) = td.compile(source, TARGETS["amx"]).kernels
    assert "bf16" not in kernel.source("asm") and "bfloat16" not in kernel.func.script()
    with pytest.raises(td.UnsupportedError, match="float16"):
        td.compile(source, precision="float16")


def test_a_target_without_the_instructions_warns_even_from_the_cache():
    source, _ = single("MatMul", noise(2, 4), Fixed(noise(4, 3)))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="will not be faster") as caught:
            td.compile(source, TARGETS["avx2"], precision="bfloat16")
        assert caught[0].filename == __file__
