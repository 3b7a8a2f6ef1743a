"""In place of `cuda.bindings.driver`. Like a GPU it works only when it is waited for, so a missing wait shows."""

import ctypes
import inspect
import itertools
import json
import re
import threading
import time
from collections import Counter
from functools import cache

import numpy as np
import pytest
from cuda.bindings import driver as real

from support.emulated_cuda.kernels import DYNAMIC_BYTES, host_library

_NOTE = b"\n// For the emulator: "
_MODES = real.CUstreamCaptureMode
_WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuThread")
_UNSAFE_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuStreamSynchronize", "cuEventSynchronize")
_FAULTS = {b"a misaligned address": "MISALIGNED_ADDRESS", b"a trap": "LAUNCH_FAILED"}
_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, *[ctypes.c_uint] * 7, *[ctypes.c_uint64] * 3)
_MEMORY_BYTES = 1 << 32
_GUARD = 256
_JUNK = 0xFF  # as a float it is NaN


class Refused(Exception):
    """With the name of the status to return."""


@cache
def _has_real_driver():
    try:
        real.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


def _require_acceptable(function, args):
    """The real bindings convert their arguments before they look for the driver, so with none they can be asked."""
    inspect.signature(function).bind(*args)
    if not _has_real_driver():
        with pytest.raises(RuntimeError):
            function(*args)


