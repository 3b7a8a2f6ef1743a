"""One call in flight on a device: its memory, and the launches that the host's code asks for.

The host's code is native, and so is what records its launches. They are started in batches: at its end, or when it
needs a value from the device or more memory. If it has needed neither, the same arguments always give the same
launches, so they are kept, and later calls start them without running it.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.runtime.gpu.device import Device, Kernels, Memory
from treadle.runtime.gpu.launching import RecordingContext, recording_launch
from treadle.runtime.gpu.stubs import Stubs
from treadle.runtime.program import address_of, failure_message, with_values

_SLOTS = ctypes.POINTER(ctypes.c_int64)
_NOTIFY = ctypes.CFUNCTYPE(ctypes.c_int32, _SLOTS)
_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, _SLOTS)
_SLOT_WORDS = 5
_BATCH_LAUNCHES = 1024
_REMEMBERED_CALLS, _REMEMBERED_BATCHES = 32, 16

Batch = Callable[[], None]


@dataclass(frozen=True)
class Loaded:
    """A program on a device. `labels` name the model's steps."""

    device: Device
    main: Callable[..., int]
    kernels: Kernels
    stubs: Stubs
    labels: Sequence[str]


class Session:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._device, stubs = loaded, loaded.device, loaded.stubs
        self.memory: dict[object, Memory] = defaultdict(lambda: Memory(loaded.device))
        self._slot = self.memory["error slot"].reserve(8 * _SLOT_WORDS)
        self._clear_slot()
        self._rows = np.zeros((_BATCH_LAUNCHES, stubs.row_words), np.int64)
        self._context = RecordingContext(
            launch=recording_launch(),
            threads=1,
            stubs=address_of(stubs.addresses),
            lengths=address_of(stubs.lengths),
            stub_count=len(stubs.addresses),
            end=address_of(self._rows) + self._rows.nbytes,
            row_bytes=self._rows.strides[0],
        )
        self._recordings: dict[tuple[int, ...], list[Batch]] = {}
        self._recording: list[Batch] | None = None
        """The batches of this call so far, unless it cannot be repeated."""
        self._times: np.ndarray | None = None

    def start(self, slots: Sequence[int], workspace: int, times: np.ndarray | None = None) -> None:
        """Gives the device the work of one call. Each step adds its nanoseconds, and 1, to its row of `times`."""
        key = (workspace, *slots)
        if times is None and key in self._recordings:
            for batch in self._recordings[key]:
                batch()
            return
        self._recording, self._times = [] if times is None else None, times
        self._run_host(slots, workspace)
        self._flush()
        if self._recording is not None:
            if len(self._recordings) >= _REMEMBERED_CALLS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = self._recording

    def finish(self) -> None:
        """Waits for the device, and raises the error of the first check that has failed there."""
        if not self._loaded.stubs.messages:
            return self._device.wait()
        slot = np.empty(_SLOT_WORDS, np.int64)
        self._device.download(slot.view(np.uint8), self._slot)
        has_failed, number, *values = slot.tolist()
        if has_failed:
            self._clear_slot()
            step, message = self._loaded.stubs.failed_check(number)
            raise InputError(self._place(step) + with_values(message, values))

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

    @property
    def _step(self) -> int:
        return self._loaded.stubs.step(self._context.call_index)

    def _run_host(self, slots: Sequence[int], workspace: int) -> None:
        context, raised = self._context, list[BaseException]()

        def catching(method: Callable[..., None]) -> Callable[..., int]:
            def call(*args: Any) -> int:
                try:
                    method(*args)
                except BaseException as error:  # it cannot pass through native code
                    raised.append(error)
                    return 1
                return 0

            return call

        callbacks = {
            "allocate": _ALLOCATE(catching(self._on_allocate)),
            "on_read": _NOTIFY(catching(self._on_read)),
            "on_full": _NOTIFY(catching(lambda _: self._flush())),
            "on_step": _NOTIFY() if self._times is None else _NOTIFY(catching(self._on_step)),
        }
        for field, callback in callbacks.items():
            # `ctypes.cast` would make a cycle, and a dropped session would keep its memory until that is collected.
            setattr(context, field, ctypes.c_int64.from_buffer(callback).value)
        context.call_index, context.next_row = -1, address_of(self._rows)
        if self._loaded.main(context, workspace, (ctypes.c_int64 * len(slots))(*slots)):
            self.finish()  # a kernel may have failed earlier
            raise raised[0] if raised else InputError(self._place(self._step) + failure_message(context))

    def _on_read(self, args: Any) -> None:
        self._recording = None
        self._flush()
        self.finish()
        self._device.download(np.ctypeslib.as_array((ctypes.c_uint8 * args[2]).from_address(args[1])), args[0])

    def _on_allocate(self, context: int, block: int, size: int, result: Any) -> None:
        self._recording = None
        self._flush()  # what is pending may use the memory that is about to be replaced
        result[0] = self.memory["block", block].reserve(size)

    def _on_step(self, args: Any) -> None:
        assert self._times is not None
        self._flush()
        self._times[self._step, 1] += 1

    def _flush(self) -> None:
        """Starts the launches that are pending."""
        context, first_row = self._context, address_of(self._rows)
        rows, context.next_row = self._rows[: (context.next_row - first_row) // context.row_bytes], first_row
        if not len(rows):
            return
        batch = self._loaded.kernels.prepare(self._loaded.stubs.launches(rows, self._slot))
        if self._times is not None and self._step >= 0:
            self._times[self._step, 0] += int(self._device.seconds(batch) * 1e9)
        else:
            batch()
        if self._recording is not None:
            self._recording = [*self._recording, batch] if len(self._recording) < _REMEMBERED_BATCHES else None
