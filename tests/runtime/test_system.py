"""The calls that are particular to the platform."""

import subprocess
import sys

import numpy as np
import pytest
from support.native_runs import guarded

from treadle.platform import linux


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 4096, 5000])
@pytest.mark.parametrize("at_end", [True, False])
def test_eviction_keeps_the_contents_and_touches_no_other_page(size, at_end):
    values = np.arange(size).astype(np.uint8)
    array = guarded(values, at_end)
    linux.evict_from_caches(array.ctypes.data, array.nbytes)
    assert np.array_equal(array, values)


def test_a_platform_with_no_fork_is_refused_by_name():
    program = """
import os, platform, numpy, logging, threading
del os.register_at_fork, os.fork
platform.system = lambda: "Windows"
import treadle as td
try:
    td.compile("model.onnx")
except td.TargetError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "runs on x86-64 Linux, and this is x86_64 Windows" in done.stdout, done.stderr
