"""Wrapping a tile of a block, or several blocks, in a new block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.analysis.sites import Site, lies_within
from treadle.arith.analyzer import Analyzer, simplify
from treadle.arith.linear import Linear, term
from treadle.arith.spans import Ranges, sweep
from treadle.ir.expr import COMPARISONS, ONE, ZERO, Binary, Expr, Var, ceildiv, conjunction, conjuncts
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, PrimFunc, Stmt
from treadle.ir.visit import blocks_in, bodies, map_operands, nest, perfect_nest, substitute, substitute_body
from treadle.scheduling.handles import BlockLike, BlockRV, LoopRV
from treadle.scheduling.legality.dataflow import scope_footprint
from treadle.scheduling.primitives.reduction import with_init_block
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, current, path_to, position_of, replaced, unused_name

_TILE_FIRST = "Split the block's loops, and reorder the inner parts innermost."


class _Division(NamedTuple):
    """An axis as one that numbers the tiles and one that runs through a tile, and its old value in terms of them."""

    outer: Axis
    inner: Axis | None
    value: Expr


def blockize(state: ScheduleState, target: LoopRV | Sequence[BlockLike], preserve_unit_iters: bool = True) -> BlockRV:
    """Wraps a loop, or consecutive blocks, in a new block, and returns that.

    A loop must be a perfect nest around one block. The new one, `NAME_o`, has an instance for each tile, and
    takes over the init.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i, j in T.grid(2, 4):
                with T.block("B"):
                    vi = T.axis.spatial(8, i * 4 + j)
                    B[vi] = A[vi] * 2.0

    Step::

        sch.blockize(sch.get_loops("B")[1])

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(2):
                with T.block("B_o"):
                    vi_o = T.axis.spatial(2, i)
                    for j in range(4):
                        with T.block("B"):
                            vi_i = T.axis.spatial(4, j)
                            B[vi_o * 4 + vi_i] = A[vi_o * 4 + vi_i] * 2.0
    """
    if isinstance(target, LoopRV):
        function, loop = target.function, state.loop(target)
        func, outer = blockize_loop(state.mod[function], loop, preserve_unit_iters)
    else:
        found = list(map(state.block, target))
        if len({function for function, _ in found}) != 1:
            raise Refusal("it takes one or more blocks of one function", advice="Give such a list, or a loop.")
        function = found[0][0]
        func, outer = _blockize_blocks(state.mod[function], [block for _, block in found])
    state.commit(function, func)
    return BlockRV(function, outer.identity)


def blockize_loop(func: PrimFunc, loop: For, keep_unit_axes: bool, hoist_init: bool = True) -> tuple[PrimFunc, Block]:
    """Without `hoist_init`, the init stays in the inner block if the tile holds the whole sum."""
    loops, block = _require_one_block(loop)
    site = scope_footprint(func, position_of(func, loop).scope).loop_sites[loop.var]
    around = site.outer(len(site.loops) - 1)
    running = {each.var: (each.start, each.extent) for each in loops}
    divisions = [_divide(block, axis, around, running, keep_unit_axes) for axis in block.axes]
    axes = tuple(division.outer for division in divisions)

    conditions = conjuncts(block.predicate)
    inside = conjunction(_in_terms_of(axes, c) for c in conditions if not c.vars.isdisjoint(running))
    outside = conjunction(c for c in conditions if c.vars.isdisjoint(running))
    bare = replace(block, axes=(), declared_reads=None, declared_writes=None)
    (inner,) = substitute_body((bare,), {axis.var: division.value for axis, division in zip(block.axes, divisions)})
    assert isinstance(inner, Block)
    inner = replace(inner, axes=tuple(d.inner for d in divisions if d.inner is not None), predicate=inside)
    outer = Block(unused_name(func, f"{block.name}_o"), axes, nest(loops, (inner,)), predicate=outside)
    result = replaced(func, {loop: (outer,)})
    summed = outer.axes_of(AxisKind.REDUCE)
    if block.init and summed and (hoist_init or any(axis.value is not ZERO for axis in summed)):
        result = _with_init_hoisted(result, outer, inner)
    return result, current(result, outer)


def _require_one_block(loop: For) -> tuple[list[For], Block]:
    loops = perfect_nest(loop)
    if len(loops[-1].body) != 1 or not isinstance(block := loops[-1].body[0], Block):
        reason = f"loop {loop.var.name} must be a perfect nest around one block"
        raise Refusal(reason, loops[-1])
    header = [block.predicate, *(part for axis in block.axes for part in (axis.value, axis.start, axis.extent))]
    if not all(expr.pure for expr in (*header, *(part for each in loops for part in (each.start, each.extent)))):
        reason = f'which instances of block "{block.name}" run depends on data'
        raise Refusal(reason, block)
    varying = {*(axis.var for axis in block.axes), *(each.var for each in loops)}
    if any((axis.start.vars | axis.extent.vars) & varying for axis in block.axes):
        reason = f'the domain of block "{block.name}" is not rectangular'
        raise Refusal(reason, block, "Give its axes fixed ranges, and guard it with T.where.")
    return loops, block


def _divide(block: Block, axis: Axis, around: Site, running: Ranges, keep_unit_axes: bool) -> _Division:
    analyzer = around.analyzer.within(*((var, *box) for var, box in running.items()))
    moving, fixed = analyzer.linear(axis.value - axis.start).partition(lambda atom, _: atom.vars & running.keys())
    span = sweep(analyzer, moving.expr(), running)
    if span is None or not moving.expr().vars.isdisjoint(var for var, _, _ in around.loops):
        reason = f'{axis.var.name} of block "{block.name}" is not the sum of an outer and an inner part'
        raise Refusal(reason, block, _TILE_FIRST)
    origin, size = fixed + span.first, span.width.value
    aligned = (
        size is not None and size > 0 and all(c % (size + 1) == 0 for c in (*origin.terms.values(), origin.constant))
    )
    stride = size + 1 if size is not None and aligned else 1
    tile = origin.divided(stride).expr()
    outer = Axis(Var(f"{axis.var.name}_o"), ONE, axis.kind, tile)
    if tile is not ZERO:
        is_kept = size == 0 and block.predicate.vars.isdisjoint(running)
        outer = _with_domain(block, outer, simplify(ceildiv(axis.extent, stride)), around, is_kept)
    if size == 0:
        return _Division(outer, None, axis.start + (outer.var if keep_unit_axes or tile is not ZERO else ZERO))
    inner = Axis(Var(f"{axis.var.name}_i"), span.extent, axis.kind, (moving - span.first).expr())
    return _Division(outer, inner, axis.start + (inner.var if tile is ZERO else outer.var * stride + inner.var))


def _with_domain(block: Block, axis: Axis, count: Expr, around: Site, is_kept: bool) -> Axis:
    """The axis over `count` tiles, or over all that its loops reach if a predicate lets them go further.

    One that `is_kept` has the values and the guards that it had, so it needs no new proof.
    """
    if lies_within(around.analyzer, axis.value, ZERO, count):
        return replace(axis, extent=count)
    span = sweep(around.analyzer, axis.value, around.running(0))
    if span is not None and axis.kind is not AxisKind.REDUCE:
        return replace(axis, start=span.start, extent=span.extent)
    if span is not None and around.analyzer.nonnegative(span.first):  # the init runs where both parts are 0
        return replace(axis, extent=(span.first + span.width + 1).expr())
    if is_kept:
        return replace(axis, extent=count)
    raise Refusal(f'the tiles of block "{block.name}" may begin outside its domain', block, _TILE_FIRST)


def _in_terms_of(axes: Sequence[Axis], condition: Expr) -> Expr:
    """A comparison that uses the outer block's axes in place of their values, where it has a multiple of one."""
    analyzer = Analyzer()

    def side(expr: Expr) -> Expr:
        x = analyzer.linear(expr)
        for axis in axes:
            value = analyzer.linear(axis.value)
            if times := _multiple(x, value):
                x = x.plus(term(axis.var) - value, times)
        return x.expr()

    compares = isinstance(condition, Binary) and condition.op in COMPARISONS and condition.a.dtype == ZERO.dtype
    return map_operands(condition, side) if compares else condition


