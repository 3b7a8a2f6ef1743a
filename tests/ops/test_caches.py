"""Attention over a key-value cache, against NumPy on the rows that were written."""

import numpy as np
import pytest

import treadle as td
from treadle.script import I, R, T

pytestmark = pytest.mark.slow
HEADS, GROUPS, FEATURES, WINDOW = 14, 2, 20, 140


@I.ir_module
class Step:
    @R.function
    def main(
        q: R.Tensor(("b", "t", HEADS, FEATURES), "float32"),
        k: R.Tensor(("b", "t", GROUPS, FEATURES), "float32"),
        entries: R.Tensor(("b",), "int64"),
        positions: R.Tensor(("b", "t"), "int64"),
        reach: R.Tensor(("last", 0), "float32"),
        keys: R.Tensor((3, GROUPS, 2, FEATURES, 128), "float32"),
        values: R.Tensor((3, GROUPS, 2, 128, FEATURES), "float32"),
    ):
        last = T.int64()
        new_keys = R.nn.write_cache(keys, k, entries, positions, transposed=True)
        new_values = R.nn.write_cache(values, R.negative(k), entries, positions, transposed=False)
        return R.nn.cached_attention(q, new_keys, new_values, entries, positions, last, window=WINDOW)


@pytest.fixture(scope="module")
def model():
    return td.compile(Step)


def arguments(entries=(2, 0), count=200, first=0, last=199):
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((2, count, heads, FEATURES), "float32") for heads in (HEADS, GROUPS))
    caches = (rng.standard_normal((3, GROUPS, 2, *inner), "float32") for inner in ((FEATURES, 128), (128, FEATURES)))
    return (
        q,
        k,
        np.array(entries),
        np.tile(np.arange(first, first + count), (2, 1)),
        np.zeros((last, 0), "float32"),
        *caches,
    )


def test_each_query_sees_its_window(model):
    q, k, *_ = given = arguments()
    k = k.astype("float64").repeat(HEADS // GROUPS, axis=2)
    age = np.subtract.outer(*[np.arange(200)] * 2)
    weights = np.exp(np.einsum("bthd,bshd->bhts", q, k) / FEATURES**0.5) * ((age >= 0) & (age < WINDOW))
    expected = np.einsum("bhts,bshd->bthd", weights / weights.sum(-1, keepdims=True), -k)
    np.testing.assert_allclose(model(*given), expected, atol=1e-5)
    assert model.kernels[-1].rule == "cached_attention"


@pytest.mark.parametrize(
    "wrong", [{"entries": (0, 3)}, {"entries": (-1, 0)}, {"first": -1}, {"first": 57}, {"last": 198}, {"last": 256}]
)
def test_a_place_out_of_range_is_an_error(model, wrong):
    with pytest.raises(td.InputError, match="out of range"):
        model(*arguments(**wrong))
