"""An OpenCL device with the limits of a small GPU, in front of the one that is present, which allows far more."""

import ctypes
import math
from contextlib import contextmanager
from functools import cache

import pytest

from support.gpu_runs import require_opencl
from treadle.runtime.gpu import opencl, opencl_kernels
from treadle.runtime.gpu.opencl_kernels import driver_function
from treadle.target import present_gpu

_WORD, _COUNT, _SIZES = ctypes.c_void_p, ctypes.c_uint, ctypes.POINTER(ctypes.c_size_t)
_ENQUEUE = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, _COUNT, _SIZES, _SIZES, _SIZES, _COUNT, _WORD, _WORD)


class _Facade:
    """An object with some attributes changed."""

    def __init__(self, inner, **changes):
        vars(self).update(changes, inner=inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@contextmanager
def small_gpu(kernel_threads=256, **changes):
    """`changes` are attributes of pyopencl's `Device`. `kernel_threads` is the work-group size of every kernel."""
    require_opencl()
    import pyopencl as cl

    real = present_gpu.opencl_choice()
    usual = {"type": cl.device_type.GPU, "name": "the small GPU", "max_work_group_size": 256, "max_compute_units": 20}
    device = _Facade(real, **usual | {"local_mem_size": 32 << 10, "max_work_item_sizes": [256, 256, 16]} | changes)

    def refuse(status):
        raise cl.LogicError(status)

    def buffer(context, flags, size):
        return cl.Buffer(context, flags, size) if size <= device.max_mem_alloc_size else refuse("INVALID_BUFFER_SIZE")

    def program(context, source):
        is_taken = "double" not in source or "cl_khr_fp64" in device.extensions
        return cl.Program(context, source) if is_taken else refuse("BUILD_PROGRAM_FAILURE")

    def kernel(program, name):
        def info(which, _):
            is_size = which == cl.kernel_work_group_info.WORK_GROUP_SIZE
            return kernel_threads if is_size else inner.get_work_group_info(which, real)

        return _Facade(inner := cl.Kernel(program, name), get_work_group_info=info)

    @_ENQUEUE
    def enqueue(*args):
        block = args[5][:3]
        if math.prod(block) > kernel_threads or any(map(int.__gt__, block, device.max_work_item_sizes)):
            return cl.status_code.INVALID_WORK_GROUP_SIZE
        return _ENQUEUE(driver_function("clEnqueueNDRangeKernel"))(*args)

    def function(name):
        return (
            ctypes.cast(enqueue, ctypes.c_void_p).value if name == "clEnqueueNDRangeKernel" else driver_function(name)
        )

    module = _Facade(
        cl,
        Context=lambda _: cl.Context([real]),
        CommandQueue=lambda context, _, properties: cl.CommandQueue(context, real, properties),
        Buffer=buffer,
        Program=program,
        Kernel=kernel,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(present_gpu, "opencl_choice", lambda: device)
        patch.setattr(opencl, "opencl_device", cache(lambda: opencl.OpenCLDevice(module, device)))
        patch.setattr(opencl_kernels, "driver_function", function)
        yield
