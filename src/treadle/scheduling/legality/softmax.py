"""Recognising a softmax among a function's stages: a maximum, and the sums that exp(score - maximum) weighs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from treadle.analysis.accesses import footprint
from treadle.analysis.sites import analyzer_for, axis_ranges
from treadle.analysis.structure import accumulation, loads_in, sole_store
from treadle.ir.expr import ONE, ZERO, Binary, Buffer, Call, Const, Expr, Load, Var, only_of_sizes
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, LoopKind, PrimFunc, Stmt, Store
from treadle.ir.visit import bottom_up, perfect_nest, same, substitute
from treadle.scheduling.legality.dataflow import SEPARATE_BUFFERS, require_sole_writer
from treadle.scheduling.legality.instances import covers_domain, require_pure
from treadle.scheduling.tree import Refusal, path_to

_FORM = "Write each term as exp(score - maximum), times at most one value, and over the sum of those if you like."


@dataclass(frozen=True)
class Reduction:
    """A block that folds `term` over its one reduce axis. In `term`, each axis of one point is 0."""

    block: Block
    store: Store
    term: Expr

    @property
    def key(self) -> Axis:
        return self.block.axes_of(AxisKind.REDUCE)[0]

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis in self.block.axes_of(AxisKind.SPATIAL) if axis.extent is not ONE]


@dataclass(frozen=True)
class WeightedSum:
    """The sum of exp(score - maximum), times a `value` if it has one, over the result of another if `divided_by`."""

    reduction: Reduction
    rows: tuple[Axis, ...]
    """Those of its axes that stand for the maximum's."""
    value: Expr | None
    divided_by: "WeightedSum | None"

    @property
    def columns(self) -> list[Axis]:
        return [axis for axis in self.reduction.axes if axis not in self.rows]


@dataclass(frozen=True)
class Softmax:
    maximum: Reduction
    sums: tuple[WeightedSum, ...]
    earlier: Body
    """The function's statements that need no maximum, up to the last of the sums."""
    dependents: dict[Stmt, Block]
    """The other nests up to there, in their order, each with its block. The first is the maximum's."""
    later: Body


def softmax_of(func: PrimFunc, block: Block) -> Softmax:
    """`block` takes the maximum."""
    start = func.body.index(path_to(func, block)[0])
    maximum = _reduction(_stage(func, func.body[start]), "max", -math.inf, {})
    if maximum.store.buffer.dtype not in ("float32", "float64"):
        raise Refusal(f'block "{block.name}" is not of float32 or float64', block, "Widen the scores first.")
    formulas: dict[Buffer, Block] = {}
    dependents, sums, end = {func.body[start]: block}, list[WeightedSum](), start
    for position, nest in enumerate(func.body[start + 1 :], start + 1):
        results = {*formulas, maximum.store.buffer, *(each.reduction.store.buffer for each in sums)}
        if results.isdisjoint(access.buffer for access in footprint(func).under(nest)):
            continue
        try:
            dependents[nest] = stage = _stage(func, nest)
            if stage.init:
                sums.append(_weighted_sum(_reduction(stage, "+", 0, formulas), maximum, sums))
                end = position
            else:
                formulas[_store_of(stage).buffer] = stage
        except Refusal:
            if not sums:
                raise
            break  # the rest go on to use the finished results
    if not sums:
        raise Refusal(f'no sum depends on the maximum that block "{block.name}" takes', block, _FORM)
    crossed = func.body[start : end + 1]
    _require_free_order(func, crossed)
    earlier = (*func.body[:start], *(stmt for stmt in crossed if stmt not in dependents))
    kept = {nest: stage for nest, stage in dependents.items() if nest in crossed}
    return Softmax(maximum, tuple(sums), earlier, kept, func.body[end + 1 :])


def _stage(func: PrimFunc, nest: Stmt) -> Block:
    """The block of a nest that alone computes all of one buffer, with no access that could fail."""
    loops, found = perfect_nest(nest) if isinstance(nest, For) else [], footprint(func)
    block, *others = loops[-1].body if loops else (nest,)
    is_plain = not others and all(loop.kind is LoopKind.SERIAL for loop in loops)
    if not (is_plain and isinstance(block, Block) and (store := sole_store(block)) and covers_domain(found, block, 0)):
        advice = "Give each stage a block and loops of its own, and take this step before those that move them."
        raise Refusal("a stage of the softmax is not one formula in plain loops", nest, advice)
    require_pure(found, block)
    require_sole_writer(found.writes(store.buffer), block)
    if not all(axis.start is ZERO and only_of_sizes(axis.extent) for axis in block.axes):
        raise Refusal(f'the axes of block "{block.name}" must start at 0, and be rectangular', block)
    for access in found.under(block):
        if not access.is_always_in_bounds:
            raise Refusal(f"{access.author} may index {access.buffer.name} out of range", block, "Clamp the index.")
    extents = {axis.var: axis.extent for axis in block.axes}
    if not all(size is ONE or extents.get(index) is size for index, size in zip(store.indices, store.buffer.shape)):  # type: ignore[call-overload]
        raise Refusal(f'block "{block.name}" does not fill {store.buffer.name}, indexed by its own axes', block)
    return block


