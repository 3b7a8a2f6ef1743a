"""Running code for the GPU targets: OpenCL on whatever device there is, and CUDA compiled by NVRTC and emulated.

With the environment variable TREADLE_REAL_GPU set, CUDA runs on the real driver instead.
"""

import os
import re
import shutil
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

import treadle as td
from support.native_runs import assert_same, interpreted, run
from treadle import dtype as dt
from treadle.driver.backends import gpu
from treadle.runtime.gpu import cuda, nvrtc, opencl

KINDS = ("opencl", "cuda")
IS_REAL = bool(os.environ.get("TREADLE_REAL_GPU"))


def require_opencl():
    try:
        opencl.opencl_device()
    except td.TreadleError as error:
        pytest.skip(str(error))


@cache
def require_nvrtc():
    try:
        nvrtc.compile_cuda("", "sm_80")
    except td.TreadleError as error:
        pytest.skip(str(error))


@cache
def _emulated_device():
    from support.emulated_cuda.driver import Driver

    return cuda.CUDADevice(Driver())


@contextmanager
def running(kind):
    """Code for "opencl" or "cuda" that is compiled and first called inside can run. Gives its device."""
    if kind == "opencl":
        require_opencl()
        yield opencl.opencl_device()
        return
    require_nvrtc()
    if IS_REAL:
        yield cuda.cuda_device()
        return
    if not shutil.which("g++"):
        pytest.skip("emulating CUDA needs g++")
    device = _emulated_device()

    def compile_and_note(source, arch):
        compiled = nvrtc.compile_cuda(source, arch)
        device.driver.sources |= dict.fromkeys((compiled.cubin, compiled.ptx.encode() + b"\0"), source)
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "compile_cuda", compile_and_note)
        patch.setattr(cuda, "cuda_device", lambda: device)
        yield device


def small_numbers(func, seed=0):
    """Arguments for a function of static shapes, whose sums are exact in any order."""
    random = np.random.default_rng(seed)
    return [random.integers(-3, 4, tuple(map(int, b.shape))).astype(dt.to_numpy(b.dtype)) for b in func.params]


def agrees(func, *calls, kinds=KINDS, rtol=0.0, reference=None):
    """Checks each kind of target against the interpreter's run of `reference`, or of the function itself."""
    func = func.mod["main"] if isinstance(func, td.Schedule) else func
    calls = calls or [small_numbers(func)]
    expected = [interpreted(reference or func, args) for args in calls]
    for kind in kinds:
        with running(kind):
            compiled = td.build(func, kind)
            for args, wanted in zip(calls, expected):
                for param, got, want in zip(func.params, run(compiled, args), wanted):
                    assert_same(got, want, rtol, f"{param.name} for {kind}")
    return compiled


def spilled_bytes(report):
    """From `source("ptxas")`: for each kernel, the bytes that it spills and loads again."""
    found = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert found, report
    return [int(stores) + int(loads) for stores, loads in found]
