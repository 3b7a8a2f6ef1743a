"""An OpenCL device, through pyopencl.

OpenCL's buffers have no addresses, but the host's code computes with them. So each allocation is given a range of
made-up ones, and an address goes to a kernel as its buffer and an offset. A buffer's size has a cap, which may be a
quarter of the device's memory, so an allocation for many arrays is cut into several buffers between them.
"""

from __future__ import annotations

import itertools
import re
import sys
import warnings
import weakref
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.errors import InputError, TargetError, require_extra
from treadle.runtime.dlpack import device_array
from treadle.runtime.gpu.code import Code
from treadle.runtime.gpu.device import Device, DriverError, Kernels, parameter_types
from treadle.runtime.gpu.opencl_kernels import OpenCLKernels
from treadle.target.present_gpu import opencl_choice

_RANGE = 1 << 41
"""A buffer begins in the middle of its range, since the address of an array with an offset lies before it."""
_RANGES = 1 << 21


@cache
def opencl_device() -> OpenCLDevice:
    return OpenCLDevice(require_extra("pyopencl", "opencl", "running OpenCL"), opencl_choice())


class _Pieces(NamedTuple):
    """The buffers of one allocation, and the offset at which each begins."""

    starts: Sequence[int]
    buffers: Sequence[Any]


_NO_PIECES = _Pieces([0], [None])
"""An empty array has no buffer."""


@dataclass(eq=False)
class _Loan:
    """A caller's buffer has addresses for as long as this lasts."""

    address: int


class OpenCLDevice(Device):
    """`pyopencl.array.Array`s that are made with its `queue` are passed without a copy."""

    def __init__(self, cl: Any, device: Any) -> None:
        self._cl, self._device = cl, device
        with self.current():
            self._context = cl.Context([device])
            self.queue = cl.CommandQueue(self._context, device, cl.command_queue_properties.PROFILING_ENABLE)
        self._allocations: dict[int, _Pieces] = {}
        self._loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()
        self._numbers = itertools.cycle(range(1, _RANGES))

    @contextmanager
    def current(self) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise DriverError(f"OpenCL failed on {self._device.name}: {error}") from None

    def load(self, codes: Sequence[Code]) -> Kernels:
        programs = [(self._build(code), code.kernels) for code in codes if code.kernels]
        kernels = [self._cl.Kernel(program, record["name"]) for program, records in programs for record in records]
        types = parameter_types([record for code in codes for record in code.kernels])
        return OpenCLKernels(self._cl, self._device, self.queue, kernels, types, self._locate_all)

    def _build(self, code: Code) -> Any:
        cl, device, source = self._cl, self._device, code.portable.decode()
        self._require_float64(source)
        rounds = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if rounds else [])]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self._context, source).build(options)

    def _require_float64(self, source: str) -> None:
        """Some drivers would take the source, and compute its doubles as floats."""
        if "cl_khr_fp64" in source and "cl_khr_fp64" not in self._device.extensions.split():
            kernels = re.findall(r"^__kernel .*?void (\w+)\((.*?)^}", source, re.DOTALL | re.MULTILINE)
            name = next((name for name, text in kernels if re.search(r"\bdouble\b", text)), kernels[0][0])
            raise TargetError(
                f"{name} computes in float64, which {self._device.name} lacks. Scans, long scatter-adds and "
                'some norms accumulate in it even for float32. Choose another with PYOPENCL_CTX, or use target="cpu"'
            )

    def allocate(self, size: int, starts: Sequence[int] = ()) -> int | None:
        if size > min(self._device.global_mem_size, _RANGE // 2):
            return None
        cuts, flags = self._cuts(size, starts), self._cl.mem_flags.READ_WRITE
        try:
            buffers = [self._cl.Buffer(self._context, flags, end - start) for start, end in itertools.pairwise(cuts)]
        except self._cl.MemoryError:
            return None
        return self._register(_Pieces(cuts[:-1], buffers))

    def _cuts(self, size: int, starts: Sequence[int]) -> list[int]:
        """From 0 to `size`, as few as keep each buffer within the cap."""
        cuts, cap = [0], self._device.max_mem_alloc_size
        for start, end in itertools.pairwise([0, *starts, size]):
            if end - start > cap:
                raise InputError(
                    f"this call needs {end - start:,} bytes in one piece, for an array or for its intermediates, but a "
                    f"buffer on {self._device.name} holds at most {cap:,}"
                )
            if end - cuts[-1] > cap:
                cuts.append(start)
        return [*cuts, size]

    def _register(self, pieces: _Pieces) -> int:
        number = next(number for number in self._numbers if number not in self._allocations)
        self._allocations[number] = pieces
        return number * _RANGE + _RANGE // 2

    def free(self, address: int) -> None:
        del self._allocations[address // _RANGE]

    def _locate(self, address: int) -> tuple[Any, int]:
        starts, buffers = self._allocations.get(address // _RANGE) or _NO_PIECES
        offset = address % _RANGE - _RANGE // 2
        index = max(bisect(starts, offset) - 1, 0)
        return buffers[index], offset - starts[index]

    def _locate_all(self, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `_locate`, with each buffer's handle."""
        pieces = []
        for number in np.unique(addresses // _RANGE).tolist():
            middle = number * _RANGE + _RANGE // 2
            for start, buffer in zip(*self._allocations.get(number) or _NO_PIECES):
                lowest = middle + start if start else number * _RANGE
                pieces.append((lowest, middle + start, buffer.int_ptr if buffer else 0))
        lowest_addresses, origins, handles = np.array(pieces, np.int64).reshape(-1, 3).T
        places = np.searchsorted(lowest_addresses, addresses, "right") - 1
        return handles[places], addresses - origins[places]

    def upload(self, address: int, source: np.ndarray) -> None:
        done = 0
        while done < source.size:
            buffer, offset = self._locate(address + done)
            part = source[done : done + buffer.size - offset]
            self._cl.enqueue_copy(self.queue, buffer, part, dst_offset=offset)
            done += part.size

    def download(self, target: np.ndarray, address: int) -> None:
        buffer, offset = self._locate(address)
        self._cl.enqueue_copy(self.queue, target, buffer, src_offset=offset)

    def copy(self, target: int, source: int, size: int) -> None:
        (to, to_offset), (origin, offset) = self._locate(target), self._locate(source)
        self._cl.enqueue_copy(self.queue, to, origin, byte_count=size, src_offset=offset, dst_offset=to_offset)

    def wait(self) -> None:
        self.queue.finish()

    def seconds(self, work: Callable[[], object]) -> float:
        start = self._cl.enqueue_marker(self.queue)
        work()
        end = self._cl.enqueue_marker(self.queue)
        end.wait()
        return (end.profile.end - start.profile.end) / 1e9

    def borrow(self, name: str, value: Any, is_written: bool) -> np.ndarray | None:
        is_array = isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ()))
        if not is_array:
            return None
        if value.context != self._context or not isinstance(value.base_data, self._cl.Buffer | None):
            raise InputError(f"{name!r} is not in a buffer of Treadle's OpenCL context; make it with Treadle's queue")
        value.finish()
        buffer: Any = value.base_data
        loan = value.size and self._loans.get(buffer.int_ptr)  # one for each buffer, so that overlaps show
        if loan is None:
            loan = self._loans[buffer.int_ptr] = _Loan(self._register(_Pieces([0], [buffer])))
            weakref.finalize(loan, self.free, loan.address)
        address = loan.address + value.offset if loan else 0
        return device_array(loan, address, value.shape, value.strides, dt.canonical(value.dtype), False)
