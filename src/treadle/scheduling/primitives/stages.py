"""Making loops for a block, and blocks that copy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treadle.analysis.sites import Site, lies_within
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ONE, ZERO, Buffer, Expr, Var, conjunction
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, Region, Store
from treadle.ir.visit import nest, substitution


def loops_over(
    block: Block, box: Sequence[tuple[Expr, Expr]], around: Site, keep_unit_loops: bool
) -> tuple[list[For], Block]:
    """New loops that take a block's axes through a box of (start, extent), and the block bound to them.

    Its predicate keeps it inside its domain.
    """
    loops: list[For] = []
    values: dict[Var, Expr] = {}
    for axis, (start, extent) in zip(block.axes, box):
        earlier = substitution(values)
        values[axis.var] = earlier(start)
        if keep_unit_loops or extent is not ONE:
            loops.append(For(Var(f"ax{len(loops)}"), earlier(extent), ()))
            values[axis.var] = simplify(earlier(start) + loops[-1].var)
    analyzer = around.within(loops).analyzer
    bound = substitution(values)
    unsure = (a for a in block.axes if not lies_within(analyzer, values[a.var], bound(a.start), bound(a.extent)))
    limits = (bound(c) for a in unsure for c in (a.start <= a.var, a.var < a.start + a.extent))
    predicate = conjunction(limit for limit in limits if not analyzer.prove(limit))
    axes = tuple(replace(axis, value=values[axis.var]) for axis in block.axes)
    return loops, replace(block, axes=axes, predicate=predicate)


def copy_stage(name: str, target: Buffer, source: Buffer, region: Region, around: Site) -> tuple[Body, Block]:
    """Loops that copy a region between two buffers of one shape, and their block."""
    axes = tuple(Axis(Var(f"v{i}"), size, AxisKind.SPATIAL, ZERO) for i, size in enumerate(source.shape))
    index = tuple(axis.var for axis in axes)
    copy = Block(name, axes, (Store(target, index, source[index]),))
    loops, block = loops_over(copy, list(zip(region.starts, region.extents)), around, keep_unit_loops=True)
    return nest(loops, (block,)), block


def plain_nest(like: Block, extents: Mapping[Var, Expr], store: Store, prefix: str) -> Body:
    """A block with these spatial axes that makes one store, in a loop for each. Its predicate may use the axes."""
    loops = [For(Var(f"{prefix}{number}"), extent, ()) for number, extent in enumerate(extents.values())]
    axes = tuple(Axis(var, loop.extent, AxisKind.SPATIAL, loop.var) for var, loop in zip(extents, loops))
    predicate = substitution({axis.var: axis.value for axis in axes})(like.predicate)
    return nest(loops, (replace(like, axes=axes, body=(store,), predicate=predicate),))
