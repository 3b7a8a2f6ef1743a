"""Writing a given value into the gaps that a new layout leaves in a buffer."""

from collections.abc import Callable
from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.analysis.sites import analyzer_for
from treadle.analysis.structure import sole_store
from treadle.arith.analyzer import in_range
from treadle.ir.expr import TRUE, ZERO, Buffer, Expr, cast, conjunction, conjuncts, select
from treadle.ir.stmt import AxisKind, Block, PrimFunc, Store
from treadle.ir.visit import same, substitute
from treadle.scheduling.index_map import IndexMap
from treadle.scheduling.legality.images import Image
from treadle.scheduling.legality.instances import covers_domain, require_pure
from treadle.scheduling.primitives.stages import plain_nest
from treadle.scheduling.tree import Refusal, own_loops, replaced, unused_name

PadValue = Callable[..., Expr]
"""The value of a gap, from its indices."""


def with_filled_gaps(
    before: PrimFunc, after: PrimFunc, old: Buffer, new: Buffer, index_map: IndexMap, image: Image, value: PadValue
) -> PrimFunc:
    """`after` is `before` with `new` in place of `old`. Nothing reads the gaps, so an input's stay as they are."""
    point, writes = tuple(image.variables), footprint(after).writes(new)
    analyzer = analyzer_for(tuple((var, ZERO, size) for var, size in zip(point, new.shape)))
    source = list(map(analyzer.simplify, image.inverse))
    needed = [in_range(index, size) for index, size in zip(source, old.shape)]
    needed += [index == var for index, var in zip(index_map(*source), point)]
    is_element = conjunction(analyzer.simplify(c) for c in conjuncts(conjunction(needed)) if not analyzer.prove(c))
    if not writes or not conjuncts(is_element):
        return after
    extents, padding = dict(zip(point, new.shape)), cast(value(*point), new.dtype)
    if producer := _whole_formula(before, old):
        block, store = producer
        formula = substitute(store.value, {axis.var: index for axis, index in zip(block.axes, source)})
        stage = Store(new, point, select(is_element, formula, padding))
        like = replace(block, predicate=TRUE, declared_reads=None, declared_writes=None)
        return replaced(after, {writes[0].site.path[0]: plain_nest(like, extents, stage, "ax")})
    last = writes[-1].site.path[0]
    filler = Block(unused_name(after, f"buffer_{new.name}_padding"), (), (), predicate=~is_element)
    return replaced(after, {last: (last, *plain_nest(filler, extents, Store(new, point, padding), "ax"))})


def _whole_formula(func: PrimFunc, buffer: Buffer) -> tuple[Block, Store] | None:
    """The block that alone computes all of the buffer, in loops of its own, an element for each point of its axes."""
    found = footprint(func)
    first, *others = found.writes(buffer)
    block = first.site.block
    if others or block is None or block.init or not (store := sole_store(block)):
        return None
    loops = own_loops(func, block)
    plain = all(axis.kind is AxisKind.SPATIAL and axis.start is ZERO for axis in block.axes)
    direct = same(store.indices, [a.var for a in block.axes]) and same(buffer.shape, [a.extent for a in block.axes])
    if not (plain and direct and loops and loops[0] in func.body and covers_domain(found, block, 0)):
        return None
    try:
        require_pure(found, block)
    except Refusal:
        return None
    return block, store
