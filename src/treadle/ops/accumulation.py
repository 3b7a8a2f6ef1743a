"""Sums that half-precision operators carry out in float32."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Expr

NUMBERS = (*dt.INTEGERS, *dt.FLOATS)


def widened(value: Expr) -> Expr:
    return value.astype(dt.accumulator(value.dtype))


def compute_as(
    dtype: str | None, shape: Sequence[Any], element: Callable[..., Expr], name: str, axes: Sequence[str] | None = None
) -> te.Tensor:
    """`te.compute`, followed by a cast if the elements are not of `dtype`. None takes them as they are."""
    result = te.compute(shape, element, name, varargs_names=axes)
    if dtype in (None, result.dtype):
        return result
    return te.compute(shape, lambda *index: result[index].astype(dtype), f"{name}_cast")


def product_type(name: str, a: te.Tensor, b: te.Tensor, out_dtype: str | None) -> str:
    """The dtype of a matmul of two tensors."""
    if not out_dtype and a.dtype != b.dtype:
        raise ScriptError(f"{name} of {a.dtype} and {b.dtype}: cast one of them, or give out_dtype")
    return dt.canonical(out_dtype or a.dtype)
