"""Operators that make a tensor from their attributes alone."""

import math
from collections.abc import Sequence
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import ZERO, Expr, as_index, as_indices, ceildiv, maximum, select
from treadle.ir.graph import OpKind
from treadle.ops.axes import stage
from treadle.ops.operator import operator
from treadle.te import Tensor


@operator("full", OpKind.INJECTIVE)
def full(shape: Sequence[Any], fill_value: Any, dtype: str = "float32", name: str = "T_full") -> Tensor:
    return stage(shape, lambda _: te.const(fill_value, dtype), name)


@operator("zeros", OpKind.INJECTIVE)
def zeros(shape: Sequence[Any], dtype: str = "float32", name: str = "T_full") -> Tensor:
    return full(shape, 0, dtype, name)


@operator("ones", OpKind.INJECTIVE)
def ones(shape: Sequence[Any], dtype: str = "float32", name: str = "T_full") -> Tensor:
    return full(shape, 1, dtype, name)


@operator("arange", OpKind.INJECTIVE)
def arange(start: Any, end: Any = None, step: Any = 1, dtype: str | None = None, name: str = "T_arange") -> Tensor:
    """`numpy.arange`. Whole-number bounds may be symbolic."""
    if end is None:
        start, end = 0, start
    fractional = any(isinstance(number, float) for number in (start, end, step))
    numbers = (start, end, step) if fractional else (step,)
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers) or step == 0:
        raise ScriptError(f"cannot count from {start} to {end} in steps of {step}")
    dtype = dt.canonical(dtype or ("float32" if fractional else dt.INDEX))
    if fractional:
        count, wide = as_index(math.ceil((end - start) / step)), "float64"
    else:
        count, wide = ceildiv(end - start if step > 0 else start - end, abs(step)), dt.INDEX
    return stage([maximum(count, 0)], lambda index: (index[0].astype(wide) * step + start).astype(dtype), name)


@operator("shape_to_tensor", OpKind.INJECTIVE)
def shape_to_tensor(shape: Sequence[Any], name: str = "T_shape") -> Tensor:
    """A vector that holds sizes, symbolic or not."""
    sizes = as_indices(shape)

    def element(index: tuple[Expr, ...]) -> Expr:
        value = sizes[-1] if sizes else ZERO
        for place in reversed(range(len(sizes) - 1)):
            value = select(index[0] == place, sizes[place], value)
        return value

    return stage([len(sizes)], element, name)
