"""Einstein summation, as transposes and matmuls."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, Expr, product
from treadle.ir.graph import OpKind
from treadle.ops.accumulation import NUMBERS
from treadle.ops.axes import position, stage, with_new_item, without_item
from treadle.ops.broadcasting import broadcast_shape
from treadle.ops.operator import OPERATORS, operator, require_dtype
from treadle.te import Tensor

Labels = list[str]
"""A letter for each axis. Those of an ellipsis are numbered from its end, so that they line up."""
Apply = Callable[..., Any]
"""Takes an operator's name and arguments, and gives its result: a `te` tensor, or a value of a graph."""


class _Term(NamedTuple):
    tensor: Any
    labels: Labels


def _labels(text: str, rank: int) -> Labels:
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if not re.fullmatch("[a-zA-Z]*", before + after) or hidden < 0 or (hidden and not ellipsis):
        raise ScriptError(f"{text!r} does not name the axes of a tensor of rank {rank}")
    return [*before, *map(str, reversed(range(hidden))), *after]


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of the operands, and those of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(left.split(",")) != len(ranks):
        raise ScriptError(f"the equation {equation!r} does not have {len(ranks)} operand(s)")
    terms = list(map(_labels, left.split(","), ranks))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    hidden = sum(map(str.isdigit, counts)) if "..." in right else 0
    result = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        raise ScriptError(f"the result of {equation!r} repeats a letter, or has one that no operand has")
    return terms, result


@operator("take_diagonal", OpKind.INJECTIVE)
def take_diagonal(x: Tensor, axis1: int = 0, axis2: int = 1, name: str = "T_diagonal") -> Tensor:
    """The elements that have the same index along two axes, without the later of those axes."""
    first, second = sorted(position(axis, x.ndim) for axis in (axis1, axis2))
    if first == second or not equal(x.shape[first], x.shape[second]):
        raise ScriptError(f"axes {axis1} and {axis2} of {list(x.shape)} are not the sides of a square")
    return stage(without_item(x.shape, second), lambda index: x[with_new_item(index, second, index[first])], name)


def _reduced(apply: Apply, term: _Term, needed: set[str], sizes: Mapping[str, Expr]) -> _Term:
    """The term with each label once, without the axes that only broadcast, and summed over those not `needed`."""
    x = term.tensor
    labels = [label for label, n in zip(term.labels, x.shape) if n is not ONE or sizes[label] is ONE]
    x = apply("reshape", x, [sizes[label] for label in labels]) if labels != term.labels else x
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            x, labels = apply("take_diagonal", x, first, axis), list(without_item(labels, axis))
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return _Term(apply("sum", x, summed) if summed else x, [label for label in labels if label in needed])


def _multiplied(apply: Apply, a: _Term, b: _Term, needed: set[str], sizes: Mapping[str, Expr]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))

    def matrices(term: _Term, *sides: Labels) -> Any:
        ordered = apply("permute_dims", term.tensor, list(map(term.labels.index, batch + sides[0] + sides[1])))
        return apply("reshape", ordered, [*map(sizes.get, batch), *(product(map(sizes.get, side)) for side in sides)])

    result = apply("matmul" if summed else "multiply", matrices(a, rows, summed), matrices(b, summed, columns))
    labels = batch + rows + columns
    return _Term(apply("reshape", result, [sizes[label] for label in labels]), labels)


def contract(apply: Apply, operands: Sequence[Any], equation: str) -> Any:
    """Multiplies the operands from left to right, and sums over each label as soon as nothing later has it."""
    labels, result = parse_equation(equation, [len(x.shape) for x in operands])
    sizes: dict[str, Expr] = {}
    for x, term in zip(operands, labels):
        for label, size in zip(term, x.shape):
            (sizes[label],) = broadcast_shape([sizes.get(label, ONE)], [size])
    dtype = operands[0].dtype
    terms = [_Term(apply("astype", x, dtype=dt.accumulator(dtype)), term) for x, term in zip(operands, labels)]
    terms = [_reduced(apply, term, set(sizes), sizes) for term in terms]

    def labels_of(others: Sequence[_Term]) -> set[str]:
        return {*result, *(label for other in others for label in other.labels)}

    total, *rest = (_reduced(apply, term, labels_of(without_item(terms, n)), sizes) for n, term in enumerate(terms))
    for n, factor in enumerate(rest):
        total = _multiplied(apply, total, factor, labels_of(rest[n + 1 :]), sizes)
    return apply("astype", apply("permute_dims", total.tensor, list(map(total.labels.index, result))), dtype=dtype)


@operator("einsum", OpKind.OPAQUE)
def einsum(operands: Sequence[Tensor], subscripts: str, name: str = "T_einsum") -> Tensor:
    """`numpy.einsum`."""
    require_dtype("einsum", NUMBERS, *operands)

    def apply(op: str, *args: Any, **attrs: Any) -> Tensor:
        call = OPERATORS[op](*args, **attrs)
        return OPERATORS[op].define(call.args, call.attrs)[0]  # type: ignore[arg-type]

    result = contract(apply, operands, subscripts)
    return stage(result.shape, result.__getitem__, name)
