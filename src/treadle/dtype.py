"""Element types. A dtype is its NumPy name, such as "float32"."""

from functools import cache
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError

FLOATS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
SIGNED = {"int8": 8, "int16": 16, "int32": 32, "int64": 64}
UNSIGNED = {"uint8": 8, "uint16": 16, "uint32": 32, "uint64": 64}
INTEGERS = SIGNED | UNSIGNED
BITS = {"bool": 8} | INTEGERS | FLOATS

INDEX = "int64"
"""The type of every loop variable, size and index."""

HANDLE = "handle"
"""The type of an address or a string. No buffer holds one."""


def canonical(dtype: Any) -> str:
    """The name of a dtype given as a name or as anything that NumPy takes."""
    if isinstance(dtype, str):
        name = {"float": "float32", "int": "int32"}.get(dtype, dtype)
    else:
        try:
            name = "None" if dtype is None else np.dtype(dtype).name  # which NumPy takes for float64
        except (TypeError, ValueError):
            name = repr(dtype)
    if name not in BITS:
        raise UnsupportedError(f"dtype {name} is not supported; the dtypes are {', '.join(BITS)}")
    return str(name)  # not a subclass, as script's `T.float32` is


@cache
def to_numpy(dtype: str) -> np.dtype:
    if dtype != "bfloat16":
        return np.dtype(dtype)
    import ml_dtypes  # only now, because importing it takes seconds

    return np.dtype(ml_dtypes.bfloat16)


def itemsize(dtype: str) -> int:
    return BITS[dtype] // 8


def is_half(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16")


LONGEST_FLOAT32_SUM = 128
"""How many terms one accumulator may take in a row. Each addition may lose 2**-24 of it, and 167 may lose 1e-5."""


def accumulator(dtype: str) -> str:
    """The type in which operators sum values of `dtype`."""
    return "float32" if is_half(dtype) else dtype


@cache
def limits(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if dtype in FLOATS:
        largest = float.fromhex("0x1.fep127") if dtype == "bfloat16" else float(np.finfo(dtype).max)
        return -largest, largest
    if dtype == "bool":
        return False, True
    info = np.iinfo(dtype)
    return info.min, info.max


def represent(value: Any, dtype: str) -> bool | int | float:
    """The value that `dtype` holds in place of `value`: floats round and integers wrap."""
    if dtype in INTEGERS:
        low, high = limits(dtype)
        return (int(value) - low) % (high - low + 1) + low
    if dtype == "bool":
        return bool(value)
    with np.errstate(over="ignore"):
        return float(to_numpy(dtype).type(float(value)))


def promote(a: str, b: str) -> str:
    """The type in which two operands meet: a float over an integer, then the wider, then the unsigned."""
    if a == b:
        return a
    if is_half(a) and is_half(b):
        return "float32"
    return max(a, b, key=lambda t: (t in FLOATS, t != "bool", BITS[t], t in UNSIGNED))
