"""An NVIDIA GPU, through the driver's API.

It is the first visible device, in its primary context, which is the one that PyTorch and CuPy use too. All work goes to
one stream of Treadle's own.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from treadle.errors import InputError, TargetError
from treadle.runtime import dlpack
from treadle.runtime.gpu.code import Code, KernelRecord
from treadle.runtime.gpu.device import Device, DriverError, Kernels, Launches
from treadle.runtime.gpu.launching import addresses_in, call_each, call_table
from treadle.runtime.gpu.nvrtc import TO_VERSION_12, release_of
from treadle.target import present_gpu
from treadle.target.present_gpu import CUDA_ORDINAL

_STICKY = """
    ASSERT CONTAINED ECC_UNCORRECTABLE HARDWARE_STACK_ERROR ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION INVALID_ADDRESS_SPACE
    INVALID_PC LAUNCH_FAILED LAUNCH_TIMEOUT MISALIGNED_ADDRESS
"""
_ADVICE = dict.fromkeys(_STICKY.split(), "CUDA stays unusable in this process, so start it again") | {
    "NOT_INITIALIZED": 'CUDA does not survive a fork, so start processes with "spawn"',
    "LAUNCH_OUT_OF_RESOURCES": "the block needs more registers than there are, so give it fewer threads",
}
_WRONG_IMAGE = ("NO_BINARY_FOR_GPU", "INVALID_IMAGE", "INVALID_SOURCE", "INVALID_PTX", "UNSUPPORTED_PTX_VERSION")
_LAUNCH_VERSION = 4000
"""CUDA 4.0, which gave `cuLaunchKernel` the parameters that it is called with here."""


@cache
def cuda_device() -> Device:
    return CUDADevice(present_gpu.cuda_driver())


class CUDAError(DriverError):
    """`status` is the end of the driver's name for it, such as "OUT_OF_MEMORY"."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


def _error(function: str, status: Any) -> CUDAError:
    short = status.name.removeprefix("CUDA_ERROR_")
    advice = f"; {_ADVICE[short]}" if short in _ADVICE else ""
    return CUDAError(f"CUDA's {function} failed with {status.name}{advice}", short)


class CUDADevice(Device):
    def __init__(self, driver: Any) -> None:
        self.driver = driver
        self._context = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", CUDA_ORDINAL))
        with self.current():
            self.stream = self.call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.launch_function = int(self.call("cuGetProcAddress", b"cuLaunchKernel", _LAUNCH_VERSION, 0))

    def call(self, name: str, *args: Any) -> Any:
        """Each of the bindings' functions returns its status, and then its results."""
        status, *results = getattr(self.driver, name)(*args)
        if status:
            raise _error(name, status)
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """In the usual mode, allocating or waiting would fail while another thread captures a graph, and spoil it."""
        relaxed = self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call("cuCtxPushCurrent", self._context)
        try:
            mode = self.call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                self.driver.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            self.driver.cuCtxPopCurrent()

    def release(self, destructor: str, handle: Any) -> None:
        """For a finalizer, which may run on any thread, and has nobody to report to."""
        with suppress(TargetError), self.current():
            self.call(destructor, handle)

    def release_with(self, owner: object, destructor: str, handle: Any) -> None:
        weakref.finalize(owner, self.release, destructor, handle).atexit = False

    def load(self, codes: Sequence[Code]) -> Kernels:
        kernels, rows = _Kernels(self), []
        for code in (code for code in codes if code.kernels):
            module = self._load_module(code)
            self.release_with(kernels, "cuModuleUnload", module)
            rows += [(int(self._function(module, each)), each["dynamic_bytes"]) for each in code.kernels]
        kernels.table = np.array(rows, np.int64).reshape(-1, 2)
        return kernels

    def _load_module(self, code: Code) -> Any:
        """The cubin serves its own architecture. For a later one the driver compiles the PTX, unless that is newer."""
        for image in (code.binary, code.portable + b"\0"):
            try:
                return self.call("cuModuleLoadData", image)
            except CUDAError as error:
                if (status := error.status) not in _WRONG_IMAGE:
                    raise
        ptx, (major, minor) = code.portable.decode(), divmod(self.call("cuDriverGetVersion") // 10, 100)
        release, arch = release_of(ptx), "".join(re.findall(r"^\.target (\w+)", ptx, re.MULTILINE))
        cure = 'compile it again with target="cuda", which is this GPU'
        if int(release.partition(".")[0]) > major:
            cure = f"update the driver, or compile it again with NVRTC {major}"
            cure += f", after {TO_VERSION_12}" if major == 12 else ""
        raise TargetError(
            f"this code is for {arch}, from NVRTC {release}, and cannot be loaded ({status}) on this "
            f"{present_gpu.cuda_options(self.driver)['arch']} GPU, whose driver is for CUDA {major}.{minor}; {cure}"
        )

    def _function(self, module: Any, kernel: KernelRecord) -> Any:
        function = self.call("cuModuleGetFunction", module, kernel["name"].encode())
        if size := kernel["dynamic_bytes"]:
            attribute = self.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if self.driver.cuFuncSetAttribute(function, attribute, size)[0]:
                raise TargetError(f"this GPU cannot give {kernel['name']} {size:,} bytes of shared memory; use less")
        return function

    def allocate(self, size: int, starts: Sequence[int] = ()) -> int | None:
        try:
            return int(self.call("cuMemAlloc", size))
        except CUDAError as error:
            if error.status == "OUT_OF_MEMORY":
                return None
            raise

    def free(self, address: int) -> None:
        self.release("cuMemFree", address)

    def upload(self, address: int, source: np.ndarray) -> None:
        self.call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, self.stream)

    def download(self, target: np.ndarray, address: int) -> None:
        self.call("cuMemcpyDtoHAsync", target.ctypes.data, address, target.nbytes, self.stream)
        self.wait()

    def copy(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def seconds(self, work: Callable[[], object]) -> float:
        start, end = events = [self.call("cuEventCreate", 0) for _ in range(2)]
        try:
            self.call("cuEventRecord", start, self.stream)
            work()
            self.call("cuEventRecord", end, self.stream)
            self.call("cuEventSynchronize", end)
            return self.call("cuEventElapsedTime", start, end) / 1e3
        finally:
            for event in events:
                self.driver.cuEventDestroy(event)

    def borrow(self, name: str, value: Any, is_written: bool) -> np.ndarray | None:
        kind, ordinal = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, None)
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return None
        if kind == dlpack.CUDA and ordinal != CUDA_ORDINAL:
            raise InputError(f"{name!r} is on GPU {ordinal}, but Treadle uses the first; set CUDA_VISIBLE_DEVICES")
        return dlpack.from_dlpack(name, value, int(self.stream), is_written)


