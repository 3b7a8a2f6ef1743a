"""Choosing the next token from the logits."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from treadle.errors import InputError, ModelError


class Sampler:
    """At a temperature of 0 it takes the likeliest token. Otherwise it draws one, after `top_k` and then `top_p`.

    Tokens that are equally likely are kept or dropped together, so their order in the vocabulary does not matter.
    """

    def __init__(
        self, temperature: float = 0.0, seed: int | None = None, top_k: int | None = None, top_p: float | None = None
    ) -> None:
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number that is 0 or more, not {temperature!r:.40}")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise InputError(f"top_p must be a number above 0 and at most 1, not {top_p!r:.40}")
        self._temperature, self._top_p = float(temperature), top_p
        self._top_k = None if top_k is None else whole_number("top_k", top_k, least=1)
        self._random = np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # the first NaN, if there is any
        if not np.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}, so no token can be chosen")
        if self._temperature == 0:
            return best
        candidates = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            candidates = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits[candidates].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p is not None:
            descending = np.sort(weights)[::-1]
            totals = descending.cumsum()
            weights[weights < descending[totals.searchsorted(self._top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        return int(candidates[totals.searchsorted(self._random.random() * totals[-1], side="right")])


def whole_number(name: str, value: Any, least: int) -> int:
    if not (_is_number(value) and isinstance(value, Integral) and int(value) >= least):
        raise InputError(f"{name} must be a whole number that is {least} or more, not {value!r:.40}")
    return int(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
