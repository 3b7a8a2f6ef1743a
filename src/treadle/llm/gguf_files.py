"""Reading a language model from a GGUF file."""

from functools import partial

import numpy as np

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.llm.checkpoint import ARCHITECTURES, Checkpoint, Config, Weight
from treadle.llm.gguf_headers import TensorEntry, read_header
from treadle.llm.gguf_tokenizers import read_vocabulary
from treadle.llm.metadata import MOST_FEATURES, Metadata, head_counts, rotary_frequencies
from treadle.llm.source_files import SourceFile

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
QUANTIZED_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")

_UNDERSTOOD = {
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "vocab_size",
}
_NEUTRAL = {
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.attn_factor": (1,),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "pooling_type": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "use_parallel_residual": (False,),
}


def read_gguf(file: SourceFile) -> Checkpoint:
    metadata, entries = read_header(file)
    metadata.require_neutral({"general.type": ("model",)})
    if metadata.count("split.count", 0, least=0) > 1:
        metadata.refuse("split.count", "join the parts with llama-gguf-split --merge")
    architecture = metadata.text("general.architecture")
    if architecture not in ARCHITECTURES:
        metadata.refuse("general.architecture", f"the architectures are {', '.join(ARCHITECTURES)}")
    own = _own_metadata(metadata, architecture)
    weights = {name: _weight(file, name, entry) for name, entry in entries.items()}
    divisors = weights.pop("rope_freqs.weight", None)
    return Checkpoint(_config(own, architecture, weights, divisors), weights, read_vocabulary(metadata))


def _own_metadata(metadata: Metadata, architecture: str) -> Metadata:
    """The keys under the architecture's name describe its computation, so one that is not known is refused."""
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    own = Metadata(values, metadata.path, prefix)
    own.require_neutral(_NEUTRAL)
    for key, value in values.items():
        if key not in _UNDERSTOOD and key not in _NEUTRAL:
            own.refuse(key)
        if isinstance(value, list):
            own.refuse(key, "every layer must be alike")
    return own


def _weight(file: SourceFile, name: str, entry: TensorEntry) -> Weight:
    if dtype := FLOAT_TYPES.get(entry.kind):
        return Weight(entry.shape, dtype, partial(file.array, entry.start, dt.to_numpy(dtype), entry.shape))
    if entry.kind not in QUANTIZED_TYPES:
        types = ", ".join((*FLOAT_TYPES, *QUANTIZED_TYPES))
        what = f"tensor {name!r:.80} of {file.path}"
        raise UnsupportedError(f"{what} is of type {entry.kind}, which is not supported; the types are {types}")
    rows = (*entry.shape[:-1], entry.row_bytes)
    return Weight(entry.shape, entry.kind.lower(), partial(file.array, entry.start, np.dtype(np.uint8), rows))


def _config(own: Metadata, architecture: str, weights: dict[str, Weight], divisors: Weight | None) -> Config:
    if "token_embd.weight" not in weights:
        raise ModelError(f"{own.path} has no tensor 'token_embd.weight'")
    width = own.count("embedding_length")
    heads, groups = head_counts(own, "attention.head_count", "attention.head_count_kv")
    features = own.count("attention.key_length", width // heads, most=MOST_FEATURES)
    own.require_neutral({"attention.value_length": (features,)})
    if architecture != "llama":  # Qwen's window is for some of its layers, and the file does not say which
        own.require_neutral({"attention.sliding_window": (0,)})
    return Config(
        architecture=architecture,
        layers=own.count("block_count", most=len(weights)),
        width=width,
        hidden=own.count("feed_forward_length"),
        heads=heads,
        groups=groups,
        features=features,
        vocabulary=weights["token_embd.weight"].shape[0],
        trained_context=own.count("context_length"),
        epsilon=own.positive("attention.layer_norm_rms_epsilon"),
        frequencies=tuple(_frequencies(own, features, divisors).tolist()),
        interleaved=architecture == "llama",
        window=own.count("attention.sliding_window", 0, least=0) or None,
    )


def _frequencies(own: Metadata, features: int, divisors: Weight | None) -> np.ndarray:
    rotated = own.count("rope.dimension_count", features, most=features)
    frequencies = rotary_frequencies(own, own.positive("rope.freq_base", 10000.0), rotated)
    factor = "rope.scaling.factor" if "rope.scaling.factor" in own else "rope.scale_linear"
    if own.text("rope.scaling.type", "linear") == "linear" and own.values.get(factor):  # a factor of 0 means none
        frequencies /= own.positive(factor)
    if divisors is None:
        return frequencies
    if divisors.shape == frequencies.shape and divisors.format in FLOAT_TYPES.values():
        values = divisors.fetch().astype(np.float64)
        if np.all(values > 0):
            return frequencies / values
    raise ModelError(f"tensor 'rope_freqs.weight' of {own.path} should be {len(frequencies)} positive numbers")
