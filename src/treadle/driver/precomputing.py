"""Computing in native code the constants that would take NumPy long: weights that are quantised or repacked."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.driver.compiled_function import CompiledFunction, compile_function
from treadle.driver.scheduling import Scheduler
from treadle.ir.expr import Const, SizeVar, as_indices
from treadle.ir.graph import Constant, TensorType
from treadle.ops.blocks.formats import WeightFormat, format_named
from treadle.ops.operator import OPERATORS
from treadle.passes.simplify.constant_folding import Deferred
from treadle.runtime.program import new_array
from treadle.target import Target

_ROW_BY_ROW = ("pack_codes", "pack_field", "quantize_blocks")
"""Each takes one matrix, so one function serves any number of rows."""


def elements_of(constant: Constant, threads: int) -> np.ndarray:
    """The same as `constant.numpy()`."""
    if not (isinstance(constant, Deferred) and constant.call.op.name in _ROW_BY_ROW):
        return constant.numpy()
    call, (source,) = constant.call, constant.call.args
    assert isinstance(source, Constant)
    return by_rows(call.op.name, elements_of(source, threads), call.attrs, threads)


def by_rows(name: str, matrix: np.ndarray, attrs: Mapping[str, Any], threads: int) -> np.ndarray:
    """The result of an operator that takes one matrix and a weight format."""
    dtype = dt.canonical(matrix.dtype)
    (made,) = OPERATORS[name].infer([TensorType(as_indices(matrix.shape), dtype)], attrs)
    result = new_array(name, made.static_shape or (), made.dtype)
    _function(name, matrix.shape[1], dtype, tuple(attrs.items()), format_named(attrs["format"]), threads)(
        matrix, result
    )
    return result


@lru_cache(maxsize=64)
def _function(
    name: str, columns: int, dtype: str, attrs: tuple[tuple[str, Any], ...], format: WeightFormat, threads: int
) -> CompiledFunction:
    """The `format` is part of the key, since a user may give its name to another."""
    matrix = TensorType((SizeVar("rows"), Const(columns)), dtype)
    return compile_function(OPERATORS[name].to_prim_func([matrix], dict(attrs)), Scheduler(Target(), threads))
