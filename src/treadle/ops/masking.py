"""Attention's masks, for every front end. A boolean mask selects keys and values, and a bias is added to the scores.

A hidden key has the weight 0, but 0 times infinity is NaN. So where queries differ in what they see, the matmul takes
only the finite values, and the others are added to the rows that see them. That keeps the mask out of its inner loop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import simplify
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, TRUE, Expr, as_index, conjunction, select
from treadle.ir.graph import Constant, OpKind
from treadle.ops.accumulation import widened
from treadle.ops.axes import Index, stage
from treadle.ops.broadcasting import broadcast_index, broadcast_shape, same_shape
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor


class Band(NamedTuple):
    """Which of the `keys` each of the `queries` sees: those from `lowest` to `highest` places after its own position.

    None is no limit, so a causal mask has only `highest=0`.
    """

    queries: Any
    keys: Any
    lowest: Any = None
    highest: Any = None


def _in_band(query: Expr, key: Expr, lowest: Any, highest: Any) -> Expr:
    after = TRUE if lowest is None else query + as_index(lowest) <= key
    return conjunction((after, TRUE if highest is None else key <= query + as_index(highest)))


@operator("nn.mask_band", OpKind.INJECTIVE)
def mask_band(
    scores: Tensor, lowest: Any = None, highest: Any = None, group: Any = 1, name: str = "T_mask_band"
) -> Tensor:
    """Minus infinity below diagonal `lowest` of the last two axes, and above `highest`. `group` rows count as one."""
    require_dtype("mask_band", dt.FLOATS, scores)
    if scores.ndim < 2:
        raise ScriptError(f"a tensor of shape {list(scores.shape)} has no diagonal")

    def element(index: Index) -> Expr:
        is_seen = _in_band(simplify(index[-2] // as_index(group)), index[-1], lowest, highest)
        return select(is_seen, scores[index], te.const(-math.inf, scores.dtype))

    return stage(scores.shape, element, name)


@operator("nn.nonfinite_sum", OpKind.OPAQUE)
def nonfinite_sum(
    visible: Tensor, values: Tensor, skipped: Tensor, group: Any = 1, band: Any = None, name: str = "T_nonfinite_sum"
) -> Tensor:
    """For each query, the sum of the NaNs and infinities among the values that it sees: 0 if there are none.

    `visible` is [..., queries, keys] and `values` is [..., keys, features], as in a matmul. A `band` hides further
    keys. Each matrix of values serves `group` neighbouring heads. Where `skipped` holds for a matrix, it counts as
    finite and is not read.
    """
    require_dtype("the conditions of nonfinite_sum", ["bool"], visible, skipped)
    require_dtype("nonfinite_sum", dt.FLOATS, values)
    if min(visible.ndim, values.ndim) < 2 or not same_shape(skipped.shape, values.shape[:-2]):
        shapes = ", ".join(str(list(x.shape)) for x in (visible, values, skipped))
        raise ScriptError(f"nonfinite_sum takes two batches of matrices and a flag for each of the last, not {shapes}")
    *matrices, keys, features = values.shape
    heads = [*matrices[:-1], *(simplify(size * as_index(group)) for size in matrices[-1:])]
    queries, _, *limits = band or Band(ONE, keys)
    *rows, _ = broadcast_shape(visible.shape, (*heads, as_index(queries), keys))
    code = Loops(name, (*rows, features))
    *batch, query, feature = code.row
    head = broadcast_index(heads, batch)
    matrix = (*head[:-1], *(index // as_index(group) for index in head[-1:]))
    result = code.result((*rows, features), values.dtype)
    total = code.local("total", widened(te.const(0, values.dtype)))
    with code.when(~skipped[matrix]), code.range("key", keys) as key:
        value = widened(values[(*matrix, key, feature)])
        with code.when(visible[broadcast_index(visible.shape, (*batch, query, key))] & _in_band(query, key, *limits)):
            code.store(total, total + select(te.isfinite(value), 0, value))
    code.store(result[code.row], total)
    return code.finish()[0]


@dataclass(frozen=True)
class Mask:
    """Which keys each query sees, and what is added to their scores. Either may be None.

    Both broadcast to the scores, which have `dtype`, and have at least two axes. `apply(name, *tensors, **attributes)`
    gives the result of an operator in the front end's graph.
    """

    apply: Callable[..., Any]
    dtype: str
    visible: Any = None
    bias: Any = None
    band: Band | None = None
    """What a query must see by its position too. That takes no tensor, and a schedule can skip what lies outside."""
    group: Any = 1
    """How many neighbouring heads share their keys and values."""
    visible_values: Any = None
    """`visible` as [..., keys, 1], if it is the same for all the queries that read one value."""

    def on_scores(self, scores: Any, as_rows: Callable[[Any], Any] | None = None) -> Any:
        """What the softmax takes: minus infinity for a hidden key, whatever its score.

        Where each query has a row for each head of its group, `as_rows` brings a mask to that form.
        """
        arranged = as_rows or (lambda mask: mask)
        if self.bias is not None:
            scores = self.apply("add", scores, arranged(self.bias))
        if self.visible is not None:
            scores = self.apply("where", arranged(self.visible), scores, _number(-math.inf, self.dtype))
        if self.band is None:
            return scores
        limits = {"lowest": self.band.lowest, "highest": self.band.highest}
        return self.apply("nn.mask_band", scores, **limits, group=self.group if as_rows else 1)

    def on_values(self, weigh: Callable[[Any], Any], values: Any) -> Any:
        """`weigh(values)`, which is the matmul of the weights by them, with no hidden value reaching the result."""
        apply = self.apply
        wide = apply("astype", values, dtype=self.dtype)
        if self.visible is None and self.band is None:
            return weigh(wide)
        if self.visible_values is not None and self.band is None:
            return weigh(apply("where", self.visible_values, wide, _number(0, self.dtype)))
        finite = apply("where", apply("isfinite", wide), wide, _number(0, self.dtype))
        is_finite = apply("isfinite", apply("mean", values, axis=[-2, -1]))
        visible = Constant.of(np.ones((1, 1), bool)) if self.visible is None else self.visible
        rest = apply("nn.nonfinite_sum", visible, values, is_finite, group=self.group, band=self.band)
        return apply("add", weigh(finite), apply("astype", rest, dtype=self.dtype))

    def zero_hidden_rows(self, result: Any) -> Any:
        """Zeros in place of the softmax's NaN, for a query from which the mask hides every key."""
        scores = _number(0, self.dtype)
        if self.band is not None:
            scores = self.apply("broadcast_to", scores, shape=(self.band.queries, self.band.keys))
        return zero_where_hidden(self.apply, result, self.on_scores(scores), -1, self.dtype)


def zero_where_hidden(apply: Callable[..., Any], result: Any, scores: Any, axis: int, dtype: str) -> Any:
    """Zeros in place of the NaN that a softmax gives where all its scores are minus infinity."""
    peak = apply("max", scores, axis=[axis], keepdims=True)
    return apply("where", apply("equal", peak, _number(-math.inf, dtype)), _number(0, dtype), result)


def _number(value: float, dtype: str) -> Constant:
    return Constant.of(np.array(value, dt.to_numpy(dtype)))
