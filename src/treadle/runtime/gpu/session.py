"""One call in flight on a device: its memory, and the launches that the host's code asks for.

The host's code is native, and calls back for each launch. Unless it has read a value from the device, the same
arguments always give the same launches, so they are kept, and later calls start them without running it.
"""

from __future__ import annotations

import ctypes
import struct
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.errors import InputError
from treadle.runtime.gpu.device import Device, Launch, Memory
from treadle.runtime.pool import Context
from treadle.runtime.program import FUNCTION, failure_message, with_values

_SLOTS = ctypes.POINTER(ctypes.c_int64)
_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, _SLOTS, ctypes.c_int64)
_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, _SLOTS)
_SLOT_WORDS = 5
_REMEMBERED_CALLS = 32


class LoadedKernel(NamedTuple):
    handle: Any
    types: Sequence[str]
    first_message: int | None


@dataclass(frozen=True)
class Loaded:
    """A program on a device. `kernels` are by the addresses of their stubs, and `labels` name the model's steps."""

    device: Device
    main: Callable[..., int]
    kernels: Mapping[int, LoadedKernel]
    reader: int | None
    reads: Sequence[int]
    messages: Sequence[str]
    labels: Sequence[str]


class Session:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._device = loaded, loaded.device
        self.memory: dict[object, Memory] = defaultdict(lambda: Memory(loaded.device))
        self._slot = self.memory["error slot"].reserve(8 * _SLOT_WORDS)
        self._clear_slot()
        self._recordings: dict[tuple[int, ...], Callable[[], None]] = {}
        self._pending: list[Launch] = []
        self._times: np.ndarray | None = None
        self._step, self._is_repeatable = -1, False

    def start(self, slots: Sequence[int], workspace: int, times: np.ndarray | None = None) -> None:
        """Gives the device the work of one call. Each step adds its nanoseconds, and 1, to its row of `times`."""
        key = (workspace, *slots)
        if times is None and key in self._recordings:
            return self._recordings[key]()
        self._pending, self._times, self._step, self._is_repeatable = [], times, -1, times is None
        self._run_host(slots, workspace)
        launches = self._flush()
        if self._is_repeatable:
            if len(self._recordings) >= _REMEMBERED_CALLS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = launches

    def finish(self) -> None:
        """Waits for the device, and raises the error of the first check that has failed there."""
        if not self._loaded.messages:
            return self._device.wait()
        slot = np.empty(_SLOT_WORDS, np.int64)
        self._device.download(slot.view(np.uint8), self._slot)
        has_failed, number, *values = slot.tolist()
        if has_failed:
            self._clear_slot()
            step, message = divmod(number, len(self._loaded.messages))
            raise InputError(self._place(step - 1) + with_values(self._loaded.messages[message], values))

    def end_call(self) -> int:
        """The bytes of the largest piece of memory that the call has needed."""
        needed = max(memory.needed for memory in self.memory.values())
        for memory in self.memory.values():
            memory.needed = 0
        return needed

    def _clear_slot(self) -> None:
        zeros = np.zeros(8 * _SLOT_WORDS, np.uint8)
        self._device.upload(self._slot, zeros)
        self._device.wait()

    def _place(self, step: int) -> str:
        return f"{self._loaded.labels[step]}: " if step >= 0 else ""

    def _run_host(self, slots: Sequence[int], workspace: int) -> None:
        raised: list[BaseException] = []

        def catching(callback: Callable[..., int]) -> Callable[..., int]:
            def call(*args: Any) -> int:
                try:
                    return callback(*args)
                except BaseException as error:  # it cannot pass through native code
                    raised.append(error)
                    return 1

            return call

        callbacks = _LAUNCH(catching(self._on_call)), _ALLOCATE(catching(self._on_allocate))
        # `ctypes.cast` would make a cycle, and a dropped session would keep its memory until that is collected.
        launch, allocate = (ctypes.c_void_p.from_buffer(callback).value for callback in callbacks)
        context = Context(launch=launch, allocate=allocate, threads=1)
        if self._loaded.main(context, workspace, (ctypes.c_int64 * len(slots))(*slots)):
            self.finish()  # a kernel may have failed earlier
            raise raised[0] if raised else InputError(self._place(self._step) + failure_message(context))

    def _on_call(self, context: int, function: int, workspace: int | None, args: Any, number: int) -> int:
        if kernel := self._loaded.kernels.get(function):
            self._launch(kernel, args)
        elif function == self._loaded.reader:
            self._flush()
            self.finish()
            self._is_repeatable = False
            self._device.download(np.ctypeslib.as_array((ctypes.c_uint8 * args[2]).from_address(args[1])), args[0])
        else:
            self._step = number - bisect(self._loaded.reads, number)
            if status := FUNCTION(function)(Context.from_address(context), workspace, args):
                return status
            if self._times is not None:
                launches, self._pending = self._device.prepare(self._pending), []
                self._times[self._step] += int(self._device.seconds(launches) * 1e9), 1
            self._step = -1
        return 0

    def _on_allocate(self, context: int, block: int, size: int, result: Any) -> int:
        self._flush()  # what is pending may use the memory that is about to be replaced
        self._is_repeatable = False
        result[0] = self.memory["block", block].reserve(size)
        return 0

    def _launch(self, kernel: LoadedKernel, args: Any) -> None:
        grid, block = tuple(args[:3]), tuple(args[3:6])
        if min(*grid, *block) > 0:
            values = tuple(map(_argument, kernel.types, args[6 : 6 + len(kernel.types)]))
            first = (self._step + 1) * len(self._loaded.messages) + (kernel.first_message or 0)
            slot = None if kernel.first_message is None else (self._slot, first)
            self._pending.append(Launch(kernel.handle, grid, block, values, slot))

    def _flush(self) -> Callable[[], None]:
        launches, self._pending = self._device.prepare(self._pending), []
        launches()
        return launches


def _argument(dtype: str, slot: int) -> int | np.generic:
    """The host passes every integer in 64 bits, and every float as a double."""
    if dtype == dt.HANDLE:
        return slot
    value = struct.unpack("d", struct.pack("q", slot))[0] if dtype in dt.FLOATS else dt.represent(slot, dtype)
    return dt.to_numpy(dtype).type(value)
