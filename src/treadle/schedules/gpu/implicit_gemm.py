"""Bringing a matmul or a convolution to the form `C[b, m, n] += A[b, m, k] * B[b, k, n]`: an implicit GEMM.

The rearranged and padded operands are only formulas. They are inlined into the copies that fill shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.analysis.structure import loads_in, sole_store
from treadle.analysis.typical import typical
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, ZERO, Call, Const, Expr, Load, product, static
from treadle.ir.stmt import AxisKind, Block
from treadle.ir.visit import subexpressions
from treadle.schedules.context import Context, block_loads, moving_axes, read_at, size, volume
from treadle.schedules.epilogues import pending_epilogue
from treadle.schedules.gpu.elementwise import elementwise
from treadle.schedules.gpu.reductions import finish_sum
from treadle.schedules.steps.coalescing import first_step
from treadle.schedules.steps.gemm import described, group_size
from treadle.scheduling.handles import BlockRV


class _Digit(NamedTuple):
    """The axis at `position`, or its quotient by `divisor`, or its remainder by `modulus`."""

    position: int
    extent: Expr
    divisor: int = 1
    modulus: int | None = None

    def of(self, axes: Sequence[Expr]) -> Expr:
        return axes[self.position] % self.modulus if self.modulus else axes[self.position] // self.divisor


@dataclass(frozen=True)
class Flattening:
    """How a GEMM's axes become one each for M, N and K. The result is contiguous along the columns."""

    batch: list[_Digit]
    rows: list[_Digit]
    columns: list[_Digit]
    depth: list[_Digit]
    dtypes: tuple[str, ...]
    """Those of the operands that go through shared memory."""

    @property
    def sizes(self) -> list[int]:
        """The batch, the rows, the columns and the depth. A symbolic size is taken to be small if it counts images."""
        sides = (self.rows, self.columns, self.depth)
        return [_guess(self.batch, 4), *(_guess(digits, 256 if len(digits) == 1 else 4) for digits in sides)]

    @property
    def known_depth(self) -> int | None:
        return static(product(digit.extent for digit in self.depth))

    def element(self, *old: Expr) -> list[Expr]:
        """The new spatial axes."""
        return [*(digit.of(old) for digit in self.batch), _number(old, self.rows), _number(old, self.columns)]

    def axes(self, *old: Expr) -> list[Expr]:
        return [*self.element(*old), _number(old, self.depth)]


def _guess(digits: Sequence[_Digit], symbolic: int) -> int:
    return math.prod(typical(digit.extent, symbolic) for digit in digits)


def _number(axes: Sequence[Expr], digits: Sequence[_Digit]) -> Expr:
    value = digits[0].of(axes)
    for digit in digits[1:]:
        value = value * digit.extent + digit.of(axes)
    return value


