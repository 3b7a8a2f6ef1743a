"""Calling a model on torch's tensors where they lie, at a cost that stays small with hundreds of weights."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch

from treadle import dtype as dt
from treadle.driver import Model
from treadle.errors import InputError
from treadle.frontend.torch.tensors import dtype_of, to_tensor
from treadle.ops.axes import inverse
from treadle.runtime.dlpack import device_array
from treadle.runtime.program import ALLOCATE
from treadle.target.registered import is_customized

Order: TypeAlias = list[int] | None
"""A tensor's axes as they lie in memory, which is how the model takes or gives them. None if that is row-major."""

_REMEMBERED_VIEWS = 8192


class _TorchInputError(InputError, RuntimeError):
    """Eager torch refuses an argument with a `RuntimeError`, and the code around a graph may expect one."""


class Caller:
    """`sources` has each input's position among the arguments, and `results` whether each output is a tensor.

    `updates` has, by the position of an output, that of the input which it may be written over.
    """

    def __init__(
        self,
        model: Model,
        sources: Sequence[tuple[int, Order]],
        results: Sequence[tuple[bool, Order]],
        updates: Mapping[int, int],
    ) -> None:
        self._model, self._sources, self._results, self._updates = model, sources, results, updates
        # Weights that torch has mapped from a safetensors file may start at any byte, and would be copied in each call.
        model._program.reads_unaligned = model.target.kind == "cpu" and not is_customized(model.target)

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        copies, arrays = {}, list[np.ndarray]()
        for (position, order), parameter in zip(self._sources, self._model.inputs):
            x = args[position]
            if not isinstance(x, torch.Tensor):
                arrays.append(np.array(x, dt.to_numpy(parameter.dtype)))
                continue
            x = x.permute(order) if order else x
            if not x.is_contiguous() or x.is_neg():
                x = copies[len(arrays)] = x.clone(memory_format=torch.contiguous_format)
            arrays.append(_view(x))
        updates = {output: source for output, source in self._updates.items() if source not in copies}
        try:
            if updates and (results := self._in_place(args, arrays, updates)):
                return results
            outputs = self._model._program.call(arrays, _Result.empty)
        except InputError as error:
            raise _TorchInputError(*error.args) from None
        return tuple([_as_result(array, *kind) for array, kind in zip(outputs, self._results)])

    def _in_place(
        self, args: Sequence[Any], arrays: Sequence[np.ndarray], updates: Mapping[int, int]
    ) -> tuple[Any, ...] | None:
        """None if the arguments are refused, as when one overlaps another that is to be changed."""
        program, numbers = self._model._program, range(len(self._results))
        try:
            call = program.prepare([*arrays, *(arrays[updates[n]] if n in updates else ALLOCATE for n in numbers)])
        except InputError:
            return None
        program.run(call)
        return tuple(
            args[self._sources[updates[n]][0]] if n in updates else _as_result(array, *kind)
            for n, array, kind in zip(numbers, call.given[len(arrays) :], self._results)
        )


class _Result(np.ndarray):
    """A view of a new tensor. Only one that torch has allocated itself can be resized."""

    tensor: torch.Tensor

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: np.dtype) -> "_Result":
        tensor = torch.empty(shape, dtype=_torch_dtype(dtype), device="cpu")
        result = _view(tensor).view(_Result)
        result.tensor = tensor
        return result


@lru_cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _view(tensor: torch.Tensor) -> np.ndarray:
    """Of a contiguous tensor, which the caller must keep alive."""
    return _array_at(tensor.data_ptr(), tensor.shape, tensor.dtype)


@lru_cache(maxsize=_REMEMBERED_VIEWS)
def _array_at(address: int, shape: torch.Size, dtype: torch.dtype) -> np.ndarray:
    if not address and shape.numel():
        raise _TorchInputError(f"a tensor of shape {list(shape)} has no memory behind it")
    return device_array(None, address, tuple(shape), None, dtype_of(dtype, "an argument"), False).view(np.ndarray)


def _as_result(array: np.ndarray, is_tensor: bool, order: Order) -> Any:
    """A tensor has the strides that torch gave it when tracing, which the code after it may rely on."""
    if not is_tensor:
        return array.item()
    tensor = array.tensor if isinstance(array, _Result) else to_tensor(array).clone()
    return tensor.permute(inverse(order)).detach() if order else tensor
