"""The primitive that takes a softmax's maximum and its sums in one pass over tiles: online_softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.analysis.accesses import footprint
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ZERO, Buffer, Const, Expr, Load, Var, call, cast, ceildiv, maximum, minimum, select, static
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, PrimFunc, Store
from treadle.ir.visit import nest, substitute, substitution, with_fresh_definitions
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.legality.softmax import Reduction, Softmax, WeightedSum, softmax_of
from treadle.scheduling.primitives.buffers import with_allocation, without_buffer
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced, unused_names

_WIDE = "float64"
"""The type of the running sums, so that their error does not grow with the number of tiles."""


def online_softmax(state: ScheduleState, block: BlockLike, tile: int) -> LoopRV:
    """Has a softmax go through its scores once, `tile` at a time. `block` takes the maximum. Returns the loop of tiles.

    It finds the sums of exp(score - maximum), each perhaps times a value and over the sum of the weights, as in
    attention. New blocks give a tile its own maximum, weights and sums, and `compute_at` can move them into that loop.
    There, running sums in float64 are rescaled whenever the running maximum rises. The old blocks copy out the results.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), S: T.Buffer(())):
            M = T.alloc_buffer(())
            for k in range(8):
                with T.block("M"):
                    vk = T.axis.reduce(8, k)
                    with T.init():
                        M[()] = T.float32("-inf")
                    M[()] = T.max(M[()], A[vk])
            for k in range(8):
                with T.block("S"):
                    vk = T.axis.reduce(8, k)
                    with T.init():
                        S[()] = 0.0
                    S[()] = S[()] + T.exp(A[vk] - M[()])

    Step::

        sch.online_softmax("M", 4)

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), S: T.Buffer(())):
            M_tile = T.alloc_buffer((2,))
            M_weights = T.alloc_buffer((8,))
            S_tile = T.alloc_buffer((2,))
            M_running = T.alloc_buffer(())
            S_running = T.alloc_buffer((), "float64")
            M_kept = T.alloc_buffer((2,), "float64")
            M_taken = T.alloc_buffer((2,), "float64")
            for tile, step in T.grid(2, 4):
                with T.block("M_tile"):
                    vtile, vstep = T.axis.remap("SR", [tile, step])
                    with T.init():
                        M_tile[vtile] = T.float32("-inf")
                    M_tile[vtile] = T.if_then_else(
                        A[vtile * 4 + vstep] > M_tile[vtile], A[vtile * 4 + vstep], M_tile[vtile]
                    )
            for k in range(8):
                with T.block("M_weights"):
                    vk = T.axis.spatial(8, k)
                    M_weights[vk] = (
                        T.exp(T.min(A[vk] - T.max(M_tile[vk // 4], T.float32(-3.4028235e+38)), T.float32(0.0)))
                        * T.float32(0.25)
                    )
            for tile, step in T.grid(2, 4):
                with T.block("S_tile"):
                    vtile, vstep = T.axis.remap("SR", [tile, step])
                    with T.init():
                        S_tile[vtile] = T.float32(0.0)
                    S_tile[vtile] = S_tile[vtile] + M_weights[vtile * 4 + vstep]
            for tile in range(2):
                with T.block("M_running"):
                    vtile = T.axis.reduce(2, tile)
                    with T.init():
                        M_running[()] = T.float32("-inf")
                    M_kept[vtile] = T.if_then_else(
                        M_tile[vtile] > M_running[()],
                        T.exp(-T.abs(T.Cast("float64", M_tile[vtile]) - T.Cast("float64", M_running[()]))),
                        T.float64(1.0)
                    )
                    M_taken[vtile] = T.if_then_else(
                        M_tile[vtile] > M_running[()] or M_tile[vtile] == T.float32("-inf"), T.float64(1.0),
                        T.exp(-T.abs(T.Cast("float64", M_tile[vtile]) - T.Cast("float64", M_running[()])))
                    )
                    M_running[()] = T.if_then_else(M_tile[vtile] > M_running[()], M_tile[vtile], M_running[()])
                with T.block("S_running"):
                    vtile = T.axis.reduce(2, tile)
                    with T.init():
                        S_running[()] = T.float64(0.0)
                    S_running[()] = S_running[()] * M_kept[vtile] + T.Cast("float64", S_tile[vtile]) * M_taken[vtile]
            with T.block("S"):
                S[()] = T.Cast("float32", S_running[()] / 0.25 + T.Cast("float64", M_running[()] - M_running[()]))
    """
    function, found = state.block(block)
    if not 0 < tile < 2**40:
        raise Refusal(f"a tile cannot have {tile} scores", found, "Give a positive number, such as 128.")
    func = state.mod[function]
    result, loop = _Rewrite(func, softmax_of(func, found), tile).result()
    state.commit(function, result)
    return LoopRV(function, loop)


class _Rewrite:
    """The new stages. Their formulas share the variables `rows`, `tile` and `step`, which each block then renames."""

    def __init__(self, func: PrimFunc, softmax: Softmax, width: int) -> None:
        self.func, self.softmax, self.names, self.buffers = func, softmax, unused_names(func), list[Buffer]()
        self.rows, self.keys, self.dtype = softmax.maximum.axes, softmax.maximum.key, softmax.maximum.term.dtype
        self.width = min(width, static(self.keys.extent) or width)
        self.tile = Axis(Var("vtile"), simplify(ceildiv(self.keys.extent, self.width)), AxisKind.SPATIAL, ZERO)
        rest = self.keys.extent - self.tile.var * self.width
        is_whole = simplify(self.keys.extent % self.width) is ZERO
        self.step = Axis(
            Var("vstep"), Const(self.width) if is_whole else minimum(rest, self.width), AxisKind.REDUCE, ZERO
        )
        self.key = self.tile.var * self.width + self.step.var
        self.shrink = 2.0 ** -math.ceil(math.log2(self.width))
        """A tile's weights add up to no more than 1, as a softmax's do, so that its sums cannot overflow."""
        self.name = softmax.maximum.block.name

    def result(self) -> tuple[PrimFunc, Var]:
        softmax, is_faithful = self.softmax, self._is_maximum_needed()
        peak = self._element(f"{self.name}_tile", [self.tile, *self.rows], self.dtype)
        weight = self._element(f"{self.name}_weights", [*self.rows, self.keys], self.dtype)
        partials = [
            self._element(f"{each.reduction.block.name}_tile", [self.tile, *self._axes(each)], self.dtype)
            for each in softmax.sums
        ]
        stages = [*self._tile_maximum(peak, is_faithful), *self._weights(weight, peak)]
        for each, partial in zip(softmax.sums, partials):
            stages += self._tile_sum(each, partial, weight)
        running = self._element(f"{self.name}_running", self.rows, self.dtype)
        totals = {
            each.reduction.block: self._element(f"{each.reduction.block.name}_running", self._axes(each), _WIDE)
            for each in softmax.sums
        }
        merging, loop = self._merging(peak, running, list(zip(softmax.sums, partials, totals.values())), is_faithful)
        results = {softmax.maximum.block: self._result(softmax.maximum, running, -math.inf)}
        for each in softmax.sums:
            results[each.reduction.block] = self._sum_result(each, totals, running)
        closing = [new for old, block in softmax.dependents.items() for new in results.get(block, (old,))]
        func = replace(self.func, body=(*softmax.earlier, *stages, *merging, *closing, *softmax.later))
        for buffer in self.buffers:
            func = with_allocation(func, None, buffer)
        return _without_unread(func, list(softmax.dependents.values())), loop

    def _is_maximum_needed(self) -> bool:
        """Whether it is read by more than the sums. They are NaN if a score is, whatever the maximum then is."""
        softmax, found = self.softmax, footprint(self.func)
        sums, needed = {each.reduction.block for each in softmax.sums}, set(self.func.buffers)
        needed.update(access.buffer for access in found.under(*softmax.later))
        for block in reversed(softmax.dependents.values()):
            if block not in sums and not needed.isdisjoint(footprint(block).outside(write=True)):
                needed.update(footprint(block).outside(write=False))
        return softmax.maximum.store.buffer in needed

    def _axes(self, each: WeightedSum) -> list[Axis]:
        return [*self.rows, *each.columns]

    def _element(self, hint: str, axes: Sequence[Axis], dtype: str) -> Load:
        """Of a new buffer, which has one for each point of the axes."""
        self.buffers.append(Buffer(self.names.fresh(hint), tuple(axis.extent for axis in axes), dtype))
        return self.buffers[-1][tuple(axis.var for axis in axes)]

    def _tile_maximum(self, peak: Load, is_faithful: bool) -> Body:
        score = substitute(self.softmax.maximum.term, {self.keys.var: self.key})
        larger = maximum(peak, score) if is_faithful else select(score > peak, score, peak)
        return _stage(peak, [self.tile, *self.rows, self.step], larger, -math.inf)

    def _weights(self, weight: Load, peak: Load) -> Body:
        """A tile of hidden scores has the weights 0."""
        own, lowest = substitute(peak, {self.tile.var: self.keys.var // self.width}), float(np.finfo(self.dtype).min)
        below = minimum(self.softmax.maximum.term - maximum(own, lowest), 0)  # saying so makes the exp cheaper
        value = call("exp", below) * self.shrink
        return _stage(weight, [*self.rows, replace(self.keys, kind=AxisKind.SPATIAL)], value)

    def _tile_sum(self, each: WeightedSum, partial: Load, weight: Load) -> Body:
        term = substitute(weight, {self.keys.var: self.key})
        if each.value is not None:
            rows = {own.var: row.var for own, row in zip(each.rows, self.rows)}
            term *= substitute(each.value, {**rows, each.reduction.key.var: self.key})
        return _stage(partial, [self.tile, *self._axes(each), self.step], partial + term, 0)

    def _merging(
        self, peak: Load, running: Load, sums: Sequence[tuple[WeightedSum, Load, Load]], is_faithful: bool
    ) -> tuple[Body, Var]:
        """Of a tile's sums and the running ones, those with the lower maximum are scaled down to the other."""
        kept, taken = (
            self._element(f"{self.name}_{name}", [self.tile, *self.rows], _WIDE) for name in ("kept", "taken")
        )
        ratio, rises = call("exp", -abs(cast(peak, _WIDE) - cast(running, _WIDE))), peak > running
        body = (
            _store(kept, select(rises, ratio, 1)),
            _store(taken, select(rises | (peak == -math.inf), 1, ratio)),
            _store(running, maximum(running, peak) if is_faithful else select(rises, peak, running)),
        )
        shared = [*self.rows, replace(self.tile, kind=AxisKind.REDUCE)]
        loops = _loops(shared)
        inside: Body = _placed(Block(running.buffer.name, (), body, (_store(running, -math.inf),)), shared, loops)
        for each, partial, total in sums:
            update = _store(total, total * kept + cast(partial, _WIDE) * taken)
            block, own = Block(total.buffer.name, (), (update,), (_store(total, 0),)), _loops(each.columns)
            inside += nest(own, _placed(block, [*shared, *each.columns], [*loops, *own]))
        return nest(loops, inside), loops[-1].var

    def _sum_result(self, each: WeightedSum, totals: dict[Block, Load], running: Load) -> Body:
        """With no finite maximum, a weight was exp(NaN)."""
        total = totals[each.reduction.block]
        if each.divided_by:
            value = total * (1 / totals[each.divided_by.reduction.block])
        else:
            value = total / self.shrink + cast(running - running, _WIDE)
        own = substitution({row.var: axis.var for row, axis in zip(self.rows, each.rows)})
        return self._result(each.reduction, own(cast(value, self.dtype)), 0)

    def _result(self, old: Reduction, value: Expr, if_empty: float) -> Body:
        store = replace(old.store, value=select(simplify(self.keys.extent > 0), value, if_empty))
        axes = old.block.axes_of(AxisKind.SPATIAL)
        block, loops = Block(old.block.name, (), (store,)), _loops(axes)
        (new,) = _placed(block, axes, loops)
        return nest(loops, (replace(new, identity=old.block.identity),))


def _store(element: Load, value: Expr | float) -> Store:
    return Store(element.buffer, element.indices, cast(value, element.dtype))


def _stage(element: Load, axes: Sequence[Axis], value: Expr, start: float | None = None) -> Body:
    init, loops = () if start is None else (_store(element, start),), _loops(axes)
    return nest(loops, _placed(Block(element.buffer.name, (), (_store(element, value),), init), axes, loops))


def _loops(axes: Sequence[Axis]) -> list[For]:
    own = {axis.var: Var(axis.var.name.removeprefix("v").removeprefix("_") or "ax") for axis in axes}
    return [For(own[axis.var], substitute(axis.extent, own), ()) for axis in axes]


def _placed(block: Block, axes: Sequence[Axis], loops: Sequence[For]) -> tuple[Block]:
    """The block with axes of its own like these, one for each loop."""
    (new,) = with_fresh_definitions((replace(block, axes=tuple(replace(a, value=x.var) for a, x in zip(axes, loops))),))
    assert isinstance(new, Block)
    return (new,)


def _without_unread(func: PrimFunc, stages: Sequence[Block]) -> PrimFunc:
    for stage in reversed(stages):
        (buffer,), found = footprint(stage).outside(write=True), footprint(func)
        if buffer not in func.buffers and not found.reads(buffer):
            func = without_buffer(replaced(func, {found.writes(buffer)[0].site.path[0]: ()}), buffer)
    return func
