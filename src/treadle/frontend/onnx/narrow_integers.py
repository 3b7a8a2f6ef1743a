"""Constants of 2 or 4 bits. Treadle has no such dtype, so they give a byte for each element whenever they are read."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from treadle.errors import UnsupportedError
from treadle.ir.expr import as_indices
from treadle.ir.graph import Constant, TensorType, Value
from treadle.ops.blocks.linear import unpack_bits

_UINT2, _INT2 = 25, 26
"""Their codes, which the onnx package names only from 1.20 on."""
NARROW_TYPES: dict[int, tuple[int, str]] = {
    TensorProto.INT4: (4, "int8"),
    TensorProto.UINT4: (4, "uint8"),
    _INT2: (2, "int8"),
    _UINT2: (2, "uint8"),
}
"""The bits of each, and the dtype that stands for it."""
NARROW_READERS = ("Cast", "DequantizeLinear", "GatherBlockQuantized")
"""Their results do not depend on how many bits their inputs have."""


class NarrowIntegers(Constant):
    def __init__(self, packed: Constant, shape: tuple[int, ...], bits: int, dtype: str) -> None:
        def fetch() -> np.ndarray:
            return unpack_bits(packed.numpy(), bits, dtype == "int8")[: math.prod(shape)].reshape(shape)

        super().__init__(packed.name, TensorType(as_indices(shape), dtype), fetch)
        self.packed, self.bits = packed, bits


def refuse_narrow(values: Iterable[Value | None]) -> None:
    for value in values:
        if isinstance(value, NarrowIntegers):
            what = f"tensor {value.name!r} is of type {value.dtype[:-1]}{value.bits}"
            raise UnsupportedError(f"{what}, which is supported only as an input of {', '.join(NARROW_READERS)}")
