"""A matmul of a few rows by a long matrix that is read once, as one token's weights meet a cache of values."""

from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, ceildiv, minimum, select
from treadle.ir.graph import OpKind
from treadle.ops.axes import Index, stage
from treadle.ops.broadcasting import same_shape
from treadle.ops.operator import operator
from treadle.te import Tensor

_SEGMENT = 64
"""So many rows of B stay in the first-level cache for all the tiles across them."""


@operator("split_matmul", OpKind.CONTRACTION)
def split_matmul(a: Tensor, b: Tensor, name: str = "T_split_matmul") -> Tensor:
    """Split-K: the partial sums, [..., segments, M, N], of [..., M, K] by the first K rows of [..., rows, N].

    Each segment is a task, so a few matrices keep all the threads busy. A last one is filled up with terms of 0.
    """
    if a.ndim < 2 or a.ndim != b.ndim or not same_shape(a.shape[:-2], b.shape[:-2]):
        raise ScriptError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    (*batch, rows, depth), k = a.shape, te.reduce_axis((0, _SEGMENT), "k")
    shape = (*batch, ceildiv(depth, _SEGMENT), rows)

    def padded(index: Index) -> Expr:
        *matrix, segment, row, step = index
        return select((at := segment * _SEGMENT + step) < depth, a[(*matrix, row, at)], te.const(0, a.dtype))

    def element(index: Index) -> Expr:
        *matrix, segment, _, column = index
        at = minimum(segment * _SEGMENT + k, depth - 1)
        return te.sum(segments[(*index[:-1], k)] * b[(*matrix, at, column)].astype(a.dtype), k)

    segments = stage((*shape, _SEGMENT), padded, f"{name}_pad")
    return stage((*shape, b.shape[-1]), element, name)
