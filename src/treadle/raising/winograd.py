"""Recognising Winograd's convolution, whose stages would otherwise be hundreds of operators.

Its weights were transformed beforehand, so it is no plain convolution of its arguments. The call is guessed from the
shapes, and taken only if its definition gives the very same formula for every stage.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from treadle import te
from treadle.arith.analyzer import simplify
from treadle.errors import ScriptError
from treadle.ir.expr import Buffer, Expr, Load, Var, static
from treadle.ir.graph import TensorType
from treadle.ir.visit import bottom_up, same, substitute
from treadle.ops.operator import OPERATORS
from treadle.raising.tensors import to_tensors
from treadle.te.tensor import Reduce

WINOGRAD = OPERATORS["nn.winograd_conv2d"]
_MOST_PADDING = 4


class Winograd(NamedTuple):
    """`guard` has the direct filters and the scales, or nothing."""

    data: te.Tensor
    weight: te.Tensor
    padding: tuple[int, ...]
    guard: tuple[te.Tensor, ...]


def winograd_call(result: te.Tensor) -> Winograd | None:
    """The call of which `result` is the last stage."""
    for guess in _guesses(result):
        args = (guess.data, guess.weight, *guess.guard)
        try:
            kernel = WINOGRAD.to_prim_func([TensorType(x.shape, x.dtype) for x in args], {"padding": guess.padding})
        except ScriptError:  # the shapes do not fit
            continue
        *inputs, defined = to_tensors(kernel)
        if _is_alike(defined, result, dict(zip(inputs, args))):
            return guess
    return None


def _guesses(result: te.Tensor) -> Iterator[Winograd]:
    guard: tuple[te.Tensor, ...] = ()
    if len(arms := _inputs(result)) == 3:
        doubtful, direct, result = arms
        norms = _source(doubtful, 2)
        data_and_scales = _inputs(norms) if norms else ()
        guard = (*(x for x in _inputs(direct) if x.ndim == 4 and x not in data_and_scales), *data_and_scales[1:])
        if len(guard) != 2:
            return
    products = _source(result, 2)
    if products is None or len(_inputs(products)) != 2:
        return
    sums, weight = _inputs(products)
    if (data := _source(sums, 2)) is None or not data.ndim == result.ndim == weight.ndim == products.ndim == 4:
        return
    down, across = (static(simplify(result.shape[axis] + 2 - data.shape[axis])) for axis in (1, 2))
    if down is not None and across is not None and max(down, across) <= _MOST_PADDING:
        for top, left in product(range(down + 1), range(across + 1)):
            yield Winograd(data, weight, (top, left, down - top, across - left), guard)


def _inputs(tensor: te.Tensor) -> tuple[te.Tensor, ...]:
    return tensor.op.input_tensors if isinstance(tensor.op, te.ComputeOp) else ()


def _source(tensor: te.Tensor, steps: int) -> te.Tensor | None:
    """What a chain of that many stages starts from, if each reads one tensor and is no reduction."""
    for _ in range(steps):
        if not isinstance(tensor.op, te.ComputeOp) or tensor.op.reduce_axis or len(tensor.op.input_tensors) != 1:
            return None
        (tensor,) = tensor.op.input_tensors
    return tensor


def _is_alike(defined: te.Tensor, found: te.Tensor, inputs: Mapping[te.Tensor, te.Tensor]) -> bool:
    if defined in inputs:
        return inputs[defined] is found
    a, b = defined.op, found.op
    if not (isinstance(a, te.ComputeOp) and isinstance(b, te.ComputeOp) and len(b.body) == 1):
        return False
    ours, theirs = (*a.axis, *a.reduce_axis), (*b.axis, *b.reduce_axis)
    ranges = ([end for axis in axes for end in axis.dom] for axes in (ours, theirs))
    if not (same(defined.shape, found.shape) and same(*ranges) and len(a.input_tensors) == len(b.input_tensors)):
        return False
    axes: dict[Var, Expr] = dict(zip(ours, theirs))
    sources: dict[Buffer, Buffer] = dict(zip(a.input_tensors, b.input_tensors))
    redirect = bottom_up(lambda x: Load(sources[x.buffer], x.indices) if isinstance(x, Load) else x)
    return same([redirect(substitute(x, axes)) for x in _formulas(a.body[0])], _formulas(b.body[0])) and all(
        _is_alike(*pair, inputs) for pair in zip(a.input_tensors, b.input_tensors)
    )


def _formulas(body: Expr) -> list[Expr]:
    """All that a stage's body says. A reduction's way of combining is shown on its term and that negated."""
    if not isinstance(body, Reduce):
        return [body]
    return [*body.identity, *body.source, body.condition, *body.combine(body.source, [-x for x in body.source])]
