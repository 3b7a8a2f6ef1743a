"""Attention, compressed weights and whole language models on a GPU, against NumPy, gguf and transformers."""

from unittest.mock import patch

import numpy as np
import pytest
from support.attention import attended
from support.gpu_graphs import graph, spread
from support.gpu_runs import IS_THOROUGH, QUICK_KINDS, batches, require_nvrtc, running, spilled_bytes
from support.language_models import VOCABULARY, save_folder, save_gguf, tiny_model
from support.onnx_models import written

import treadle as td
from treadle import llm
from treadle.ir.graph import Constant

rng = np.random.default_rng(0)
TOKENS = rng.integers(0, VOCABULARY, 140).tolist()
MASKED = """
(float[b, 2, n, 24] q, float[b, 2, n, 24] k, float[b, 2, n, 24] v, bool[n, n] seen) => (float[b, 2, n, 24] y) {
    y = Attention<is_causal = 1>(q, k, v, seen)
}"""


@pytest.fixture(params=QUICK_KINDS)
def kind(request):
    with running(request.param):
        yield request.param


def test_attention_is_one_launch_for_any_length_and_hides_what_is_masked(kind):
    model = td.compile(written(MASKED, opset=23), kind)
    (kernel,) = (kernel for kernel in model.kernels if kernel.rule == "attention")
    assert "online_softmax" in str(kernel.trace)
    for batch, length in ((2, 77), (1, 64), (1, 1)):
        q, k, v = rng.standard_normal((3, batch, 2, length, 24), "float32")
        seen = rng.random((length, length)) < 0.8
        k[:, :, length // 2], v[:, :, length // 2], seen[:, length // 2] = np.nan, np.inf, False
        q[0, 0] *= 40
        np.testing.assert_allclose(model(q, k, v, seen), attended(q, k, v, np.tril(seen)), atol=1e-4)


def test_a_few_queries_keep_three_launches_unless_asked():
    shapes = {"q": ((4, 8, 32), "float32"), "k": ((4, 32, 99), "float32"), "v": ((4, 99, 32), "float32")}
    model = td.compile(graph("R.matmul(R.nn.softmax(R.matmul(q, k)), v)", **shapes), "opencl --multiprocessors=108")
    (kernel,) = model.kernels
    (online,) = model.with_choices(kernel.name, {"online": True}).kernels
    assert (kernel.source().count("__kernel"), online.source().count("__kernel")) == (3, 1)


@pytest.mark.parametrize(
    ("format", "rows", "is_rounded"), [("q4_0", "n", True), pytest.param("q5_1", 9, False, marks=pytest.mark.slow)]
)
def test_weights_are_multiplied_as_they_are_stored(kind, format, rows, is_rounded):
    gguf = pytest.importorskip("gguf")
    stored = gguf.GGMLQuantizationType[format.upper()]
    blocks = gguf.quants.quantize(rng.standard_normal((77, 160), "float32"), stored)
    weights = f"R.permute_dims(R.dequantize_blocks(R.constant('w'), {format!r}))"
    product = f"R.nn.relu(R.matmul({'R.round_blocks(x)' if is_rounded else 'x'}, {weights}))"
    model = spread(kind, product, constants={"w": Constant.of(blocks)}, x=((rows, 160), "float32"))
    assert [kernel.rule for kernel in model.kernels] == ["activations"] * is_rounded + ["packed"]
    x = rng.integers(-127, 128, (9, 160)).astype("float32")
    x[:, ::32] = 127  # so that rounding changes nothing
    np.testing.assert_allclose(model(x), (x @ gguf.quants.dequantize(blocks, stored).T).clip(0), atol=1e-2)
    assert not is_rounded or np.array_equal(model(x[:1]), model(x)[:1])


def four_bit_model(path):
    """It has a window. Gives its file, and its logits after each token."""
    import torch

    gguf = pytest.importorskip("gguf")
    model, stored = tiny_model("mistral", num_hidden_layers=1), gguf.GGMLQuantizationType.Q4_0
    save_gguf(model, path, "Q4_0")
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(matrix.numpy(), stored), stored)))
    return path, model(torch.tensor([TOKENS])).logits[0].detach().numpy()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::treadle.PerformanceWarning")
@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_a_language_model_follows_transformers_and_replays_its_launches(kind, tmp_path):
    path, expected = four_bit_model(tmp_path / "model.gguf")
    with running(kind) as device:
        model = llm.load(path, context=256, target=kind)
        first = model.sequence()
        logits = [first.feed(TOKENS[:124])]
        second = model.sequence()  # the caches grow
        logits += (first.feed([token]) for token in TOKENS[124:126])
        with batches() as recorded, patch.object(device, "upload", wraps=device.upload) as sent:
            logits += (first.feed([token]) for token in TOKENS[126:128])
        assert not recorded and sum(call.args[1].nbytes for call in sent.call_args_list) < 100
        logits += list(model.feed([first, second], [TOKENS[128:140], TOKENS[:3]]))
        first.truncate(100)
        assert np.array_equal(first.feed(TOKENS[100:126]), logits[2])
    expected = expected[[123, 124, 125, 126, 127, 139, 2]]
    assert np.abs(logits - expected).max() <= 0.05 * np.abs(expected).max()
    assert np.array_equal(np.argmax(logits, 1), expected.argmax(1))


@pytest.mark.skipif(not IS_THOROUGH, reason="it stands in for the last on a real GPU, whose machine may lack gguf")
def test_a_folder_quantised_as_it_is_loaded_follows_the_cpu(kind, tmp_path):
    folder = save_folder(tiny_model("mistral", num_hidden_layers=1), tmp_path)
    sequences = [llm.load(folder, context=256, quantize="int4", target=target).sequence() for target in (kind, "cpu")]
    for tokens in (TOKENS[:126], *([token] for token in TOKENS[126:130])):
        found, expected = (sequence.feed(tokens) for sequence in sequences)
        assert np.abs(found - expected).max() <= 0.05 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_decoders_attention_spills_nothing(arch):
    require_nvrtc()
    caches = {"keys": ((2, 8, "s", 128, 128), "float16"), "values": ((2, 8, "s", 128, 128), "float16")}
    places = {"entries": (("b",), "int64"), "positions": (("b", "t"), "int64")}
    text = "R.nn.cached_attention(q, keys, values, entries, positions, 500)"
    mod = graph(text, q=(("b", "t", 32, 128), "float32"), **caches, **places)
    (kernel,) = td.compile(mod, f"cuda --arch={arch}").kernels
    assert kernel.rule == "cached_attention" and spilled_bytes(kernel.source("ptxas")) == [0, 0, 0]


@pytest.mark.parametrize(("most", "rule"), [(7, "packed"), (127, "gemm")])
def test_a_models_own_four_bit_integers_stay_compressed(most, rule):
    codes, scales = rng.integers(-most - 1, most + 1, (256, 512)).astype("int8"), np.ones(512, "float32")
    text = "(float[8, 256] x) => (float[8, 512] y) { w = DequantizeLinear(codes, scales) y = MatMul(x, w) }"
    assert [each.rule for each in td.compile(written(text, codes=codes, scales=scales), "opencl").kernels] == [rule]
