"""Arguments, failures and timing on a device."""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gpu_runs import IS_REAL, KINDS, agrees, require_nvrtc, running
from support.gpu_schedules import add, spread

import treadle as td
from treadle.script import T

emulated = pytest.mark.skipif(IS_REAL, reason="it looks inside the emulated driver")


def vector_add():
    sch = add(64)
    block, thread, lane = sch.split(sch.get_loops("C")[0], [None, 4, 4])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch.mod


@pytest.fixture(params=KINDS)
def kind(request):
    with running(request.param):
        yield request.param


def test_any_layout_of_array_and_any_number_of_threads(kind):
    compiled = td.build(vector_add(), kind)

    def check(number):
        a, out = np.arange(128, dtype=">f4")[::-2] + number, np.zeros(128, "f4")
        compiled(a.astype(">f4"), np.broadcast_to(np.float32(1), 64), out[::2])
        return np.array_equal(out[::2], a + 1) and not out[1::2].any()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(check, range(12)))
    a = np.ones(64, "f4")
    with pytest.raises(td.InputError, match="overlaps"):
        compiled(a, a, a)
    assert 0 < compiled.time(a, a, a.copy(), repeat=2).median < 1


def test_strides_and_offsets(kind):
    @T.prim_func
    def double(a: T.handle, b: T.handle):
        A = T.match_buffer(a, (4, 8), strides=["s", "t"], elem_offset=3)
        B = T.match_buffer(b, (4, 8), strides=["u", "v"])
        for i in T.thread_binding(4, thread="blockIdx.x"):
            for j in T.thread_binding(8, thread="threadIdx.x"):
                B[i, j] = A[i, j] * 2.0

    a, b = np.arange(64, dtype="f4").reshape(8, 8), np.zeros((8, 8), "f4")
    td.build(double, kind)(a.T[1::2], b[1::2])
    assert np.array_equal(b[1::2], a.T[1::2] * 2) and not b[::2].any()


@T.prim_func
def gather(A: T.Buffer((16,)), I: T.Buffer((16,), "int64"), B: T.Buffer((16,))):
    for t in T.thread_binding(16, thread="threadIdx.x"):
        B[t] = A[I[I[t]]]


@T.prim_func
def gather_and_share(A: T.Buffer((16,)), I: T.Buffer((16,), "int64"), B: T.Buffer((16,))):
    S = T.alloc_buffer((16,), scope="shared")
    for _ in T.thread_binding(1, thread="blockIdx.x"):
        for t in T.thread_binding(16, thread="threadIdx.x"):
            S[15 - t] = A[I[I[15 - t]]]
        for t in T.thread_binding(16, thread="threadIdx.x"):
            B[t] = S[t]


@pytest.mark.parametrize("func", [gather, gather_and_share])
def test_an_index_out_of_range_is_reported_and_then_forgotten(kind, func):
    compiled, a, out = td.build(func, kind), np.arange(16, dtype="f4"), np.zeros(16, "f4")
    good = np.arange(16)[::-1].copy()
    with pytest.raises(td.InputError, match=f"index {2**40} is out of range for axis 0 of [AI], whose size is 16"):
        compiled(a, np.where(good == 3, 2**40, good), out)
    compiled(a, good, out)
    assert np.array_equal(out, a)


def test_arithmetic_and_names_that_mean_something_to_the_compiler():
    func = td.parse("""
@T.prim_func
def main(kernel: T.Buffer((8,)), float4: T.Buffer((8,), "float16"), threadIdx: T.Buffer((8,), "int8"),
         local: T.Buffer((6, 8), "float64"), new: T.Buffer((8,), "bool")):
    for barrier in T.thread_binding(8, thread="threadIdx.x"):
        x, n = kernel[barrier], threadIdx[barrier]
        local[0, barrier] = T.max(x, T.float32(0)) + T.round(x)
        local[1, barrier] = float4[barrier] * float4[barrier] + T.Cast("float16", T.Cast("float64", x))
        local[2, barrier] = n // 2 * 100 + n % 3 + (n >> 1) + T.Cast("int64", barrier - 4) // 3
        local[3, barrier] = T.if_then_else(new[barrier], T.float32("-inf"), T.exp(x) + T.erf(x) + T.tanh(x))
        local[4, barrier] = T.Cast("bfloat16", x) * T.Cast("bfloat16", n)
        local[5, barrier] = T.sqrt(T.abs(T.Cast("float64", x))) + T.reinterpret("int32", T.float32(1))
        new[barrier] = x > 0
""")
    x = np.array([0.5, 1.5, 2.5, -7.25, np.nan, 1e-6, 9.9, -0.0], "f4")
    args = [x, x[::-1].astype("f2"), np.array([-7, 7, -128, 127, 0, 1, -1, 9], "i1"), np.zeros((6, 8)), x < 0]
    agrees(func, args, rtol=1e-6)


