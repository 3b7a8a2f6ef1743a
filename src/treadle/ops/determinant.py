"""Determinants, by Gaussian elimination with partial pivoting."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, maximum, minimum, select
from treadle.ir.graph import OpKind
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

_CHUNK = 32
"""One thread looks for a pivot among this many rows."""


def _side(x: Tensor) -> Expr:
    require_dtype("det", dt.FLOATS, x)
    if x.ndim < 2 or not equal(*x.shape[-2:]):
        raise ScriptError(f"a tensor of shape {list(x.shape)} holds no square matrices")
    return x.shape[-1]


def _is_better_pivot(candidate: Expr, best: Expr) -> Expr:
    return (te.abs(candidate) > te.abs(best)) | te.isnan(candidate)


@operator("det", OpKind.OPAQUE)
def det(x: Tensor, name: str = "T_det") -> Tensor:
    """Of the matrices in the last two axes. It works in float64, where a product of pivots has room."""
    code, n = Loops(name, x.shape[:-2]), _side(x)
    result, matrix = code.result(x.shape[:-2], x.dtype), code.scratch("matrix", (n, n), "float64")
    with code.grid((n, n)) as index:
        code.store(matrix[index], x[(*code.row, *index)])
    total = code.local("total", te.const(1, "float64"))
    with code.range("k", n) as k:
        best = code.local("best", k)
        with code.range("below", n - k - 1) as below:
            with code.when(_is_better_pivot(matrix[k + 1 + below, k], matrix[best, k])):
                code.store(best, k + 1 + below)
        with code.when(best != k):
            code.store(total, -total)
            with code.range("j", n) as j:
                kept = code.let("kept", matrix[k, j])
                code.store(matrix[k, j], matrix[best, j])
                code.store(matrix[best, j], kept)
        pivot = code.let("pivot", matrix[k, k])
        code.store(total, total * pivot)
        with code.when(pivot != 0), code.range("below", n - k - 1) as below:
            factor = code.let("factor", matrix[k + 1 + below, k] / pivot)
            with code.range("right", n - k - 1) as right:
                element = matrix[k + 1 + below, k + 1 + right]
                code.store(element, element - factor * matrix[k, k + 1 + right])
    code.store(result[code.row], total)
    return code.finish()[0]


@operator("det_by_steps", OpKind.OPAQUE)
def det_by_steps(x: Tensor, name: str = "T_det") -> Tensor:
    """`det`, in nests whose iterations are independent, for a device with more threads than there are matrices.

    No rows are swapped: a step copies out its pivot's row and its first, and then updates the rest from the copies.
    """
    code, batch, n = Loops(name), x.shape[:-2], _side(x)
    result, matrix = code.result(batch, x.dtype, lambda _: 1), code.scratch("matrix", x.shape, "float64")
    chunks = (n + _CHUNK - 1) // _CHUNK
    bests, chunk_bests = (code.scratch("best", (*batch, size), dt.INDEX) for size in (n, chunks))
    pivot_row, first_row, factors, totals = (
        code.scratch(each, (*batch, n), "float64") for each in ("pivot_row", "first_row", "factors", "totals")
    )

    def best_of(at: Sequence[Expr], k: Expr, count: Any, row_at: Callable[[Expr], Expr]) -> Expr:
        best = code.local("best", k)
        with code.range("candidate", count) as candidate:
            row = code.let("row", minimum(maximum(row_at(candidate), k), n - 1))
            with code.when(_is_better_pivot(matrix[(*at, row, k)], matrix[(*at, best, k)])):
                code.store(best, row)
        return best

    with code.grid(x.shape) as index:
        code.store(matrix[index], x[index])
    with code.range("k", n) as k:
        with code.grid(chunk_bests.shape) as (*at, chunk):
            code.store(chunk_bests[(*at, chunk)], best_of(at, k, _CHUNK, lambda row: chunk * _CHUNK + row))
        with code.grid(bests.shape) as (*at, j):
            best, own = best_of(at, k, chunks, lambda chunk: chunk_bests[(*at, chunk)]), (*at, j)
            pivot = code.let("pivot", matrix[(*at, best, k)])
            code.store(bests[own], best)
            code.store(pivot_row[own], matrix[(*at, best, j)])
            code.store(first_row[own], matrix[(*at, k, j)])
            code.store(factors[own], matrix[(*at, select(j == best, k, j), k)] / pivot)
            code.store(totals[own], select(k > 0, totals[own], 1) * select(best != k, -pivot, pivot))
        with code.grid(x.shape) as (*at, i, j), code.when((i > k) & (j > k)):
            old = select(i == bests[(*at, i)], first_row[(*at, j)], matrix[(*at, i, j)])
            new = select(pivot_row[(*at, k)] != 0, old - factors[(*at, i)] * pivot_row[(*at, j)], old)
            code.store(matrix[(*at, i, j)], new)
    with code.grid((*batch, minimum(n, 1))) as index:
        code.store(result[index[:-1]], totals[index])
    return code.finish()[0]
