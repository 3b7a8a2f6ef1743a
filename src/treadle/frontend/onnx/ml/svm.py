"""Converters of support vector machines, laid out as in LIBSVM, and of `CDist`, whose distances they share."""

from itertools import combinations

import numpy as np

from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.microsoft.domain import DOMAIN
from treadle.frontend.onnx.ml.labels import Classes
from treadle.frontend.onnx.ml.operands import (
    affine,
    as_rows,
    converts_ml,
    dense,
    floats,
    matrix,
    table,
    with_features,
)
from treadle.frontend.onnx.ml.scores import for_both_classes, transform_of, transformed
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.ir.expr import ONE
from treadle.ir.graph import Constant, Value

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
_LEAST_PROBABILITY = 1e-7


def _squared_distances(node: Node, a: Value, b: Value) -> Value:
    """From differences: expanded into a matmul, the distance of near points would be lost to cancellation."""
    features = node.graph.agree(a.shape[1], b.shape[1])
    a, b = node.graph.respell(a, (a.shape[0], ONE, features)), node.graph.respell(b, (b.shape[0], features))
    return node.emit("sum", node.emit("square", node.emit("subtract", a, b)), axis=[2])


@converts_extension(DOMAIN, "CDist", "A B", metric="sqeuclidean")
def _cdist(node: Node) -> Value:
    (a, b), metric = node.inputs, node.choice("metric", ("sqeuclidean", "euclidean"))
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ModelError(f"it takes two matrices, not shapes {list(a.shape)} and {list(b.shape)}")
    squares = _squared_distances(node, a, b)
    return node.emit("sqrt", squares) if metric == "euclidean" else squares


def _kernel_values(node: Node, x: Value, count: int) -> Value:
    """[rows, support vectors]."""
    emit, kernel, vectors = (
        node.emit,
        node.choice("kernel_type", _KERNELS),
        matrix(node, "support_vectors", x.dtype, count),
    )
    gamma, offset, degree = table(node, "kernel_params", x.dtype, 3) if node.attribute("kernel_params") else (0, 0, 0)
    if kernel == "RBF":
        squares = _squared_distances(node, with_features(node, x, vectors.shape[1]), Constant.of(vectors))
        return emit("exp", emit("multiply", squares, scalar(-gamma, x.dtype)))
    dots = affine(node, x, vectors)
    if kernel == "LINEAR":
        return dots
    dots = emit("add", emit("multiply", dots, scalar(gamma, x.dtype)), scalar(offset, x.dtype))
    return emit("tanh", dots) if kernel == "SIGMOID" else emit("power", dots, scalar(degree, x.dtype))


def _linear_scores(node: Node, x: Value, columns: int) -> Value:
    """With no support vectors, the coefficients are those of the features."""
    node.ignore("kernel_type", "kernel_params", "support_vectors")
    return affine(node, x, matrix(node, "coefficients", x.dtype, columns), table(node, "rho", x.dtype, 1))


@converts_ml("SVMRegressor")
def _svm_regressor(node: Node) -> Value:
    x, count = as_rows(node, floats(node)), node.attribute("n_supports")
    node.choice("post_transform", ("NONE",))
    if count:
        weights, rho = table(node, "coefficients", x.dtype, count), table(node, "rho", x.dtype, 1)
        score = affine(node, _kernel_values(node, x, count), weights[None], rho)
    else:
        score = _linear_scores(node, x, 1)
    if node.attribute("one_class"):
        is_inlier = node.emit("greater", score, scalar(0, x.dtype))
        return node.emit("where", is_inlier, scalar(1, "float32"), scalar(-1, "float32"))
    return node.graph.cast(score, "float32")


@converts_ml("SVMClassifier")
def _svm_classifier(node: Node) -> tuple[Value, Value]:
    x, classes, transform = as_rows(node, floats(node)), Classes(node, "classlabels_ints"), transform_of(node)
    if not any(node.attribute("vectors_per_class", ())):
        node.ignore("prob_a", "prob_b")
        scores = _linear_scores(node, x, classes.count)
        return classes.best(scores), node.graph.cast(transformed(node, scores, transform), "float32")
    decisions = _decisions(node, x, classes.count)
    if any([node.attribute("prob_a"), node.attribute("prob_b")]):
        scores = transformed(node, _probabilities(node, decisions, classes.count), transform)
    elif classes.count == 2:
        scores = for_both_classes(node, decisions, transform, is_probability=transform != "NONE")
    else:
        scores = transformed(node, decisions, transform)
    return classes.best(_votes(node, decisions, classes.count)), node.graph.cast(scores, "float32")


def _decisions(node: Node, x: Value, classes: int) -> Value:
    """For each pair of classes, a score that is positive for the first."""
    counts, rho = table(node, "vectors_per_class", "int64", classes), table(node, "rho", x.dtype)
    total, pairs = sum(counts.tolist()), classes * (classes - 1) // 2
    if classes < 2 or counts.min() < 0 or len(rho) != pairs:
        raise ModelError("it needs two classes or more, no negative count of vectors, and a rho for each pair")
    coefficients = table(node, "coefficients", x.dtype, (classes - 1) * total).reshape(classes - 1, total)
    own = [slice(end - count, end) for count, end in zip(counts, counts.cumsum())]
    weights = dense((pairs, total), 0, x.dtype)
    for pair, (i, j) in enumerate(combinations(range(classes), 2)):
        weights[pair, own[i]], weights[pair, own[j]] = coefficients[j - 1, own[i]], coefficients[i, own[j]]
    return affine(node, _kernel_values(node, x, total), weights, rho)


def _by_opponent(node: Node, first: Value, second: Value, classes: int) -> Value:
    """[rows, classes, classes] from what each pair gives its first class and its second. The diagonal is 0."""
    i, j = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * len(i))
    places[i, j], places[j, i] = np.arange(2 * len(i)).reshape(2, -1)
    joined = node.graph.concat([first, second, node.emit("zeros", shape=(first.shape[0], 1), dtype=first.dtype)], 1)
    return node.emit("take", joined, Constant.of(places), axis=1, wraps=False)


def _votes(node: Node, decisions: Value, classes: int) -> Value:
    wins = node.graph.cast(node.emit("greater", decisions, scalar(0, decisions.dtype)), "int32")
    return node.emit(
        "sum", _by_opponent(node, wins, node.emit("subtract", scalar(1, "int32"), wins), classes), axis=[2]
    )


def _probabilities(node: Node, decisions: Value, classes: int) -> Value:
    """Platt's sigmoid for each pair, and then the probabilities that fit those best."""
    emit, dtype = node.emit, decisions.dtype
    a, b = (Constant.of(-table(node, name, dtype, classes * (classes - 1) // 2)) for name in ("prob_a", "prob_b"))
    first = emit("sigmoid", emit("add", emit("multiply", decisions, a), b))
    first = emit("maximum", first, scalar(_LEAST_PROBABILITY, dtype))
    first = emit("minimum", first, scalar(1 - _LEAST_PROBABILITY, dtype))
    return emit("pairwise_coupling", _by_opponent(node, first, emit("subtract", scalar(1, dtype), first), classes))
