"""Matmuls."""

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import Expr
from treadle.ir.graph import OpKind
from treadle.ops.accumulation import compute_as, product_type
from treadle.ops.broadcasting import broadcast_index, broadcast_shape
from treadle.ops.operator import operator
from treadle.te import Tensor


@operator("matmul", OpKind.CONTRACTION)
def matmul(x1: Tensor, x2: Tensor, out_dtype: str | None = None, name: str = "matmul") -> Tensor:
    """`numpy.matmul`: leading dimensions broadcast, and either operand may be a vector."""
    if not x1.shape or not x2.shape or not equal(x1.shape[-1], x2.shape[-min(2, x2.ndim)]):
        raise ScriptError(f"cannot multiply matrices of shapes {list(x1.shape)} and {list(x2.shape)}")
    dtype = product_type("matmul", x1, x2, out_dtype)
    wide = dt.accumulator(dtype)
    batch = broadcast_shape(x1.shape[:-2], x2.shape[:-2])
    rows, columns = x1.shape[-2:-1], x2.shape[-1:] if x2.ndim > 1 else ()
    k = te.reduce_axis((0, x1.shape[-1]), "k")

    def element(*index: Expr) -> Expr:
        outer, inner = index[: len(batch)], index[len(batch) :]
        a = x1[(*broadcast_index(x1.shape[:-2], outer), *inner[: len(rows)], k)]
        b = x2[(*broadcast_index(x2.shape[:-2], outer), k, *inner[len(rows) :])]
        return te.sum(a.astype(wide) * b.astype(wide), axis=k)

    return compute_as(dtype, (*batch, *rows, *columns), element, name)
