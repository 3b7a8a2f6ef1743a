"""A compiled model as one file: a header, the weights, the object files and a JSON manifest, in that order.

The weights come first so that they can be written as they are made. They start on a page, and are mapped, not read.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from treadle.errors import ModelError
from treadle.runtime.abi import ALIGNMENT

FORMAT_VERSION = 1

_MAGIC = b"TREADLE\0"
_HEADER = struct.Struct("<8sQQQQ32s")  # magic, version, then the bytes of weights, objects and manifest, and a checksum
_PAGE = 4096


@dataclass(frozen=True)
class Artifact:
    """`weights` are arrays of bytes. A file has one; a model with a replaced kernel adds another to those it shares."""

    manifest: Mapping[str, Any]
    objects: Sequence[bytes]
    weights: Sequence[np.ndarray]


class ArtifactWriter:
    """Fills a new, empty file that is open for reading and writing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.weight_bytes = 0
        file.write(bytes(_PAGE))

    def add_weight(self, array: np.ndarray) -> int:
        """Appends a contiguous array, and returns its offset among the weights."""
        offset, padding = self.weight_bytes, -array.nbytes % ALIGNMENT
        self._file.write(array.reshape(-1).view(np.uint8).data)
        self._file.write(bytes(padding))
        self.weight_bytes += array.nbytes + padding
        return offset

    def finish(self, manifest: Mapping[str, Any], objects: Sequence[bytes]) -> Artifact:
        """Completes the file, and returns what reading it would."""
        padding = -self.weight_bytes % _PAGE
        text = json.dumps({"object_bytes": [len(code) for code in objects], "model": manifest}).encode()
        self._file.writelines([bytes(padding), *objects, text])
        self._file.flush()
        sizes = (self.weight_bytes + padding, sum(map(len, objects)), len(text))
        memory = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        self._file.seek(0)
        self._file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, *sizes, _checksum(memory, *sizes)))
        self._file.flush()
        return _contents(memory, sizes[0], sizes[1])


def read_artifact(path: str | os.PathLike) -> Artifact:
    """Raises `ModelError` for a file that is not whole and of this version, and `OSError` for one it cannot open."""
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ModelError(f"{path} is not a compiled Treadle model")
        _, version, *sizes, checksum = _HEADER.unpack(header)
        if version != FORMAT_VERSION:
            raise ModelError(f"{path} has format {version}, but this Treadle reads {FORMAT_VERSION}; compile it again")
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    if len(memory) != _PAGE + sum(sizes) or sizes[0] % _PAGE or checksum != _checksum(memory, *sizes):
        raise ModelError(f"{path} is truncated or damaged; compile it again")
    return _contents(memory, sizes[0], sizes[1])


def _checksum(memory: mmap.mmap, weight_bytes: int, object_bytes: int, manifest_bytes: int) -> bytes:
    """SHA-256, with each page of weights standing in by its sum: that finds damage at the speed of memory.

    It also maps every page, without which the first run's prefetches would do nothing and it would take twice as long.
    """
    pages = np.frombuffer(memory, "<u8", weight_bytes // 8, _PAGE).reshape(-1, _PAGE // 8)
    digest = hashlib.sha256(struct.pack("<3Q", weight_bytes, object_bytes, manifest_bytes))
    digest.update(pages.sum(axis=1, dtype="<u8").tobytes())
    digest.update(memory[_PAGE + weight_bytes :])
    return digest.digest()


def _contents(memory: mmap.mmap, weight_bytes: int, object_bytes: int) -> Artifact:
    start = _PAGE + weight_bytes
    index = json.loads(memory[start + object_bytes :])
    objects = []
    for size in index["object_bytes"]:
        objects.append(memory[start : start + size])
        start += size
    return Artifact(index["model"], objects, [np.frombuffer(memory, np.uint8, weight_bytes, _PAGE)])
