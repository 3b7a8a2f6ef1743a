"""Launches are recorded and started by native code."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from support.gpu_runs import KINDS, batches, running

import treadle as td
from treadle import dtype as dt
from treadle.script import T


@pytest.fixture(params=KINDS)
def kind(request):
    with running(request.param):
        yield request.param


@T.prim_func
def repeated(a: T.handle, times: T.int64):
    n = T.int64()
    A = T.match_buffer(a, (n,), "int64")
    for step in range(times):
        for i in T.thread_binding(n, thread="blockIdx.x"):
            A[i] = A[i] * 3 + step


def by_numpy(length, times):
    a = np.arange(length)
    for step in range(times):
        a = a * 3 + step
    return a


def python_calls(function, *args):
    """How many of Treadle's functions run."""
    package, files = str(Path(td.__file__).parent), []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return sum(file.startswith(package) for file in files)


def test_a_growing_length_costs_no_python_for_each_launch_and_seldom_allocates(kind):
    compiled, calls = td.build(repeated, kind), set()
    compiled(np.arange(100), 1)
    with running(kind) as device, patch.object(device, "allocate", wraps=device.allocate) as allocate:
        compiled(np.arange(101), 1)
        for length in range(102, 112):
            calls.add(python_calls(compiled, a := np.arange(length), times := length - 100))
            assert np.array_equal(a, by_numpy(length, times))
    assert len(calls) == 1 and allocate.call_count == 1


def test_more_launches_than_a_batch_holds_are_replayed_in_order(kind):
    compiled = td.build(repeated, kind)
    with batches() as recorded:
        for _ in range(2):
            compiled(a := np.arange(2), 1100)
            assert np.array_equal(a, by_numpy(2, 1100))
        compiled(np.arange(0), 3)
    assert recorded == [1024, 76, 3]


def test_a_scalar_of_every_type_reaches_the_kernel(kind):
    values = {dtype: dt.represent(-2.7, dtype) for dtype in dt.BITS if not dt.is_half(dtype)}
    scalars = ", ".join(f"x_{dtype}: T.{dtype}" for dtype in values)
    stores = "; ".join(f"A[{n}] = T.Cast('float64', x_{dtype})" for n, dtype in enumerate(values))
    text = f"""
@T.prim_func
def main(A: T.Buffer(({len(values)},), "float64"), {scalars}):
    for i in T.thread_binding(1, thread="blockIdx.x"):
        {stores}
"""
    td.build(td.parse(text), kind)(found := np.zeros(len(values)), *values.values())
    assert found.tolist() == list(map(float, values.values()))
