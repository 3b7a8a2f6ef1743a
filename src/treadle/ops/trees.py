"""An ensemble of decision trees. The trees are tables, so the kernel is the same however many nodes they have."""

from functools import reduce
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import ZERO, Expr, as_index, minimum, reinterpret, static
from treadle.ir.graph import OpKind
from treadle.ops.axes import stage
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

BUNDLE = 8
"""How many walks fit in the scalar registers. Each step waits for three loads in a row, which the other walks hide."""
_AGGREGATES = {"sum": te.sum, "min": te.min, "max": te.max}
_FEATURE, _OUTSIDE, _INSIDE, _LOW, _SPAN = _FIELDS = range(5)


def _rank(bits: Any, width: int) -> Any:
    """A float's bits, as a signed integer, in the float's order. NaN lies beyond the infinities.

    Unlike floats, these compare alike in a thread that flushes subnormal numbers: `x > 0` is `x >= 1e-45`.
    """
    return bits ^ ((bits >> (width - 1)) & (2 ** (width - 1) - 1))


def node_table(features: np.ndarray, children: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """A node goes to the second of its `children` if its feature is from low to high, which NaN never is."""
    width, is_empty = 8 * lows.itemsize, ~(lows <= highs)
    ends = np.where(lows == 0, -0.0, lows), np.where(highs == 0, 0.0, highs)
    low, high = (_rank(end.view(f"int{width}"), width) for end in ends)
    fields = features, children[:, 0], np.where(is_empty, *children.T), low, high - low
    return np.stack(fields, axis=1).astype(f"uint{width}")


@operator("tree_ensemble", OpKind.OPAQUE)
def tree_ensemble(
    x: Tensor, roots: Tensor, nodes: Tensor, weights: Tensor, depth: int, aggregate: str = "sum", name: str = "T_trees"
) -> Tensor:
    """For each row of `x` and each forest, the "sum", "min" or "max" of its leaves: float64 [rows, forests, targets].

    `roots` is [forests, bundles, trees], with at most `BUNDLE` trees in a bundle, and `nodes` is a `node_table`. Its
    last nodes are the leaves, one for each row of `weights`, and are their own children. No path is over `depth` long.
    """
    require_dtype("the rows of tree_ensemble", ["float32", "float64"], x)
    require_dtype("the roots and nodes of tree_ensemble", [f"uint{dt.BITS[x.dtype]}"], roots, nodes)
    require_dtype("the weights of tree_ensemble", dt.FLOATS, weights)
    tensors = x, roots, nodes, weights
    is_ranked = [tensor.ndim for tensor in tensors] == [2, 3, 2, 2]
    if not (is_ranked and 0 < (static(roots.shape[2]) or 0) <= BUNDLE and static(nodes.shape[1]) == len(_FIELDS)):
        raise ScriptError(
            f"tree_ensemble takes [rows, features], [forests, bundles, at most {BUNDLE}], [nodes, {len(_FIELDS)}] and "
            f"[leaves, targets], not {', '.join(str(list(tensor.shape)) for tensor in tensors)}"
        )
    if aggregate not in _AGGREGATES:
        raise ScriptError(f"tree_ensemble takes the {', '.join(_AGGREGATES)} of its trees, not {aggregate!r}")
    leaves = _leaves_reached(x, roots, nodes, nodes.shape[0] - weights.shape[0], depth, f"{name}_leaves")
    bundle, tree = te.reduce_axis((0, roots.shape[1]), "bundle"), te.reduce_axis((0, roots.shape[2]), "tree")

    def element(at: tuple[Expr, ...]) -> Expr:
        row, forest, target = at
        weight = weights[as_index(leaves[row, forest, bundle, tree]), target]
        return _AGGREGATES[aggregate](weight.astype("float64"), [bundle, tree])

    return stage((x.shape[0], roots.shape[0], weights.shape[1]), element, name)


def _leaves_reached(x: Tensor, roots: Tensor, nodes: Tensor, first_leaf: Expr, depth: int, name: str) -> Tensor:
    """A bundle's trees are walked in lockstep and without branches, since no predictor can guess a row's path."""
    code, width = Loops(name, (x.shape[0], *roots.shape[:2])), static(roots.shape[2]) or 0
    leaves, places = code.result((x.shape[0], *roots.shape), "uint32"), code.scratch("places", [width], dt.INDEX)
    with code.unrolled("tree", width) as tree:
        code.store(places[tree], roots[(*code.row[1:], tree)])
    level, bits = code.local("level", ZERO), dt.BITS[x.dtype]
    current: list[Expr] = [places[tree] for tree in range(width)]
    with code.repeat((level < depth) & (reduce(minimum, current) < first_leaf)):
        with code.unrolled("tree", width) as tree:
            node = code.let("node", places[tree])
            value = reinterpret(x[code.row[0], as_index(nodes[node, _FEATURE])], f"int{bits}")
            rank = _rank(value, bits).astype(nodes.dtype)
            is_inside = rank - nodes[node, _LOW] <= nodes[node, _SPAN]
            code.store(places[tree], nodes[node, _OUTSIDE + is_inside.astype(dt.INDEX)])
        code.store(level, level + 1)
    with code.unrolled("tree", width) as tree:
        code.store(leaves[(*code.row, tree)], places[tree] - first_leaf)
    return code.finish()[0]
