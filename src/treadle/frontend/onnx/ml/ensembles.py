"""Converters of tree ensembles: `TreeEnsemble`, and the regressor and classifier that number their nodes by tree."""

import numpy as np

from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.onnx.ml.forests import AGGREGATES, MEMBER, MODES, Branches, Ensemble, Votes, scores_of
from treadle.frontend.onnx.ml.labels import Classes
from treadle.frontend.onnx.ml.operands import as_rows, converts_ml, floats, table
from treadle.frontend.onnx.ml.scores import TRANSFORMS, exceeds, for_both_classes, transform_of, transformed
from treadle.frontend.onnx.node import Node
from treadle.ir.graph import Constant, Value

_LEAF = -1
_MODE_NUMBERS = {b"LEAF": _LEAF} | {mode.encode(): number for number, mode in enumerate(MODES[:MEMBER])}


def _is_missing_true(node: Node, count: int) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    return table(node, name, "bool", count) if node.attribute(name) else np.zeros(count, bool)


class _NodeIds:
    """Finds nodes by their tree's number and their own."""

    def __init__(self, trees: np.ndarray, ids: np.ndarray) -> None:
        self._places = {key: place for place, key in enumerate(zip(trees.tolist(), ids.tolist()))}
        if len(self._places) < len(ids):
            twice = np.flatnonzero(self.find(trees, ids, "") != np.arange(len(ids)))[0]
            raise ModelError(f"tree {trees[twice]} has two nodes numbered {ids[twice]}")

    def find(self, trees: np.ndarray, ids: np.ndarray, role: str) -> np.ndarray:
        try:
            return np.array([self._places[key] for key in zip(trees.tolist(), ids.tolist())], np.int64)
        except KeyError as error:
            raise ModelError("tree {} has no node {}, which {}".format(*error.args[0], role)) from None


def _numbered_by_tree(node: Node, prefix: str) -> Ensemble:
    """`prefix` is that of the attributes that hold the votes. A tree's first node is its root."""
    node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    names = node.attribute("nodes_modes", ())
    if unknown := set(names) - _MODE_NUMBERS.keys():
        raise ModelError(f"a node has the mode {min(unknown).decode(errors='replace')!r:.40}, which it cannot have")
    modes = np.array([_MODE_NUMBERS[name] for name in names], np.int64)
    fields = "treeids", "nodeids", "featureids", "falsenodeids", "truenodeids"
    trees, ids, features, *sides = (table(node, f"nodes_{field}", "int64", len(modes)) for field in fields)
    known, is_branch = _NodeIds(trees, ids), modes != _LEAF
    numbers = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    children = np.stack([known.find(trees[is_branch], side[is_branch], "is a child") for side in sides], axis=1)
    roots = np.sort(np.unique(trees, return_index=True)[1])
    if len(inner := roots[np.isin(roots, children)]):
        raise ModelError(f"the first node of tree {trees[inner[0]]} is a child: it has a cycle, or is not the root")
    weights = table(node, f"{prefix}_weights", "float64")
    *voter, targets = (table(node, f"{prefix}_{each}", "int64", len(weights)) for each in ("treeids", "nodeids", "ids"))
    voters = numbers[known.find(voter[0], voter[1], "has a weight")]
    counts = voters < 0  # old converters gave weights to branches too
    tests = features, modes, table(node, "nodes_values", "float64", len(modes)), _is_missing_true(node, len(modes))
    features, modes, splits, is_missing_true = (each[is_branch] for each in tests)
    branches = Branches(features, modes, splits, is_missing_true, numbers[children], {})
    votes = Votes(~voters[counts], targets[counts], weights[counts])
    return Ensemble(numbers[roots], branches, len(ids) - len(modes), votes)


def _with_base(node: Node, scores: Value, base: np.ndarray, dtype: str) -> Value:
    return node.graph.cast(node.emit("add", scores, Constant.of(base)) if len(base) else scores, dtype)


def _base_values(node: Node, *counts: int) -> np.ndarray:
    if len(base := table(node, "base_values", "float64")) not in (0, *counts):
        raise ModelError(f"it has {len(base)} base values, but needs {counts[0]}")
    return base


