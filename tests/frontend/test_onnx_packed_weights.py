"""Weights of 2, 4 and 8 bits, and narrow floats: exact dequantisation, an ordinary sum, and no swelling."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.onnx_models import Fixed, assert_agrees, assert_same, expected, single, written

import treadle as td

RNG = np.random.default_rng(0)
ROWS = 70


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def steps(*shape, dtype="float32"):
    return np.asarray(RNG.uniform(0.001, 0.01, shape)).astype(dtype)


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(RNG.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def in_runtimes_domain(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def stored_bytes(compiled):
    return sum(array.nbytes for array in compiled._artifact.weights)


def n_bits(bits=4, block=32, depth=96, zeros=None, dtype="float32", bias=False, order=None, rows=(2, 3), **attributes):
    count = -(-depth // block)
    points = None if zeros is None else Fixed(integers("uint8", ROWS, -(-count * bits // 8)))
    points = Fixed(RNG.uniform(0, 2**bits - 1, (ROWS, count)).astype(dtype)) if zeros == "float" else points
    weights = Fixed(integers("uint8", ROWS, count, block * bits // 8)), Fixed(steps(ROWS, count, dtype=dtype)), points
    others = order and Fixed(np.array(order, "int32")), Fixed(normal(ROWS, dtype=dtype)) if bias else None
    attributes = {"K": depth, "N": ROWS, "bits": bits, "block_size": block} | attributes
    x = normal(*rows, depth, dtype=dtype)
    model, feeds = single("MatMulNBits", x, *weights, *others, domain="com.microsoft", **attributes)
    return in_runtimes_domain(model), feeds


@pytest.mark.parametrize(
    "case",
    [
        {"depth": 75, "block": 16, "zeros": "packed", "bias": True},
        slow({"order": [k // 32 for k in range(96)]}),
        slow({"bits": 2, "zeros": "packed", "depth": 160}),
        slow({"bits": 2, "block": 16, "depth": 48}),
        slow({"bits": 8, "block": 64, "zeros": "packed"}),
        slow({"bits": 8, "block": 128, "depth": 256}),
        slow({"block": 256, "depth": 40, "rows": (1,)}),
        slow({"zeros": "float", "bias": True}),
        slow({"zeros": "float", "bias": True, "dtype": "float16"}),
        slow({"zeros": "packed", "dtype": "float16", "accuracy_level": 1}),
    ],
    ids=lambda case: str(case)[:60],
)
def test_matmul_n_bits(case):
    model, feeds = n_bits(**case)
    assert_agrees(model, list(feeds.values()))


@pytest.mark.slow
def test_blocks_longer_than_onnx_runtime_takes():
    model, feeds = n_bits(block=8192, depth=9000, rows=(2,))
    codes, scales = map(onnx.numpy_helper.to_array, model.graph.initializer)
    weights = (np.stack([codes & 15, codes >> 4], -1).reshape(ROWS, 2, -1) - 8.0) * scales[..., None]
    wanted = feeds["in0"] @ weights.reshape(ROWS, -1)[:, :9000].T
    np.testing.assert_allclose(td.compile(model)(feeds["in0"]), wanted, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        {"depth": 75},
        slow({"bits": 8, "zeros": "packed"}),
        slow({"bits": 2, "block": 16, "depth": 48, "zeros": "packed"}),
        slow({"block": 128, "depth": 256, "zeros": "float", "bias": True}),
    ],
    ids=str,
)
def test_the_fourth_accuracy_level_rounds_each_32_activations_to_int8(case):
    model, feeds = n_bits(**case, accuracy_level=4)
    x, compiled = feeds["in0"], td.compile(model)
    blocks = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % 32)]).reshape(2, 3, -1, 32)
    step = abs(blocks).max(-1, keepdims=True) / 127
    rounded = (np.round(blocks / step) * step).reshape(2, 3, -1)[..., : x.shape[-1]]
    next(each for each in model.graph.node[0].attribute if each.name == "accuracy_level").i = 0
    assert_same(compiled(x), expected(model, {"in0": rounded}))


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        ({"order": [k % 3 for k in range(96)]}, td.UnsupportedError, "g_idx"),
        ({"bits": 3}, td.UnsupportedError, "bits=3"),
        ({"weight_prepacked": 1}, td.UnsupportedError, "weight_prepacked"),
        ({"accuracy_level": 5}, td.UnsupportedError, "accuracy_level"),
        ({"block": 24}, td.ModelError, "power of 2"),
        ({"N": ROWS + 1}, td.ModelError, "'B' must be uint8 of shape"),
        ({"K": 90}, td.ModelError, "must be equal"),
        ({"K": 0}, td.ModelError, "positive K"),
    ],
)
def test_what_matmul_n_bits_refuses(case, error, message):
    with pytest.raises(error, match=message):
        td.from_onnx(n_bits(**case)[0])


def test_weights_that_are_fed_are_refused():
    inputs = normal(2, 32), integers("uint8", 4, 1, 16), Fixed(steps(4, 1))
    model, _ = single("MatMulNBits", *inputs, domain="com.microsoft", K=32, N=4, block_size=32)
    with pytest.raises(td.UnsupportedError, match="'B' must be an initializer"):
        td.from_onnx(in_runtimes_domain(model))


@pytest.mark.parametrize(
    ("dtype", "shape", "scales", "zeros", "attributes"),
    [
        ("int4", (ROWS, 75), steps(ROWS, 5), (ROWS, 5), {}),
        slow("uint4", (ROWS, 64), steps(ROWS, 4, dtype="float16"), None, {}),
        slow("uint4", (40, 9, 3), steps(3, 9, 3), (3, 9, 3), {"quantize_axis": 0, "gather_axis": 1}),
        slow("uint8", (ROWS, 20), steps(ROWS, 3), (ROWS, 2), {}),
        slow("uint8", (ROWS, 20), steps(ROWS, 2, dtype="float16"), None, {"bits": 8}),
        slow("uint8", (ROWS, 16), steps(ROWS, 4), (ROWS, 1), {"bits": 2}),
        slow("uint8", (9, 2, 24), steps(9, 2, 3), (9, 2, 2), {"quantize_axis": 2}),
        slow("uint8", (9, 2, 24), steps(9, 2, 3), None, {"quantize_axis": -1}),
    ],
)
def test_gather_block_quantized(dtype, shape, scales, zeros, attributes):
    data, zeros = Fixed(integers(dtype, *shape)), zeros and Fixed(integers(dtype, *zeros))
    indices, attributes = np.array([[0, 8, -1], [-9, 500, -500]]), {"block_size": 16, **attributes}
    inputs = data, indices, Fixed(scales), zeros
    model, _ = single("GatherBlockQuantized", *inputs, opset=21, domain="com.microsoft", **attributes)
    assert_agrees(in_runtimes_domain(model), [indices])


def test_an_embedding_and_a_last_layer_share_their_weights():
    text = """(int64[n] tokens) => (float[n, 2048] y) {
        table = Reshape(codes, shape)
        x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, tokens, scales)
        y = com.microsoft.MatMulNBits<K = 128, N = 2048, block_size = 32>(x, codes, scales) }"""
    codes, scales = integers("uint8", 2048, 4, 16), steps(2048, 4)
    model = in_runtimes_domain(written(text, 21, codes=codes, scales=scales, shape=[2048, 64]))
    compiled = assert_agrees(model, [np.array([5, 2047, -2])])
    assert stored_bytes(compiled) < 1.2 * (codes.nbytes + scales.nbytes)


READERS = {
    "MatMul": ("float[n, 256] x", "y = MatMul(x, w)", normal(5, 256)),
    "Gemm": ("float[n, 200] x", "y = Gemm<transB = 1, alpha = 0.5>(x, w)", normal(5, 200)),
    "Gather": ("int64[n] x", "y = Gather(w, x)", np.array([3, -1, 255])),
    "size first": (
        "float[n, 256] x",
        "places = NonZero(x)  rows = Gather(x, places)  y = MatMul(rows, w)",
        np.eye(256, dtype="float32")[:3],
    ),
}


def check_compressed(reader, nodes, bits, **initializers):
    """`nodes` make `w` of [256, 200] from `q`."""
    declared, last, x = READERS[reader]
    if dtype := initializers.pop("dtype", None):
        declared, x = declared.replace("float", dtype), x.astype(dtype) if x.dtype.kind == "f" else x
    model = written(f"({declared}) => (y) {{ {nodes}  {last} }}", 25, **initializers)
    compiled = td.compile(model)
    assert_same(compiled(x), ReferenceEvaluator(model).run(None, {"x": x}))
    assert stored_bytes(compiled) < 256 * 224 * (bits + 3) / 8


@pytest.mark.parametrize(
    ("reader", "dtype", "parameters", "attributes", "has_zero"),
    [
        ("MatMul", "int4", (8, 200), "<axis = 0, block_size = 32>", True),
        slow("MatMul", "uint4", (), "", True),
        slow("MatMul", "uint4", (200,), "", False),
        slow("MatMul", "int2", (2, 200), "<axis = 0, block_size = 128>", False),
        slow("MatMul", "int8", (200,), "", False),
        slow("size first", "int4", (8, 200), "<axis = 0, block_size = 32>", False),
        slow("Gemm", "uint8", (256,), "<axis = 0>", True),
        slow("Gemm", "uint2", (256, 5), "<block_size = 48>", True),
        slow("Gather", "int4", (256, 7), "<block_size = 32>", True),
        slow("Gather", "uint4", (200,), "", True),
        slow("Gather", "int8", (), "", False),
    ],
)
def test_dequantized_weights_stay_compressed(reader, dtype, parameters, attributes, has_zero):
    tensors = {"q": integers(dtype, 256, 200), "s": steps(*parameters)}
    tensors |= {"z": integers(dtype, *parameters)} if has_zero else {}
    check_compressed(reader, f"w = DequantizeLinear{attributes}({', '.join(tensors)})", int(dtype[-1]), **tensors)


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["MatMul", "Gather"])
def test_dequantized_float16_stays_compressed(reader):
    tensors = {"q": integers("int4", 256, 200), "s": steps(200, dtype="float16")}
    check_compressed(reader, "w = DequantizeLinear(q, s)", 4, **tensors, dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "scaled"])
def test_weights_behind_a_cast_stay_narrow(reader, dtype):
    if dtype == "scaled":
        scales = steps(256, 1) if reader in ("Gemm", "Gather") else steps(200)
        check_compressed(reader, "f = Cast<to = 1>(q)  w = Mul(s, f)", 8, q=integers("int8", 256, 200), s=scales)
    else:
        q = integers("int8", 256, 200) // 32 if dtype == "int8" else normal(256, 200, dtype=dtype)
        check_compressed(reader, "w = Cast<to = 1>(q)", 8 * q.itemsize, q=q)


@pytest.mark.slow
def test_weights_that_are_transposed_before_they_are_widened():
    check_compressed("MatMul", "t = Transpose(q)  w = Cast<to = 1>(t)", 16, q=normal(200, 256, dtype="float16"))
    nodes = "t = Transpose(q)  f = Cast<to = 1>(t)  centred = Sub(f, z)  w = Mul(centred, s)"
    check_compressed("MatMul", nodes, 8, q=integers("uint8", 200, 256), z=np.float32(-3), s=steps(200))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_torch_module_keeps_its_weights_narrow(dtype):
    import torch

    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("q", (torch.randn(256, 224) * 20).to(getattr(torch, dtype)))
            self.register_buffer("s", torch.rand(256) / 100)

        def forward(self, tokens):
            weight = self.q.float() * self.s[:, None] if dtype == "int8" else self.q.float()
            return torch.nn.functional.linear(torch.nn.functional.embedding(tokens, weight) / 1e3, weight)

    module, tokens = Tied(), torch.tensor([[1, 200, 7]])
    compiled = td.compile(td.from_torch(module, (tokens,)))
    np.testing.assert_allclose(compiled(tokens.numpy()), module(tokens), atol=1e-4, rtol=1e-5)
    assert stored_bytes(compiled) < (1.2 if dtype == "int8" else 2.1) * module.q.nbytes


@pytest.mark.parametrize(
    ("shape", "parameters", "attributes"),
    [((3, 5, 7), (3, 3, 7), {"block_size": 2}), slow((256, 200), (256,), {"axis": 0}), slow((5,), (), {})],
)
def test_narrow_integers_of_any_shape_are_dequantized(tmp_path, shape, parameters, attributes):
    inputs = Fixed(integers("int4", *shape)), steps(*parameters), Fixed(integers("int4", *parameters))
    model, feeds = single("DequantizeLinear", *inputs, opset=21, **attributes)
    wanted = expected(model, feeds)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(td.compile(tmp_path / "model.onnx")(*feeds.values()), wanted)


@pytest.mark.slow
def test_narrow_weights_meet_quantized_activations_in_integers():
    text = """(float[n, 256] x) => (y) {
        codes = QuantizeLinear(x, step, zero)  real = DequantizeLinear(codes, step, zero)
        w = DequantizeLinear(q, s)  y = MatMul(real, w) }"""
    tensors = {"q": integers("int4", 256, 200), "s": steps(200), "step": np.float32(0.03), "zero": np.uint8(128)}
    compiled = assert_agrees(written(text, 21, **tensors), [normal(5, 256)])
    assert not any("packed" in op for kernel in compiled.kernels for op in kernel.ops)


@pytest.mark.parametrize(
    "nodes", ["y = QuantizeLinear(x, s, z)", "y = Identity(z)", "a = Transpose(z)  y = DequantizeLinear(a, s)"]
)
def test_narrow_integers_are_refused_elsewhere(nodes):
    with pytest.raises(td.UnsupportedError, match="'z' is of type int4"):
        td.from_onnx(written(f"(float[3] x) => (y) {{ {nodes} }}", 21, s=steps(), z=integers("int4")))


def test_narrow_integers_with_too_few_bytes():
    model = written("() => (y) { y = DequantizeLinear(q, s) }", 21, s=steps(), q=integers("int4", 64))
    model.graph.initializer[1].raw_data = bytes(31)
    with pytest.raises(td.ModelError, match="'q'"):
        td.from_onnx(model)


@pytest.mark.slow
def test_the_blocks_of_a_gguf_file_stay_compressed():
    blocks = np.concatenate([steps(256, 7, 1, dtype="float16").view("uint8"), integers("uint8", 256, 7, 16)], 2)
    text = """(float[n, 224] x) => (y) {{
        w = DequantizePacked<format = "gguf:q4_0", shape = [256, {}]>(q)  y = Gemm<transB = 1>(x, w) }}"""
    model, x = written(text.format(224), 29, q=blocks.reshape(-1)), normal(3, 224)
    compiled = td.compile(model)
    assert_same(compiled(x), ReferenceEvaluator(model).run(None, {"x": x}))
    assert stored_bytes(compiled) < 1.1 * blocks.nbytes
    for columns in (200, 192):
        with pytest.raises(td.ModelError, match="DequantizePacked"):
            td.from_onnx(written(text.format(columns), 29, q=blocks.reshape(-1)))