class _Kernels(Kernels):
    """`table` has a row for each: its function, and its bytes of dynamic shared memory."""

    def __init__(self, device: CUDADevice) -> None:
        self.device, self.table = device, np.empty((0, 2), np.int64)

    def prepare(self, launches: Launches) -> Callable[[], None]:
        return _Batch(self, launches)


class _Batch:
    """From their second run on, several launches are one CUDA graph, which costs about as much to start as one."""

    def __init__(self, kernels: _Kernels, launches: Launches) -> None:
        self._kernels, self._device, self._args = kernels, kernels.device, launches.args
        self._pointers = addresses_in(self._args)
        functions, dynamic_bytes = kernels.table[launches.numbers].T
        shape = *launches.grids.T, *launches.blocks.T, dynamic_bytes
        arguments = functions, *shape, int(self._device.stream), addresses_in(self._pointers)[:, 0]
        self._calls = call_table(self._device.launch_function, len(functions), *arguments)
        self._has_run, self._graph = False, None

    def __call__(self) -> None:
        device = self._device
        if self._has_run and self._graph is None and len(self._calls) > 1:
            self._graph = self._new_graph()
        self._has_run = True
        if self._graph is not None:
            device.call("cuGraphLaunch", self._graph, device.stream)
        elif failure := call_each(self._calls):
            raise _error("cuLaunchKernel", device.driver.CUresult(failure.status))

    def _new_graph(self) -> Any:
        """It is built node by node.

        A capture would be spoiled by any thread that synchronised the device meanwhile, and that thread's call would
        fail too.
        """
        device = self._device
        graph, before = device.call("cuGraphCreate", 0), list[Any]()
        try:
            for _, function, *shape, dynamic_bytes, _, pointers, _ in self._calls.tolist():
                node = device.driver.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.sharedMemBytes = device.driver.CUfunction(function), dynamic_bytes
                node.gridDimX, node.gridDimY, node.gridDimZ, node.blockDimX, node.blockDimY, node.blockDimZ = shape
                node.kernelParams = pointers
                before = [device.call("cuGraphAddKernelNode", graph, before, len(before), node)]
            executable = device.call("cuGraphInstantiate", graph, 0)
        finally:
            device.driver.cuGraphDestroy(graph)
        device.release_with(self, "cuGraphExecDestroy", executable)
        return executable
