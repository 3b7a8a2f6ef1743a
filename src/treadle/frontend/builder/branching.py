"""Building a branch, whose arms may give tensors of different shapes."""

from collections.abc import Callable, Sequence

from treadle.arith.analyzer import equal
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import tensor_of
from treadle.ir.closures import branch
from treadle.ir.expr import Expr, select
from treadle.ir.graph import TensorType, Value

Arm = tuple[Emitter, Sequence[Value]]
"""A region, and the tensors that it gives."""


def choose(graph: Emitter, condition: Expr, arms: list[Arm], again: Callable[[], list[Arm]]) -> Sequence[Value]:
    """The shapes of a branch's results come before it. If only its arms can tell, they run first for just that."""
    (_, then), (_, otherwise) = arms
    inner = {size for region, _ in arms for size in region.own_sizes()}
    if all(size.vars.isdisjoint(inner) for x in (*then, *otherwise) for size in x.shape):
        pairs = [zip(x.shape, y.shape) for x, y in zip(then, otherwise)]
        shapes = [[a if equal(a, b) else select(condition, a, b) for a, b in pair] for pair in pairs]
    else:
        measured: list[Arm] = [
            (region, [tensor_of(x.shape, [len(x.shape)]) for x in values]) for region, values in arms
        ]
        found = [graph.integers(shape) or [] for shape in choose(graph, condition, measured, again)]
        shapes = [
            [a if equal(a, b) and a.vars.isdisjoint(inner) else size for a, b, size in zip(x.shape, y.shape, sizes)]
            for x, y, sizes in zip(then, otherwise, found)
        ]
        arms = again()
    types = [TensorType(tuple(map(graph.size, shape)), x.dtype) for x, shape in zip(then, shapes)]
    regions = (region.finish([region.respell(x, t.shape) for x, t in zip(values, types)]) for region, values in arms)
    call = branch(graph.materialize(graph.scalar(condition)), *regions)
    return graph.builder.add(call, tuple(Value("chosen", each) for each in types))
