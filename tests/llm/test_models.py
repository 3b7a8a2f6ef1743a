"""Whole models, against transformers; and what a sequence promises."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from support.language_models import ARCHITECTURES, VOCABULARY, plain_gguf, save_folder, save_gguf, tiny_model

import treadle as td
from treadle import llm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::treadle.PerformanceWarning")]
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 300).tolist()


def reference(model, tokens):
    import torch

    return model(torch.tensor([tokens])).logits[0].detach().float().numpy()


def logits_at(model, tokens, ends):
    sequence = model.sequence()
    return np.array([sequence.feed(tokens[len(sequence) : end]) for end in ends])


def assert_follows(loaded, model, tolerance):
    ends = [1, 2, 40, 41, 300]
    expected = reference(model, TOKENS)[np.array(ends) - 1]
    assert np.abs(logits_at(loaded, TOKENS, ends) - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("save", [save_folder, save_gguf])
def test_each_architecture_follows_transformers(tmp_path, architecture, save):
    model = tiny_model(architecture, tie_word_embeddings=architecture == "qwen2")
    assert_follows(llm.load(save(model, tmp_path / "model")), model, 1e-4)


def test_scaled_rotation_and_one_query_for_each_key(tmp_path):
    scaling = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = tiny_model("llama", rope_parameters=scaling, num_key_value_heads=4)
    assert_follows(llm.load(save_gguf(model, tmp_path / "model.gguf")), model, 1e-4)


@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 1e-4), ("BF16", 1e-4), ("Q8_0", 0.05), ("Q5_1", 0.05)])
def test_stored_weights_are_read_exactly(tmp_path, kind, tolerance):
    """Against the same rounded weights, so only activations and the cache are left to differ."""
    import torch

    model, stored = tiny_model("qwen2"), gguf.GGMLQuantizationType[kind]
    loaded = llm.load(save_gguf(model, tmp_path / "model.gguf", kind))
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(matrix.numpy(), stored), stored)))
    assert_follows(loaded, model, tolerance)
    assert loaded.compiled.inputs[-1].dtype == ("float16" if kind.startswith("Q") else "float32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_folder(tiny_model("mistral", sliding_window=150), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return llm.load(folder, context=300, quantize="int4")


def test_int8_stays_close(folder):
    assert_follows(
        llm.load(folder, quantize="int8", cache_dtype="float32"), tiny_model("mistral", sliding_window=150), 0.08
    )


@pytest.mark.parametrize("quantize", ["int4", None])
def test_logits_have_the_same_bits_however_they_came(folder, quantize):
    model, ends = llm.load(folder, quantize=quantize, threads=2), [3, 128, 129, 134, 300]
    alone = logits_at(llm.load(folder, quantize=quantize, threads=1), TOKENS, range(1, 301))
    np.testing.assert_array_equal(logits_at(model, TOKENS, ends), alone[np.array(ends) - 1])
    sequences = [model.sequence() for _ in ends]
    np.testing.assert_array_equal(model.feed(sequences, [TOKENS[: end - 1] for end in ends]), alone[np.array(ends) - 2])
    np.testing.assert_array_equal(model.feed(sequences, [[TOKENS[end - 1]] for end in ends]), alone[np.array(ends) - 1])
    sequences[-1].truncate(100)
    sequences[-1].feed(TOKENS[::-1][:90])
    sequences[-1].truncate(100)
    np.testing.assert_array_equal(sequences[-1].feed(TOKENS[100:110]), alone[109])


def test_sequences_keep_their_caches_as_others_come_and_go(model):
    first, expected = model.sequence(), logits_at(model, TOKENS, [140, 141])
    first.feed(TOKENS[:140])
    others = [model.sequence() for _ in range(9)]
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda sequence: sequence.feed(TOKENS[:140]), others))
    del others
    gc.collect()
    np.testing.assert_array_equal([*found, model.sequence().feed(TOKENS[:140])], expected[[0] * 10])
    np.testing.assert_array_equal(first.feed(TOKENS[140:141]), expected[1])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, VOCABULARY], "out of range"),
        ([-1], "token"),
        ([1.5], "token"),
        ([], "at least one"),
        ("hi", "list"),
        (7, "list"),
        (TOKENS[:296], "no room"),
    ],
)
def test_after_bad_input_a_sequence_is_as_it_was(model, tokens, message):
    sequence = model.sequence()
    sequence.feed(TOKENS[:5])
    with pytest.raises(td.InputError, match=message):
        sequence.feed(tokens)
    with pytest.raises(td.InputError, match="cannot be truncated"):
        sequence.truncate(6)
    np.testing.assert_array_equal(sequence.feed(TOKENS[5:]), model.sequence().feed(TOKENS))


def test_a_token_that_is_not_finite_is_an_error_and_spoils_nothing(tmp_path):
    broken = tiny_model("llama")
    broken.model.embed_tokens.weight[7] = np.nan
    sequence = (model := llm.load(save_folder(broken, tmp_path))).sequence()
    sequence.feed([1, 2])
    with pytest.raises(td.ModelError, match="not finite"):
        sequence.feed([3, 4, 7, *[5] * 200])
    np.testing.assert_array_equal(sequence.feed([3]), model.sequence().feed([1, 2, 3]))


def test_generation_is_seeded_and_the_same_in_a_batch(model):
    prompts, options = ["ab cd", [{"role": "user", "content": "hello"}]], {"max_tokens": 12, "temperature": 1.0}
    alone = ["".join(model.generate(prompt, seed=3, **options)) for prompt in prompts]
    assert all(alone) and model.generate_batch(prompts, seed=3, **options) == alone
    with ThreadPoolExecutor(4) as threads:
        assert (
            list(threads.map(lambda each: "".join(model.generate(each, seed=3, **options)), prompts * 8)) == alone * 8
        )
    assert model.generate_batch(prompts, seed=4, **options) != alone


def test_a_warm_start_loads_no_compiler_and_sees_a_changed_file(tmp_path):
    path = save_gguf(tiny_model("llama"), tmp_path / "model.gguf", "Q8_0")
    first = llm.load(path).sequence().feed([1])
    logit = f"llm.load({str(path)!r}, 9).sequence().feed([1])[0]"
    code = f"import sys; from treadle import llm; print({logit}, 'treadle.ir' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [str(first[0]), "False"]
    save_gguf(tiny_model("llama", seed=1), path, "Q8_0")
    assert (llm.load(path).sequence().feed([1]) != first).any()


def test_tensors_must_be_those_of_the_architecture(tmp_path):
    with pytest.raises(td.ModelError, match=r"lacks the tensor blk\.0\.attn_norm\.weight"):
        llm.load(plain_gguf(tmp_path / "few.gguf"))
    with pytest.raises(td.ModelError, match="has shape"):
        llm.load(plain_gguf(tmp_path / "odd.gguf", tensors={"blk.0.attn_norm.weight": np.ones(3, "float32")}))
    folder = save_folder(tiny_model("qwen3"), tmp_path / "disguised")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace("qwen3", "qwen2").replace("Qwen3", "Qwen2")
    )
    with pytest.raises(td.UnsupportedError, match="attn_k_norm"):
        llm.load(folder)


@pytest.mark.parametrize("options", [{"context": 0}, {"context": 2**40}, {"quantize": "int3"}, {"cache_dtype": "int8"}])
def test_bad_options_are_refused(folder, options):
    with pytest.raises(td.InputError, match=next(iter(options))):
        llm.load(folder, **options)
