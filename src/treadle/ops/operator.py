"""Making a graph operator of a `te` definition."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Expr
from treadle.ir.graph import OpCall, Operator, OpKind, TensorType
from treadle.ir.stmt import PrimFunc

Definition = TypeVar("Definition", bound=Callable[..., Any])

OPERATORS: dict[str, TensorOperator] = {}
"""Every operator, by the name that follows `R.` in script."""


class TensorOperator(Operator):
    """An operator whose shape rule and meaning both come from one function on `te` tensors.

    The function's parameters are its tensors and its attributes, and then `name`. Tensors are those annotated
    `Tensor`; the last ones may be `Tensor | None`; or the only one may be a `Sequence[Tensor]`.
    """

    def __init__(self, name: str, kind: OpKind, definition: Callable[..., Any]) -> None:
        self.name, self.kind, self._definition = name, kind, definition
        self._signature = inspect.signature(definition)
        annotations = {p.name: str(p.annotation) for p in self._signature.parameters.values()}
        self._tensors = [parameter for parameter, annotation in annotations.items() if "Tensor" in annotation]
        self.variadic = any("Sequence" in annotations[parameter] for parameter in self._tensors)
        self.keywords = {n: name for n, name in enumerate(self._tensors) if list(annotations)[n] != name}
        """The tensors that come after an attribute, by their position among the tensors."""
        self.defaults = {
            p.name: p.default for p in self._signature.parameters.values() if p.name not in (*self._tensors, "name")
        }

    def __repr__(self) -> str:
        return f"R.{self.name}"

    def __reduce__(self) -> tuple:
        return _named, (self.name,)

    def __call__(self, *args: Any, **kwargs: Any) -> OpCall:
        """The graph form: takes what the definition takes, with graph values for tensors."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ScriptError(f"R.{self.name}: {error}; its attributes are {list(self.defaults)}") from None
        bound.apply_defaults()
        given = [bound.arguments[parameter] for parameter in self._tensors]
        values = list(given[0]) if self.variadic else given
        while values and values[-1] is None:
            values.pop()
        return OpCall(self, tuple(values), {key: _frozen(bound.arguments[key]) for key in self.defaults})

    def define(self, tensors: Sequence[te.Tensor], attrs: Mapping[str, Any]) -> tuple[te.Tensor, ...]:
        """The results, as new stages that read `tensors`."""
        if len(tensors) > len(self._tensors) and not self.variadic:
            raise ScriptError(f"R.{self.name} takes at most {len(self._tensors)} tensors, not {len(tensors)}")
        results = self._definition(**dict(zip(self._tensors, [tensors] if self.variadic else tensors)), **attrs)
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    def infer(self, args: Sequence[TensorType], attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
        key: tuple[Any, ...] = tuple((name, _frozen(value), type(value)) for name, value in attrs.items())
        return result_types(self, tuple(args), key)

    def to_prim_func(self, args: Sequence[TensorType], attrs: Mapping[str, Any]) -> PrimFunc:
        inputs = placeholders(args)
        return te.create_prim_func([*inputs, *self.define(inputs, attrs)])


@lru_cache(maxsize=2048)
def result_types(op: TensorOperator, args: tuple[TensorType, ...], attrs: tuple) -> tuple[TensorType, ...]:
    """Models repeat their layers, and passes rebuild the graph. Each attribute has its type, since 1 == 1.0."""
    results = op.define(placeholders(args), {key: value for key, value, _ in attrs})
    return tuple(TensorType(result.shape, result.dtype) for result in results)


def require_dtype(what: str, dtypes: Collection[str], *operands: Any) -> None:
    """The tensors among `operands` must share one dtype, of those given."""
    found = list(dict.fromkeys(x.dtype for x in operands if isinstance(x, te.Tensor)))
    if len(found) > 1:
        raise ScriptError(f"{what} of {' and '.join(found)}: cast one of them with astype")
    if found and found[0] not in dtypes:
        raise ScriptError(f"{what} cannot be of {found[0]}, only of {', '.join(dtypes)}")


def has_symbolic_attributes(call: OpCall) -> bool:
    def is_symbolic(attribute: Any) -> bool:
        if isinstance(attribute, tuple):
            return any(map(is_symbolic, attribute))
        return isinstance(attribute, Expr) and bool(attribute.vars)

    return any(map(is_symbolic, call.attrs.values()))


def placeholders(types: Sequence[TensorType]) -> list[te.Tensor]:
    """Inputs of these types, named A, B, C and so on."""
    return [te.placeholder(t.shape, t.dtype, chr(ord("A") + i) if i < 26 else f"A{i}") for i, t in enumerate(types)]


def _frozen(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def operator(name: str, kind: OpKind) -> Callable[[Definition], Definition]:
    """Registers a definition as the graph operator `R.<name>`. It must return new stages, never an argument."""

    def register(definition: Definition) -> Definition:
        OPERATORS[name] = TensorOperator(name, kind, definition)
        return definition

    return register


def _named(name: str) -> TensorOperator:
    """What an operator is unpickled as."""
    return OPERATORS[name]