def test_cuda_is_compiled_without_a_driver(tmp_path):
    require_nvrtc()
    compiled = td.build(vector_add(), "cuda --arch=sm_90", name="add")
    assert "__global__" in compiled.source() and ".target sm_90" in compiled.source("ptx")
    assert "ld.global.nc.v4" in compiled.source("ptx") and "__kernel" in compiled.source("opencl")
    compiled.save(tmp_path / "add.cubin")
    assert (tmp_path / "add.cubin").read_bytes().startswith(b"\x7fELF")
    with pytest.raises(td.TargetError, match="sm_11"):
        td.build(vector_add(), "cuda --arch=sm_11")


@pytest.mark.parametrize(("kind", "message"), [("cuda", "no NVIDIA driver or no GPU"), ("opencl", "pocl-opencl-icd")])
def test_a_call_with_no_device_says_why(kind, message, tmp_path, monkeypatch):
    with running(kind):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
        script = f"import treadle as td; td.build(td.parse({gather.script()!r}), {kind!r})(1, 2, 3)"
        errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "TargetError" in errors.splitlines()[-1] and message in errors


class OnDevice:
    """An array of the emulated GPU's that is filled only on the stream that its consumer names."""

    def __init__(self, device, values, skip=0, is_versioned=True):
        with device.current():
            start = device.allocate(values.nbytes + skip)
        self.array = device.driver.allocations[start][1][skip:].view(values.dtype)
        self._device, self._values, self._is_versioned = device, values, is_versioned

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **options):
        if options and not self._is_versioned:
            raise TypeError
        driver = self._device.driver
        driver.enqueue(driver.CUstream(stream), lambda: ctypes.memmove(self.array.ctypes.data, *self._source()))
        return self.array.__dlpack__(**options)

    def _source(self):
        return self._values.ctypes.data, self._values.nbytes


@emulated
def test_dlpack_arrays_are_used_where_they_are():
    with running("cuda") as device:
        compiled, values = td.build(vector_add(), "cuda"), np.arange(64, dtype="f4")
        compiled(values, values, values.copy())
        a, b, out = (OnDevice(device, values, is_versioned=number != 1) for number in range(3))
        before = device.driver.calls.copy()
        compiled(a, b, out)
        assert np.array_equal(out.array, values * 2)
        assert not [name for name in device.driver.calls - before if name.startswith("cuMem")]

        misaligned = OnDevice(device, values, skip=4), OnDevice(device, values, skip=8)
        compiled(misaligned[0], values, misaligned[1])
        assert np.array_equal(misaligned[1].array, values * 2)
        with pytest.raises(td.InputError, match="overlaps"):
            compiled(a, b, a)
        with pytest.raises(td.InputError, match="must be float32, not int32"):
            compiled(a, OnDevice(device, values.view("i4")), out)
        a.array = OnDevice(device, np.tile(values, 2)).array[::2]
        with pytest.raises(td.InputError, match="must be contiguous"):
            compiled(a, b, out)


def test_pyopencl_arrays_are_used_where_they_are():
    with running("opencl") as device:
        from pyopencl.array import to_device

        compiled, values = td.build(vector_add(), "opencl"), np.arange(200, dtype="f4")
        whole = to_device(device.queue, values)
        compiled(whole[:64], values[:64], whole[129:193])
        assert np.array_equal(whole.get(), np.r_[values[:129], values[:64] * 2, values[193:]])
        with pytest.raises(td.InputError, match="overlaps"):
            compiled(whole[:64], values[:64], whole[32:96])


@pytest.mark.skipif(not IS_REAL, reason="it needs a real GPU")
def test_torch_tensors_on_a_stream_of_their_own():
    import torch

    with running("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        a, out = torch.arange(64.0, device="cuda") * 2, torch.empty(64, device="cuda")
        td.build(vector_add(), "cuda")(a, a, out)
        assert torch.equal(out, a * 2)


@emulated
def test_ptx_serves_another_architecture_and_memory_is_given_back():
    with running("cuda") as device:
        gc.collect()
        held, sch = len(device.driver.allocations), add(8)
        spread(sch, "C", 8)
        compiled = td.build(sch.mod, "cuda --arch=sm_75")
        device.driver.sources = {image: text for image, text in device.driver.sources.items() if b"ELF" not in image}
        a, out = np.ones(8, "f4"), np.zeros(8, "f4")
        compiled(a, a, out)
        assert out.sum() == 16 and len(device.driver.allocations) > held
        del compiled
        gc.collect()
        assert len(device.driver.allocations) == held
