"""The operators of `ai.onnx.ml` other than trees, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.ml_models import assert_agrees, model_of

import treadle as td

RNG = np.random.default_rng(0)
X = RNG.standard_normal((19, 4)).astype("float32")
GAPS = np.where(RNG.random(X.shape) < 0.3, np.nan, X.round()).astype("float32")
COUNTS = RNG.integers(-1, 5, X.shape)
slow = pytest.mark.slow


def numbers(count, scale=1.0):
    return (RNG.standard_normal(count) * scale).tolist()


def svc(classes, kernel, **more):
    return {
        "classlabels_ints": [7, 3, 9, 4][:classes],
        "vectors_per_class": [2, 3, 1, 2][:classes],
        "support_vectors": numbers(4 * (count := sum([2, 3, 1, 2][:classes]))),
        "coefficients": numbers((classes - 1) * count),
        "rho": numbers(classes * (classes - 1) // 2, 0.1),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        **more,
    }


def linear(columns, labels, transform):
    weights = {"coefficients": numbers(4 * columns), "intercepts": numbers(columns)}
    return {**weights, "classlabels_ints": labels, "post_transform": transform}


def case(op_type, inputs, attributes, marks=()):
    return pytest.param(op_type, inputs, attributes, marks=marks, id=op_type)


SVR = {"n_supports": 3, "support_vectors": numbers(12), "coefficients": numbers(3), "rho": [0.1]}
TENSORS = {"keys": np.float64([1, 0, -1]), "values": np.int64([4, 5, 6]), "default": np.int64([9])}
CASES = [
    case("Scaler", [COUNTS], {"offset": numbers(4), "scale": numbers(4)}),
    case("Scaler", [X.astype("float64")], {"offset": [1.0], "scale": [3.0]}, slow),
    case("Imputer", [GAPS], {"imputed_value_floats": numbers(4), "replaced_value_float": np.nan}),
    case("Imputer", [COUNTS], {"imputed_value_int64s": [8], "replaced_value_int64": -1}, slow),
    *(case("Normalizer", [X * (np.arange(19) > 0)[:, None]], {"norm": norm}, slow) for norm in ("MAX", "L1", "L2")),
    case("Binarizer", [X], {"threshold": 0.5}),
    case("OneHotEncoder", [COUNTS], {"cats_int64s": [4, 0, 2]}),
    case("LabelEncoder", [COUNTS], {"keys_int64s": [3, 0, 2], "values_floats": numbers(3), "default_float": 2.5}, slow),
    case("LabelEncoder", [GAPS], {"keys_floats": [1.0, np.nan, -1.0, 0.0], "values_int64s": [5, 6, 7, 8]}),
    case("LabelEncoder", [COUNTS], {"keys_int64s": [3], "values_int64s": [1]}, slow),
    case(
        "LabelEncoder",
        [X.round().astype("float64")],
        {f"{name}_tensor": numpy_helper.from_array(array) for name, array in TENSORS.items()},
        slow,
    ),
    case("ArrayFeatureExtractor", [X, np.array([[3], [0], [3]])], {}),
    case("ArrayFeatureExtractor", [X[0], np.array([2, 1])], {}, slow),
    case("FeatureVectorizer", [X, -X, X], {"inputdimensions": [2, 4, 6]}, slow),
    case("LinearRegressor", [X], {"coefficients": numbers(8), "intercepts": numbers(2), "targets": 2}, slow),
    case("LinearRegressor", [X], {"coefficients": numbers(4, 0.05), "intercepts": [0.5], "post_transform": "PROBIT"}),
    case("LinearClassifier", [X], linear(3, [5, 1, 8], "SOFTMAX"), slow),
    case("LinearClassifier", [COUNTS], linear(2, [5, 1], "LOGISTIC"), slow),
    *(case("LinearClassifier", [X], linear(1, [5, 1], each), slow) for each in ("NONE", "LOGISTIC", "SOFTMAX")),
    case("SVMRegressor", [X], {**SVR, "kernel_type": "RBF", "kernel_params": [0.2, 0, 0], "one_class": 1}, slow),
    case("SVMRegressor", [X], {**SVR, "kernel_type": "SIGMOID", "kernel_params": [0.2, 0.1, 0]}, slow),
    case("SVMClassifier", [X], svc(4, "RBF", prob_a=[-2.0] * 6, prob_b=numbers(6, 0.1))),
    case("SVMClassifier", [X], svc(3, "POLY"), slow),
    case("SVMClassifier", [X], svc(2, "LINEAR"), slow),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES)
def test_against_onnx_runtime(op_type, inputs, attributes):
    assert_agrees(model_of(op_type, inputs, **attributes), inputs)


@slow
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_the_distance_between_near_points_is_not_lost(metric):
    a, b = X + 1000, X[:5] + 1000.01
    squares = np.square(a[:, None].astype("float64") - b).sum(2)
    found = td.compile(model_of("CDist", [a, b], domain="com.microsoft", metric=metric))(a, b)
    np.testing.assert_allclose(found, squares if metric == "sqeuclidean" else np.sqrt(squares), rtol=1e-5)


def test_a_strict_encoder_names_the_value_that_it_does_not_know():
    model = td.compile(model_of("OneHotEncoder", [COUNTS[0]], cats_int64s=[4, 0], zeros=0))
    np.testing.assert_array_equal(model(np.array([0, 4])), [[0, 1], [1, 0]])
    with pytest.raises(td.InputError, match="3 is not one of the encoder's categories"):
        model(np.array([0, 3]))


@pytest.mark.parametrize(
    ("op_type", "attributes", "error", "message"),
    [
        ("OneHotEncoder", {"cats_strings": ["a"]}, td.UnsupportedError, "encode the strings as integers"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_strings": ["a"]}, td.UnsupportedError, "encode the strings"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, td.ModelError, "1 keys of float32 for 2"),
        ("Scaler", {"offset": [1.0, 2.0], "scale": [1.0]}, td.ModelError, "4 features, but offset has 2"),
        ("LinearRegressor", {"coefficients": numbers(5), "targets": 2}, td.ModelError, "cannot be 2 rows"),
        ("LinearRegressor", {"coefficients": numbers(5)}, td.ModelError, "must be equal"),
        ("LinearClassifier", linear(2, [1, 2, 3], "NONE"), td.ModelError, "2 intercepts for 3 classes"),
        ("SVMClassifier", svc(3, "RBF", prob_a=[1.0] * 3), td.ModelError, "'prob_b' has 0 elements"),
        ("SVMClassifier", svc(3, "RBF", vectors_per_class=[2**62] * 3), td.ModelError, "'coefficients' has 12"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, td.ModelError, "4 columns cannot be those of 2 classes"),
    ],
)
def test_refusals(op_type, attributes, error, message):
    with pytest.raises(error, match=message):
        td.from_onnx(model_of(op_type, [X], **attributes))
