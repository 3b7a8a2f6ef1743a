"""Decision trees as every ensemble operator describes them: checking them, and laying them out for `tree_ensemble`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.ml.operands import dense
from treadle.frontend.onnx.node import Node
from treadle.ir.graph import Constant, Value
from treadle.ops.trees import BUNDLE, node_table

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""These, and the modes, are in the order in which `TreeEnsemble` numbers them."""

_FOLDS = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}
_NO_TARGET, _SEVERAL_TARGETS = -1, -2


@dataclass(frozen=True)
class Branches:
    """`children` is [branches, 2]: where a test leads if false and if true. Leaf n is written `~n`, here and in roots.

    The split of a branch that tests for `members` is the first of those.
    """

    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    is_missing_true: np.ndarray
    children: np.ndarray
    members: Mapping[int, Sequence[float]]


@dataclass(frozen=True)
class Votes:
    """Each gives a weight to a target, from a leaf. A leaf may have any number."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Ensemble:
    roots: np.ndarray
    branches: Branches
    leaves: int
    votes: Votes


def scores_of(node: Node, x: Value, trees: Ensemble, targets: int, aggregate: str = "SUM") -> Value:
    """[rows, targets] of float64. A target that no leaf votes for is 0."""
    _require_in_range(node, x, trees, targets)
    features, children, lows, highs = _interval_tests(trees.branches, x.dtype)
    fold, leaves = "sum" if aggregate == "AVERAGE" else aggregate.lower(), trees.leaves + 1  # the last is for padding
    roots, children = (np.where(places < 0, len(features) + ~places, places) for places in (trees.roots, children))
    depths, only_targets = _survey(children, _only_targets(trees.votes, leaves))
    forests = _forests(roots, only_targets[roots], targets)
    weights = _weights(trees.votes, leaves, targets // len(forests), fold, x.dtype)
    loops = np.repeat(len(features) + np.arange(leaves), 2).reshape(-1, 2)
    features, lows, highs = (np.pad(each, (0, leaves)) for each in (features, lows, highs))
    nodes = node_table(features, np.concatenate([children, loops]), lows, highs)
    tables = _in_bundles(forests, len(nodes) - 1).astype(nodes.dtype), nodes, weights
    scores = node.emit("tree_ensemble", x, *map(Constant.of, tables), depth=int(depths[roots].max()), aggregate=fold)
    scores = node.graph.respell(scores, (x.shape[0], targets))
    if aggregate == "AVERAGE":
        return node.emit("divide", scores, scalar(len(roots), scores.dtype))
    if aggregate == "SUM":
        return scores
    is_unset = node.emit("equal", scores, scalar(_FOLDS[fold][1], scores.dtype))
    return node.emit("where", is_unset, scalar(0, scores.dtype), scores)


def _require_in_range(node: Node, x: Value, trees: Ensemble, targets: int) -> None:
    features, voted = trees.branches.features, trees.votes.targets
    if not len(trees.roots) or targets < 1:
        raise ModelError("it needs at least one tree and one target")
    if len(wrong := voted[(voted < 0) | (voted >= targets)]):
        raise ModelError(f"a leaf has a weight for target {wrong[0]}, but there are {targets}")
    if len(wrong := features[(features < 0) | (features > dt.limits("int32")[1])]):
        raise ModelError(f"a tree tests feature {wrong[0]}, which is out of range")
    if len(features):
        last, count = int(features.max()), x.shape[1]
        node.graph.require(count > last, f"a tree tests feature {last}, but its input has {{0}} features", count)


def _bound(splits: np.ndarray, is_strict: np.ndarray, dtype: str, direction: float) -> np.ndarray:
    """The first number of `dtype` from each split on in that direction, or NaN if there is none."""
    with np.errstate(over="ignore"):
        near = splits.astype(dtype)
        is_short = (near < splits if direction > 0 else near > splits) | (is_strict & (near == splits))
        beyond = np.where(near == direction, np.nan, np.nextafter(near, near.dtype.type(direction)))
    return np.where(is_short, beyond, near)


def _interval_tests(branches: Branches, dtype: str) -> tuple[np.ndarray, ...]:
    """Features, children, lows and highs. Every test asks whether a feature is in an interval, which NaN never is.

    So a test that NaN passes is negated, and its children swapped. A set, or a value or NaN, is a chain of tests.
    """
    modes, splits, inf = branches.modes, branches.splits, np.inf
    is_order = modes <= GT
    is_negated = (is_order & branches.is_missing_true) | (modes == NEQ)
    is_strict = is_order & (np.isin(modes, (LT, GT)) != is_negated)
    is_below = np.isin(modes, (LEQ, LT)) != is_negated
    is_whole_line = is_order & is_negated & np.isnan(splits)
    lows = np.where((is_order & is_below) | is_whole_line, -inf, _bound(splits, is_strict, dtype, inf))
    highs = np.where((is_order & ~is_below) | is_whole_line, inf, _bound(splits, is_strict, dtype, -inf))
    children = np.where(is_negated[:, None], branches.children[:, ::-1], branches.children)
    links: list[tuple[int, int, int]] = []
    ends: list[tuple[float, float]] = []
    for branch in np.flatnonzero((modes == MEMBER) | ((modes == EQ) & branches.is_missing_true)).tolist():
        feature, (otherwise, then) = branches.features[branch], children[branch]
        if branches.is_missing_true[branch]:
            links.append((feature, then, otherwise))
            ends.append((-inf, inf))
            otherwise = len(modes) + len(links) - 1
        for member in branches.members.get(branch, ())[1:]:
            links.append((feature, otherwise, then))
            ends.append((member, member))
            otherwise = len(modes) + len(links) - 1
        children[branch, 0] = otherwise
    added, bounds = np.array(links, np.int64).reshape(-1, 3), np.array(ends).reshape(-1, 2)
    is_closed = np.zeros(len(bounds), bool)
    return (
        np.concatenate([branches.features, added[:, 0]]),
        np.concatenate([children, added[:, 1:]]),
        np.concatenate([lows, _bound(bounds[:, 0], is_closed, dtype, inf)]),
        np.concatenate([highs, _bound(bounds[:, 1], is_closed, dtype, -inf)]),
    )


def _only_targets(votes: Votes, leaves: int) -> np.ndarray:
    """For each leaf, the one target that it votes for."""
    targets = np.full(leaves, _NO_TARGET)
    targets[votes.leaves] = votes.targets
    targets[votes.leaves[targets[votes.leaves] != votes.targets]] = _SEVERAL_TARGETS
    return targets


def _survey(children: np.ndarray, leaf_targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's longest path and the one target below it. Working up from the leaves never reaches a cycle."""
    branches, count = len(children), len(children) + len(leaf_targets)
    parents = (np.argsort(children, axis=None) // 2).tolist()
    starts = [0, *np.bincount(children.reshape(-1), minlength=count).cumsum().tolist()]
    depths, targets = [0] * count, [_NO_TARGET] * branches + leaf_targets.tolist()
    waiting, done = [2] * branches, list(range(branches, count))
    for child in done:
        for parent in parents[starts[child] : starts[child + 1]]:
            depths[parent] = depths[child] + 1  # the deeper child is done later
            if targets[child] not in (_NO_TARGET, targets[parent]):
                targets[parent] = targets[child] if targets[parent] == _NO_TARGET else _SEVERAL_TARGETS
            waiting[parent] -= 1
            if not waiting[parent]:
                done.append(parent)
    if len(done) < count:
        raise ModelError("a tree has a cycle: some node is its own descendant")
    return np.array(depths), np.array(targets)


def _forests(roots: np.ndarray, only_targets: np.ndarray, targets: int) -> list[np.ndarray]:
    """Boosting gives each target its own trees. As a forest for each, they need one weight in a leaf."""
    if only_targets.min() < 0 or targets > len(roots):
        return [roots]
    counts = np.bincount(only_targets, minlength=targets)
    if counts.max() * targets > 2 * len(roots):  # most would be padding
        return [roots]
    return np.split(roots[np.argsort(only_targets, kind="stable")], counts.cumsum()[:-1])


def _in_bundles(forests: Sequence[np.ndarray], padding: int) -> np.ndarray:
    most = max(map(len, forests))
    bundles = -(-most // BUNDLE)
    roots = np.full((len(forests), bundles, -(-most // bundles)), padding)
    for padded, forest in zip(roots, forests):
        padded.flat[: len(forest)] = forest
    return roots


def _weights(votes: Votes, leaves: int, width: int, fold: str, dtype: str) -> np.ndarray:
    combine, identity = _FOLDS[fold]
    weights = dense((leaves, width), identity, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        combine.at(weights, (votes.leaves, votes.targets % width), votes.weights.astype(dtype))
    return weights
