"""Predicting from a candidate's decisions how its speed will compare with the best, with gradient-boosted trees.

The features need no schedule to be made, so ranking hundreds of candidates costs less than building one. All the tasks
share one model, and so a kernel starts with what was learned on those like it.
"""

import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import require_extra
from treadle.tune.decisions import Decisions

Features = Mapping[str, float]

_LEAST_SAMPLES = 8
_MOST_SAMPLES = 4000
_GROWTH = 1.1
"""It is trained again when it has this many times the samples."""
_SETTINGS = {
    "max_iter": 50,
    "max_depth": 6,
    "learning_rate": 0.2,
    "min_samples_leaf": 1,
    "l2_regularization": 0.3,
    "max_features": 0.7,
    "max_bins": 32,
    "early_stopping": False,
}


def features_of(task: Features, decisions: Decisions) -> dict[str, float]:
    features = dict(task)
    for name, value, default, _, _ in decisions:
        numbers = _numbers(value)
        features.update((f"{name}/{n}", number) for n, number in enumerate(numbers))
        if default is not None:
            features[f"{name}/change"] = float(value != default) * (1 if numbers >= _numbers(default) else -1)
    features["changes"] = sum(each.value != each.default for each in decisions)
    return features


def _numbers(value: Any) -> list[float]:
    if isinstance(value, tuple):
        parts = [number for part in value for number in _numbers(part)[:1]]
        return [*parts, math.prod(parts)]
    return [value if isinstance(value, int | float) else zlib.crc32(str(value).encode()) % 1024]


class CostModel:
    def __init__(self, seed: int) -> None:
        self._ensemble = require_extra("sklearn.ensemble", "tune", "the tuner's cost model")
        self._thread_pools = require_extra("threadpoolctl", "tune", "the tuner's cost model").ThreadpoolController()
        self._samples: list[tuple[Hashable, Features, float]] = []
        self._best: dict[Hashable, float] = {}
        self._columns: dict[str, int] = {}
        self._booster: Any = None
        self._seed, self._trained_on = seed, 0

    def learn(self, task: Hashable, features: Features, ratio: float) -> None:
        """`ratio` is the candidate's time over the default's, and infinite for a failure."""
        self._samples.append((task, features, ratio))
        self._best[task] = min(self._best.get(task, math.inf), ratio)

    def predict(self, candidates: Sequence[Features]) -> list[float] | None:
        """Speeds, as shares of the best of their task. None while it has learned too little."""
        if len(self._samples) < _LEAST_SAMPLES or not candidates:
            return None
        with self._thread_pools.limit(limits=1, user_api="openmp"):  # more would spin while candidates are timed
            if len(self._samples) >= _GROWTH * self._trained_on:
                self._train()
            return self._booster.predict(self._matrix(candidates)).tolist()

    def _train(self) -> None:
        """Fast candidates weigh most: by how much a slow one loses is of no interest."""
        tasks, features, ratios = zip(*self._samples[-_MOST_SAMPLES:])
        speeds = np.array([self._best[task] / ratio if ratio < math.inf else 0 for task, ratio in zip(tasks, ratios)])
        self._columns = {name: n for n, name in enumerate(dict.fromkeys(name for each in features for name in each))}
        booster = self._ensemble.HistGradientBoostingRegressor(**_SETTINGS, random_state=self._seed)
        self._booster = booster.fit(self._matrix(features), speeds, sample_weight=0.1 + speeds**2)
        self._trained_on = len(self._samples)

    def _matrix(self, rows: Sequence[Features]) -> np.ndarray:
        """A question that a candidate was not asked is a missing value."""
        matrix = np.full((len(rows), len(self._columns)), math.nan, np.float32)
        for line, row in zip(matrix, rows):
            known = [name for name in row if name in self._columns]
            line[[self._columns[name] for name in known]] = [row[name] for name in known]
        return matrix
