import json
import os

import ml_dtypes
import numpy as np
import pytest
from support.language_models import plain_embedding, plain_folder, save_folder, tiny_model

from treadle.errors import ModelError, UnsupportedError
from treadle.llm.sources import Source

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}


def read(path):
    return Source.of(path).read()


def test_tensors_of_mixed_types_get_ggufs_names(tmp_path):
    values = np.arange(6).reshape(2, 3)
    tensors = {
        "model.layers.1.mlp.up_proj.weight": values.astype(ml_dtypes.bfloat16),
        "model.layers.0.self_attn.q_proj.bias": values[1].astype("float16"),
        "model.layers.0.self_attn.rotary_emb.inv_freq": values[0].astype("float32"),
        "stranger": np.array(7, "float32"),
    }
    weights = read(plain_folder(tmp_path / "m", (), tensors)).weights
    assert {name: (weight.format, weight.fetch().tolist()) for name, weight in weights.items()} == {
        "token_embd.weight": ("float32", plain_embedding().tolist()),
        "blk.1.ffn_up.weight": ("bfloat16", values.tolist()),
        "blk.0.attn_q.bias": ("float16", [3, 4, 5]),
        "stranger": ("float32", 7),
    }


def test_a_tied_matrix_that_is_saved_twice_counts_once(tmp_path):
    same = read(plain_folder(tmp_path / "a", (), {"lm_head.weight": plain_embedding()}))
    different = read(plain_folder(tmp_path / "b", (), {"lm_head.weight": -plain_embedding()}))
    assert set(same.weights) == {"token_embd.weight"}
    assert set(different.weights) == {"token_embd.weight", "output.weight"}


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 8}, None),
        ({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2}, None),
        ({"model_type": "qwen3", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 0}, 8),
    ],
)
def test_windows(tmp_path, settings, window):
    assert read(plain_folder(tmp_path / "m", settings)).config.window == window


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"model_type": "gemma"}, UnsupportedError, "gemma"),
        ({"hidden_act": "gelu"}, UnsupportedError, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, UnsupportedError, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, UnsupportedError, "dynamic"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, UnsupportedError, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, UnsupportedError, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, UnsupportedError, "own code"),
        ({"sliding_window": 8}, UnsupportedError, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, UnsupportedError, "same window"),
        ({"num_hidden_layers": 10**9}, ModelError, "num_hidden_layers"),
        ({"hidden_size": True}, ModelError, "hidden_size"),
        ({"head_dim": 15}, ModelError, "do not make pairs"),
        ({"rope_scaling": {"type": "linear"}}, ModelError, r"rope_scaling\.factor"),
        ({"tie_word_embeddings": False}, ModelError, "lm_head"),
        ({"attention_bias": True}, ModelError, "attention_bias"),
    ],
)
def test_settings_that_are_refused_are_named(tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        read(plain_folder(tmp_path / "m", settings))


def test_damaged_files(tmp_path):
    folder = plain_folder(tmp_path / "m", (), {"counts": np.int8([1])})
    with pytest.raises(UnsupportedError, match="of type I8"):
        read(folder)
    for length in (5000, 20, 0):
        os.truncate(folder / "model.safetensors", length)
        with pytest.raises(ModelError, match="truncated"):
            read(folder)
    for text in ("{", "[]", "[" * 100_000):
        (folder / "config.json").write_text(text)
        with pytest.raises(ModelError, match="JSON"):
            read(folder)


def test_the_vocabulary_comes_from_several_files(tmp_path):
    folder = plain_folder(tmp_path / "m", {"eos_token_id": 1})
    assert read(folder).vocabulary.stop_tokens == (1,)
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    settings = {"bos_token": {"content": "<s>"}, "pad_token": None, "add_bos_token": True, "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    found = read(folder).vocabulary
    assert (found.chat_template, found.special_tokens, found.stop_tokens) == ("plain", {"bos_token": "<s>"}, (2, 0))
    (folder / "chat_template.jinja").write_text("newer")
    (folder / "tokenizer.json").unlink()
    found = read(folder).vocabulary
    assert (found.chat_template, found.tokenizer) == ("newer", None)
    assert found.lack.endswith("has no tokenizer.json")


@pytest.mark.slow
@pytest.mark.parametrize("rope", [{}, {"rope_type": "linear", "factor": 4.0}, {"rope_type": "llama3", **LLAMA3}])
def test_the_frequencies_are_those_of_transformers(tmp_path, rope):
    model = tiny_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0, **rope})
    expected = pytest.approx(model.model.rotary_emb.inv_freq.tolist(), rel=1e-6)
    assert read(save_folder(model, tmp_path / "new")).config.frequencies == expected
    assert (
        read(plain_folder(tmp_path / "old", {"rope_theta": 500, "rope_scaling": rope})).config.frequencies == expected
    )


@pytest.mark.slow
def test_shards_of_bfloat16(tmp_path):
    model = tiny_model("qwen2").bfloat16()
    source = Source.of(save_folder(model, tmp_path / "m", max_shard_size="50KB"))
    assert sum(path.suffix == ".safetensors" for path in source.files) > 2
    found = [weight.fetch().astype("float32").tobytes() for weight in source.read().weights.values()]
    assert sorted(found) == sorted(parameter.float().numpy().tobytes() for parameter in model.parameters())