def _axes_at(block: Block, indices: Sequence[Expr]) -> dict[Var, Expr]:
    """The instance of a stage that writes this element."""
    written = dict(zip(_store_of(block).indices, indices))
    return {axis.var: written.get(axis.var, ZERO) for axis in block.axes_of(AxisKind.SPATIAL)}


def _store_of(block: Block) -> Store:
    store = sole_store(block)
    assert store is not None
    return store


def _reduction(block: Block, op: str, start: float, formulas: Mapping[Buffer, Block]) -> Reduction:
    """With the `formulas` written out in its term."""
    fold, summed = accumulation(block), block.axes_of(AxisKind.REDUCE)
    starts = [stmt.value.value for stmt in block.init if isinstance(stmt, Store) and isinstance(stmt.value, Const)]
    if fold is None or fold.op != op or len(summed) != 1 or len(block.init) != 1 or starts != [start]:
        what = "maximum" if op == "max" else "sum"
        raise Refusal(f'block "{block.name}" is not a {what} over one axis that starts from {start}', block)

    def written_out(expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and (formula := formulas.get(expr.buffer))):
            return expr
        return substitute(expand(_store_of(formula).value), _axes_at(formula, expr.indices))

    expand = bottom_up(written_out)
    return Reduction(block, fold.store, _simplified(block, expand(fold.term)))


def _simplified(block: Block, expr: Expr) -> Expr:
    units = {axis.var: ZERO for axis in block.axes if axis.extent is ONE}
    return analyzer_for(axis_ranges(block.axes)).simplify(substitute(expr, units))


def _weighted_sum(found: Reduction, maximum: Reduction, sums: Sequence[WeightedSum]) -> WeightedSum:
    block, by_buffer = found.block, {each.reduction.store.buffer: each for each in sums}

    def is_dependent(expr: Expr) -> bool:
        return any(load.buffer is maximum.store.buffer or load.buffer in by_buffer for load in loads_in(expr))

    factors, divisors = _factors(found.term, is_dependent)
    values = [factor for factor in factors if not is_dependent(factor)]
    match [factor for factor in factors if is_dependent(factor)]:
        case [Call("exp", (Binary("-", score, Load(maximum.store.buffer) as peak),))] if len(values) < 2:
            row = _axes_at(maximum.block, peak.indices)
        case _:
            raise Refusal(f'the terms of block "{block.name}" are not weights of the softmax', block, _FORM)
    own = {axis.var: axis for axis in found.axes}
    rows = tuple(own[var] for axis in maximum.axes if isinstance(var := row[axis.var], Var) and var in own)
    extents = ([axis.extent for axis in axes] for axes in ((*rows, found.key), (*maximum.axes, maximum.key)))
    expected = _simplified(block, substitute(maximum.term, {**row, maximum.key.var: found.key.var}))
    if len(set(rows)) != len(rows) or not same(*extents) or score is not expected:
        reason = f'block "{block.name}" does not weigh the very scores that block "{maximum.block.name}" compares'
        raise Refusal(reason, block, _FORM)
    totals = [_total_of(divisor, rows, by_buffer) for divisor in divisors]
    if len(totals) > 1 or None in totals:
        raise Refusal(f'block "{block.name}" divides by something else than the sum of its weights', block, _FORM)
    return WeightedSum(found, rows, next(iter(values), None), next(iter(totals), None))


def _factors(term: Expr, is_dependent: Callable[[Expr], bool]) -> tuple[list[Expr], list[Expr]]:
    """What is multiplied, and what is divided by. A factor that needs no maximum stays whole."""
    match term:
        case Const(1):
            return [], []
        case Binary("*", a, b) if is_dependent(term):
            (left, below_left), (right, below_right) = _factors(a, is_dependent), _factors(b, is_dependent)
            return left + right, below_left + below_right
        case Binary("/", a, b) if is_dependent(term):
            factors, divisors = _factors(a, is_dependent)
            return factors, [*divisors, b]
    return [term], []


def _total_of(divisor: Expr, rows: Sequence[Axis], sums: Mapping[Buffer, WeightedSum]) -> WeightedSum | None:
    """The sum of the weights of the same row, if that is what `divisor` reads."""
    total = sums.get(divisor.buffer) if isinstance(divisor, Load) else None
    if total is None or total.value is not None or total.divided_by or not isinstance(divisor, Load):
        return None
    there = _axes_at(total.reduction.block, divisor.indices)
    is_same_row = same([there[axis.var] for axis in total.rows], [axis.var for axis in rows])
    return total if is_same_row and not total.columns else None


def _require_free_order(func: PrimFunc, crossed: Body) -> None:
    """No nest overwrites what an earlier one has read."""
    read: set[Buffer] = set()
    for nest in crossed:
        accesses = footprint(func).under(nest)
        for access in accesses:
            if access.is_write and access.buffer in read:
                reason = f"{access.author} writes {access.buffer.name} between the stages of the softmax"
                raise Refusal(reason, nest, SEPARATE_BUFFERS)
        read.update(access.buffer for access in accesses if not access.is_write)
