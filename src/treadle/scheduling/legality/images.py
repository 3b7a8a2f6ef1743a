"""Where an index map takes a box: the shape that holds the result, and the way back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.analysis.sites import Range, analyzer_for
from treadle.arith.inverse import left_inverse
from treadle.arith.spans import sweep
from treadle.ir.expr import ZERO, Const, Expr, Var
from treadle.ir.stmt import Block
from treadle.scheduling.index_map import IndexMap
from treadle.scheduling.tree import Refusal

_MOST_TRIED = 2**22


class Image(NamedTuple):
    """The shape that holds the image of a box, variables over it, and the old indices in terms of those."""

    shape: tuple[Expr, ...]
    variables: list[Var]
    inverse: list[Expr]


def shape_holding(indices: Sequence[Expr], box: tuple[Range, ...], at: Block) -> tuple[Expr, ...]:
    analyzer, sizes = analyzer_for(box), []
    for index in indices:
        span = sweep(analyzer, index, {var: (start, size) for var, start, size in box})
        if span is None or not analyzer.nonnegative(span.first):
            raise Refusal(f"the new index {index} may be negative, or has no bound", at, "Shift it to start at 0.")
        size = span.first + span.width + 1
        sizes.append(ZERO if (size.value or 0) < 0 else size.expr())  # an empty box ends before it starts
    return tuple(sizes)


def image_of(indices: Sequence[Expr], box: tuple[Range, ...], at: Block) -> Image:
    """Refuses indices that may be the same at two points of the box."""
    shape, old = shape_holding(indices, box, at), [var for var, _, _ in box]
    variables = [Var(f"v{axis}") for axis in range(len(shape))]
    inverse = left_inverse(analyzer_for(box), indices, old, variables)
    if inverse is None:
        advice = "Keep every digit of each index, as in (i // 8, j, i % 8)."
        raise Refusal(f"[{', '.join(map(str, indices))}] cannot be shown to keep different indices apart", at, advice)
    return Image(shape, variables, [inverse[var] for var in old])


def is_one_to_one(index_map: IndexMap, shape: Sequence[Expr]) -> bool:
    """Tries every index of a constant shape. False too if they are too many."""
    sizes = [size.value for size in shape if isinstance(size, Const)]
    if index_map.sizes or len(sizes) < len(shape) or not index_map.indices or math.prod(sizes) > _MOST_TRIED:
        return False
    points = np.stack(
        [np.broadcast_to(x, sizes).ravel() for x in index_map.evaluate(np.indices(sizes, sparse=True), {})]
    )
    ordered = points[:, np.lexsort(points)]
    return bool((ordered[:, 1:] != ordered[:, :-1]).any(axis=0).all())
