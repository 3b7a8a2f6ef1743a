"""Whole networks, from ONNX to native code, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import expected
from random_networks import random_network

import treadle as td

TARGETS = [
    td.Target(),
    td.Target("cpu", vector_bits=512, vector_registers=32, l2_bytes=128 << 10),
    td.Target("cpu", isa="sse2"),
]


@pytest.mark.parametrize("seed", range(48))
def test_a_random_network_matches_onnx_runtime(seed):
    model, feeds = random_network(seed)
    (want,) = expected(model, feeds)
    found = td.compile(model, target=TARGETS[seed % 3], threads=2)(feeds["x"])
    np.testing.assert_allclose(found, want, rtol=0, atol=1e-4 * np.abs(want).max(), strict=True)
