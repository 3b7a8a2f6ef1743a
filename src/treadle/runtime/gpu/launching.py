"""The native code (launching.ll) that records the launches of a host function, and that makes a driver's calls."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from treadle.runtime.abi import CONTEXT_FIELDS
from treadle.runtime.linker import Library
from treadle.runtime.native import compile_object
from treadle.runtime.pool import Context
from treadle.runtime.program import address_of
from treadle.target import Target

_RECORDER_FIELDS = (
    # The sorted addresses of the stubs and readers, and how many arguments each takes; 0 marks a reader.
    "stubs",
    "lengths",
    "stub_count",
    # Where the next launch goes, and the end of the room for them.
    "next_row",
    "end",
    "row_bytes",
    # Null or i32 (ptr args), whose status the host function gets: for a read, after a step, and when room runs out.
    "on_read",
    "on_step",
    "on_full",
)
_MOST_ARGUMENTS = 11
"""As many as `cuLaunchKernel` has."""
_CALL_EACH = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_int32))


class RecordingContext(Context):
    """A context whose `launch` is `recording_launch()`."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _RECORDER_FIELDS)


class Failure(NamedTuple):
    row: int
    status: int


def recording_launch() -> int:
    return _library().address("record")


def call_table(function: int, count: int, *arguments: ArrayLike) -> np.ndarray:
    """A row for each of `count` calls of a C function from integers and addresses to a 32-bit status."""
    table = np.zeros((count, 1 + _MOST_ARGUMENTS), np.int64)
    for column, values in enumerate((function, *arguments)):
        table[:, column] = values
    return table


def call_each(table: np.ndarray) -> Failure | None:
    """Makes the calls in order, up to the first whose status is not 0."""
    status = ctypes.c_int32()
    done = _CALL_EACH(_library().address("call_each"))(address_of(table), len(table), status)
    return Failure(done, status.value) if status.value else None


def addresses_in(array: np.ndarray) -> np.ndarray:
    """That of each element of a contiguous array."""
    return address_of(array) + array.itemsize * np.arange(array.size).reshape(array.shape)


@cache
def _library() -> Library:
    fields = {name: index for index, name in enumerate((*CONTEXT_FIELDS, *_RECORDER_FIELDS))}
    numbers = range(1, 1 + _MOST_ARGUMENTS)
    text = Template(Path(__file__).with_suffix(".ll").read_text("utf-8")).substitute(
        fields,
        call_words=1 + _MOST_ARGUMENTS,
        load_arguments="\n".join(f"%arg{number} = call i64 @number(ptr %row, i64 {number})" for number in numbers),
        arguments=", ".join(f"i64 %arg{number}" for number in numbers),
    )
    library = Library([compile_object(text, Target.baseline(), optimize=False)])
    library.keep_forever()
    return library
