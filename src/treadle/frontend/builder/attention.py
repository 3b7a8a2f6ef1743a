"""What the importers' attention has in common: its masks, and heads that share their keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from treadle.arith.analyzer import equal, simplify
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.movement import stretched
from treadle.ir.expr import ONE, Expr
from treadle.ir.graph import Value
from treadle.ops.masking import Band, Mask


def attention_mask(
    graph: Emitter,
    shape: Sequence[Expr],
    dtype: str,
    masks: Sequence[Value],
    band: Band | None = None,
    group: Expr = ONE,
) -> Mask:
    """For scores of this shape and dtype. A key is visible where all the boolean `masks` hold; the others are added."""
    shaped = [graph.conform(graph.respell(x, (ONE, ONE)[len(x.shape) :] + x.shape), shape) for x in masks]
    conditions = [x for x in shaped if x.dtype == "bool"]
    biases = [graph.cast(x, dtype) for x in shaped if x.dtype != "bool"]
    visible = reduce(partial(graph.emit, "logical_and"), conditions) if conditions else None
    bias = reduce(partial(graph.emit, "add"), biases) if biases else None
    column = None
    if visible and all(size is ONE for size in visible.shape[-2 if equal(group, 1) else -3 : -1]):
        column = graph.respell(visible, (*visible.shape[:-2], visible.shape[-1], ONE))
    return Mask(graph.emit, dtype, visible, bias, band, group, column)


@dataclass(frozen=True)
class HeadGroups:
    """The heads that share their keys and values become rows of one matrix, so that those are read once.

    A query's rows are neighbours, so a causal mask still hides whole tiles.
    """

    graph: Emitter
    groups: Expr
    heads: Expr
    queries: Expr

    @property
    def size(self) -> Expr:
        return ONE if equal(self.heads, self.groups) else simplify(self.heads // self.groups)

    def as_rows(self, x: Value) -> Value:
        """[..., heads, queries, n], or a mask that broadcasts to that, as [..., groups, rows, n]."""
        *batch, heads, queries, last = (ONE, ONE, ONE)[len(x.shape) :] + x.shape
        if self.size is ONE or (heads is ONE and queries is ONE):
            return x
        groups, size = (ONE, ONE) if heads is ONE else (self.groups, self.size)
        x = self._swapped(self.graph.respell(x, (*batch, groups, size, queries, last)))
        x = stretched(self.graph, x, (*batch, groups, self.queries, self.size, last))
        return self.graph.respell(x, (*batch, groups, self.queries * self.size, last))

    def as_heads(self, x: Value) -> Value:
        """The way back."""
        if self.size is ONE:
            return x
        *batch, _, _, last = x.shape
        x = self._swapped(self.graph.respell(x, (*batch, self.groups, self.queries, self.size, last)))
        return self.graph.respell(x, (*batch, self.heads, self.queries, last))

    def _swapped(self, x: Value) -> Value:
        return self.graph.moved(x, len(x.shape) - 2, len(x.shape) - 3)
