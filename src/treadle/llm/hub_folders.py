"""Reading a language model from a Hugging Face folder, as transformers would."""

import math
import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError, require_extra
from treadle.llm.checkpoint import Checkpoint, Config, Vocabulary, Weight
from treadle.llm.folder_layout import CONFIG
from treadle.llm.metadata import MOST_FEATURES, Metadata, head_counts, rotary_frequencies
from treadle.llm.source_files import SourceFile
from treadle.runtime.files import digest_of

MODEL_TYPES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
MOST_LAYERS = 1 << 12

_NEUTRAL = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
}
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}
_SCALING_KEYS = {"default": set(), "linear": {"factor"}, "llama3": {"factor", "low_freq_factor", "high_freq_factor"}}
_OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


def read_folder(files: Mapping[str, SourceFile]) -> Checkpoint:
    """The `files` go by their names."""
    config, settings = read_config(files[CONFIG]), _settings(files[CONFIG])
    weights: dict[str, Weight] = {}
    for file in (file for name, file in files.items() if name.endswith(".safetensors")):
        for name, weight in _read_safetensors(file).items():
            if name.endswith(".rotary_emb.inv_freq"):  # old files have it, and transformers computes it anew
                continue
            if weights.setdefault(_gguf_name(name), weight) is not weight:
                raise ModelError(f"tensor {name!r:.80} of {file.path} is in the model twice")
    _check_biases(settings, weights)
    return Checkpoint(config, _with_ties(settings, weights), _vocabulary(files, settings))


