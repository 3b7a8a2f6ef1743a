"""Code for aarch64: what its inner loops look like, and its answers under an emulator."""

import re

import numpy as np
import pytest
from support.c_programs import needs
from support.exported_libraries import UNDER_QEMU, Example
from support.onnx_models import expected
from support.random_networks import random_network
from support.small_models import perceptron

import treadle as td

NEON = "cpu --isa=neon"


def test_a_product_holds_its_tile_in_registers_and_multiplies_by_lane():
    model = td.compile(perceptron(rows=96, width=256, layers=1)[0], f"{NEON} --fast-products=0")
    loops = re.findall(r"\n(\.LBB\w+):((?:(?!\n\.LBB).)*?)\tb\.\w+\t\1\n", model.kernels[0].source("asm"), re.DOTALL)
    loop = max((body for _, body in loops), key=lambda body: body.count("fmla"))
    assert len(set(re.findall(r"fmla\t(v\d+)\.4s", loop))) >= 20
    assert len(re.findall(r"fmla.*\.s\[\d\]", loop)) > 0.8 * loop.count("fmla")
    assert not re.search(r"\[(sp|x29)\b", loop)
    with pytest.raises(td.TargetError, match="aarch64"):
        model(np.zeros((96, 256), np.float32))


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize("seed", (0, 1, 3))
def test_a_random_network_matches_onnx_runtime(seed, tmp_path):
    model, feeds = random_network(seed)
    (want,) = expected(model, feeds)
    (found,) = Example(td.compile(model, NEON), tmp_path, **UNDER_QEMU)(feeds["x"])
    np.testing.assert_allclose(found, want, rtol=0, atol=1e-4 * np.abs(want).max(), strict=True)
