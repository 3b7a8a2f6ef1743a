"""Recognising what Treadle wrote and nobody has changed since. Unless the user names it, no other file is replaced.

A text file ends in a seal: a comment with what it was written for, and a digest of the text before it. A binary file
has no room for one, so its digest is in the seals of the text files that were written with it.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from treadle.errors import InputError
from treadle.runtime.files import digest_of, file_digest

_COMMENTS = {".c": "/* {} */", ".h": "/* {} */", ".html": "<!-- {} -->"}
_WORDS = "Written by Treadle for {purpose}, and replaced only while unedited. Digests: {digests}"
_SEAL = re.compile(_WORDS.format(purpose="(.+)", digests="([0-9a-f]+(?: [0-9a-f]+)*)"))


class Seal(NamedTuple):
    """`purpose` goes into a comment, so it has none of a user's text but identifiers."""

    purpose: str
    binaries: tuple[str, ...] = ()

    def append_to(self, text: str, suffix: str) -> bytes:
        body = _as_body(text.encode())
        words = _WORDS.format(purpose=self.purpose, digests=" ".join((digest_of([body]), *self.binaries)))
        return body + f"{_COMMENTS[suffix].format(words)}\n".encode()


def require_own_text(path: Path, purpose: str, cure: str) -> None:
    """Refuses a file that is there, unless it was written for `purpose` and is unchanged."""
    if os.path.lexists(path) and (seal := _read_seal(path, cure)).purpose != purpose:
        raise InputError(f"cannot write {path}: Treadle wrote the file that is there for {seal.purpose}; {cure}")


def require_own_binary(path: Path, texts: Iterable[Path], cure: str) -> None:
    """Refuses a file that is there, unless it was written with one of `texts`, which are Treadle's own."""
    if os.path.lexists(path):
        digest = file_digest(path)
        if not any(digest in _read_seal(text, cure).binaries for text in texts if text.exists()):
            refuse_foreign(path, cure)


def refuse_foreign(path: Path, cure: str) -> NoReturn:
    raise InputError(f"cannot write {path}: a file is there that was edited, or written by something else; {cure}")


def _read_seal(path: Path, cure: str) -> Seal:
    with suppress(OSError):
        if path.is_file():
            body, _, last_line = _as_body(path.read_bytes())[:-1].rpartition(b"\n")
            if match := _SEAL.search(line := last_line.decode(errors="replace")):
                digest, *binaries = match[2].split()
                if line == _COMMENTS[path.suffix].format(match[0]) and digest == digest_of([body, b"\n"]):
                    return Seal(match[1], tuple(binaries))
    refuse_foreign(path, cure)


def _as_body(data: bytes) -> bytes:
    """Version control may change the ends of lines, which is no edit."""
    return data.replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"
