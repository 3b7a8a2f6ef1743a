"""Strings and numbers as text that reads back to the same characters and the same bits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import dtype as dt


def quote(text: str) -> str:
    literal = repr(str(text))
    return literal if '"' in text or literal[0] == '"' else f'"{literal[1:-1]}"'


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def number(value: Any, dtype: str) -> str:
    """A literal for a value of `dtype`. Infinities and NaN are strings, and an unusual NaN is its bits in hex."""
    if dtype not in dt.FLOATS:
        return repr(bool(value) if dtype == "bool" else int(value))
    scalar = np.asarray(value, dt.to_numpy(dtype))
    exact = float(scalar)
    if math.isfinite(exact):
        short = float(str(scalar[()]))
        return repr(short if dt.represent(short, dtype) == exact else exact)
    if read_float(str(exact), dtype).tobytes() == scalar.tobytes():
        return f'"{exact}"'
    bits = int(scalar.view(f"uint{dt.BITS[dtype]}"))
    return quote(hex(bits))


def read_float(text: str, dtype: str) -> np.ndarray:
    """The scalar that one of `number`'s strings stands for."""
    if text.startswith("0x"):
        return np.array(int(text, 16), f"uint{dt.BITS[dtype]}").view(dt.to_numpy(dtype))
    return np.array(float(text), dt.to_numpy(dtype))


def array(data: np.ndarray, dtype: str) -> str:
    """Nested lists of `number`s."""
    if not data.ndim:
        return number(data, dtype)
    return f"[{', '.join(array(data[row, ...], dtype) for row in range(len(data)))}]"
