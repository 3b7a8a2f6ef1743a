"""Reductions."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import TRUE, Const, Expr, as_expr, cast, maximum, minimum
from treadle.te.tensor import Reduce, ReduceVar


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Callable:
    """A reduction like `sum`, from a commutative and associative `fcombine(x, y)` and `fidentity(dtype)`.

    Both may work on tuples, to reduce several values at once.
    """

    def reducer(expr: Any, *more: Any, axis: Any = None, where: Any = None, init: Any = None) -> Any:
        if axis is None and more and not isinstance(more[0], ReduceVar | tuple | list):
            return reduce(fcombine, more, expr)  # te.max(a, b)
        axis, where, init = (*more, *(axis, where, init)[len(more) :])
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if not all(isinstance(each, ReduceVar) for each in axes):
            raise ScriptError(f"the axis of {name} must come from te.reduce_axis, but is {axis}")
        if len(set(axes)) != len(axes):
            raise ScriptError(f"{name} is given the same axis twice: {list(axes)}")
        several = isinstance(expr, tuple | list)

        def spread(value: Any) -> Sequence[Any]:
            return value if several else (value,)

        source = tuple(map(as_expr, spread(expr)))
        start = spread(fidentity(*(x.dtype for x in source)) if init is None else init)
        if len(start) != len(source):
            raise ScriptError(f"{name} reduces {len(source)} values, but starts from {len(start)}")

        def combine(x: Sequence[Expr], y: Sequence[Expr]) -> Sequence[Expr]:
            return spread(fcombine(x, y) if several else fcombine(x[0], y[0]))

        identity = tuple(cast(value, x.dtype) for value, x in zip(start, source))
        condition = TRUE if where is None else cast(where, "bool")
        results = tuple(Reduce(combine, identity, source, axes, condition, i) for i in range(len(source)))
        return results if several else results[0]

    return reducer


def min_value(dtype: str) -> Const:
    """The least finite value."""
    return Const(dt.limits(dtype)[0], dtype)


def max_value(dtype: str) -> Const:
    """The greatest finite value."""
    return Const(dt.limits(dtype)[1], dtype)


sum = comm_reducer(lambda x, y: x + y, lambda t: 0, "sum")
max = comm_reducer(maximum, lambda t: -math.inf if t in dt.FLOATS else min_value(t), "max")
min = comm_reducer(minimum, lambda t: math.inf if t in dt.FLOATS else max_value(t), "min")