class _KernelNode(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS`, as the driver reads it."""

    _fields_ = (
        ("function", ctypes.c_uint64),
        ("shape", ctypes.c_uint * 6),
        ("shared_bytes", ctypes.c_uint),
        *((name, ctypes.c_uint64) for name in ("pointers", "extra", "kernel", "context")),
    )


def noted(compiled, source):
    """What NVRTC has made, with a note in each image from which the emulator can check it and run it."""
    arch, release = (re.search(each, compiled.ptx)[1] for each in (r"\.target sm_(\d+)", r"release ([\d.]+),"))
    note = _NOTE + json.dumps([int(arch), list(map(int, release.split("."))), source]).encode()
    return compiled._replace(ptx=compiled.ptx + note.decode(), cubin=compiled.cubin + note)


class Driver:
    """By default an H100 under driver 580, which is for CUDA 13.0. `calls` counts the calls of each function.

    While `is_capturing`, another thread captures a graph in the global mode. It has no stream capture of its own to
    offer, since any thread could spoil that.
    """

    def __init__(self, arch=90, version=(13, 0), multiprocessors=132):
        self._arch, self._version, self._multiprocessors = arch, list(version), multiprocessors
        self.calls, self.is_capturing, self._raised = Counter(), False, []
        self.allocations, self._objects, self._dynamic_bytes, self._sticky_error = {}, {}, {}, None
        self._numbers, self._thread, self._lock = itertools.count(16), threading.local(), threading.RLock()

    def __getattr__(self, name):
        original = getattr(real, name)
        if not name.startswith("cu"):
            return original

        def call(*args):
            if self._raised:
                raise self._raised.pop()
            if name not in self.calls:
                _require_acceptable(original, args)
            self.calls[name] += 1
            try:
                with self._lock:
                    self._require_allowed(name)
                    result = getattr(type(self), "_" + name)(self, *args)
            except Refused as refusal:
                return getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), None
            return (real.CUresult.CUDA_SUCCESS,) if result is None else (real.CUresult.CUDA_SUCCESS, result)

        return call

    def _require_allowed(self, name):
        if name.startswith(_WITHOUT_CONTEXT):
            return
        assert getattr(self._thread, "depth", 0), f"{name} without a current context"
        if self._sticky_error and name != "cuCtxPopCurrent":
            raise Refused(self._sticky_error)
        if self.is_capturing and name in _UNSAFE_IN_CAPTURE and self.mode == _MODES.CU_STREAM_CAPTURE_MODE_GLOBAL:
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")

    @property
    def mode(self):
        """This thread's."""
        return getattr(self._thread, "mode", _MODES.CU_STREAM_CAPTURE_MODE_GLOBAL)

    def _new(self, kind, value):
        handle = kind(next(self._numbers))
        self._objects[kind, int(handle)] = value
        return handle

    def _get(self, kind, handle):
        assert isinstance(handle, kind), f"{handle!r} is no {kind.__name__}"
        return self._objects[kind, int(handle)]

    def _delete(self, kind, handle):
        self._get(kind, handle)
        del self._objects[kind, int(handle)]

    def _require_on_device(self, address, size):
        assert size > 0
        assert any(0 <= address - start <= len(data) - size for start, (_, data) in self.allocations.items())

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDriverGetVersion(self):
        return self._version[0] * 1000 + self._version[1] * 10

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        assert isinstance(mode, _MODES)
        before, self._thread.mode = self.mode, mode
        return before

    def _cuDeviceGetAttribute(self, attribute, device):
        assert isinstance(device, real.CUdevice)
        return {
            "COMPUTE_CAPABILITY_MAJOR": self._arch // 10,
            "COMPUTE_CAPABILITY_MINOR": self._arch % 10,
            "MULTIPROCESSOR_COUNT": self._multiprocessors,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def _cuDevicePrimaryCtxRetain(self, device):
        assert isinstance(device, real.CUdevice)
        return self._new(real.CUcontext, None)

    def _cuCtxPushCurrent(self, context):
        self._get(real.CUcontext, context)
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._thread.depth -= 1

    def _cuMemAlloc(self, size):
        assert size > 0
        if size > _MEMORY_BYTES:
            raise Refused("OUT_OF_MEMORY")
        whole = np.full(size + 3 * _GUARD, _JUNK, np.uint8)
        start = _GUARD + -whole.ctypes.data % _GUARD
        self.allocations[whole.ctypes.data + start] = whole, whole[start : start + size]
        return real.CUdeviceptr(whole.ctypes.data + start)

    def _cuCtxSynchronize(self):
        for (kind, _), stream in list(self._objects.items()):
            if kind is real.CUstream:
                self._drain(stream)

    def _cuMemFree(self, address):
        self._cuCtxSynchronize()
        del self.allocations[int(address)]

    def _cuStreamCreate(self, flags):
        assert flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING
        return self._new(real.CUstream, [])

    def enqueue(self, stream, work):
        self._get(real.CUstream, stream).append(work)

    def _drain(self, queue):
        while queue:
            queue.pop(0)()

    def _cuStreamSynchronize(self, stream):
        self._drain(self._get(real.CUstream, stream))
        for start, (whole, data) in list(self.allocations.items()):
            before = start - whole.ctypes.data
            assert (whole[:before] == _JUNK).all() and (whole[before + len(data) :] == _JUNK).all(), "a stray write"

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._require_on_device(target, size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._require_on_device(source, size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._require_on_device(source, size)
        self._cuMemcpyHtoDAsync(target, source, size, stream)

    def _cuModuleLoadData(self, image):
        """A cubin serves the later GPUs of its own generation, under any driver of its major version or a later one."""
        is_cubin = image.startswith(b"\x7fELF")
        assert is_cubin or image.endswith(b"\0")
        arch, release, source = json.loads(image.rpartition(_NOTE)[2].rstrip(b"\0"))
        if is_cubin and release[0] > self._version[0]:
            raise Refused("INVALID_IMAGE")
        if not is_cubin and release > self._version:
            raise Refused("UNSUPPORTED_PTX_VERSION")
        if arch > self._arch or (is_cubin and arch // 10 != self._arch // 10):
            raise Refused("NO_BINARY_FOR_GPU" if is_cubin else "INVALID_PTX")
        return self._new(real.CUmodule, host_library(source))

    def _cuModuleGetFunction(self, module, name):
        library = self._get(real.CUmodule, module)
        launch = library[f"launch_{name.decode()}"]
        launch.restype = ctypes.c_char_p
        return self._new(real.CUfunction, (module, launch, library[f"count_{name.decode()}"]()))

    def _cuFuncSetAttribute(self, function, attribute, size):
        assert attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if size > DYNAMIC_BYTES:
            raise Refused("INVALID_VALUE")
        self._dynamic_bytes[int(function)] = size

    def _cuModuleUnload(self, module):
        self._delete(real.CUmodule, module)

    def _cuGetProcAddress(self, symbol, version, flags):
        """The function is called from native code, so the next call of any other raises what it finds wrong."""
        assert (symbol, flags) == (b"cuLaunchKernel", 0) and 4000 <= version <= self._cuDriverGetVersion()

        def launch(function, *rest):
            *shape, stream, pointers, extra = rest
            try:
                return self.cuLaunchKernel(real.CUfunction(function), *shape, real.CUstream(stream), pointers, extra)[0]
            except BaseException as error:
                self._raised.append(error)
                return real.CUresult.CUDA_ERROR_UNKNOWN

        self._native_launch = _LAUNCH(launch)
        return ctypes.cast(self._native_launch, ctypes.c_void_p).value

    def _cuLaunchKernel(self, function, *rest):
        *shape, shared_bytes, stream, pointers, extra = rest
        self.enqueue(stream, self._launch(function, shape, shared_bytes, pointers, extra))

    def _launch(self, function, shape, shared_bytes, pointers, extra):
        module, launch, count = self._get(real.CUfunction, function)
        assert shared_bytes == self._dynamic_bytes.get(int(function), 0)
        assert extra == 0 and all(type(number) is int for number in (*shape, pointers))
        assert all(0 < size <= most for size, most in zip(shape, (2**31 - 1, 65535, 65535, 1024, 1024, 64)))
        assert np.prod(shape[3:]) <= 1024
        # The driver copies the arguments during the call.
        values = [ctypes.c_uint64.from_address(each).value for each in (ctypes.c_uint64 * count).from_address(pointers)]

        def run():
            self._get(real.CUmodule, module)
            held = list(map(ctypes.c_uint64, values))
            args = (ctypes.c_uint64 * count)(*map(ctypes.addressof, held))
            fault = launch(args, (ctypes.c_uint * 6)(*shape), ctypes.c_uint64(next(self._numbers)))
            if fault in _FAULTS:
                self._sticky_error = _FAULTS[fault]
                raise Refused(self._sticky_error)
            assert fault is None, fault

        return run

    def _cuGraphCreate(self, flags):
        assert flags == 0
        return self._new(real.CUgraph, {})

    def _cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        """Nodes that do not depend on each other would run at once."""
        nodes, node = self._get(real.CUgraph, graph), _KernelNode.from_address(parameters.getPtr())
        assert list(map(int, dependencies[:count])) == list(nodes)[-1:] and not (node.kernel or node.context)
        handle, function = real.CUgraphNode(next(self._numbers)), real.CUfunction(node.function)
        nodes[int(handle)] = self._launch(function, list(node.shape), node.shared_bytes, node.pointers, node.extra)
        return handle

    def _cuGraphInstantiate(self, graph, flags):
        assert flags == 0
        return self._new(real.CUgraphExec, list(self._get(real.CUgraph, graph).values()))

    def _cuGraphDestroy(self, graph):
        self._delete(real.CUgraph, graph)

    def _cuGraphExecDestroy(self, executable):
        self._delete(real.CUgraphExec, executable)

    def _cuGraphLaunch(self, executable, stream):
        for work in self._get(real.CUgraphExec, executable):
            self.enqueue(stream, work)

    def _cuEventCreate(self, flags):
        assert flags == real.CUevent_flags.CU_EVENT_DEFAULT
        return self._new(real.CUevent, {})

    def _cuEventRecord(self, event, stream):
        state = self._get(real.CUevent, event)
        state["stream"] = stream
        self.enqueue(stream, lambda: state.update(time=time.perf_counter()))

    def _cuEventSynchronize(self, event):
        self._cuStreamSynchronize(self._get(real.CUevent, event)["stream"])

    def _cuEventElapsedTime(self, start, end):
        return (self._get(real.CUevent, end)["time"] - self._get(real.CUevent, start)["time"]) * 1e3

    def _cuEventDestroy(self, event):
        self._delete(real.CUevent, event)
