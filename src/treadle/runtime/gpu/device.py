"""What a program asks of a GPU's driver. Work runs in the order in which it is given, and addresses are integers."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError, TargetError
from treadle.runtime.gpu.code import Code, KernelRecord

ARGUMENT_ALIGNMENT = 32
"""Kernels take it that every array begins at a multiple of this, so that they can load vectors and matrix tiles."""
ERROR_SLOT = "error slot"
"""In place of a dtype: the address at which a failed check is reported."""


class DriverError(TargetError):
    """A call of the driver has failed. After some failures, such as a kernel's crash, so does every later one."""


class Launches(NamedTuple):
    """Each array has a row for each launch. `numbers` say which of a program's kernels it is of.

    `args` are laid out as `parameter_types` says, each in the lowest bytes of an int64.
    """

    numbers: np.ndarray
    grids: np.ndarray
    blocks: np.ndarray
    args: np.ndarray


def parameter_types(records: Sequence[KernelRecord]) -> np.ndarray:
    """A row of dtypes for each kernel, filled up with "". One that can fail ends with `ERROR_SLOT` and an int64."""
    types = np.full((len(records), 2 + max((len(record["types"]) for record in records), default=0)), "", object)
    for row, record in zip(types, records):
        own = [*record["types"], *((ERROR_SLOT, "int64") if record["messages"] else ())]
        row[: len(own)] = own
    return types


class Kernels(ABC):
    """Those of a program, on a device, in the order of its codes."""

    @abstractmethod
    def prepare(self, launches: Launches) -> Callable[[], None]:
        """A function that starts the launches each time that it is called. Neither runs Python for each of them."""


class Device(ABC):
    """Every method but `current` and `free` must be called within `current`."""

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def load(self, codes: Sequence[Code]) -> Kernels: ...

    @abstractmethod
    def allocate(self, size: int, starts: Sequence[int] = ()) -> int | None:
        """None if there is not that much memory. It is for one array, or for those at the sorted offsets `starts`."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, source: np.ndarray) -> None:
        """`source` is a flat array of bytes. It must not change until the next `wait` or `download`."""

    @abstractmethod
    def download(self, target: np.ndarray, address: int) -> None:
        """Returns when the bytes are there."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def seconds(self, work: Callable[[], object]) -> float:
        """The time between the device's events before and after what `work` gives it."""

    @abstractmethod
    def borrow(self, name: str, value: Any, is_written: bool) -> np.ndarray | None:
        """A `DeviceArray` for an argument that is in this device's memory, and None for one in the host's."""


class Memory:
    """Some of a device's memory, which grows to the largest size asked of it, and is freed with this object.

    When it has to grow a little it takes some more, or a size that rises at each call would reallocate at each.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._size, self.address = device, -1, 0
        self.needed = 0
        """The largest size asked of it since its owner cleared this."""
        self._release: Callable[[], object] = lambda: None

    def reserve(self, size: int, starts: Sequence[int] = ()) -> int:
        self.needed = max(self.needed, size)
        if not 0 <= size <= self._size:
            self._device.wait()
            self._release()
            roomy, self._size = self._size + self._size // 4, -1
            with suppress(InputError):  # one buffer may hold `size`, and not that
                if 0 <= size < roomy and self._allocate(roomy, starts):
                    return self.address
            if size < 0 or not self._allocate(size, starts):
                raise InputError(f"this call needs {size % 2**64:,} bytes of the device's memory, which is too much")
        return self.address

    def _allocate(self, size: int, starts: Sequence[int]) -> bool:
        if (address := self._device.allocate(max(size, 1), starts)) is None:
            return False
        self._size, self.address = size, address
        self._release = release = weakref.finalize(self, self._device.free, address)
        release.atexit = False  # the driver may be gone by then
        return True
