"""Spelling two copies so that their inner loops choose nothing and divide by nothing."""

from itertools import chain

from treadle.ir.expr import ONE
from treadle.ir.graph import Graph, OpCall, Value
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite

_MOST_PARTS = 8
"""A concatenation chooses among its parts for each vector, and lowering takes that out for no more than these."""


def simplify_copies(graph: Graph) -> Graph:
    return rewrite(graph, _concat_in_groups, _tile_as_broadcast)


def _concat_in_groups(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """Groups that are alike share their kernel, so compiling takes no longer for more parts."""
    if call.op.name != "concat" or len(call.args) <= _MOST_PARTS:
        return None
    parts = call.args
    while len(parts) > 1:
        groups = (parts[start : start + _MOST_PARTS] for start in range(0, len(parts), _MOST_PARTS))
        parts = tuple(graph.emit(OpCall(call.op, group, call.attrs)) if group[1:] else group[0] for group in groups)
    return parts[0]


def _tile_as_broadcast(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """A remainder by a symbolic size is a division for each element."""
    if call.op.name != "tile" or not any(size.vars for size in call.args[0].shape):
        return None
    (data,), repeats = call.args, call.attrs["repeats"]
    counts = tuple(repeats) if isinstance(repeats, tuple | list) else (repeats,)
    sizes, counts = ((ONE,) * (len(results[0].shape) - len(each)) + each for each in (data.shape, counts))
    spread = graph.emit(op("reshape", data, tuple(chain(*((ONE, size) for size in sizes)))), credited=False)
    copies = graph.emit(op("broadcast_to", spread, tuple(chain(*zip(counts, sizes)))))
    return graph.emit(op("reshape", copies, results[0].shape), credited=False)
