"""A contraction as a GEMM, C = A x B: one axis M, one axis N, and the rest around them."""

import math
from dataclasses import dataclass

from treadle.analysis.structure import contraction, loads_in, sole_store
from treadle.arith.division import by_constant
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, ZERO, Expr, Load, static
from treadle.ir.stmt import Axis, AxisKind, Block
from treadle.ir.visit import same, subexpressions
from treadle.schedules.context import block_loads, read_at, size, volume
from treadle.schedules.steps.outline import public_step, statement_of
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.schedule import BaseSchedule


@dataclass(frozen=True)
class Gemm:
    """`a` and `b` are the reads of its operands, and the other fields axes of the block.

    `images` are further axes that B does not depend on, and `batch` those that it does. A convolution's window is part
    of `k`, and in a grouped one each `group` columns have an A of their own.
    """

    a: Load
    b: Load
    batch: tuple[Axis, ...]
    images: tuple[Axis, ...]
    m: Axis | None
    n: Axis
    k: tuple[Axis, ...]
    group: int | None

    @property
    def rows(self) -> int:
        """How many use each element of B."""
        return volume(self.images) * (size(self.m.extent) if self.m else 1)

    def role_of(self, axis: Axis) -> str:
        """A name for its loop. Of several with one role, each is numbered."""
        roles = {"batch": self.batch, "image": self.images, "m": (self.m,), "n": (self.n,), "k": self.k}
        name, axes = next((name, axes) for name, axes in roles.items() if axis in axes)
        return f"{name}{axes.index(axis)}" if len(axes) > 1 else name


def as_gemm(sch: BaseSchedule, block: BlockLike) -> Gemm | None:
    """The block as a GEMM, if it is a matmul or an ordinary or grouped convolution, with N as its last spatial axis."""
    return _described(statement_of(sch, block))


def require_gemm(sch: BaseSchedule, block: BlockLike) -> Gemm:
    if (gemm := as_gemm(sch, block)) is None:
        name = statement_of(sch, block).name
        raise ScheduleError(f'"{name}" is not a GEMM: a sum of products whose last spatial axis is N')
    return gemm


def gemm_of(block: Block) -> Gemm | None:
    """Only one that starts its own sums, as the rules need."""
    return _described(block) if block.init else None


def _described(block: Block) -> Gemm | None:
    found = contraction(block)
    spatial = block.axes_of(AxisKind.SPATIAL)
    if found is None or not spatial or spatial[-1] in found.rows or spatial[-1].extent is ONE:
        return None
    *others, column = spatial
    group = None
    if column not in found.columns:
        divisions = (by_constant(expr, "//") for expr in subexpressions(found.left))
        group = next((division[1] for division in divisions if division and division[0] is column.var), 1)
        if group == 1:
            return None
    lefts, rights = loads_in(found.left), loads_in(found.right)
    if not lefts or not rights:
        return None
    rows = [axis for axis in others if axis in found.rows]
    row = next((axis for axis in reversed(rows) if axis.extent is not ONE), None)
    images = tuple(axis for axis in rows if axis is not row)
    batch = tuple(axis for axis in others if axis not in rows)
    return Gemm(lefts[-1], rights[-1], batch, images, row, column, found.reduction, group)


@public_step
def flatten_rows(sch: BaseSchedule, block: BlockLike, epilogue: BlockLike) -> None:
    """Makes an image's pixels one axis M, in the epilogue too, so that a tile may run over the end of a row."""
    sums, reader, gemm = statement_of(sch, block), statement_of(sch, epilogue), require_gemm(sch, block)
    store = sole_store(sums)
    assert store is not None
    start = end = len(store.indices) - 1
    while start and sums.axes[start - 1] in (gemm.m, *gemm.images) and static(sums.axes[start - 1].extent):
        start -= 1
        if volume(sums.axes[start:end]) >= 1024 and end - start > 1:
            break
    sizes = [size(axis.extent) for axis in sums.axes[start:end]]
    if sum(extent > 1 for extent in sizes) < 2 or not same(store.indices, [a.var for a in sums.axes[: end + 1]]):
        return
    reads = [load for load in block_loads(reader) if load.buffer is store.buffer]
    if len(reads) != 1:
        raise ScheduleError(f'cannot flatten_rows: "{reader.name}" does not read "{sums.name}" in one place')

    def flat(*old: Expr) -> list[Expr]:
        pixel = sum((old[start + n] * math.prod(sizes[n + 1 :]) for n in range(len(sizes)) if sizes[n] > 1), ZERO)
        return [*old[:start], pixel, *old[end:]]

    sch.transform_layout(block, ("write", 0), flat)
    sch.transform_block_layout(block, flat)
    sch.transform_block_layout(epilogue, lambda *old: flat(*read_at(reader, reads[0], old)))