def read_config(file: SourceFile) -> Config:
    settings = _settings(file)
    if (model_type := settings.text("model_type")) not in MODEL_TYPES:
        settings.refuse("model_type", f"the architectures are {', '.join(MODEL_TYPES)}")
    for key in ("quantization_config", "quantization", "compression_config"):
        if key in settings:
            settings.refuse(key, "load a GGUF file, or the float model with quantize='int4' or 'int8'")
    if "AutoModelForCausalLM" in settings.table("auto_map"):
        settings.refuse("auto_map", "a model's own code is never run")
    settings.require_neutral(_NEUTRAL)
    width, layers = settings.count("hidden_size"), settings.count("num_hidden_layers", most=MOST_LAYERS)
    heads, groups = head_counts(settings, "num_attention_heads", "num_key_value_heads")
    features = settings.count("head_dim", 128 if model_type == "qwen3" else width // heads, most=MOST_FEATURES)
    context = settings.count("max_position_embeddings", {"llama": 2048, "mistral": 131072}.get(model_type, 32768))
    return Config(
        architecture=MODEL_TYPES[model_type],
        layers=layers,
        width=width,
        hidden=settings.count("intermediate_size"),
        heads=heads,
        groups=groups,
        features=features,
        vocabulary=settings.count("vocab_size"),
        trained_context=context,
        epsilon=settings.positive("rms_norm_eps", 1e-6),
        frequencies=tuple(_frequencies(settings, features, context).tolist()),
        interleaved=False,
        window=_window(settings, model_type, layers, context),
    )


def _settings(file: SourceFile) -> Metadata:
    return Metadata(file.json_object(), file.path)


def _frequencies(settings: Metadata, features: int, context: int) -> np.ndarray:
    rope = settings.table("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    kind_key = "rope_type" if "rope_type" in rope else "type"
    if (kind := rope.text(kind_key, "default")) not in _SCALING_KEYS:
        rope.refuse(kind_key, f"the kinds of rotary scaling are {', '.join(_SCALING_KEYS)}")
    strangers = sorted(rope.values.keys() - _ROPE_KEYS - _SCALING_KEYS[kind])
    rope.require_neutral({key: _NEUTRAL.get(key, ()) for key in strangers})
    base = rope.positive("rope_theta", settings.positive("rope_theta", 10000.0))
    frequencies = rotary_frequencies(settings, base, features)
    if kind == "default":
        return frequencies
    slowed = frequencies / rope.positive("factor")
    if kind == "linear":
        return slowed
    # Llama 3 slows the pairs that turn few times in the first training's context, and blends those in between.
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        rope.reject("high_freq_factor", "at least low_freq_factor")
    original = "original_max_position_embeddings"
    turns = settings.count(original, rope.count(original, context)) * frequencies / (2 * math.pi)
    return slowed + np.interp(turns, [low, high], [0, 1]) * (frequencies - slowed)


def _window(settings: Metadata, model_type: str, layers: int, context: int) -> int | None:
    is_qwen = model_type.startswith("qwen")
    if settings.values.get("sliding_window", None if model_type == "llama" else 4096) is None:
        return None
    if is_qwen and not settings.flag("use_sliding_window", False):
        return None
    window = settings.count("sliding_window", 4096)
    if model_type == "llama":
        if window < context:
            settings.refuse("sliding_window", "a Llama with a window has the model_type 'mistral'")
        return None
    first = settings.count("max_window_layers", 28, least=0) if is_qwen else 0
    by_default = ["sliding_attention" if n >= first else "full_attention" for n in range(layers)]
    kinds = set(settings.list_of(str, "layer_types", by_default))
    if kinds not in ({"sliding_attention"}, {"full_attention"}):
        key = "layer_types" if "layer_types" in settings else "max_window_layers"
        settings.refuse(key, "every layer must have the same window")
    return window if kinds == {"sliding_attention"} else None


def _read_safetensors(file: SourceFile) -> dict[str, Weight]:
    """The package proves that the tensors fill the file without gaps, so each starts where the one before ends."""
    safetensors = require_extra("safetensors", "llm", "reading a Hugging Face folder")
    with file.opened() as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        try:
            with safetensors.safe_open(file.path, "numpy") as tensors:
                slices = ((name, tensors.get_slice(name)) for name in tensors.offset_keys())
                entries = [(name, each.get_dtype(), tuple(each.get_shape())) for name, each in slices]
        except safetensors.SafetensorError as error:
            raise ModelError(f"{file.path} is not a safetensors file, or is truncated: {error}") from None
    weights = {}
    for name, kind, shape in entries:
        if kind not in FLOAT_TYPES:
            what, types = f"tensor {name!r:.80} of {file.path}", ", ".join(FLOAT_TYPES)
            raise UnsupportedError(f"{what} is of type {kind}, which is not supported; the types are {types}")
        dtype = FLOAT_TYPES[kind]
        weights[name] = Weight(shape, dtype, partial(file.array, start, dt.to_numpy(dtype), shape))
        start += math.prod(shape) * dt.itemsize(dtype)
    return weights


def _gguf_name(name: str) -> str:
    """A name that is not known stays as it is, for the architecture to refuse."""
    module, _, suffix = name.rpartition(".")
    if (match := _IN_LAYER.fullmatch(module)) and match[2] in _LAYER_NAMES:
        return f"blk.{match[1]}.{_LAYER_NAMES[match[2]]}.{suffix}"
    return f"{_OUTER_NAMES[module]}.{suffix}" if module in _OUTER_NAMES else name


def _check_biases(settings: Metadata, weights: Mapping[str, Weight]) -> None:
    """A `Config` does not say which biases there are, so one that is lost or left over must be noticed here."""
    for key, name in (("attention_bias", "blk.0.attn_output.bias"), ("mlp_bias", "blk.0.ffn_down.bias")):
        applies = settings.text("model_type") in (("llama", "qwen3") if key == "attention_bias" else ("llama",))
        if (applies and settings.flag(key, False)) != (name in weights):
            raise ModelError(f"{settings.path} and the weights beside it disagree on {key}")


def _with_ties(settings: Metadata, weights: dict[str, Weight]) -> dict[str, Weight]:
    """A tied matrix may be saved under either name, or both. If the two differ, transformers keeps both."""
    if not settings.flag("tie_word_embeddings", False):
        if _OUTPUT not in weights:
            raise ModelError(f"{settings.path} does not tie the embeddings, but there is no tensor 'lm_head.weight'")
        return weights
    if _OUTPUT not in weights or (
        _EMBEDDING in weights and _contents(weights[_EMBEDDING]) != _contents(weights[_OUTPUT])
    ):
        return weights
    return {_EMBEDDING if name == _OUTPUT else name: weight for name, weight in weights.items()}


def _contents(weight: Weight) -> tuple[tuple[int, ...], str, str]:
    return weight.shape, weight.format, digest_of([weight.fetch().reshape(-1).view(np.uint8).data])


def _vocabulary(files: Mapping[str, SourceFile], settings: Metadata) -> Vocabulary:
    def table(name: str) -> dict:
        return files[name].json_object() if name in files else {}

    named = table("special_tokens_map.json") | {k: v for k, v in table("tokenizer_config.json").items() if v}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    special = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    template = files["chat_template.jinja"].text() if "chat_template.jinja" in files else named.get("chat_template")
    if isinstance(template, list):
        defaults = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(defaults, {}).get("template")
    generation = _settings(files["generation_config.json"]) if "generation_config.json" in files else settings
    tokenizer = files.get("tokenizer.json")
    return Vocabulary(
        tokenizer=tokenizer.text() if tokenizer else None,
        chat_template=template if isinstance(template, str) else None,
        special_tokens=special,
        stop_tokens=_stop_tokens(generation if "eos_token_id" in generation else settings),
        lack="" if tokenizer else f"{settings.path.parent} has no tokenizer.json",
    )


def _stop_tokens(settings: Metadata) -> tuple[int, ...]:
    ends = settings.values.get("eos_token_id")
    return (ends,) if type(ends) is int else tuple(settings.list_of(int, "eos_token_id", []))
