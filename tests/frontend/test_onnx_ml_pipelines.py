"""Models as skl2onnx and onnxmltools write them, against their own libraries and ONNX Runtime."""

from importlib import import_module

import numpy as np
import pytest
from support.ml_models import assert_agrees

import treadle as td

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

X = np.random.default_rng(0).standard_normal((400, 6)).astype("float32")
X[:, 0] = X[:, 0].round().clip(-1, 1) + 1
AMOUNT = X @ np.arange(1, 7) / 5 + np.sin(3 * X[:, 1]) + (X[:, 0] == 1)
THREE, TWO = np.digitize(AMOUNT, [-0.5, 1.5]), (AMOUNT > 0).astype(int)
GAPS = np.where(np.arange(X.size).reshape(X.shape) % 11 == 0, np.nan, X)


def step(name, *args, **settings):
    """Importing scikit-learn takes seconds, which collecting these tests should not."""
    module, _, kind = name.partition(".")
    return getattr(import_module(f"sklearn.{module}"), kind)(*args, **settings)


def columns():
    parts = ("kind", step("preprocessing.OneHotEncoder"), [0]), ("size", step("preprocessing.RobustScaler"), [1, 2, 3])
    return step("compose.ColumnTransformer", list(parts))


PIPELINES = {
    "logistic": (lambda: [step("impute.SimpleImputer"), step("linear_model.LogisticRegression")], GAPS, 4 * THREE),
    "ridge": (lambda: [step("preprocessing.Normalizer"), step("linear_model.Ridge")], X, AMOUNT),
    "svc": (lambda: [step("preprocessing.StandardScaler"), step("svm.SVC", probability=True)], X, TWO),
    "one class": (lambda: [step("svm.OneClassSVM")], X, TWO),
    "forest": (lambda: [columns(), step("ensemble.RandomForestClassifier", 9, random_state=0)], X, THREE),
    "two targets": (lambda: [step("ensemble.ExtraTreesRegressor", 5)], X, np.c_[AMOUNT, TWO]),
    "boosting": (lambda: [step("ensemble.GradientBoostingClassifier", n_estimators=9)], X, THREE),
    "histograms": (lambda: [step("ensemble.HistGradientBoostingClassifier", max_iter=9)], GAPS, TWO),
    "neighbours": (lambda: [step("decomposition.PCA", 3), step("neighbors.KNeighborsRegressor")], X, AMOUNT),
}


def converted(estimator, x, y):
    from skl2onnx import to_onnx

    return to_onnx(estimator.fit(x[:300], y[:300]), x[:1], target_opset={"": 18, "ai.onnx.ml": 3})


def assert_predicts_alike(estimator, model, x):
    predicted, *rest = assert_agrees(model, [x])
    np.testing.assert_allclose(predicted.squeeze(), estimator.predict(x), atol=1e-4)
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(rest[0], estimator.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("name", PIPELINES)
def test_scikit_learn(name):
    steps, x, y = PIPELINES[name]
    pipeline = step("pipeline.make_pipeline", *steps())
    assert_predicts_alike(pipeline, converted(pipeline, x, y), x[300:])


@pytest.mark.parametrize("kind", ["tree.DecisionTreeClassifier", "naive_bayes.GaussianNB"])
def test_string_labels_come_as_indices_under_another_name(kind):
    estimator = step(kind)
    found = td.compile(converted(estimator, X, np.array(["7", "0", "x"])[THREE])).run({"X": X})
    assert list(found) == ["output_label_index", "output_probability"]
    np.testing.assert_array_equal(estimator.classes_[found["output_label_index"]], estimator.predict(X))


@pytest.mark.parametrize(
    ("library", "kind", "y"),
    [
        ("xgboost", "XGBClassifier", TWO),
        ("xgboost", "XGBClassifier", THREE),
        ("xgboost", "XGBRegressor", AMOUNT),
        ("lightgbm", "LGBMClassifier", THREE),
        ("lightgbm", "LGBMRegressor", AMOUNT),
    ],
)
def test_boosting_libraries(library, kind, y):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    settings = {"categorical_feature": [0]} if library == "lightgbm" else {}
    estimator = getattr(import_module(library), kind)(n_estimators=10, n_jobs=1, verbosity=0)
    estimator.fit(GAPS[:300], y[:300], **settings)
    model = getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=[("X", FloatTensorType([None, 6]))])
    assert_predicts_alike(estimator, model, GAPS[300:])
