import numpy as np
import pytest

from treadle.errors import ModelError
from treadle.llm.sampling import Sampler

CHANCES = np.array([0.1, 0.4, 0.2, 0.3, 0])
LOGITS = np.float32([*np.log(CHANCES[:-1]) + 500, -np.inf])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 99, "top_p": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(options, weights):
    sampler = Sampler(seed=0, **options)
    shares = np.bincount([sampler.choose(LOGITS) for _ in range(2000)], minlength=5) / 2000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.035)
    np.testing.assert_array_equal(shares > 0, np.greater(weights, 0))


def test_a_seed_repeats_its_draws():
    first, again, other = (list(map(Sampler(1, seed).choose, [LOGITS] * 30)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_is_no_answer(temperature):
    with pytest.raises(ModelError, match="nan"):
        Sampler(temperature).choose(np.float32([1, np.nan, 2]))
