"""Checking the arguments of a step against its primitive's annotations, so that a wrong type is a refusal too."""

import inspect
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from treadle.ir.expr import Buffer, Const
from treadle.scheduling.handles import BlockRV, LoopRV
from treadle.scheduling.tree import Refusal

_WORDS = {
    BlockRV: "a block",
    Buffer: "a buffer",
    Callable: "a function",
    LoopRV: "a loop",
    NoneType: "None",
    bool: "True or False",
    float: "a number",
    int: "an integer",
    str: "a string",
}


def plain(value: Any, depth: int = 3) -> Any:
    """An argument as a trace keeps it: copied, and with NumPy's and the IR's numbers as Python's."""
    if value is None or type(value) in (BlockRV, LoopRV, int, str):
        return value
    if isinstance(value, list | tuple) and depth:
        return (list if isinstance(value, list) else tuple)(plain(item, depth - 1) for item in value)
    if isinstance(value, dict) and depth:
        return {key: plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, Const):
        return value.value
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return float(value)
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


class Parameters:
    """What a primitive takes, after the state."""

    def __init__(self, primitive: Callable[..., Any]) -> None:
        self._signature = inspect.Signature(list(inspect.signature(primitive).parameters.values())[1:])
        self._usage = f"Its parameters are: {', '.join(self._signature.parameters)}."

    @property
    def names(self) -> list[str]:
        return list(self._signature.parameters)

    def __len__(self) -> int:
        return len(self._signature.parameters)

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Refusal(str(error), advice=self._usage) from None
        for name, value in given.items():
            parameter = self._signature.parameters[name]
            for each in value if parameter.kind is parameter.VAR_POSITIONAL else (value,):
                if not _fits(each, parameter.annotation):
                    found = _WORDS[type(each)] if isinstance(each, BlockRV | LoopRV) else reprlib.repr(each)
                    raise Refusal(f"{name} must be {_in_words(parameter.annotation)}, not {found}", advice=self._usage)


def _fits(value: Any, annotation: Any) -> bool:
    if annotation in (int, bool):
        return type(value) is annotation or (annotation is bool and type(value) is int)
    if annotation is float:
        return type(value) in (int, float)
    if type(annotation) is type:
        return isinstance(value, annotation)
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is Callable:
        return callable(value)
    if not isinstance(value, list | tuple):
        return False
    if origin is tuple:
        return len(value) == len(parts) and all(map(_fits, value, parts))
    return all(_fits(item, parts[0]) for item in value)


def _in_words(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return " or ".join(map(_in_words, parts))
    if origin is tuple:
        return f"a pair of {' and '.join(map(_in_words, parts))}"
    return f"a list, each item {_in_words(parts[0])}" if origin is Sequence else _WORDS[origin or annotation]
