"""Conditions on the loops around a block that sums: which of them it sums over, and when its init runs."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.accesses import Footprint
from treadle.analysis.dependence import distances, iteration_at, iterations_since
from treadle.analysis.sites import Access
from treadle.analysis.structure import accumulation
from treadle.arith.analyzer import simplify
from treadle.arith.division import by_constant
from treadle.ir.expr import Binary, Const, Expr, Var, conjunction, conjuncts, select
from treadle.ir.stmt import AxisKind, Block, For
from treadle.ir.visit import substitute
from treadle.scheduling.tree import Refusal


def loops_feeding(instance: Access, block: Block, kind: AxisKind) -> set[Var]:
    """The loops on which the block's axes of one kind depend."""
    analyzer = instance.site.analyzer
    values = (value for axis, value in zip(block.axes, instance.indices) if axis.kind is kind)
    used = {var for value in values for var in analyzer.simplify(value).vars}
    return {var for var, _, _ in instance.site.loops if var in used}


def first_term(instance: Access, block: Block) -> list[Expr]:
    """The point of the block's domain at which the sum that this instance belongs to starts."""
    values = {axis.var: value for axis, value in zip(block.axes, instance.indices)}
    return [substitute(a.start, values) if a.kind is AxisKind.REDUCE else values[a.var] for a in block.axes]


def starts_with_init(found: Footprint, block: Block, outermost: For, loop: For) -> bool:
    """Whether `loop` is in its first iteration whenever the block's init runs. `outermost` is it, or is around it."""
    instance = found.instances[block.identity]
    depth, level = (len(found.loop_sites[each.var].loops) - 1 for each in (outermost, loop))
    value = iteration_at(instance, first_term(instance, block), depth, level)
    start = instance.site.loops[level][1]
    return value is not None and value.pure and start.pure and instance.site.analyzer.prove(value <= start)


def with_guarded_terms(instance: Access, block: Block) -> Block:
    """The block, with the part of its predicate that skips terms of a sum moved into its body, where it can travel.

    That part must speak only of loops that are axes. The predicate keeps what it says of the first term, so the same
    inits run, and each instance that is added stores back what was there.
    """
    fold, loops = accumulation(block), {var for var, _, _ in instance.site.loops}
    axes: dict[Var, Expr] = {a.value: a.var for a in block.axes if isinstance(a.value, Var) and a.value in loops}
    summed = (a for a in block.axes_of(AxisKind.REDUCE) if isinstance(a.start, Const))
    starts = {a.value: a.start for a in summed if isinstance(a.value, Var) and a.value in loops}
    parts = conjuncts(block.predicate)
    guards = {
        part: substitute(part, starts)
        for part in parts
        if part.pure and not part.vars.isdisjoint(starts) and part.vars & loops <= axes.keys()
    }
    if fold is None or not guards or not all(map(instance.site.analyzer.prove, guards.values())):
        return block
    store = fold.store
    value = select(substitute(conjunction(guards), axes), store.value, store.buffer[store.indices])
    predicate = simplify(conjunction(guards.get(part, part) for part in parts))
    return replace(block, body=(replace(store, value=value),), predicate=predicate, declared_reads=None)


def opens_in_order(instance: Access, block: Block, depth: int) -> bool:
    """Whether each sum meets its first term before the others, with the loops below `depth` in their present order."""
    lead = iterations_since(instance, first_term(instance, block), depth, len(instance.site.loops))
    return lead is not None and instance.site.analyzer.prove(lead >= 0)


def last_terms(found: Footprint, block: Block) -> list[tuple[Expr, Expr]]:
    """Each reduce axis of a constant range, in terms of the loops, and its last value."""
    values = zip(block.axes, found.instances[block.identity].indices)
    ends = ((value, simplify(a.start + a.extent - 1)) for a, value in values if a.kind is AxisKind.REDUCE)
    return [(value, end) for value, end in ends if value.exact and isinstance(end, Const)]


def is_summed_by(found: Footprint, write: Access, read: Access, depth: int) -> bool:
    """Whether, of the shared loops below `depth`, a sum writes an element in no later iteration than it is read in.

    The iteration of an element's last term is guessed. No write may come after it, and no read before.
    """
    block, shared = write.site.block, write.site.shared_depth(read.site)
    ends = last_terms(found, block) if block else []
    if not (block and ends and all(index.exact for index in (*write.indices, *read.indices))):
        return False
    update = [each for each in found.under(block) if each.is_write and each.buffer is write.buffer][-1]
    term = replace(update, indices=(*update.indices, *(value for value, _ in ends)))
    for access, sign in ((write, -1), (read, 1)):
        point = (*access.indices, *(end for _, end in ends))
        lead = iterations_since(term, point, depth, shared)
        if lead is None or not access.site.assuming(_wholes(access.site.conditions)).analyzer.prove(lead * sign >= 0):
            return False
    return True


def _wholes(conditions: Sequence[Expr]) -> Expr:
    """What each known remainder says of its number and its quotient, which the analyzer does not work out."""
    pinned = (c for c in conditions if isinstance(c, Binary) and c.op == "==")
    known = ((*found, c.b) for c in pinned if (found := by_constant(c.a, "%")))
    return conjunction(whole == whole // divisor * divisor + rest for whole, divisor, rest in known)


def require_init_first(found: Footprint, block: Block, loops: Sequence[For], others: Sequence[Access]) -> None:
    """However these nested loops are ordered, the init touches each element before any of `others` does.

    So it is if each loop either follows from the element, or is in its first iteration when the init runs.
    """
    depth = len(found.loop_sites[loops[0].var].loops) - 1
    initial = [access for access in found.under(*block.init) if block in access.site.path]
    summed = loops_feeding(found.instances[block.identity], block, AxisKind.REDUCE)
    opening = {
        loop for loop in loops if initial and loop.var in summed and starts_with_init(found, block, loops[0], loop)
    }
    for access in initial:
        for other in (o for o in others if o.buffer is access.buffer and (o.is_write or access.is_write)):
            if other.position < initial[0].position:
                reason = f'{other.author} uses {other.buffer.name} before the init of block "{block.name}" does'
                raise Refusal(reason, other.site.path[-1], "Choose loops further in.")
            shared = min(access.site.shared_depth(other.site) - depth, len(loops))
            for loop, distance in zip(loops, distances(other, access, depth, shared)):
                if distance != 0 and loop not in opening:
                    reason = (
                        f"in loop {loop.var.name}, {other.author} may use an element of {other.buffer.name} "
                        f'before the init of block "{block.name}" reaches it'
                    )
                    raise Refusal(reason, loop, "Keep spatial and reduce loops apart until then, and repeat no sum.")
