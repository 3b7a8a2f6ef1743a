"""Every kernel that the pipeline makes of a small network comes back as operators, whatever its names say."""

import pytest
from support.raised_graphs import calls, raised
from support.random_networks import random_network

import treadle as td
from treadle import te
from treadle.raising.tensors import to_tensors


@pytest.mark.parametrize("seed", range(6), ids=lambda seed: f"{'transformer' if seed % 2 else 'images'}-{seed}")
def test_no_kernel_is_left(seed):
    model, _ = random_network(seed)
    mod = td.get_pipeline()(td.from_onnx(model))
    kernels = dict.fromkeys(func for func in mod.functions.values() if isinstance(func, td.PrimFunc))
    assert kernels
    for func in kernels:
        assert td.structural_equal(te.create_prim_func(to_tensors(func)), func)
        assert "call_tir" not in calls(raised(func, {size.name: 9 for size in func.sizes}, native=True))
