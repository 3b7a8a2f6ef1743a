"""A language model as its files describe it, whatever their format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np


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
