"""Launching OpenCL kernels, by native calls of the driver that pyopencl has loaded.

A kernel takes each address as a buffer. The offsets in those buffers follow all its other arguments.
"""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.errors import TargetError
from treadle.platform import system
from treadle.runtime.gpu.device import ERROR_SLOT, DriverError, Kernels, Launches
from treadle.runtime.gpu.launching import Failure, addresses_in, call_each, call_table

Locate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From addresses to the handles of their buffers, and their offsets in those."""


@cache
def driver_function(name: str) -> int:
    """It is looked for through pyopencl's extension, which may have brought a loader of its own."""
    from pyopencl import _cl

    if address := system.find_symbol(name, [ctypes.CDLL(_cl.__file__)]):
        return address
    raise TargetError(f"the OpenCL library that pyopencl uses has no {name}")


class OpenCLKernels(Kernels):
    """`kernels` are pyopencl's, and `types` their `parameter_types`."""

    def __init__(
        self, cl: Any, device: Any, queue: Any, kernels: Sequence[Any], types: np.ndarray, locate: Locate
    ) -> None:
        self._cl, self._device, self._queue, self._kernels, self._locate = cl, device, queue, kernels, locate
        for kernel in kernels:
            shared = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)
            self._require_at_most(kernel, shared, device.local_mem_size, "bytes of shared memory", "max-shared-bytes")
        self._handles = np.array([kernel.int_ptr for kernel in kernels], np.int64)
        self._is_buffer = (types == dt.HANDLE) | (types == ERROR_SLOT)
        sizes = np.where(self._is_buffer, 8, 0)
        for dtype in dt.BITS:
            sizes[types == dtype] = dt.itemsize(dtype)
        self._sizes = np.hstack([sizes, np.where(types == dt.HANDLE, 8, 0)])
        """The bytes of each argument and then of each offset, or 0 where there is none."""
        self._positions = np.cumsum(self._sizes > 0, axis=1) - 1
        self._setting_arguments = threading.Lock()

    def prepare(self, launches: Launches) -> Callable[[], None]:
        numbers, grids, blocks, args = launches
        offsets, is_buffer = np.zeros_like(args), self._is_buffer[numbers]
        args[is_buffer], offsets[is_buffer] = self._locate(args[is_buffer])
        values, shapes = np.hstack([args, offsets]), np.hstack([grids * blocks, blocks])
        rows, columns = np.nonzero(self._sizes[numbers])
        kernels, places = self._handles[numbers], (numbers[rows], columns)
        arguments = kernels[rows], self._positions[places], self._sizes[places], addresses_in(values)[rows, columns]
        settings = call_table(driver_function("clSetKernelArg"), len(rows), *arguments)
        ranges = 3, 0, *addresses_in(shapes)[:, ::3].T  # axes, no offset, all the threads, and a block's
        enqueue = driver_function("clEnqueueNDRangeKernel")
        enqueues = call_table(enqueue, len(numbers), self._queue.int_ptr, kernels, *ranges)
        ends = np.searchsorted(rows, np.arange(len(numbers)), "right")
        calls = np.insert(settings, ends, enqueues, axis=0)

        def start(_pointed_to: object = (values, shapes)) -> None:
            with self._setting_arguments:
                failure = call_each(calls)
            if failure:
                launch = np.searchsorted(ends + np.arange(len(ends)), failure.row)
                self._explain(failure, self._kernels[numbers[launch]], blocks[launch].tolist())

        return start

    def _explain(self, failure: Failure, kernel: Any, block: Sequence[int]) -> None:
        """A kernel's own limit falls as it takes more registers. Some drivers allow more, so it is asked for late."""
        own = kernel.get_work_group_info(self._cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        self._require_at_most(kernel, math.prod(block), own, "threads in a block", "max-threads-per-block")
        for axis, need, most in zip("xyz", block, self._device.max_work_item_sizes):
            self._require_at_most(kernel, need, most, f"threads along {axis}", "max-threads-per-block")
        status = self._cl.status_code.to_string(failure.status, "error %d")
        raise DriverError(f"OpenCL failed on {self._device.name}: {kernel.function_name} gave {status}")

    def _require_at_most(self, kernel: Any, need: int, most: int, what: str, option: str) -> None:
        if need > most:
            raise TargetError(
                f"{kernel.function_name} needs {need:,} {what}, but {self._device.name} allows it {most:,}; "
                f'compile with target="opencl --{option}={most}"'
            )
