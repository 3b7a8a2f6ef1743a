"""A language model as its files describe it, whatever their format."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

_ROTATED = re.compile(r"blk\.\d+\.attn_[qk](_norm)?\.(weight|bias)")


@dataclass(frozen=True)
class Config:
    architecture: str
    """One of `ARCHITECTURES`."""
    layers: int
    width: int
    """Of a token's embedding."""
    hidden: int
    """Of the feed-forward layers."""
    heads: int
    groups: int
    """How many heads of keys and values there are."""
    features: int
    """Of one head."""
    vocabulary: int
    trained_context: int
    epsilon: float
    frequencies: tuple[float, ...]
    """Radians for each position, of each pair of features that is rotated, after any scaling."""
    interleaved: bool
    """Whether those pairs are neighbours, and not half of the rotated features apart."""
    window: int | None = None
    """How many of the latest keys a query sees, its own among them."""


ARCHITECTURES = ("llama", "qwen2", "qwen3")
"""Mistral is a Llama with a window."""


@dataclass(frozen=True)
class Weight:
    """A vector, or a matrix of [outputs, inputs].

    `format` is "float32", "float16", "bfloat16" or the name of a weight format, such as "q4_0". For the last, `fetch`
    gives the bytes of each row. It reads the file at each call, and keeps nothing.
    """

    shape: tuple[int, ...]
    format: str
    fetch: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Vocabulary:
    """What turns text into tokens. It is all JSON data."""

    tokenizer: str | None
    """In the format of `tokenizer.json`. If there is none that can be used, `lack` says why."""
    chat_template: str | None
    special_tokens: Mapping[str, str]
    """What a template may name, such as `bos_token`."""
    stop_tokens: tuple[int, ...]
    lack: str = ""


@dataclass(frozen=True)
class Checkpoint:
    """The `weights` go by GGUF's names, such as "blk.0.attn_q.weight"."""

    config: Config
    weights: Mapping[str, Weight]
    vocabulary: Vocabulary


def rotating_halves(checkpoint: Checkpoint) -> Checkpoint:
    """The same model, with the features of queries and keys in an order whose rotation needs no shuffles."""
    config, weights = checkpoint.config, dict(checkpoint.weights)
    if not config.interleaved:
        return checkpoint
    rotated = 2 * len(config.frequencies)
    order = np.r_[0:rotated:2, 1:rotated:2, rotated : config.features]

    def reordered(weight: Weight) -> np.ndarray:
        rows = weight.fetch()
        return rows.reshape(-1, config.features, *rows.shape[1:])[:, order].reshape(rows.shape)

    for name in filter(_ROTATED.fullmatch, weights):
        weights[name] = replace(weights[name], fetch=partial(reordered, weights[name]))
    return replace(checkpoint, config=replace(config, interleaved=False), weights=weights)
