import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.language_models import (
    ARCHITECTURES,
    interleaved,
    plain_embedding,
    plain_gguf,
    save_folder,
    save_gguf,
    tiny_model,
)

from treadle.errors import ModelError, UnsupportedError
from treadle.llm.sources import Source

FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FORMATS |= {kind: kind.lower() for kind in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")}


def read(path):
    return Source.of(path).read()


def with_embedding_as(path, code, columns):
    """Relabels the one tensor's bytes."""
    entry = b"token_embd.weight" + struct.pack("<I", 2)
    old, new = (entry + struct.pack("<QQI", *fields) for fields in ((64, 320, 0), (columns, 8, code)))
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize("kind", FORMATS)
def test_a_tensor_is_what_was_written(tmp_path, kind):
    weight = read(plain_gguf(tmp_path / "m.gguf", kind=kind)).weights["token_embd.weight"]
    expected = gguf.quants.quantize(plain_embedding(), gguf.GGMLQuantizationType[kind])
    assert (weight.shape, weight.format) == ((320, 64), FORMATS[kind])
    assert weight.fetch().dtype.name == ("uint8" if kind.startswith("Q") else FORMATS[kind])
    np.testing.assert_array_equal(weight.fetch().view("uint8"), expected.view("uint8"))


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_superblocks_are_the_rows_that_the_package_reads(tmp_path, kind):
    path = with_embedding_as(plain_gguf(tmp_path / "m.gguf"), gguf.GGMLQuantizationType[kind], 512)
    weight = read(path).weights["token_embd.weight"]
    assert (weight.shape, weight.format) == ((8, 512), kind.lower())
    np.testing.assert_array_equal(weight.fetch(), gguf.GGUFReader(path).tensors[0].data)


@pytest.mark.parametrize(
    ("code", "columns", "error", "message"),
    [
        (gguf.GGMLQuantizationType.IQ4_NL, 64, UnsupportedError, "of type IQ4_NL"),
        (999, 64, UnsupportedError, "unknown type 999"),
        (gguf.GGMLQuantizationType.Q4_K, 64, ModelError, "cannot be stored as Q4_K"),
        (gguf.GGMLQuantizationType.F32, 2**62, ModelError, "truncated"),
    ],
)
def test_a_tensor_that_cannot_be_read(tmp_path, code, columns, error, message):
    with pytest.raises(error, match=message):
        read(with_embedding_as(plain_gguf(tmp_path / "m.gguf"), code, columns))


def test_rotary_scaling_is_folded_into_the_frequencies(tmp_path):
    metadata = {"llama.rope.freq_base": 16.0, "llama.rope.dimension_count": 8, "llama.rope.scaling.factor": 2.0}
    tensors = {"rope_freqs.weight": np.float32([1, 1, 2, 4]), "stranger": np.float32([1])}
    checkpoint = read(plain_gguf(tmp_path / "a.gguf", metadata, tensors))
    assert checkpoint.config.frequencies == pytest.approx([1 / 2, 1 / 4, 1 / 16, 1 / 64])
    assert list(checkpoint.weights) == ["token_embd.weight", "stranger"]
    unscaled = read(plain_gguf(tmp_path / "b.gguf", metadata | {"llama.rope.scaling.type": "none"}))
    assert unscaled.config.frequencies == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8])
    with pytest.raises(ModelError, match="should be 8 positive numbers"):
        read(plain_gguf(tmp_path / "c.gguf", (), tensors))


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("llama.rope.scaling.type", "yarn", UnsupportedError),
        ("llama.rope.scaling.attn_factor", 1.5, UnsupportedError),
        ("llama.expert_count", 8, UnsupportedError),
        ("llama.attention.causal", False, UnsupportedError),
        ("llama.attention.value_length", 8, UnsupportedError),
        ("llama.attention.head_count_kv", [2, 4], UnsupportedError),
        ("llama.never_heard_of", 1, UnsupportedError),
        ("general.type", "adapter", UnsupportedError),
        ("split.count", 3, UnsupportedError),
        ("llama.block_count", 2**31 - 1, ModelError),
        ("llama.attention.key_length", 2**30, ModelError),
        ("llama.attention.head_count", 0, ModelError),
        ("llama.attention.head_count_kv", 3, ModelError),
        ("llama.rope.freq_base", float("nan"), ModelError),
        ("llama.embedding_length", "wide", ModelError),
        ("llama.feed_forward_length", None, ModelError),
    ],
)
def test_metadata_that_is_refused_is_named(tmp_path, key, value, error):
    with pytest.raises(error, match=key):
        read(plain_gguf(tmp_path / "m.gguf", {key: value}))


def test_foreign_files(tmp_path):
    with pytest.raises(UnsupportedError, match=r"'mamba'.*llama, qwen2, qwen3"):
        read(plain_gguf(tmp_path / "a.gguf", architecture="mamba"))
    with pytest.raises(UnsupportedError, match="big-endian"):
        read(plain_gguf(tmp_path / "b.gguf", endianess=gguf.GGUFEndian.BIG))
    for data, error, message in [
        (b"", ModelError, "not a GGUF file"),
        (b"<html>", ModelError, "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), UnsupportedError, "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), ModelError, "claims 1152921504606846976 tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63), ModelError, "runs past"),
        (b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 5000, ModelError, "nested"),
    ]:
        (tmp_path / "c.gguf").write_bytes(data)
        with pytest.raises(error, match=message):
            read(tmp_path / "c.gguf")


def test_a_file_cut_anywhere_is_truncated(tmp_path):
    data = plain_gguf(path := tmp_path / "m.gguf").read_bytes()
    for length in (*range(4, 7000, 97), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            read(path)


def test_a_damaged_header_is_read_or_refused(tmp_path):
    data = plain_gguf(path := tmp_path / "m.gguf").read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.integers(rng.choice([500, len(data) - plain_embedding().nbytes]))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            assert all(weight.fetch().size for weight in read(path).weights.values())
        except (ModelError, UnsupportedError):
            refused += 1
    assert 50 < refused < 200


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_agrees_with_the_folder_of_the_same_model(tmp_path, architecture):
    model = tiny_model(architecture, rms_norm_eps=2**-16)
    file, folder = read(save_gguf(model, tmp_path / "m.gguf")), read(save_folder(model, tmp_path / "m"))
    assert file.config == replace(folder.config, interleaved=architecture in ("llama", "mistral"))
    assert file.weights.keys() == folder.weights.keys()
    for name, weight in folder.weights.items():
        is_permuted = file.config.interleaved and ("attn_q." in name or "attn_k." in name)
        expected = interleaved(weight.fetch(), file.config.features) if is_permuted else weight.fetch()
        np.testing.assert_array_equal(file.weights[name].fetch(), expected)
