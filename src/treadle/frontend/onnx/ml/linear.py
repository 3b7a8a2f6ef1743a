"""Converters of linear classifiers and regressors."""

from treadle.errors import ModelError
from treadle.frontend.onnx.ml.labels import Classes
from treadle.frontend.onnx.ml.operands import affine, as_rows, converts_ml, floats, matrix, table
from treadle.frontend.onnx.ml.scores import exceeds, for_both_classes, transform_of, transformed
from treadle.frontend.onnx.node import Node
from treadle.ir.graph import Value


def _scores(node: Node, columns: int) -> Value:
    x, weights = as_rows(node, floats(node)), matrix(node, "coefficients", "float32", columns)
    bias = table(node, "intercepts", "float32", columns) if node.attribute("intercepts") else None
    return affine(node, x, weights, bias)


@converts_ml("LinearRegressor")
def _linear_regressor(node: Node) -> Value:
    return node.graph.cast(transformed(node, _scores(node, node.attribute("targets")), transform_of(node)), "float32")


@converts_ml("LinearClassifier")
def _linear_classifier(node: Node) -> tuple[Value, Value]:
    node.ignore("multi_class")  # how it was trained
    classes, transform = Classes(node, "classlabels_ints"), transform_of(node)
    columns = len(node.attribute("intercepts", ())) or classes.count
    scores = _scores(node, columns)
    if columns == classes.count:
        labels, scores = classes.best(scores), transformed(node, scores, transform)
    elif (columns, classes.count) == (1, 2):
        labels = classes.at(exceeds(node, scores, 0))
        scores = for_both_classes(node, scores, transform, is_probability=True)
    else:
        raise ModelError(f"it has {columns} intercepts for {classes.count} classes")
    return labels, node.graph.cast(scores, "float32")