@converts_ml("TreeEnsembleRegressor")
def _tree_ensemble_regressor(node: Node) -> Value:
    x, targets, trees = as_rows(node, floats(node)), node.attribute("n_targets", 1), _numbered_by_tree(node, "target")
    scores = scores_of(node, x, trees, targets, node.choice("aggregate_function", AGGREGATES))
    scores = _with_base(node, scores, _base_values(node, targets), x.dtype)
    return node.graph.cast(transformed(node, scores, transform_of(node)), "float32")


@converts_ml("TreeEnsembleClassifier")
def _tree_ensemble_classifier(node: Node) -> tuple[Value, Value]:
    x, trees, transform = as_rows(node, floats(node)), _numbered_by_tree(node, "class"), transform_of(node)
    classes, voted = Classes(node, "classlabels_int64s"), np.unique(trees.votes.targets).tolist()
    is_binary = classes.count == 2
    base = _base_values(node, classes.count, *[1] * is_binary)
    if is_binary and voted in ([0], [1]):
        index, scores = _binary(node, x, trees, base, transform)
        return classes.at(index), node.graph.cast(scores, "float32")
    base = np.pad(base, (0, classes.count - len(base)))
    scores = _with_base(node, scores_of(node, x, trees, classes.count), base, x.dtype)
    return classes.best(scores), node.graph.cast(transformed(node, scores, transform), "float32")


def _binary(node: Node, x: Value, trees: Ensemble, base: np.ndarray, transform: str) -> tuple[Value, Value]:
    """Converters give all the weights to the first class, and mean the second's probability, or else its margin."""
    if trees.votes.targets[0] or len(base) > 1:
        raise UnsupportedError(
            "only one of its two classes has weights, which ONNX leaves undefined; converters give them to class 0, "
            "with at most one base value, and only that is supported"
        )
    score = _with_base(node, scores_of(node, x, trees, 1), base, x.dtype)
    is_probability = transform != "LOGISTIC" and bool((trees.votes.weights >= 0).all())
    return exceeds(node, score, 0.5 * is_probability), for_both_classes(node, score, transform, is_probability)


def _members(node: Node, modes: np.ndarray) -> dict[int, list[float]]:
    """The sets come in the order of their nodes, and each ends with NaN."""
    values, branches = table(node, "membership_values", "float64"), np.flatnonzero(modes == MEMBER).tolist()
    ends = np.flatnonzero(np.isnan(values)).tolist()
    if len(ends) != len(branches):
        raise ModelError(f"its membership_values has {len(ends)} sets for {len(branches)} nodes")
    return {branch: values[start + 1 : end].tolist() for branch, start, end in zip(branches, [-1, *ends], ends)}


def _checked(places: np.ndarray, counts: np.ndarray | int, role: str) -> np.ndarray:
    if len(wrong := places[(places < 0) | (places >= counts)]):
        raise ModelError(f"there is no {role} numbered {wrong[0]}")
    return places


@converts_ml("TreeEnsemble")
def _tree_ensemble(node: Node) -> Value:
    node.ignore("nodes_hitrates")
    modes = _checked(table(node, "nodes_modes", "int64"), len(MODES), "mode")
    x, weights, count = as_rows(node, floats(node)), table(node, "leaf_weights", "float64"), len(modes)

    def side(name: str) -> np.ndarray:
        is_leaf, places = (
            table(node, f"nodes_{name}leafs", "bool", count),
            table(node, f"nodes_{name}nodeids", "int64", count),
        )
        return np.where(is_leaf, ~_checked(places, np.where(is_leaf, len(weights), count), "child"), places)

    members, splits = _members(node, modes), table(node, "nodes_splits", "float64", count)
    splits[list(members)] = [each[0] if each else np.nan for each in members.values()]
    features, children = table(node, "nodes_featureids", "int64", count), np.stack([side("false"), side("true")], 1)
    branches = Branches(features, modes, splits, _is_missing_true(node, count), children, members)
    votes = Votes(np.arange(len(weights)), table(node, "leaf_targetids", "int64", len(weights)), weights)
    trees = Ensemble(_checked(table(node, "tree_roots", "int64"), count, "root"), branches, len(weights), votes)
    aggregate = AGGREGATES[node.choice("aggregate_function", range(len(AGGREGATES)))]
    scores = node.graph.cast(scores_of(node, x, trees, node.attribute("n_targets", 1), aggregate), x.dtype)
    transform = TRANSFORMS[node.choice("post_transform", range(len(TRANSFORMS)))]
    return node.graph.cast(transformed(node, scores, transform), node.input().dtype)
