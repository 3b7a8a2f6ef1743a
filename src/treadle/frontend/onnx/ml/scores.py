"""A model's `post_transform`, and ONNX Runtime's conventions for a single column of scores, where ONNX has none."""

import math

from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.node import Node
from treadle.ir.expr import ONE
from treadle.ir.graph import Value

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order in which `TreeEnsemble` numbers them."""
_NEARLY_ZERO, _WINITZKI = 1e-7, 0.147


def transform_of(node: Node) -> str:
    return node.choice("post_transform", TRANSFORMS)


def transformed(node: Node, scores: Value, transform: str) -> Value:
    """[rows, columns] as float32 or float64. A single column is changed only by PROBIT."""
    if transform == "PROBIT":
        return _probit(node, scores)
    if transform == "NONE" or scores.shape[1] is ONE:
        return scores
    if transform == "SOFTMAX_ZERO":
        is_zero = node.emit("less_equal", node.emit("abs", scores), scalar(_NEARLY_ZERO, scores.dtype))
        scores = node.emit("where", is_zero, scalar(-math.inf, scores.dtype), scores)
    return node.emit("sigmoid" if transform == "LOGISTIC" else "nn.softmax", scores)


def for_both_classes(node: Node, score: Value, transform: str, is_probability: bool) -> Value:
    """Two columns from the second class's. A softmax leaves them alone."""
    is_complement = transform == "PROBIT" or (is_probability and transform != "LOGISTIC")
    other = node.emit("subtract", scalar(1, score.dtype), score) if is_complement else node.emit("negative", score)
    both = node.graph.concat([other, score], 1)
    return both if "SOFTMAX" in transform else transformed(node, both, transform)


def exceeds(node: Node, score: Value, threshold: float) -> Value:
    """Of a single column, as a vector."""
    return node.emit("greater", node.graph.respell(score, score.shape[:1]), scalar(threshold, score.dtype))


def _probit(node: Node, p: Value) -> Value:
    """By Winitzki's approximation of the inverse of erf, which both ONNX's reference and ONNX Runtime use."""

    def by(op: str, x: Value, number: float) -> Value:
        return emit(op, x, scalar(number, x.dtype))

    emit = node.emit
    x = by("subtract", by("multiply", p, 2), 1)
    log = emit("log", emit("multiply", by("add", emit("negative", x), 1), by("add", x, 1)))
    middle = by("add", by("multiply", log, 0.5), 2 / (math.pi * _WINITZKI))
    root = emit("sqrt", emit("subtract", emit("square", middle), by("divide", log, _WINITZKI)))
    return emit("multiply", emit("sign", x), emit("sqrt", by("multiply", emit("subtract", root, middle), 2)))
