"""Computing small tensors while importing, since models pass shapes and axes around as tensors.

A tensor of numbers is computed at once. One that holds symbolic sizes is computed as expressions, by running the
operator's own definition on them.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.interpreter.bulk import evaluate
from treadle.ir.expr import Cast, Const, Expr, Load, Select, Var, as_indices, cast
from treadle.ir.graph import Constant, OpCall, OpKind, TensorType, Value
from treadle.ir.indexing import flat_index
from treadle.ir.visit import map_operands
from treadle.ops.operator import TensorOperator, has_symbolic_attributes, placeholders
from treadle.te import Tensor
from treadle.te.tensor import ComputeOp, Reduce

_MOST_NUMBERS, _MOST_EXPRESSIONS = 256, 64
_SIZE_TYPES = ("int64", "int32", "bool")


class Sizes(Value):
    """A small tensor whose `elements`, in row-major order, are expressions in the symbolic sizes.

    Those of an int32 tensor have 64 bits like any other size, so that a round trip through int32 leaves no trace.
    """

    def __init__(self, name: str, type: TensorType, elements: Sequence[Expr]) -> None:
        super().__init__(name, type)
        self.elements = tuple(elements)


class _DependsOnSizes(Exception):
    """Which element is read cannot be told yet."""


def tensor_of(elements: Sequence[Expr], shape: Sequence[int], dtype: str = dt.INDEX) -> Value:
    """A `Constant` if all the elements are numbers, and otherwise `Sizes`."""
    numbers = [element.value for element in elements if isinstance(element, Const)]
    if len(numbers) == len(elements):
        return Constant.of(np.array(numbers).astype(dtype).reshape(shape))
    return Sizes("sizes", TensorType(as_indices(shape), dtype), elements)


def elements_of(value: Value) -> Sequence[Expr] | None:
    """The elements of an integer or boolean tensor in row-major order, if they are known."""
    if isinstance(value, Sizes):
        return value.elements
    if isinstance(value, Constant) and value.dtype not in dt.FLOATS:
        return [Const(x, "bool" if value.dtype == "bool" else dt.INDEX) for x in value.numpy().reshape(-1).tolist()]
    return None


def _holds_at_most(type: TensorType, count: int) -> bool:
    return type.static_shape is not None and math.prod(type.static_shape) <= count


def fold(op: TensorOperator, call: OpCall) -> Value | None:
    """The result of a call on small, known tensors; None if it has to wait until the model runs."""
    if not all(isinstance(arg, Constant | Sizes) and _holds_at_most(arg.type, _MOST_NUMBERS) for arg in call.args):
        return None
    types = [arg.type for arg in call.args]
    (result,) = op.infer(types, call.attrs)
    if not _holds_at_most(result, _MOST_NUMBERS):
        return None
    constants = [arg for arg in call.args if isinstance(arg, Constant)]
    if len(constants) == len(types) and not has_symbolic_attributes(call):
        return Constant.of(evaluate(call, [arg.numpy() for arg in constants])[0])
    if op.kind is OpKind.OPAQUE:
        return None
    if not all(each.dtype in _SIZE_TYPES and _holds_at_most(each, _MOST_EXPRESSIONS) for each in (*types, result)):
        return None
    inputs, shape = placeholders(types), result.static_shape or ()
    known = {tensor: elements_of(arg) or () for tensor, arg in zip(inputs, call.args)}
    (output,) = op.define(inputs, call.attrs)
    try:
        elements = [_element(output, as_indices(index), known) for index in itertools.product(*map(range, shape))]
    except _DependsOnSizes:
        return None
    return tensor_of(elements, shape, result.dtype)


def _element(tensor: Tensor, index: Sequence[Expr], known: Mapping[Tensor, Sequence[Expr]]) -> Expr:
    if not all(isinstance(i, Const) and i.value >= 0 and i < size for i, size in zip(index, tensor.shape)):
        raise _DependsOnSizes  # or is out of range, which the running model reports
    if not isinstance(tensor.op, ComputeOp):
        return known[tensor][flat_index(index, tensor.shape)]  # type: ignore[call-overload]
    body, point = tensor.op.body[0], dict(zip(tensor.op.axis, index))
    if not isinstance(body, Reduce):
        return _widened(simplify(_at(body, point, known)))
    total = body.identity[0]
    for step in itertools.product(*(range(axis.dom.extent) for axis in body.axis)):  # type: ignore[call-overload]
        term = _at(body.source[0], point | dict(zip(body.axis, as_indices(step))), known)
        (total,) = body.combine([total], [term])
    return _widened(simplify(total))


def _at(expr: Expr, point: Mapping[Any, Expr], known: Mapping[Tensor, Sequence[Expr]]) -> Expr:
    if isinstance(expr, Var):
        return point.get(expr, expr)
    if isinstance(expr, Load) and isinstance(expr.buffer, Tensor):
        return _element(expr.buffer, [simplify(_at(i, point, known)) for i in expr.indices], known)
    if isinstance(expr, Select) and isinstance(condition := simplify(_at(expr.condition, point, known)), Const):
        return _at(expr.then if condition.value else expr.otherwise, point, known)
    return map_operands(expr, lambda operand: _at(operand, point, known))


def _widened(element: Expr) -> Expr:
    if element.dtype != "int32":
        return element
    return cast(element.value if isinstance(element, Cast) else element, dt.INDEX)


def scalar(value: Any, dtype: str) -> Constant:
    return Constant.of(np.array(dt.represent(value, dtype), dt.to_numpy(dtype)))


def is_scalar_constant(value: Value | None) -> bool:
    return isinstance(value, Constant) and math.prod(value.type.static_shape or ()) == 1
