"""Tracing a buffer as itself when the module reaches it through a list or another object, such as a `StaticCache`.

`torch.export` replaces only the module's own attributes. It would take the same tensor elsewhere for a constant, and
really change it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


@contextmanager
def following_aliases(module: torch.nn.Module) -> Iterator[None]:
    """Within the `with` statement, `module` is to be exported."""
    buffers, entered = dict(module.named_buffers()), ExitStack()

    if not buffers:  # hooks turn some of torch's layers from their fast paths
        yield
        return

    def enter(*_: Any) -> None:
        entered.enter_context(_StandIns({id(real): module.get_buffer(name) for name, real in buffers.items()}))

    with (
        entered,
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(lambda *_: entered.close(), always_call=True),
    ):
        yield


class _StandIns(TorchFunctionMode):
    """Has what torch traces in the place of each buffer, by the id of that."""

    def __init__(self, stand_ins: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not self._has_buffer((*args, *kwargs.values())):
            return function(*args, **kwargs)
        traced, keywords = pytree.tree_map(lambda x: self._stand_ins.get(id(x), x), (args, kwargs))
        result = function(*traced, **keywords)
        return args[0] if args and result is traced[0] else result  # `+=` stores what it returns

    def _has_buffer(self, x: Any) -> bool:
        return any(map(self._has_buffer, x)) if type(x) in (tuple, list) else id(x) in self._stand_ins
