"""Changing the order of a function's nests."""

from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.ir.stmt import Block, PrimFunc
from treadle.scheduling.tree import Refusal, path_to


def move_after(func: PrimFunc, block: Block, other: Block) -> PrimFunc:
    here, there = (func.body.index(path_to(func, each)[0]) for each in (block, other))
    if there <= here:
        reason = f'block "{other.name}" is not in a later nest than block "{block.name}"'
        raise Refusal(reason, block, "Give the earlier block first.")
    nest, passed, found = func.body[here], func.body[here + 1 : there + 1], footprint(func)
    own = found.under(nest)
    used, written = {access.buffer for access in own}, {access.buffer for access in own if access.is_write}
    for access in found.under(*passed):
        if access.buffer in (used if access.is_write else written):
            reason = f"{access.author} {'writes' if access.is_write else 'reads'} {access.buffer.name} on the way there"
            raise Refusal(reason, access.site.path[-1], "It can go only as far as that block.")
    return replace(func, body=(*func.body[:here], *passed, nest, *func.body[there + 1 :]))
