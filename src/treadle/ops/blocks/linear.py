"""Integers with a scale and a zero point for each block, which models keep in three tensors, as one `linear_format`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treadle.ir.expr import Expr, as_index, as_indices
from treadle.ir.graph import Constant, OpKind, TensorType
from treadle.ops.axes import position, stage, with_item
from treadle.ops.blocks.conversions import ROUNDED_TOGETHER
from treadle.ops.blocks.formats import format_named
from treadle.ops.blocks.layouts import linear_format
from treadle.ops.operator import operator
from treadle.te import Tensor

_LONGEST_BLOCK = 2048


@operator("spread_blocks", OpKind.INJECTIVE)
def spread_blocks(data: Tensor, axis: int, block: int, size: Expr | int, name: str = "T_spread_blocks") -> Tensor:
    """Each element `block` times along an axis, up to `size`, as a block's scale serves each of its values."""
    axis = position(axis, data.ndim)
    shape = with_item(data.shape, axis, as_index(size))
    return stage(shape, lambda index: data[with_item(index, axis, index[axis] // block)], name)


def unpack_bits(data: np.ndarray, bits: int, is_signed: bool = False) -> np.ndarray:
    """A byte for each integer that these bytes hold along their last axis, the lowest bits first."""
    raised = np.stack([data << shift for shift in range(8 - bits, -1, -bits)], -1)
    return (raised.view("int8" if is_signed else "uint8") >> 8 - bits).reshape(
        *data.shape[:-1], data.shape[-1] * 8 // bits
    )


def pack_bits(codes: np.ndarray, bits: int) -> np.ndarray:
    """The way back. A last byte is filled up with zeros."""
    share = 8 // bits
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // share)), "uint8")
    for place in range(share):
        part = codes[..., place::share].view("uint8")
        packed[..., : part.shape[-1]] |= (part & (1 << bits) - 1) << place * bits
    return packed


class Part(NamedTuple):
    """A matrix that is not read yet."""

    dtype: str
    fetch: Callable[[], np.ndarray]


class Blocks(NamedTuple):
    """What `dequantize_blocks` takes. Its rows are filled up to a multiple of `ROUNDED_TOGETHER` columns."""

    data: Constant
    format: str


def linear_blocks(
    name: str, shape: tuple[int, int], bits: int, block: int, codes: Part, scales: Part, zeros: Part | None
) -> Blocks:
    """`codes` are rows of packed unsigned integers. The others broadcast to an element for each `block` of a row.

    That is a multiple of 16, or the whole row.
    """
    rows, columns = shape
    whole = -(-columns // ROUNDED_TOGETHER) * ROUNDED_TOGETHER
    block = whole if block >= columns else block
    values = max(size for size in range(16, _LONGEST_BLOCK + 1, 16) if block % size == 0)
    step = math.lcm(values, ROUNDED_TOGETHER)
    count, format = (
        -(-columns // step) * step // values,
        linear_format(bits, values, scales.dtype, zeros and zeros.dtype),
    )
    size = format_named(format).size

    def field(part: Part) -> np.ndarray:
        array = part.fetch()
        each = array.take(np.minimum(np.arange(count) * values // block, array.shape[1] - 1), axis=1)
        return np.broadcast_to(each[..., None].view("uint8"), (rows, count, array.itemsize))

    def fetch() -> np.ndarray:
        packed = codes.fetch()[:, : (width := count * values * bits // 8)]
        packed = np.pad(packed, [(0, 0), (0, width - packed.shape[1])]) if packed.shape[1] < width else packed
        parts = [*map(field, filter(None, (scales, zeros))), packed.reshape(rows, count, width // count)]
        return np.concatenate(parts, 2).reshape(rows, count * size)

    return Blocks(Constant(name, TensorType(as_indices((rows, count * size)), "uint8"), fetch), format)
