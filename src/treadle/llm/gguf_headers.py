"""The container of a GGUF file: its metadata, and where each tensor lies.

`gguf.GGUFReader` makes NumPy views for every string, which takes seconds for a vocabulary, and maps the whole file.
So the header is read here, and the package gives the codes and the sizes of the types.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any, NoReturn

import numpy as np

from treadle.errors import ModelError, UnsupportedError, require_extra
from treadle.llm.metadata import Metadata
from treadle.llm.source_files import SourceFile

gguf = require_extra("gguf", "llm", "reading a GGUF file")

VERSIONS = (2, 3)
MOST_AXES = 4
MOST_NESTING = 4
MOST_ENTRIES = 1 << 16
"""Of metadata, and of tensors."""
MOST_ELEMENTS = 1 << 22
"""Of an array. The longest are lists of merges, with some hundreds of thousands."""
MOST_HEADER_BYTES = 1 << 28

_CODES = {
    "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q", "INT64": "q",
    "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
}  # fmt: skip
_SCALARS = {gguf.GGUFValueType[name]: struct.Struct(f"<{code}") for name, code in _CODES.items()}
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]
    """Outermost first, which is the reverse of the file's order."""
    kind: str
    """GGML's name of its type, such as "Q4_0"."""
    start: int
    row_bytes: int


def read_header(source: SourceFile) -> tuple[Metadata, dict[str, TensorEntry]]:
    """Every tensor is known to lie within the file."""
    with source.opened() as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{source.path} is not a GGUF file; for a Hugging Face model, name its folder")
        reader = _Reader(source, file)
        version = reader.scalar(_UINT32)
        if int.from_bytes(_UINT32.pack(version), "big") in VERSIONS:
            raise UnsupportedError(f"{source.path} is big-endian; convert it with gguf-convert-endian")
        if version not in VERSIONS:
            raise UnsupportedError(f"{source.path} has version {version} of GGUF; only 2 and 3 are supported")
        tensor_count, key_count = reader.count("tensors", MOST_ENTRIES), reader.count("keys", MOST_ENTRIES)
        values = [(reader.string(), reader.value(reader.scalar(_UINT32))) for _ in range(key_count)]
        tensors = [(reader.string(), reader.tensor()) for _ in range(tensor_count)]
    metadata = Metadata(reader.by_name(values), source.path)
    alignment = metadata.count("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    data_start = reader.position + -reader.position % alignment
    return metadata, {
        name: _entry(source, name, shape, code, data_start + offset)
        for name, (shape, code, offset) in reader.by_name(tensors).items()
    }


def _entry(source: SourceFile, name: str, shape: tuple[int, ...], code: int, start: int) -> TensorEntry:
    what = f"tensor {name!r:.80} of {source.path}"
    if code not in gguf.GGML_QUANT_SIZES:
        raise UnsupportedError(f"{what} has the unknown type {code}")
    kind = gguf.GGMLQuantizationType(code).name
    block, block_bytes = gguf.GGML_QUANT_SIZES[code]
    if not shape or 0 in shape or shape[-1] % block:
        raise ModelError(f"{what} has the shape {list(shape)}, which cannot be stored as {kind}")
    row_bytes = shape[-1] // block * block_bytes
    if (stop := start + math.prod(shape[:-1]) * row_bytes) > source.size:
        raise ModelError(f"{source.path} is truncated: it has {source.size} bytes, and {name!r:.80} ends at {stop}")
    return TensorEntry(shape, kind, start, row_bytes)


class _Reader:
    def __init__(self, source: SourceFile, file: IO[bytes]) -> None:
        self._source, self._file = source, file
        self._end = min(source.size, MOST_HEADER_BYTES)
        self.position = file.tell()

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._end or len(data := self._file.read(size)) != size:
            self._fail(f"its header runs past byte {self._end}")
        return data

    def scalar(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def count(self, what: str, most: int, layout: struct.Struct = _UINT64) -> int:
        if (count := self.scalar(layout)) > most:
            self._fail(f"it claims {count} {what}")
        return count

    def string(self) -> str:
        """Some vocabularies have a token that is not UTF-8, which is no reason to refuse the model."""
        return self.take(self.scalar(_UINT64)).decode(errors="replace")

    def value(self, code: int, depth: int = 0) -> Any:
        if code == gguf.GGUFValueType.STRING:
            return self.string()
        if code in _SCALARS:
            return self.scalar(_SCALARS[code])
        if code != gguf.GGUFValueType.ARRAY:
            self._fail(f"it has a value of the unknown type {code}")
        if depth == MOST_NESTING:
            self._fail("its arrays are nested too deeply")
        code, count = self.scalar(_UINT32), self.count("elements in an array", MOST_ELEMENTS)
        if code in _SCALARS:
            return np.frombuffer(self.take(count * _SCALARS[code].size), _SCALARS[code].format).tolist()
        return [self.value(code, depth + 1) for _ in range(count)]

    def tensor(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, the code of its type, and its offset."""
        sizes = [self.scalar(_UINT64) for _ in range(self.count("axes in a tensor", MOST_AXES, _UINT32))]
        return tuple(reversed(sizes)), self.scalar(_UINT32), self.scalar(_UINT64)

    def by_name(self, entries: list[tuple[str, Any]]) -> dict[str, Any]:
        table = {}
        for name, entry in entries:
            if name in table:
                self._fail(f"it has {name!r:.80} twice")
            table[name] = entry
        return table

    def _fail(self, reason: str) -> NoReturn:
        raise ModelError(f"{self._source.path} is truncated or damaged: {reason}")
