"""In place of `cuda.bindings.driver`. Like a GPU it works only when it is waited for, so a missing wait shows."""

import ctypes
import ctypes.util
import inspect
import itertools
import threading
import time
from collections import Counter

import numpy as np
import pytest
from cuda.bindings import driver as real

from support.emulated_cuda.kernels import DYNAMIC_BYTES, host_library

_MEMORY_BYTES = 1 << 32
_GUARD = 256
_JUNK = 0xFF  # as a float it is NaN


class Refused(Exception):
    """With the name of the status to return."""


def _require_acceptable(function, args):
    """The real bindings convert their arguments before they look for the driver, so with none they can be asked."""
    inspect.signature(function).bind(*args)
    if not ctypes.util.find_library("cuda"):
        with pytest.raises(RuntimeError):
            function(*args)


class Driver:
    """`sources` has the text of each cubin and PTX that it can load. `calls` counts the calls of each function."""

    def __init__(self):
        self.sources, self.calls = {}, Counter()
        self.allocations, self._objects, self._dynamic_bytes = {}, {}, {}
        self._numbers, self._thread, self._lock = itertools.count(16), threading.local(), threading.RLock()

    def __getattr__(self, name):
        original = getattr(real, name)
        if not name.startswith("cu"):
            return original

        def call(*args):
            if name not in self.calls:
                _require_acceptable(original, args)
            self.calls[name] += 1
            needs_context = not name.startswith(("cuInit", "cuDevice", "cuCtxPush"))
            assert not needs_context or getattr(self._thread, "depth", 0), f"{name} without a current context"
            try:
                with self._lock:
                    result = getattr(type(self), "_" + name)(self, *args)
            except Refused as refusal:
                return getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), None
            return (real.CUresult.CUDA_SUCCESS,) if result is None else (real.CUresult.CUDA_SUCCESS, result)

        return call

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

    def _cuMemFree(self, address):
        for (kind, _), stream in list(self._objects.items()):
            if kind is real.CUstream:
                self._drain(stream)
        del self.allocations[int(address)]

    def _cuStreamCreate(self, flags):
        assert flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING
        return self._new(real.CUstream, {"work": [], "captured": None})

    def enqueue(self, stream, work):
        state = self._get(real.CUstream, stream)
        state["work" if state["captured"] is None else "captured"].append(work)

    def _drain(self, state):
        while state["work"]:
            state["work"].pop(0)()

    def _cuStreamSynchronize(self, stream):
        assert self._get(real.CUstream, stream)["captured"] is None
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
        if image not in self.sources:
            raise Refused("NO_BINARY_FOR_GPU")
        return self._new(real.CUmodule, host_library(self.sources[image]))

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

    def _cuLaunchKernel(self, function, *rest):
        *shape, shared_bytes, stream, pointers, extra = rest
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
            assert fault is None, fault

        self.enqueue(stream, run)

    def _cuStreamBeginCapture(self, stream, mode):
        assert isinstance(mode, real.CUstreamCaptureMode) and self._get(real.CUstream, stream)["captured"] is None
        self._get(real.CUstream, stream)["captured"] = []

    def _cuStreamEndCapture(self, stream):
        state = self._get(real.CUstream, stream)
        captured, state["captured"] = state["captured"], None
        return self._new(real.CUgraph, list(captured))

    def _cuGraphInstantiate(self, graph, flags):
        assert flags == 0
        return self._new(real.CUgraphExec, self._get(real.CUgraph, graph))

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
