"""Which files of a Hugging Face folder make up its model."""

import os
import re
from pathlib import Path

from treadle.errors import ModelError
from treadle.llm.source_files import SourceFile

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
"""A model can do without any of them."""

_SHARD = re.compile(r"[^/\\\0]+\.safetensors")


def folder_files(folder: Path) -> dict[str, SourceFile]:
    """By name."""
    if not os.path.lexists(folder / CONFIG):
        hint = next((f"; to load a GGUF file, name it, as in {each}" for each in sorted(folder.glob("*.gguf"))), "")
        raise ModelError(f"{folder} is not a Hugging Face model: it has no {CONFIG}{hint}")
    weights = next((name for name in (WEIGHTS, INDEX) if os.path.lexists(folder / name)), None)
    if weights is None:
        raise ModelError(f"{folder} has no {WEIGHTS} or {INDEX}; pickled weights are never read")
    names = (CONFIG, weights, *TEXT_FILES)
    files = {name: SourceFile(folder / name) for name in names if os.path.lexists(folder / name)}
    if weights == INDEX:
        files |= {name: SourceFile(folder / name) for name in shard_names(files[INDEX])}
    return files


def shard_names(index: SourceFile) -> list[str]:
    """They have no folders in them, so that a stranger's index cannot lead to the user's other files."""
    homes = index.json_object().get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise ModelError(f"{index.path} has no weight_map")
    for name in homes.values():
        if not (isinstance(name, str) and _SHARD.fullmatch(name)):
            raise ModelError(f"{index.path} names the shard {name!r:.80}, which is not a safetensors file beside it")
    return sorted(set(homes.values()))
