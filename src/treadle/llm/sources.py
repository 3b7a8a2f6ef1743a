"""Finding a language model's files. Naming and hashing them, which is all that a warm start does, loads no reader."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import ModelError
from treadle.llm.checkpoint import Checkpoint
from treadle.llm.folder_layout import folder_files
from treadle.llm.source_files import SourceFile
from treadle.runtime.files import as_path, digest_of

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".onnx", ".bin")
_GGUF = "gguf"
"""The role of a model's only file, whatever it is called."""


@dataclass(frozen=True)
class Source:
    by_role: Mapping[str, SourceFile]
    """In a folder, a file's role is its name."""

    @staticmethod
    def of(source: str | os.PathLike) -> "Source":
        """A GGUF file, a Hugging Face folder, or a string such as "owner/name" that is the path of neither."""
        path = as_path(source)
        if os.path.isdir(path):
            return Source(folder_files(path))
        if os.path.lexists(path):
            return Source({_GGUF: SourceFile(path)})
        if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not source.lower().endswith(_FILE_SUFFIXES):
            from treadle.llm.downloads import download

            return Source(folder_files(download(source)))
        kinds = "a GGUF file, a Hugging Face folder, or a name on the Hub such as owner/name"
        raise ModelError(f"there is no file or folder {path}; a language model is {kinds}")

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file.path for file in self.by_role.values())

    @property
    def digest(self) -> str:
        """Of the files' contents, wherever they lie."""
        return digest_of(os.fsencode(f"{role}\0{file.digest}\0") for role, file in sorted(self.by_role.items()))

    def read(self) -> Checkpoint:
        if _GGUF in self.by_role:
            from treadle.llm.gguf_files import read_gguf

            return read_gguf(self.by_role[_GGUF])
        from treadle.llm.hub_folders import read_folder

        return read_folder(self.by_role)
