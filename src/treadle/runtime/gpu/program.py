"""Calling code whose kernels run on a GPU. The weights go to the device once, and intermediates never leave it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.runtime.dlpack import DeviceArray, require_plain_memory, with_plain_memory
from treadle.runtime.gpu import cuda, opencl
from treadle.runtime.gpu.code import Code
from treadle.runtime.gpu.device import Device, Memory
from treadle.runtime.gpu.session import Loaded, Session
from treadle.runtime.gpu.stubs import Stubs
from treadle.runtime.gpu.transfers import Transfer
from treadle.runtime.program import ALLOCATE, Call, Program, new_array
from treadle.runtime.signature import Parameter, Signature
from treadle.runtime.spares import Spares
from treadle.target import Target


def device_for(target: Target) -> Device:
    """Raises `TargetError` if there is none."""
    return cuda.cuda_device() if target.kind == "cuda" else opencl.opencl_device()


class GPUProgram(Program):
    """A call returns when the device has finished, so its results are ready on every stream."""

    takes_host_memory = False

    def __init__(
        self,
        objects: Sequence[bytes],
        signature: Signature,
        target: Target,
        threads: int,
        weights: Sequence[np.ndarray] = (),
        labels: Sequence[str] = (),
    ) -> None:
        self._codes = list(map(Code.from_bytes, objects))
        super().__init__([code.host for code in self._codes], signature, target, threads, weights, labels)
        self._loaded: Loaded | None = None
        self._device_weights: list[Memory] = []

    def load(self) -> None:
        device = device_for(self.target)
        super().load()
        with self._loading, device.current():
            if self._loaded is None:
                places = self.weight_places
                self._device_weights = [
                    _uploaded(device, segment, sorted({offset for owner, offset in places if owner == number}))
                    for number, segment in enumerate(self._weights)
                ]
                assert self._library is not None
                stubs = Stubs(self._codes, self._library.address)
                loaded = Loaded(device, self._main, device.load(self._codes), stubs, self._labels)
                self._sessions, self._loaded = Spares(partial(Session, loaded)), loaded

    def prepare(self, arguments: Sequence[Any]) -> Call:
        if self._loaded is None:
            self.load()
        pairs = zip(self.signature.parameters, arguments)
        borrowed = {index: array for index, pair in enumerate(pairs) if (array := self._borrow(*pair)) is not None}
        call = super().prepare([borrowed.get(index, argument) for index, argument in enumerate(arguments)])
        for index in borrowed:
            call.given[index] = arguments[index]
        call.fresh = [index for index, argument in enumerate(arguments) if argument is ALLOCATE]
        return call

    def _borrow(self, parameter: Parameter, argument: Any) -> np.ndarray | None:
        assert self._loaded is not None
        if parameter.is_scalar or argument is ALLOCATE or isinstance(argument, np.ndarray):
            return None
        if parameter.is_written:
            require_plain_memory(parameter.name, argument)
        array = self._loaded.device.borrow(parameter.name, with_plain_memory(argument), parameter.is_written)
        if array is not None and not (array.flags.aligned and (array.flags.c_contiguous or parameter.strides)):
            raise InputError(f"{parameter.name!r} is on the GPU, so it must be contiguous; pass a contiguous copy")
        return array

    def run(self, call: Call, times: np.ndarray | None = None) -> None:
        with self._on_device(call) as (session, slots, workspace):
            session.start(slots, workspace, times)

    def seconds(self, call: Call, number: int) -> float:
        assert self._loaded is not None
        with self._on_device(call) as (session, slots, workspace):

            def repeat() -> None:
                for _ in range(number):
                    session.start(slots, workspace)

            return self._loaded.device.seconds(repeat)

    @contextmanager
    def _on_device(self, call: Call) -> Iterator[tuple[Session, list[int], int]]:
        """Sends the arguments, and afterwards fetches the results. Gives the host function's slots and workspace."""
        assert self._loaded is not None
        device, parameters = self._loaded.device, self.signature.parameters
        with device.current():
            session, shelf = self._sessions.take()
            try:
                slots, transfers = self._send(session, call)
                workspace = session.memory["workspace"].reserve(call.layout.workspace_bytes)
                yield session, slots, workspace
                session.finish()
                for index, transfer in transfers.items():
                    if parameters[index].is_written:
                        transfer.fetch()
                for index, parameter in self._from_data:
                    offset, *shape = call.passed[index].tolist()
                    array = call.given[index] = new_array(parameter.name, tuple(shape), parameter.dtype)
                    if array.size:
                        device.download(array.reshape(-1).view(np.uint8), workspace + offset)
                device.wait()
            finally:
                self._sessions.put(session, shelf, session.end_call())
        for parameter, given, passed in zip(parameters, call.given, call.passed):
            if parameter.is_written and given is not passed and not isinstance(passed, DeviceArray):
                given[...] = passed

    def _send(self, session: Session, call: Call) -> tuple[list[int], dict[int, Transfer]]:
        assert self._loaded is not None
        parameters, slots, transfers = self.signature.parameters, list(call.slots), {}
        reports = {index for index, _ in self._from_data}  # the host's code writes those
        for index, parameter in enumerate(parameters):
            if not parameter.is_scalar and index not in reports:
                transfer = transfers[index] = Transfer(self._loaded.device, call.passed[index], session.memory[index])
                slots[index] = transfer.address - call.layout.offset_bytes[index]
                if index not in call.fresh:
                    transfer.send()
        slots[len(parameters) : len(parameters) + len(self._weights)] = (each.address for each in self._device_weights)
        return slots, transfers


def _uploaded(device: Device, segment: np.ndarray, starts: Sequence[int]) -> Memory:
    memory = Memory(device)
    memory.reserve(segment.nbytes, starts)
    if segment.nbytes:
        device.upload(memory.address, segment.reshape(-1).view(np.uint8))
        device.wait()
    return memory
