"""Conditions on the loops around a block that sums: which of them it sums over, and when its init runs."""

from collections.abc import Sequence

from treadle.analysis.accesses import Access, Footprint
from treadle.analysis.dependence import distances, iteration_at
from treadle.ir.expr import Expr, Var
from treadle.ir.stmt import AxisKind, Block, For
from treadle.ir.visit import substitute
from treadle.schedule.tree import Refusal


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
