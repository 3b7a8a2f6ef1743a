"""The same kernel at other sizes.

Each index ties a dimension to some axes: when they grow, so does it, by their steps. From the new shapes that are
given, those ties say how much every other dimension and axis grows. Bounds and counts in the formulas then follow.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from treadle.analysis.structure import loads_in
from treadle.arith.analyzer import Analyzer
from treadle.errors import InputError, UnsupportedError
from treadle.ir.expr import COMPARISONS, ONE, ZERO, Binary, Buffer, Const, Expr, Load, Var, static
from treadle.ir.specializing import declared_buffers, with_buffers, with_values
from treadle.ir.stmt import Axis, AxisKind, Block, For, PrimFunc, Stmt, Store
from treadle.ir.visit import (
    blocks_in,
    bottom_up,
    constant_buffers,
    expressions_in,
    map_expressions,
    map_statements,
    walk,
)

_LEAST_STRETCH = 3
"""A shorter one may be a tap of a stencil on a tiny array."""

_Dimension = tuple[Buffer, int]
_Growth = dict[_Dimension | Var, int]


@dataclass(frozen=True)
class _Tie:
    """`slack` is how many elements at the end of the dimension a strided index steps over."""

    dimension: _Dimension
    steps: Mapping[Var, int]
    slack: int = 0

    def solve(self, growth: _Growth) -> bool:
        """Finds its one unknown, if it has just one."""
        unknown = [axis for axis in self.steps if axis not in growth]
        if len(unknown) + (self.dimension not in growth) != 1:
            return False
        known = sum(step * growth.get(axis, 0) for axis, step in self.steps.items())
        if unknown:
            growth[unknown[0]] = (growth[self.dimension] - known + self.slack) // self.steps[unknown[0]]
        else:
            growth[self.dimension] = known
        return True

    def holds(self, growth: _Growth) -> bool:
        rest = growth[self.dimension] + self.slack - sum(step * growth[axis] for axis, step in self.steps.items())
        return 0 <= rest < max(self.steps.values())


def resized(func: PrimFunc, shapes: Mapping[Any, Sequence[int]], constants: Collection[Any]) -> PrimFunc:
    """`shapes` are by parameter. A dimension of one element among the `constants` is taken to be broadcast."""
    wanted = {(buffer, n): size for buffer, shape in shapes.items() for n, size in enumerate(_checked(buffer, shape))}
    sizes: dict[Var, Expr] = {}
    for (buffer, n), size in wanted.items():
        if isinstance(symbol := buffer.shape[n], Var):
            sizes.setdefault(symbol, Const(size))
    general, func = func, with_values(func, sizes)
    fixed = dict(zip(general.buffers, func.buffers))

    growth: _Growth = {}
    for (buffer, n), size in wanted.items():
        old = static(fixed[buffer].shape[n])
        if old is None or (buffer.shape[n].vars and old != size):
            raise InputError(
                f"dimension {n} of {buffer.name} is {buffer.shape[n]}, which the other sizes do not make {size}"
            )
        growth[fixed[buffer], n] = size - old
    if not any(growth.values()):
        return func
    return _grown(func, growth, {fixed[buffer] for buffer in constants})


def _checked(buffer: Buffer, shape: Any) -> list[int]:
    is_shape = isinstance(shape, Sequence) and all(isinstance(size, Integral) and int(size) > 0 for size in shape)
    if not is_shape or len(shape) != len(buffer.shape):
        raise InputError(
            f"{buffer.name} takes {len(buffer.shape)} positive sizes, like {list(buffer.shape)}, not {shape!r}"
        )
    return list(map(int, shape))


def _grown(func: PrimFunc, growth: _Growth, constants: set[Buffer]) -> PrimFunc:
    _require_plain(func)
    blocks = blocks_in(func.body)
    axes = {axis.var: axis for block in blocks for axis in block.axes}
    ties, broadcasts, tangled = [], {}, []
    for block in blocks:
        for element in _elements(block):
            for n, index in enumerate(element.indices):
                if tie := _tie((element.buffer, n), index, axes):
                    ties.append(tie)
                elif index is ZERO and (axis := _aligned_axis(block, element, n)):
                    broadcasts[element, n, block] = _Tie((element.buffer, n), {axis.var: 1})
                elif index.pure and not isinstance(index, Const):
                    tangled.append((element, n))
        tangled += _joined(block, axes)
    # An array that is not a constant, and has the shape of the result, was not meant to be broadcast.
    ties += (
        tie
        for (element, _, block), tie in broadcasts.items()
        if element.buffer not in constants and tie.dimension not in growth and _is_as_large(element, block)
    )
    unknowns = [*sorted(axes, key=lambda var: axes[var].kind is not AxisKind.REDUCE)]
    while True:
        grown = [tie for tie in broadcasts.values() if growth.get(tie.dimension)]
        if not any([tie.solve(growth) for tie in (*ties, *grown)]):  # noqa: C419 - every tie gets its turn
            if (idle := next((var for var in unknowns if var not in growth), None)) is None:
                break
            growth[idle] = 0
    for tie in (*ties, *grown):
        if not tie.holds(growth):
            buffer, n = tie.dimension
            raise InputError(f"these shapes do not fit together: they disagree on dimension {n} of {buffer.name}")
    unfollowed = {key for key, more in growth.items() if more} - {tie.dimension for tie in (*ties, *grown)}
    elements = [element for block in blocks for element in _elements(block)]
    tangled += ((x, n) for x in elements for n in range(len(x.indices)) if (x.buffer, n) in unfollowed)
    for element, n in (*tangled, *_split(elements, axes)):
        if growth.get((element.buffer, n)) or any(growth.get(var) for var in element.indices[n].vars):
            raise UnsupportedError(
                f"cannot tell how the index {element.indices[n]} of {element.buffer.name} changes with these sizes; "
                "make the task again from a graph or from te tensors of the new shapes"
            )
    revived = {key: next(iter(tie.steps)) for key, tie in broadcasts.items() if growth.get(tie.dimension)}
    return _rebuilt(func, growth, revived)


def _require_plain(func: PrimFunc) -> None:
    for nest in func.body:
        loops, inner = list[Expr](), nest
        while isinstance(inner, For) and len(inner.body) == 1:
            loops, inner = [*loops, inner.var], inner.body[0]
        is_plain = isinstance(inner, Block) and {axis.value for axis in inner.axes} == set(loops) and not inner.matches
        if any(isinstance(stmt, For) for stmt in walk([inner])) or (loops and not is_plain):
            raise UnsupportedError(
                "with_shapes needs each block to have one loop for each axis, and no others; "
                "write the function with symbolic sizes, or make the task again at the new ones"
            )


def _elements(block: Block) -> list[Load]:
    """What it writes, and then what it reads."""
    written = (Load(stmt.buffer, stmt.indices) for stmt in walk(block.body) if isinstance(stmt, Store))
    return list(dict.fromkeys([*written, *loads_in(*expressions_in(block.body))]))


def _steps(index: Expr, axes: Mapping[Var, Axis]) -> tuple[dict[Var, int], int, int] | None:
    """If an index is linear in axes of known extents: their steps, and its least and greatest values."""
    form = Analyzer().linear(index) if index.pure and index.dtype == ZERO.dtype else None
    if not form or not form.terms or any(atom not in axes or static(axes[atom].extent) is None for atom in form.terms):  # type: ignore[index]
        return None
    steps = {atom: step for atom, step in form.terms.items() if isinstance(atom, Var)}
    first = form.constant + sum(step * (static(axes[var].start) or 0) for var, step in steps.items())
    spans = [step * ((static(axes[var].extent) or 0) - 1) for var, step in steps.items()]
    return steps, first + sum(min(span, 0) for span in spans), first + sum(max(span, 0) for span in spans)


def _tie(dimension: _Dimension, index: Expr, axes: Mapping[Var, Axis]) -> _Tie | None:
    found, size = _steps(index, axes), static(dimension[0].shape[dimension[1]])
    if found is None or size is None or min(found[0].values()) < 0:
        return None
    return _Tie(dimension, found[0], max(size - 1 - found[2], 0) % max(found[0].values()))


def _joined(block: Block, axes: Mapping[Var, Axis]) -> list[tuple[Load, int]]:
    """The dimensions of several arrays that an axis runs through in turn, as in a concatenation."""
    parts = [
        (element, n)
        for element in _elements(block)
        for n, index in enumerate(element.indices)
        if (found := _steps(index, axes))
        and (found[1] < 0 or found[2] >= (static(element.buffer.shape[n]) or math.inf))
    ]
    shifts = [
        (a, n, b)
        for a, n in parts
        for b, m in parts
        if a.indices[n].vars == b.indices[m].vars and a.indices[n] is not b.indices[m]
    ]
    return [(a, n) for a, n, b in shifts if a.buffer is not b.buffer]


def _split(elements: Sequence[Load], axes: Mapping[Var, Axis]) -> list[tuple[Load, int]]:
    """The dimensions that are read as several separate stretches, whose places no index tells."""
    spans = [
        (x, n, found[1], found[2]) for x in elements for n, i in enumerate(x.indices) if (found := _steps(i, axes))
    ]
    ends: dict[_Dimension, int] = {}
    for element, n, first, last in spans:
        if last - first >= _LEAST_STRETCH:
            ends[element.buffer, n] = min(last, ends.get((element.buffer, n), last))
    return [(element, n) for element, n, first, _ in spans if first > ends.get((element.buffer, n), first)]


def _aligned_axis(block: Block, element: Load, n: int) -> Axis | None:
    """The axis of one element that a 0 stands for.

    Dimensions pair off from the last, as they do in broadcasting. Failing that, a first dimension is the batch.
    """
    spatial, back = block.axes_of(AxisKind.SPATIAL), len(element.indices) - n
    axes = [*(spatial[-back:][:1] if back <= len(spatial) else ()), *(spatial[:1] if n == 0 else ())]
    return next((axis for axis in axes if axis.extent is ONE), None) if element.buffer.shape[n] is ONE else None


def _is_as_large(element: Load, block: Block) -> bool:
    return [*map(static, element.buffer.shape)] == [static(axis.extent) for axis in block.axes_of(AxisKind.SPATIAL)]


def _rebuilt(func: PrimFunc, growth: _Growth, revived: Mapping[tuple[Load, int, Block], Var]) -> PrimFunc:
    def larger(size: Expr, key: _Dimension | Var, name: str) -> Expr:
        if growth.get(key) and (static(size) or 0) + growth[key] < 1:
            raise InputError(f"these shapes are too small: they leave nothing of {name}")
        return size + growth.get(key, 0)

    for table in constant_buffers(func.body):
        if any(growth.get((table, n)) for n in range(len(table.shape))):
            raise InputError(f"these shapes would change that of {table.name}, which is a constant")
    by_loop = {axis.value: axis.var for block in blocks_in(func.body) for axis in block.axes}
    counts = _counts(func, growth)

    def rebuild(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, extent=larger(stmt.extent, by_loop[stmt.var], f"loop {stmt.var.name}"))
        return stmt

    def rebuild_block(block: Block) -> Block:
        axes = {axis.var: axis for axis in block.axes}

        def rule(expr: Expr) -> Expr:
            if isinstance(expr, Load):
                return Load(expr.buffer, [revived.get((expr, n, block), x) for n, x in enumerate(expr.indices)])
            if not isinstance(expr, Binary):
                return expr
            return _with_new_count(expr, counts) if expr.op in ("/", "*") else _with_new_bound(expr, axes, growth)

        rewrite = bottom_up(rule)
        return replace(
            block,
            axes=tuple(replace(a, extent=larger(a.extent, a.var, f"axis {a.var.name}")) for a in block.axes),
            init=map_expressions(block.init, rewrite),
            body=map_expressions(block.body, rewrite),
            declared_reads=None,
            declared_writes=None,
        )

    body = map_statements(func.body, lambda stmt: rebuild_block(stmt) if isinstance(stmt, Block) else rebuild(stmt))
    buffers = {
        b: replace(b, shape=tuple(larger(size, (b, n), b.name) for n, size in enumerate(b.shape)))
        for b in declared_buffers(func)
    }
    return with_buffers(replace(func, body=body), buffers)


def _with_new_bound(expr: Binary, axes: Mapping[Var, Axis], growth: _Growth) -> Expr:
    """A bound near the end of an index's range, such as that of padding, stays as far from that end."""
    for position, (bound, index) in enumerate(((expr.a, expr.b), (expr.b, expr.a))):
        found = _steps(index, axes) if isinstance(bound, Const) and expr.op in (*COMPARISONS, "min") else None
        if found and 2 * (static(bound) or 0) > found[1] + found[2] + (expr.op == "<=" and position == 0):
            moved = bound + sum(step * growth[var] for var, step in found[0].items() if step > 0)
            return expr.with_operands((index, moved) if position else (moved, index))
    return expr


def _counts(func: PrimFunc, growth: _Growth) -> dict[Buffer, tuple[int, int]]:
    """How many terms each sum had, and has now."""
    counts = {}
    for block in blocks_in(func.body):
        summed = [(static(axis.extent) or 0, growth[axis.var]) for axis in block.axes_of(AxisKind.REDUCE)]
        if any(more for _, more in summed):
            counts[_elements(block)[0].buffer] = math.prod(old for old, _ in summed), math.prod(map(sum, summed))
    return counts


def _with_new_count(expr: Binary, counts: Mapping[Buffer, tuple[int, int]]) -> Expr:
    """A sum that is divided by its number of terms is a mean, and stays one."""
    if isinstance(expr.a, Load) and expr.a.buffer in counts and isinstance(expr.b, Const):
        old, new = (count if expr.op == "/" else 1 / max(count, 1) for count in counts[expr.a.buffer])
        if expr.b is Const(old, expr.dtype):
            return expr.with_operands((expr.a, Const(new, expr.dtype)))
    return expr
