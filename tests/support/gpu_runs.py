"""Running code for the GPU targets: OpenCL on whatever device there is, and CUDA compiled by NVRTC and emulated.

With the environment variable TREADLE_REAL_GPU set, CUDA runs on the real driver instead. TREADLE_GPU_KINDS names the
kinds to run, as in "cuda" or "opencl,cuda", and has every test run on each of them.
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
from support.systems import require_posix
from treadle import dtype as dt
from treadle.runtime.gpu import cuda, nvrtc, opencl
from treadle.runtime.gpu.stubs import Stubs
from treadle.target import present_gpu

IS_REAL = bool(os.environ.get("TREADLE_REAL_GPU"))
_CHOSEN = tuple(os.environ.get("TREADLE_GPU_KINDS", "").replace(",", " ").split())
KINDS = _CHOSEN or ("opencl", "cuda")
IS_THOROUGH = IS_REAL or bool(_CHOSEN)
QUICK_KINDS = KINDS if IS_THOROUGH else ("opencl",)
"""For the tests that would take too long if the emulator always ran them too."""
_compile_cuda = nvrtc.compile_cuda


def require_opencl():
    try:
        opencl.opencl_device()
    except td.TreadleError as error:
        pytest.skip(str(error))


def require_nvrtc():
    try:
        nvrtc.version()
    except td.TreadleError as error:
        pytest.skip(str(error))


def emulated_device(**description):
    """A new one, with the options of `Driver`."""
    require_posix()
    require_nvrtc()
    if not shutil.which("g++"):
        pytest.skip("emulating CUDA needs g++")
    from support.emulated_cuda.driver import Driver

    return cuda.CUDADevice(Driver(**description))


_usual_device = cache(emulated_device)


def emulate(patch, device=None):
    """Makes the emulated device the one that is present, for as long as a `pytest.MonkeyPatch` lasts."""
    device = device or _usual_device()
    from support.emulated_cuda.driver import noted

    patch.setattr(nvrtc, "compile_cuda", lambda source, arch: noted(_compile_cuda(source, arch), source))
    patch.setattr(present_gpu, "cuda_driver", lambda: device.driver)
    patch.setattr(cuda, "cuda_device", lambda: device)
    return device


@contextmanager
def emulating(**description):
    """As `running`, on a new emulated device even where there is a real one."""
    with pytest.MonkeyPatch.context() as patch:
        yield emulate(patch, emulated_device(**description))


@contextmanager
def running(kind):
    """Code for "opencl" or "cuda" that is compiled and first called inside can run. Gives its device."""
    if kind == "opencl":
        require_opencl()
        yield opencl.opencl_device()
    elif IS_REAL:
        require_nvrtc()
        yield cuda.cuda_device()
    else:
        with pytest.MonkeyPatch.context() as patch:
            yield emulate(patch)


@contextmanager
def batches():
    """A list of how many launches are in each batch that is recorded inside. A replayed one is not."""
    sizes, launches = [], Stubs.launches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stubs, "launches", lambda self, rows, slot: sizes.append(len(rows)) or launches(self, rows, slot))
        yield sizes


def small_numbers(func, seed=0):
    """Arguments for a function of static shapes, whose sums are exact in any order."""
    random = np.random.default_rng(seed)
    return [random.integers(-3, 4, tuple(map(int, b.shape))).astype(dt.to_numpy(b.dtype)) for b in func.params]


def agrees(func, *calls, kinds=KINDS, rtol=0.0, reference=None):
    """Checks each kind of target against the interpreter's run of `reference`, or of the function itself.

    CUDA comes first, so that it is checked even where the test is skipped for want of OpenCL. Returns what it built.
    """
    func = func.mod["main"] if isinstance(func, td.Schedule) else func
    calls = calls or [small_numbers(func)]
    expected = [interpreted(reference or func, args) for args in calls]
    built = []
    for kind in sorted(kinds):
        with running(kind):
            built.append(compiled := td.build(func, kind))
            for args, wanted in zip(calls, expected):
                for param, got, want in zip(func.params, run(compiled, args), wanted):
                    assert_same(got, want, rtol, f"{param.name} for {kind}")
    return built[0]


def launches_in(compiled):
    """How many kernels a function's source has."""
    return len(re.findall(r"^(__kernel|extern .C. __global__) ", compiled.source(), re.MULTILINE))


def spilled_bytes(report):
    """From `source("ptxas")`: for each kernel, the bytes that it spills and loads again."""
    found = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert found, report
    return [int(stores) + int(loads) for stores, loads in found]
