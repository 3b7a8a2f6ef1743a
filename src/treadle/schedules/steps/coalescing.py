"""Which way through memory a block's loads go, so that neighbouring threads can be given neighbouring elements."""

from collections.abc import Sequence

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ONE, ZERO, Const, Expr, Load, SizeVar, Var, static
from treadle.ir.stmt import AxisKind, Block
from treadle.ir.visit import substitute
from treadle.schedules.context import block_loads, moving_axes, size

_FAR = 1 << 40

_VECTOR_BYTES = 16


def first_step(load: Load, var: Var) -> int:
    """How many elements apart `load` is where `var` is 0 and 1. Unlike a stride, it sees through `//` and `%`."""
    if var not in load.vars:
        return 0
    if not all(index.pure for index in load.indices if var in index.vars):
        return _FAR
    moving = ((index, stride) for index, stride in zip(load.indices, load.buffer.element_strides) if var in index.vars)
    flat = sum((index * stride for index, stride in moving), ZERO)
    origin: dict[Var, Expr] = {each: Const(size(each)) if isinstance(each, SizeVar) else ZERO for each in flat.vars}
    step = static(simplify(substitute(flat, origin | {var: ONE}) - substitute(flat, origin)))
    return _FAR if step is None else abs(step)


def nearest(load: Load, variables: Sequence[Var]) -> Var | None:
    """The variable that moves `load` the least, but does move it. The last wins a tie."""
    steps = {var: first_step(load, var) for var in reversed(variables)}
    return min((var for var in steps if steps[var]), key=steps.__getitem__, default=None)


def main_load(block: Block) -> Load | None:
    """The one that touches the most elements."""
    extents = {axis.var: size(axis.extent) for axis in block.axes}
    reach = {load: size(*(Const(extents[var]) for var in load.vars if var in extents)) for load in block_loads(block)}
    return max(reach, key=reach.__getitem__, default=None)


def sums_along_memory(block: Block) -> bool:
    """Whether a reduction's terms lie closer together than those of neighbouring results do."""
    load, spatial = main_load(block), moving_axes(block, AxisKind.SPATIAL)
    if load is None or not spatial:
        return True
    summed = [axis.var for axis in moving_axes(block, AxisKind.REDUCE)]
    return nearest(load, [*summed, *(axis.var for axis in spatial)]) in set(summed)


def has_whole_vectors(load: Load, var: Var, lanes: int) -> bool:
    """Whether `var` runs along rows that are a whole number of vectors long."""
    length = next((extent for extent in reversed(load.buffer.shape) if extent is not ONE), ONE)
    return first_step(load, var) == 1 and (static(length) or 1) % lanes == 0


def vector_lanes(dtype: str) -> int:
    """How many elements one thread loads at once."""
    return min(_VECTOR_BYTES // dt.itemsize(dtype), 8)
