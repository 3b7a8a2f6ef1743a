"""Tracing for shapes alone, in which equal layers cost once. Torch takes milliseconds for a call on symbolic sizes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from treadle.frontend.torch.symbols import formula_of, layout_of

_PLAIN = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unrepeatable(Exception):
    """More than the layouts of a call's arguments may decide its result."""


class RepeatedCalls:
    """Answers a call on fake tensors that are laid out like an earlier call's with a twin of that one's result."""

    def __init__(self) -> None:
        self._results: dict[Hashable, FakeTensor] = {}

    def result(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        try:
            with torch._C.DisableTorchFunction():
                modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
                key = function, modes, torch.get_default_dtype(), _described((args, list(kwargs.items())), tensors)
        except _Unrepeatable:
            return function(*args, **kwargs)
        if key in self._results:
            return _twin(self._results[key])
        result = function(*args, **kwargs)
        is_new = _is_only_a_layout(result) and not any(result is each for each in tensors)
        if is_new and not has_free_unbacked_symbols(result):
            self._results[key] = _twin(result)  # the module may change the shape of its own in place
        return result


def _is_only_a_layout(x: Any) -> bool:
    return type(x) is FakeTensor and x.constant is None and x.layout == torch.strided


def _described(x: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that torch's tracing can tell of `x`. The tensors in it are added to `tensors`."""
    if isinstance(x, tuple | list):
        return type(x), *(_described(each, tensors) for each in x)
    if isinstance(x, slice):
        return slice, _described((x.start, x.stop, x.step), tensors)
    if isinstance(x, (*_PLAIN, torch.SymInt)):
        return type(x), formula_of(x)
    if not _is_only_a_layout(x):
        raise _Unrepeatable
    tensors.append(x)
    return x.requires_grad, layout_of(x)


def _twin(x: FakeTensor) -> FakeTensor:
    with torch._C.DisableTorchFunction(), in_kernel_invocation_manager(x.fake_mode):
        return FakeTensor(x.fake_mode, x, x.fake_device)