def _multiple(x: Linear, part: Linear) -> int:
    """How many times `x` holds all the terms of `part`."""
    ratios = {divmod(x.terms.get(atom, 0), coefficient) for atom, coefficient in part.terms.items()}
    times, rest = ratios.pop() if len(ratios) == 1 else (0, 0)
    return 0 if rest else times


def _with_init_hoisted(func: PrimFunc, outer: Block, inner: Block) -> PrimFunc:
    """The inner block's init, which is right only in the first tile of a sum, becomes that of the outer block."""
    (loop,) = outer.body
    assert isinstance(loop, For)
    decomposed, _ = with_init_block(func, inner, loop)
    init = substitute_body(current(decomposed, outer).body[:1], {a.var: ZERO for a in outer.axes_of(AxisKind.REDUCE)})
    func = replaced(func, {inner: (replace(inner, init=()),)})
    outer = current(func, outer)
    return replaced(func, {outer: (replace(outer, init=init),)})


def _blockize_blocks(func: PrimFunc, blocks: Sequence[Block]) -> tuple[PrimFunc, Block]:
    children = _require_neighbours(func, blocks)
    values: dict[Var, Expr] = {}
    axes = []
    for loop in position_of(func, children[0]).loops:
        if loop.start.pure and loop.extent.pure:
            start, extent = substitute(loop.start, values), substitute(loop.extent, values)
            axes.append(Axis(Var(f"v{loop.var.name}"), extent, _kind_of(loop, children), loop.var, start))
            values[loop.var] = axes[-1].var
    name = unused_name(func, "outer_" + "".join(f"{block.name}_" for block in blocks))
    outer = Block(name, tuple(axes), substitute_body(children, values))
    changes: dict[Stmt, Body] = dict.fromkeys(children, ())
    return replaced(func, {**changes, children[0]: (outer,)}), outer


def _require_neighbours(func: PrimFunc, blocks: Sequence[Block]) -> Body:
    """The consecutive statements that hold the blocks, in the innermost body that holds them all."""
    paths = [path_to(func, block) for block in blocks]
    depth = sum(len(set(level)) == 1 for level in zip(*(path[:-1] for path in paths)))
    tops = {path[depth] for path in paths}
    for body in bodies(paths[0][depth - 1]) if depth else (func.body,):
        places = [index for index, stmt in enumerate(body) if stmt in tops]
        if len(places) == len(tops) and places[-1] - places[0] < len(places):
            return body[places[0] : places[-1] + 1]
    raise Refusal("the blocks do not follow one another", blocks[0], "Give those between them too.")


def _kind_of(loop: For, body: Body) -> AxisKind:
    kinds = {axis.kind for block in blocks_in(body) for axis in block.axes if loop.var in axis.value.vars}
    return AxisKind.OPAQUE if len(kinds) > 1 else next(iter(kinds), AxisKind.SPATIAL)
