"""Putting a tensor intrinsic's implementation in place of the computation that it describes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import footprint, resolve_match
from treadle.analysis.views import contradicted_stride, exposed_views, matches_in
from treadle.arith.analyzer import prove
from treadle.ir.expr import ONE, Address, Buffer, Expr, SizeVar, Var
from treadle.ir.instructions import NARROW_DOT
from treadle.ir.stmt import TENSOR_INTRIN, VIEW_EFFECTS, Block, Body, For, Match, PrimFunc, Region, Stmt
from treadle.ir.visit import (
    blocks_in,
    expressions_in,
    map_statements,
    replace_buffers,
    substitute_body,
    substitution,
    with_fresh_definitions,
)
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.intrinsics.registry import TensorIntrin, known_intrinsics
from treadle.scheduling.legality.effects import described_effects
from treadle.scheduling.legality.matching import match_description
from treadle.scheduling.legality.saturation import pairs_fit
from treadle.scheduling.primitives.blockizing import blockize_loop
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced, unused_name


def tensorize(
    state: ScheduleState, block_or_loop: BlockLike | LoopRV, tensor_intrin: str, preserve_unit_iters: bool = True
) -> None:
    """Replaces a block's body, which must be the description of a `TensorIntrin`, by its implementation.

    A loop is blockized first.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i, j in T.grid(2, 4):
                with T.block("B"):
                    vi = T.axis.spatial(8, i * 4 + j)
                    B[vi] = A[vi] * 2.0

    Step::

        @T.prim_func
        def description(X: T.Buffer((4,)), Y: T.Buffer((4,))):
            for j in range(4):
                with T.block("Y"):
                    vj = T.axis.spatial(4, j)
                    Y[vj] = X[vj] * 2.0

        @T.prim_func
        def implementation(X: T.Buffer((4,)), Y: T.Buffer((4,))):
            for j in T.vectorized(4):
                Y[j] = X[j] + X[j]

        td.TensorIntrin.register("double", description, implementation, override=True)
        sch.tensorize(sch.get_loops("B")[1], "double")

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(2):
                with T.block("B_o"):
                    vi_o = T.axis.spatial(2, i)
                    X = T.match_buffer(A[vi_o * 4:vi_o * 4 + 4], (4,))
                    Y = T.match_buffer(B[vi_o * 4:vi_o * 4 + 4], (4,))
                    for j in T.vectorized(4):
                        Y[j] = X[j] + X[j]
    """
    function, found = state.block_or_loop(block_or_loop)
    state.commit(function, _tensorize(state.mod[function], found, tensor_intrin, preserve_unit_iters))


def _tensorize(func: PrimFunc, target: Block | For, name: str, keep_unit_axes: bool) -> PrimFunc:
    intrinsic = TensorIntrin.get(name, allow_missing=True)
    if intrinsic is None:
        raise Refusal(f"no tensor intrinsic is named {name!r}", target, known_intrinsics())
    description, implementation = intrinsic.description, intrinsic.implementation
    if isinstance(target, For):
        has_init = any(block.init for block in blocks_in(description.body))
        func, block = blockize_loop(func, target, keep_unit_axes, hoist_init=not has_init)
    else:
        block = target
    regions = match_description(block, description)
    if name == NARROW_DOT.name and not pairs_fit(func, *(_real(func, region).buffer for region in regions[:2])):
        advice = "Compute one operand in a block that bounds it: the signed one by -64 and 64, or the other by 128."
        raise Refusal(f"the sum of two products might not fit in 16 bits, where {name} saturates", block, advice)
    effects = described_effects(description)
    _require_separate_results(block, [_real(func, region) for region in regions], effects)

    addressed = {expr.buffer for expr in expressions_in(implementation.body) if isinstance(expr, Address)}
    matches, body = _instance(func, implementation, regions, addressed)
    annotations = {**block.annotations, **implementation.annotations}
    if addressed:
        annotations[VIEW_EFFECTS] = ("rw",) * len(block.matches) + tuple(effects)
        annotations[TENSOR_INTRIN] = name
    new = replace(block, matches=(*block.matches, *matches), body=body, annotations=annotations)
    result = replaced(func, {block: (replace(new, declared_reads=None, declared_writes=None),)})
    _require_expected_strides(result, block, matches)
    _require_in_bounds(result, block)
    return result


def _real(func: PrimFunc, region: Region) -> Region:
    """The region of a real buffer that one of a view stands for."""
    buffer, starts = resolve_match(matches_in(func), region.buffer, region.starts)
    return Region(buffer, starts, (ONE,) * (len(starts) - len(region.extents)) + region.extents)


def _require_separate_results(block: Block, regions: Sequence[Region], effects: Sequence[str]) -> None:
    """An implementation may work in another order than its description, which shows only if its buffers overlap."""
    for (a, first), (b, second) in itertools.combinations(zip(regions, effects), 2):
        sides = zip(a.starts, a.extents, b.starts, b.extents)
        apart = (prove(x + m <= y) or prove(y + n <= x) for x, m, y, n in sides)
        if a.buffer is b.buffer and "w" in first + second and not any(apart):
            reason = f"a result of the intrinsic might overlap another of its arguments in {a.buffer.name}"
            raise Refusal(reason, block, "Use cache_read, or describe the update in place with one buffer.")


def _instance(
    func: PrimFunc, implementation: PrimFunc, regions: Sequence[Region], addressed: set[Buffer]
) -> tuple[list[Match], Body]:
    """A copy of the implementation, with a view of each region in place of each parameter."""
    values: dict[Var, Expr] = {var: SizeVar(var.name) for var in implementation.implicit_sizes}
    for buffer, region in zip(implementation.buffers, regions):
        pairs = zip(reversed(buffer.shape), reversed(region.extents))
        values.update((size, extent) for size, extent in pairs if isinstance(size, Var))
    bound, views = substitution(values), {}
    for buffer, region in zip(implementation.buffers, regions):
        strides = buffer.element_strides if buffer in addressed else buffer.strides
        offset = bound(buffer.elem_offset) if isinstance(buffer.elem_offset, Var) else None
        shape, layout = tuple(map(bound, buffer.shape)), tuple(map(bound, strides or ())) or None
        views[buffer] = replace(buffer, shape=shape, strides=layout, elem_offset=offset, scope=region.buffer.scope)

    def renamed(stmt: Stmt) -> Stmt:
        return replace(stmt, name=unused_name(func, stmt.name)) if isinstance(stmt, Block) else stmt

    body = substitute_body(replace_buffers(with_fresh_definitions(implementation.body), views), values)
    return list(map(Match, views.values(), regions)), map_statements(body, renamed)


def _require_expected_strides(func: PrimFunc, block: Block, matches: Sequence[Match]) -> None:
    """The strides of a parameter are known now. Those of other buffers are settled, and checked, in lowering."""
    views = {match.buffer for match in matches}
    for view, source in exposed_views(func):
        if view in views and source in func.buffers and (fault := contradicted_stride(func, view, source)):
            advice = "Give it strides=[s, 1] with a variable s, or stage the tile with cache_read and compute_at."
            raise Refusal(fault, block, advice)


def _require_in_bounds(func: PrimFunc, block: Block) -> None:
    found = footprint(func)
    for access in found.under(found.instances[block.identity].site.path[-1]):
        if access.is_foreign and not access.is_always_in_bounds:
            reason = f"the tile may lie outside {access.buffer.name}, and the implementation would not notice"
            raise Refusal(reason, block, "Clamp the index, or guard the block with T.where.")