def flattening_of(block: Block) -> Flattening | None:
    gemm, own = described(block), {axis.var for axis in block.axes}
    if gemm is None or not block.init or any(axis.extent.vars & own or axis.start is not ZERO for axis in block.axes):
        return None
    sides: dict[tuple[bool, ...], list[_Digit]] = {(a, b): [] for a in (False, True) for b in (False, True)}
    for axis in moving_axes(block, AxisKind.SPATIAL):
        position, side = block.axes.index(axis), tuple(axis.var in operand.vars for operand in gemm.formulas)
        groups = [group_size(operand, axis.var) for operand in gemm.formulas] if all(side) else [1, 1]
        if min(groups) == 1 < (group := max(groups)) and (count := static(axis.extent)) and count % group == 0:
            sides[side].append(_Digit(position, Const(count // group), divisor=group))
            sides[groups[0] == 1, groups[1] == 1].append(_Digit(position, Const(group), modulus=group))
        else:
            sides[side].append(_Digit(position, axis.extent))
    (more_rows, rows), (more_columns, columns) = _fusable(sides[True, False]), _fusable(sides[False, True])
    more_depth, depth = _fusable([_Digit(block.axes.index(k), k.extent) for k in gemm.k if k.extent is not ONE])
    operands = [load for load in loads_in(*gemm.formulas) if load.vars & {k.var for k in gemm.k}]
    if more_depth or not (rows and columns and depth) or len({load.buffer for load in operands}) < len(operands):
        return None
    batch = [*sides[False, False], *sides[True, True], *more_rows, *more_columns]
    return Flattening(batch, rows, columns, depth, tuple(load.dtype for load in operands))


def _fusable(digits: list[_Digit]) -> tuple[list[_Digit], list[_Digit]]:
    """Cuts off the last digits that can be one number without a division by a symbolic size."""
    first = max((n for n, digit in enumerate(digits) if static(digit.extent) is None), default=0)
    return digits[:first], digits[first:]


class Prepared(NamedTuple):
    """`matmul` has a loop for each axis, and whole tiles. `results` empty its buffer; `copies` fill shared ones."""

    matmul: BlockRV
    results: list[BlockRV]
    copies: list[BlockRV]


def prepare(
    ctx: Context, handle: BlockRV, shape: Flattening, tile: tuple[int, int, int], splits: int, rows_last: bool
) -> Prepared:
    """Pads the rows, the columns and the depth to multiples of `tile`, and cuts the sum into `splits` parts.

    The parts are more matrices of the batch, and a second launch adds them up. `rows_last` stores `A` as `[k, m]`.
    """
    sch = ctx.sch
    epilogue = pending_epilogue(ctx, handle)
    try:
        with sch.atomically():
            result, keeps_result = _write_back(ctx, handle, shape, epilogue, splits), False
    except ScheduleError:
        if epilogue is None or splits > 1:
            raise
        result, keeps_result = _renumber_epilogue(ctx, handle, shape, epilogue), True
    if splits > 1:
        parts, _ = sch.split(sch.get_loops(handle)[-1], [splits, None])
        total, handle = handle, sch.rfactor(parts, 0)
        sch.transform_block_layout(handle, lambda *axes: axes)
        finish_sum(ctx, total, result)
        result = sch.cache_write(handle, 0, "local")
    block = ctx.block(handle)
    depth = block.axes[-1].var
    stages = [_rearrange(ctx, handle, load, rows_last) for load in block_loads(block) if depth in load.vars]
    unpadded = ctx.outputs(handle)
    if any(static(axis.extent % side) != 0 for axis, side in zip(block.axes[-3:], tile)):
        sch.pad_einsum(handle, [*[1] * (len(block.axes) - 3), *tile])
    results = [result]
    if ctx.outputs(handle) != unpadded:
        results = [*sch.get_consumers(handle), result]
        if not keeps_result:
            sch.reverse_compute_inline(results.pop())
    depth = ctx.block(handle).axes[-1].var
    loads = [load for load in block_loads(ctx.block(handle)) if depth in load.vars]
    return Prepared(handle, results, [_share(ctx, handle, load, *stage) for load, stage in zip(loads, stages)])


def _write_back(ctx: Context, handle: BlockRV, shape: Flattening, epilogue: BlockRV | None, splits: int) -> BlockRV:
    """Makes the result a batch of matrices. Returns the block that puts each element in its place, epilogue and all."""
    sch = ctx.sch
    sch.transform_block_layout(handle, shape.axes)
    result = sch.reindex_cache_write(handle, 0, "local" if splits == 1 else "global", lambda *axes: axes[:-1])
    if epilogue is not None:
        sch.reverse_compute_inline(epilogue)
    return result


def _renumber_epilogue(ctx: Context, handle: BlockRV, shape: Flattening, epilogue: BlockRV) -> BlockRV:
    """The same for a sum that may be empty, whose epilogue must run even where there is nothing to write back."""
    sch, reader = ctx.sch, ctx.block(epilogue)
    (read,) = (load for load in block_loads(reader) if load.buffer in ctx.outputs(handle))

    sch.transform_layout(handle, ("write", 0), shape.element)
    sch.transform_block_layout(handle, shape.axes)
    sch.transform_block_layout(epilogue, lambda *old: shape.element(*read_at(reader, read, old)))
    return epilogue


def _rearrange(ctx: Context, handle: BlockRV, load: Load, rows_last: bool) -> tuple[BlockRV, bool]:
    """Returns the stage that makes an operand a matrix, and whether to keep it. A constant one runs only once."""
    block = ctx.block(handle)
    *batch, row, column, depth = range(len(block.axes))
    order = [*batch, *((depth, row) if rows_last else (row, depth)), column]
    order = [number for number in order if block.axes[number].var in load.vars]
    is_no_larger = volume(block.axes[number] for number in order) <= size(*load.buffer.shape)
    packs = ctx.is_constant(load.buffer) and is_no_larger and first_step(load, block.axes[order[-1]].var) != 1
    index = ctx.read_index(handle, load.buffer)
    stage = ctx.sch.reindex_cache_read(handle, index, "global", lambda *axes: [axes[number] for number in order])
    for source in block_loads(ctx.block(stage)):
        producer = ctx.producer(source.buffer, stage)
        if producer is not None and _is_cheap_to_repeat(ctx, producer):
            ctx.sch.compute_inline(producer)
            ctx.take(producer)
    return stage, packs


def _is_cheap_to_repeat(ctx: Context, producer: BlockRV) -> bool:
    """Each band of tiles computes it again. The last stage of a softmax is better left with the others."""
    block = ctx.block(producer)
    store = sole_store(block)
    assert store is not None
    if any(isinstance(part, Call) and part.op not in ("neg", "abs", "not") for part in subexpressions(store.value)):
        return False
    pending = {buffer for stage in ctx.pending for buffer in ctx.outputs(stage)}
    axes = {axis.var for axis in moving_axes(block, AxisKind.SPATIAL)}
    return all(axes <= load.vars for load in block_loads(block) if load.buffer in pending)


def _share(ctx: Context, handle: BlockRV, load: Load, stage: BlockRV, packs: bool) -> BlockRV:
    sch = ctx.sch
    copy = sch.cache_read(handle, ctx.read_index(handle, load.buffer), "shared", [handle])
    if load.buffer not in ctx.outputs(stage):
        (padding,) = sch.get_producers(copy)
        sch.compute_inline(padding)
    if packs:
        elementwise(ctx, stage)
    else:
        sch.compute_inline(stage)
    return copy
