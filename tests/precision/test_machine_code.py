"""The very instructions, on an emulator that owes nothing to this project's reading of the manual."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.emulated_x86 import TARGETS, bochs
from support.onnx_models import Fixed, single

import treadle as td

pytestmark = [pytest.mark.bochs, pytest.mark.skipif(not bochs.is_available(), reason="needs Bochs 3 and a C compiler")]


@pytest.mark.parametrize(
    ("name", "operator", "instruction"),
    [
        ("avxvnni", "ConvInteger", "{vex}\tvpdpbusd"),
        ("bf16", "Conv", "vdpbf16ps"),
        ("amx", "Conv", "tdpbf16ps"),
        ("amx", "ConvInteger", "tdpbusd"),
    ],
)
@pytest.mark.parametrize(("side", "channels"), [(7, 20), (14, 64)])
def test_a_convolution_on_bochs(name, operator, instruction, side, channels, tmp_path):
    rng, target = np.random.default_rng(0), td.Target(TARGETS[name])
    types = ("float32", "float32") if operator == "Conv" else ("uint8", "int8")
    x, w = np.zeros((1, channels, side, side), types[0]), np.zeros((40, channels, 3, 3), types[1])
    precision = "bfloat16" if operator == "Conv" else "float32"
    model = td.compile(single(operator, x, Fixed(w), pads=[1] * 4)[0], target, precision=precision)
    (kernel,) = (each for each in model.kernels if instruction in each.source("asm"))

    def filled(buffer):
        shape = [int(size) for size in buffer.shape]
        if "float" in buffer.dtype:
            return rng.standard_normal(shape).astype(bfloat16 if buffer.dtype == "bfloat16" else buffer.dtype)
        # Bochs 3.0 forgets to extend the signs of a tile's bytes, even for tdpbssd, so it gets no negative ones.
        return rng.integers(0, 128 if (name, buffer.dtype) == ("amx", "int8") else 256, shape).astype(buffer.dtype)

    arrays = [filled(buffer) for buffer in kernel.func.buffers]
    found = bochs.result_of(kernel.scheduled, target, arrays, tmp_path)
    td.build(kernel.func)(*arrays)
    np.testing.assert_allclose(found, arrays[-1], rtol=0, atol=3e-4)
