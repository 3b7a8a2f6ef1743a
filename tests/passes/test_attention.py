import numpy as np
import pytest
from support.onnx_models import expected, written

import treadle as td

WIDE = td.Target("cpu", vector_bits=512, vector_registers=32)
NARROW = td.Target("cpu", vector_bits=256, vector_registers=16)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attention(batch, length, heads, depth, outputs="float[?,?,?] y"):
    """As PyTorch exports it. The keys have no bias."""
    text = f"""(float[{batch},{length},24] x, float[{batch},1,1,{length}] mask) => ({outputs}) {{
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, cut)  q = Transpose<perm=[0,2,1,3]>(q2)
        k0 = MatMul(x, wk)                    k2 = Reshape(k0, cut)  k = Transpose<perm=[0,2,3,1]>(k2)
        v0 = MatMul(x, wv)  v1 = Add(bv, v0)  v2 = Reshape(v1, cut)  v = Transpose<perm=[0,2,1,3]>(v2)
        s0 = MatMul(q, k)  s1 = Div(s0, scale)  s = Add(s1, mask)  p = Softmax<axis=-1>(s)
        o0 = MatMul(p, v)  o1 = Transpose<perm=[0,2,1,3]>(o0)  y = Reshape(o1, joined) }}"""
    weights = {f"w{name}": normal(24, heads * depth, seed=n) / 5 for n, name in enumerate("qkv")}
    biases = {f"b{name}": normal(heads * depth, seed=n) for n, name in enumerate("qv", 3)}
    shapes = {"cut": np.array([0, 0, heads, depth]), "joined": np.array([0, 0, heads * depth])}
    return written(text, scale=np.float32(depth**0.5), **weights, **biases, **shapes)


def assert_agrees(model, proto, batch, length):
    mask = np.where(normal(batch, 1, 1, length, seed=7) > 1, np.finfo(np.float32).min, 0).astype(np.float32)
    mask[..., 0] = 0
    feeds = {"x": normal(batch, length, 24, seed=8), "mask": mask}
    for found, wanted in zip(model.run(feeds).values(), expected(proto, feeds), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("sizes", "target"), [((1, 50, 12, 32), WIDE), ((2, 197, 2, 20), NARROW), ((1, 1, 3, 64), WIDE)]
)
def test_attention_is_one_product_and_one_kernel(sizes, target):
    proto = attention(*sizes)
    model = td.compile(proto, target)
    assert [kernel.ops.count("matmul") for kernel in model.kernels] == [1, 2]
    assert_agrees(model, proto, *sizes[:2])


def test_attention_runs_at_any_size():
    proto = attention("b", "n", 6, 16)
    model = td.compile(proto)
    assert len(model.kernels) == 2
    assert "assert" not in model.kernels[1].lowered.script()
    for batch, length in [(1, 1), (3, 7), (1, 33), (2, 130)]:
        assert_agrees(model, proto, batch, length)


def test_attention_whose_weights_are_an_output_stays_apart():
    proto = attention(1, 20, 4, 8, outputs="float[?,?,?] y, float[?,?,?,?] p, float[?,?,?] v1")
    assert_agrees(td.compile(proto), proto, 1, 20)


@pytest.mark.parametrize(("after", "is_exact"), [("Erf", False), ("Floor", True)])
def test_a_division_becomes_a_product_only_before_a_smooth_function(after, is_exact):
    proto = written(f"(float[49] x) => (float[49] y) {{ q = Div(x, d)  y = {after}(q) }}", d=np.float32(41))
    model, x = td.compile(proto), np.arange(49, dtype=np.float32) * 41
    assert ("divide" in model.kernels[0].ops) == is_exact
    np.testing.assert_allclose(model(x), *expected(proto, {"x": x}), rtol=0 if is_exact else 1e-6)


def test_a_product_of_two_parts_of_a_split():
    text = """(float[2,8,16] x) => (float[?,?,?] y) {
        a, b = Split<axis=-1, num_outputs=2>(x)  s = MatMul(a, b)  p = Softmax(s)  y = MatMul(p, b) }"""
    proto, x = written(text), normal(2, 8, 16)
    np.testing.assert_allclose(td.compile(proto)(x), *expected(proto, {"x": x}), atol=1e-5)
