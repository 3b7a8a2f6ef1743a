"""A contraction as the matmul schedule sees it: one axis of rows, one of columns, and the rest around them."""

from dataclasses import dataclass

from treadle.analysis.structure import contraction, loads_in
from treadle.arith.division import by_constant
from treadle.ir.expr import ONE, Load
from treadle.ir.stmt import Axis, AxisKind, Block
from treadle.ir.visit import subexpressions
from treadle.schedules.context import size, volume


@dataclass(frozen=True)
class Product:
    """`images` are further axes that the right operand does not depend on, and `batch` those that it does.

    In a grouped convolution, each `group` columns have a left operand of their own.
    """

    left: Load
    right: Load
    batch: tuple[Axis, ...]
    images: tuple[Axis, ...]
    row: Axis | None
    column: Axis
    reduction: tuple[Axis, ...]
    group: int | None

    @property
    def rows(self) -> int:
        """How many use each element of the right operand."""
        return volume(self.images) * (size(self.row.extent) if self.row else 1)


def as_product(block: Block) -> Product | None:
    found = contraction(block)
    spatial = block.axes_of(AxisKind.SPATIAL)
    if found is None or not block.init or not spatial or spatial[-1] in found.rows or spatial[-1].extent is ONE:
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
    return Product(lefts[-1], rights[-1], batch, images, row, column, found.reduction, group)
