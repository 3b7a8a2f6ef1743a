"""Race tree ensembles against ONNX Runtime, at one row and at many, and print a Markdown table.

The exit status is 1 if any answer differs from ONNX Runtime's.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from racing import Engine, describe_processor, relative_error
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

FEATURES, TRAINING_ROWS, ROWS = 30, 5_000, (1, 10_000)
INPUTS = [("X", FloatTensorType([None, FEATURES]))]


def random_forest(x, y):
    forest = RandomForestClassifier(100, random_state=0).fit(x, y)
    return skl2onnx.to_onnx(forest, x[:1], options={"zipmap": False})


def boosted_by_level(x, y):
    return onnxmltools.convert_xgboost(xgboost.XGBClassifier(n_estimators=200).fit(x, y), initial_types=INPUTS)


def boosted_by_leaf(x, y):
    booster = lightgbm.LGBMClassifier(n_estimators=200, verbosity=-1).fit(x, y)
    model = onnxmltools.convert_lightgbm(booster, initial_types=INPUTS, zipmap=False)
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()  # it declares one label, and ONNX Runtime would warn
    return model


MODELS = {
    "random forest, 100 full trees, 2 classes": (random_forest, 2),
    "random forest, 100 full trees, 10 classes": (random_forest, 10),
    "XGBoost, 200 trees of depth 6": (boosted_by_level, 2),
    "LightGBM, 200 trees of 31 leaves": (boosted_by_leaf, 2),
    "LightGBM, 200 such trees for each of 5 classes": (boosted_by_leaf, 5),
}


def race(model: onnx.ModelProto, x: np.ndarray, threads: int, rounds: int) -> tuple[float, float, float]:
    """Treadle's and ONNX Runtime's milliseconds, and how far apart their answers are."""
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        onnx.save(model, path := scratch / "model.onnx")
        np.savez(path.with_suffix(".npz"), X=x)
        script, settings = Path(__file__).with_name("engine.py"), json.dumps({"threads": threads, "symbolic": True})
        own, peer = engines = [
            Engine(name, [sys.executable, script, name, path, settings], scratch, cleanup)
            for name in ("treadle", "onnxruntime")
        ]
        for engine in engines * rounds:
            engine.take_turn(0.1)
        (labels, probabilities), (peer_labels, expected) = own.outputs(), peer.outputs()
        second, first = np.sort(expected)[:, -2:].T
        is_mislabelled = (labels != peer_labels) & (first - second > 1e-5)  # rounding may break a tie either way
        error = np.inf if is_mislabelled.any() else relative_error([probabilities], [expected])
        return own.milliseconds, peer.milliseconds, error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options, errors = parser.parse_args(), []
    print(f"{describe_processor()}, {options.threads} threads.\n")
    print("| model | rows | Treadle ms | ONNX Runtime ms | to ONNX Runtime | error |\n|---|--:|--:|--:|--:|--:|")
    for title, (train, classes) in MODELS.items():
        count = TRAINING_ROWS + max(ROWS)
        x, y = make_classification(count, FEATURES, n_informative=15, n_classes=classes, flip_y=0.05, random_state=0)
        x = x.astype("float32")
        model = train(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
        for rows in ROWS:
            own, peer, error = race(model, x[-rows:], options.threads, options.rounds)
            print(f"| {title} | {rows:,} | {own:.3g} | {peer:.3g} | {own / peer:.2f} | {error:.0e} |", flush=True)
            errors.append(error)
    return int(not np.max(errors) < 1e-5)


if __name__ == "__main__":
    sys.exit(main())
