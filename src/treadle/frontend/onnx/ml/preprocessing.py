"""Converters of the operators that scale, fill in, encode and pick features."""

import numpy as np

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.ml.operands import as_rows, converts_ml, floats, refuse_strings, table
from treadle.frontend.onnx.node import Node
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Constant, Value


def _for_each_feature(node: Node, x: Value, name: str) -> Value:
    """An attribute with one number for all the features of `x`, or one for each."""
    if not len(numbers := table(node, name, x.dtype)) or not x.shape:
        raise ModelError(f"it needs the attribute {name!r}, and an input with features")
    if len(numbers) > 1:
        message = f"its input has {{0}} features, but {name} has {len(numbers)}"
        node.graph.require(x.shape[-1] == len(numbers), message, x.shape[-1])
    return Constant.of(numbers)


@converts_ml("Scaler")
def _scaler(node: Node) -> Value:
    x = floats(node)
    offset, scale = (_for_each_feature(node, x, name) for name in ("offset", "scale"))
    return node.graph.cast(node.emit("multiply", node.emit("subtract", x, offset), scale), "float32")


@converts_ml("Imputer")
def _imputer(node: Node) -> Value:
    x = node.input()
    kind, other = ("float", "int64") if x.dtype in dt.FLOATS else ("int64", "float")
    node.ignore(f"replaced_value_{other}")
    replaced = node.attribute(f"replaced_value_{kind}")
    is_missing = node.emit("isnan", x) if np.isnan(replaced) else node.emit("equal", x, scalar(replaced, x.dtype))
    return node.emit("where", is_missing, _for_each_feature(node, x, f"imputed_value_{kind}s"), x)


@converts_ml("Normalizer")
def _normalizer(node: Node) -> Value:
    """A row whose norm is 0 stays as it is. MAX is the greatest element, and not the greatest magnitude."""
    emit, x, kind = node.emit, floats(node), node.choice("norm", ("MAX", "L1", "L2"))
    terms = x if kind == "MAX" else emit("abs" if kind == "L1" else "square", x)
    norm = emit("max" if kind == "MAX" else "sum", terms, axis=[-1], keepdims=True)
    norm = emit("sqrt", norm) if kind == "L2" else norm
    divisor = emit("where", emit("equal", norm, scalar(0, x.dtype)), scalar(1, x.dtype), norm)
    return node.graph.cast(emit("divide", x, divisor), "float32")


@converts_ml("Binarizer")
def _binarizer(node: Node) -> Value:
    x = node.input()
    wide = x if x.dtype in dt.FLOATS else node.graph.cast(x, "float64")
    return node.graph.cast(node.emit("greater", wide, scalar(node.attribute("threshold"), wide.dtype)), x.dtype)


def _looked_up(node: Node, x: Value, keys: np.ndarray, values: np.ndarray, default: Value) -> Value:
    """The value of the last key that equals each element. NaN equals NaN."""
    emit, pairs = node.emit, dict(zip(keys.tolist(), values.tolist()))
    if len(at_nan := values[np.isnan(keys)]):
        default = emit("where", emit("isnan", x), Constant.of(at_nan[-1:].reshape(())), default)
    if not (ordered := sorted(key for key in pairs if key == key)):
        return emit("broadcast_to", default, shape=x.shape)
    known, found = np.array(ordered, keys.dtype), np.array([pairs[key] for key in ordered], values.dtype)
    place = emit("search_sorted", Constant.of(known[:-1]), x) if len(known) > 1 else scalar(0, dt.INDEX)
    key, value = (emit("take", Constant.of(each), place, wraps=False) for each in (known, found))
    return emit("where", emit("equal", key, x), value, default)


@converts_ml("OneHotEncoder")
def _one_hot_encoder(node: Node) -> Value:
    refuse_strings(node, "cats_strings")
    x, categories = node.graph.cast(node.input(), "int64"), table(node, "cats_int64s", "int64")
    if not len(categories):
        raise ModelError("it has no categories")
    if not node.attribute("zeros"):
        is_known = _looked_up(node, x, categories, np.ones(len(categories), bool), scalar(False, "bool"))
        x = node.emit("checked_categories", x, is_known)
    matches = node.emit("equal", node.graph.respell(x, (*x.shape, ONE)), Constant.of(categories))
    return node.graph.cast(matches, "float32")


def _entries(node: Node, role: str) -> np.ndarray:
    """A label encoder's "keys" or "values", in the type that they are given in."""
    kinds = {"floats": "float32", "int64s": "int64"}
    given = [table(node, f"{role}_{kind}", dtype) for kind, dtype in kinds.items() if node.attribute(f"{role}_{kind}")]
    if tensor := node.attribute(f"{role}_tensor"):
        given.append(node.model.constant(tensor, role).numpy().reshape(-1))
    if len(given) != 1:
        raise ModelError(f"it needs its {role} in exactly one attribute")
    return given[0]


@converts_ml("LabelEncoder")
def _label_encoder(node: Node) -> Value:
    refuse_strings(node, "keys_strings", "values_strings")
    node.ignore("default_string", "default_float", "default_int64")
    x, keys, values = node.input(), _entries(node, "keys"), _entries(node, "values")
    if len(keys) != len(values) or keys.dtype.name != x.dtype:
        raise ModelError(f"it has {len(keys)} keys of {keys.dtype} for {len(values)} values and an input of {x.dtype}")
    if node.attribute("default_tensor"):
        default = table(node, "default_tensor", values.dtype.name, 1)[0]
    else:
        default = node.attribute("default_float" if values.dtype.kind == "f" else "default_int64")
    return _looked_up(node, x, keys, values, scalar(default, values.dtype.name))


@converts_ml("ArrayFeatureExtractor")
def _array_feature_extractor(node: Node) -> Value:
    """The indices are flattened, and a vector becomes one row."""
    x, indices = node.inputs
    x = x if len(x.shape) > 1 else as_rows(node, x)
    return node.emit("take", x, node.graph.respell(indices, [product(indices.shape)]), axis=-1, wraps=False)


@converts_ml("FeatureVectorizer")
def _feature_vectorizer(node: Node) -> Value:
    """Each input is cut or filled with zeros to its width."""
    graph, widths, parts = node.graph, table(node, "inputdimensions", "int64", node.input_count), []
    if widths.min() < 0:
        raise ModelError("its inputdimensions cannot be negative")
    for x, width in zip(node.inputs, widths.tolist()):
        rows = graph.respell(x, (x.shape[0], product(x.shape[1:]))) if len(x.shape) > 1 else as_rows(node, x)
        parts.append(node.emit("pad_or_crop", graph.cast(rows, "float32"), shape=(rows.shape[0], width)))
    return graph.concat(parts, 1)
