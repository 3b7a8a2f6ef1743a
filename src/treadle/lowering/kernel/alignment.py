"""Giving buffers the strides that `storage_align` asked for."""

from dataclasses import replace
from typing import Any

from treadle.analysis.regions import outside_accesses
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ONE, Buffer, Expr
from treadle.ir.stmt import STRIDE_ALIGNMENT, Body
from treadle.ir.visit import blocks_in

Alignment = dict[int, tuple[int, int]]
"""For some axes, a factor and the remainder that the stride leaves."""


def requested_alignments(body: Body) -> dict[Buffer, Alignment]:
    """The annotation is a hint, so an entry that makes no sense is ignored."""
    found: dict[Buffer, Alignment] = {}
    for block in blocks_in(body):
        entries = block.annotations.get(STRIDE_ALIGNMENT)
        for index, axis, factor, offset in filter(_is_entry, entries if isinstance(entries, tuple) else ()):
            for buffer in list(outside_accesses(block, write=True))[index : index + 1]:
                found.setdefault(buffer, {})[axis] = factor, offset
    return found


def _is_entry(entry: Any) -> bool:
    numbers = isinstance(entry, tuple) and all(isinstance(part, int) and 0 <= part < 2**31 for part in entry)
    return numbers and len(entry) == 4 and entry[2] > 0


def aligned(buffer: Buffer, alignment: Alignment) -> Buffer:
    """Each stride is the least that has its remainder and keeps the elements apart."""
    strides: list[Expr] = []
    stride: Expr = ONE
    for axis in reversed(range(len(buffer.shape))):
        factor, offset = alignment.get(axis, (1, 0))
        strides.insert(0, simplify(stride + (offset - stride) % factor))
        stride = strides[0] * buffer.shape[axis]
    return replace(buffer, strides=tuple(strides))
