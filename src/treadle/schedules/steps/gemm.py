"""A contraction as a GEMM, C = A x B: one axis M, one axis N, and the rest around them."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property, reduce

from treadle.analysis.structure import accumulation, contraction, loads_in, sole_store
from treadle.arith.division import by_constant
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, ZERO, Expr, Load, Var, static
from treadle.ir.stmt import Axis, AxisKind, Block
from treadle.ir.visit import same, subexpressions
from treadle.schedules.context import block_loads, moving_axes, read_at, size, volume
from treadle.schedules.steps.outline import public_step, statement_of
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.schedule import BaseSchedule


@dataclass(frozen=True)
class Gemm:
    """The two `formulas` whose product is summed, and what each of the block's axes is to them.

    An operand may be any formula, such as a quantised weight times its scale; `a` and `b` are their largest reads.
    `images` are further axes that B does not depend on, and `batch` those that it does. A convolution's window is part
    of `k`, and in a grouped one each `group` columns have an A of their own.
    """

    formulas: tuple[Expr, Expr]
    batch: tuple[Axis, ...]
    images: tuple[Axis, ...]
    m: Axis | None
    n: Axis
    k: tuple[Axis, ...]
    group: int | None
    is_product: bool = True
    """If not, a term takes several operations, and registers for what lies between them."""

    @cached_property
    def a(self) -> Load:
        return _largest_read(self.formulas[0])

    @cached_property
    def b(self) -> Load:
        return _largest_read(self.formulas[1])

    @property
    def b_reads(self) -> list[Load]:
        """One read of each buffer that B is made of and that varies with N, with `b` first."""
        reads = (load for load in (self.b, *loads_in(self.formulas[1])) if self.n.var in load.vars)
        return list({load.buffer: load for load in reversed(list(reads))}.values())[::-1]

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
    """The block as a GEMM, if it is a matmul or an ordinary or grouped convolution."""
    return described(statement_of(sch, block))


def require_gemm(sch: BaseSchedule, block: BlockLike) -> Gemm:
    """One whose results lie along N, as a CPU's lanes need."""
    found = statement_of(sch, block)
    if (gemm := _along_n(found)) is None:
        raise ScheduleError(f'"{found.name}" is not a GEMM: a sum of products whose last spatial axis is N')
    return gemm


def gemm_of(block: Block) -> Gemm | None:
    """Only one whose results lie along N, and that starts its own sums, as a CPU's rules need."""
    return _along_n(block) if block.init else None


def _along_n(block: Block) -> Gemm | None:
    found = (describe(block) for describe in (described, _like_a_gemm))
    return next((gemm for gemm in found if gemm and gemm.n is block.axes_of(AxisKind.SPATIAL)[-1]), None)


def described(block: Block) -> Gemm | None:
    """N is the last axis that only one operand follows element by element, and B is that operand."""
    found, spatial = contraction(block), block.axes_of(AxisKind.SPATIAL)
    if found is None or not loads_in(found.left) or not loads_in(found.right):
        return None
    for n in reversed(moving_axes(block, AxisKind.SPATIAL)):
        for a, b in ((found.left, found.right), (found.right, found.left)):
            group = group_size(a, n.var)
            if n.var in b.vars and (n.var not in a.vars or group_size(b, n.var) == 1 < group):
                rows = [axis for axis in spatial if axis.var not in b.vars]
                m = next((axis for axis in reversed(rows) if axis.extent is not ONE), None)
                images = tuple(axis for axis in rows if axis is not m)
                batch = tuple(axis for axis in spatial if axis not in rows and axis is not n)
                return Gemm((a, b), batch, images, m, n, found.reduction, group if group > 1 else None)
    return None


def _like_a_gemm(block: Block) -> Gemm | None:
    """Any other fold of reads that ignore N and reads that ignore M, as in distances. Their sums stand for A and B."""
    fold, spatial = accumulation(block), moving_axes(block, AxisKind.SPATIAL)
    summed, reads = tuple(block.axes_of(AxisKind.REDUCE)), loads_in(fold.term) if fold else []
    if len(reads) < 2 or len(spatial) < 2 or len(summed) + len(block.axes_of(AxisKind.SPATIAL)) < len(block.axes):
        return None
    *_, m, n = spatial
    sides = [[load for load in reads if (n.var in load.vars) is is_b] for is_b in (False, True)]
    if not all(sides):
        return None
    a, b = (reduce(operator.add, (load.astype(side[0].dtype) for load in side)) for side in sides)
    if m.var in b.vars or m.var not in a.vars:
        return None
    if min(volume(summed), size(n.extent)) < 8:
        return None
    others = [axis for axis in block.axes_of(AxisKind.SPATIAL) if axis not in (m, n)]
    batch, images = (tuple(axis for axis in others if (axis.var in b.vars) is is_batch) for is_batch in (True, False))
    return Gemm((a, b), batch, images, m, n, summed, None, is_product=False)


def group_size(operand: Expr, var: Var) -> int:
    """In a grouped convolution, the image depends on a filter's number only through its quotient by this. Else 1."""
    uses = [expr for expr in subexpressions(operand) if any(part is var for part in expr.operands)]
    division = by_constant(uses[0], "//") if len(uses) == 1 else None
    return division[1] if division else 1


def _largest_read(formula: Expr) -> Load:
    return max(reversed(loads_in(formula)), key=lambda load: (len(load.vars), size(*load.buffer.shape)))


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
