"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import onnx
from onnx import AttributeProto, NodeProto

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.containers import Container
from treadle.frontend.builder.data import MOST_INTEGERS
from treadle.frontend.builder.emitter import Emitter, NotConstant
from treadle.frontend.onnx.functions import DEFAULT_DOMAINS, OLDEST_OPSET, opset_refusal
from treadle.ir.expr import ZERO, Const, Expr
from treadle.ir.graph import Constant, Value

if TYPE_CHECKING:
    from treadle.frontend.onnx.scope import Scope

Converter = TypeVar("Converter", bound="Callable[[Node], Value | Sequence[Value | None]]")

CONVERTERS: dict[str, Callable[[Node], Value | Sequence[Value | None]]] = {}
"""For each operator of the default domain, the function that gives the results of a node."""

_EARLIEST_OPSETS = {"LayerNormalization": 17}
"""ONNX Runtime's optimiser writes these into older models too, with the meaning that ONNX gave them later."""

_FLAGS = frozenset(
    """align_corners allowzero antialias ceil_mode center_point_box count_include_pad detect_negative detect_positive
    do_rotary exclude_outside exclusive fmod input_forget interleaved inverse is_causal keepdims largest layout new_axis
    noop_with_empty_axes onesided periodic reverse rotary_interleaved saturate select_last_index sorted storage_order
    training_mode upper""".split()  # noqa: SIM905
)
"""Attributes that ONNX defines only for 0 and 1. Runtimes disagree about any other number."""


class InvalidOperands(ModelError):
    """A node is well formed, but cannot work on the tensors that it is given. That matters only if it runs."""


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


@dataclass(frozen=True)
class _Schema:
    """What one opset says of an operator. Reading it from `onnx` for every node would be slow."""

    attribute_types: Mapping[str, Any]
    defaults: Mapping[str, Any]
    required: frozenset[str]
    inputs: range
    input_names: Sequence[str]


@dataclass(frozen=True)
class Extension:
    """An operator that ONNX has no schema for. Its converter gives None for a result that it cannot compute."""

    schema: _Schema
    converter: Callable[[Node], Value | Sequence[Value | None]]


_EXTENSIONS: dict[tuple[str, str], Extension] = {}
_ATTRIBUTE_TYPES: dict[Any, int] = {
    float: AttributeProto.FLOAT,
    int: AttributeProto.INT,
    str: AttributeProto.STRING,
    list[float]: AttributeProto.FLOATS,
    list[int]: AttributeProto.INTS,
    list[str]: AttributeProto.STRINGS,
}
VARIADIC = "..."
"""In place of the optional inputs' names: the last input may repeat."""


def converts_extension(
    domain: str, op_type: str, inputs: str, optional: str = "", /, **attributes: Any
) -> Callable[[Converter], Converter]:
    """Takes the names of the inputs that are always listed and of the rest, and each attribute's default or type."""
    defaults = {name: x for name, x in attributes.items() if x not in _ATTRIBUTE_TYPES}
    types = {name: _ATTRIBUTE_TYPES[type(x) if name in defaults else x] for name, x in attributes.items()}
    names = inputs.split() if optional == VARIADIC else f"{inputs} {optional}".split()
    most = sys.maxsize if optional == VARIADIC else len(names)
    schema = _Schema(types, defaults, frozenset(), range(len(inputs.split()), most + 1), names)

    def register(converter: Converter) -> Converter:
        _EXTENSIONS[domain, op_type] = Extension(schema, converter)
        return converter

    return register


def converts_in_domain(domain: str, *op_types: str) -> Callable[[Converter], Converter]:
    """For another of ONNX's own domains, whose operators' newest versions have only added attributes."""

    def register(converter: Converter) -> Converter:
        for op_type in op_types:
            _EXTENSIONS[domain, op_type] = Extension(_summary(onnx.defs.get_schema(op_type, domain)), converter)
        return converter

    return register


def extensions_in(domain: str) -> list[str]:
    return sorted(op_type for own, op_type in _EXTENSIONS if own == domain)


def extension_of(proto: NodeProto) -> Extension | None:
    return _EXTENSIONS.get(("" if proto.domain in DEFAULT_DOMAINS else proto.domain, proto.op_type))


@cache
def _schema(op_type: str, opset: int) -> _Schema:
    opset = max(opset, _EARLIEST_OPSETS.get(op_type, opset))
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        raise ModelError(f"opset {opset} has no such operator") from None
    if opset < OLDEST_OPSET and onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version != schema.since_version:
        raise opset_refusal(opset)  # an older opset will do only where it means the same
    return _summary(schema)


def _summary(schema: onnx.defs.OpSchema) -> _Schema:
    attributes = schema.attributes
    return _Schema(
        {name: each.type for name, each in attributes.items()},
        {name: attribute_value(each.default_value) for name, each in attributes.items() if each.default_value.type},
        frozenset(name for name, each in attributes.items() if each.required),
        range(schema.min_input, schema.max_input + 1),
        [each.name for each in schema.inputs],
    )


def attribute_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Node:
    """A node's inputs and attributes. It notes which attributes are read, so that none is ignored."""

    def __init__(self, proto: NodeProto, inputs: Sequence[Value | None], scope: Scope) -> None:
        opset = scope.opset or 0
        self.op_type, self.opset, self.outputs = proto.op_type, opset, list(proto.output)
        self.scope, self.graph, self.emit, self.model = scope, scope.graph, scope.graph.emit, scope.model
        extension, self._inputs = extension_of(proto), inputs
        self._schema = extension.schema if extension else _schema(proto.op_type, opset)
        if len(inputs) not in self._schema.inputs:
            raise ModelError(f"{'' if extension else f'in opset {opset} '}it cannot have {len(inputs)} input(s)")
        for attribute in proto.attribute:
            if attribute.name not in self._schema.attribute_types:
                reason = "supported" if extension else f"one that opset {opset} gives it"
                raise UnsupportedError(f"the attribute {attribute.name!r} is not {reason}")
            if attribute.type != int(self._schema.attribute_types[attribute.name]) or attribute.ref_attr_name:
                raise ModelError(f"the attribute {attribute.name!r} is of the wrong type")
        self._attributes = {attribute.name: attribute_value(attribute) for attribute in proto.attribute}
        if missing := self._schema.required - self._attributes.keys():
            raise ModelError(f"the attribute {min(missing)!r} is missing")
        for name in sorted(_FLAGS.intersection(self._attributes)):
            if self._attributes[name] not in (0, 1):
                raise ModelError(f"the attribute {name!r} must be 0 or 1, not {self._attributes[name]!r:.40}")
        self._unread = set(self._attributes)

    def within(self, region: Emitter) -> Node:
        """The same node, whose operators go to a region."""
        inner = copy(self)
        inner.graph, inner.emit = region, region.emit
        return inner

    def require_all_read(self) -> None:
        if self._unread:
            raise UnsupportedError(f"the attribute {min(self._unread)!r} is not supported")

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute as given; or else the default in the node's opset; or, if that names none, `default`."""
        self._unread.discard(name)
        return self._attributes.get(name, self._schema.defaults.get(name, default))

    def choice(self, name: str, supported: Any) -> Any:
        """An attribute that must be one of `supported`; the first of those if the opset has no such attribute."""
        value = self.attribute(name, next(iter(supported)))
        if value not in supported:
            raise UnsupportedError(f"{name}={value!r} is not supported, only {', '.join(map(repr, supported))}")
        return value

    def ignore(self, *names: str) -> None:
        """Accepts attributes that cannot change the result."""
        self._unread.difference_update(names)

    @property
    def input_count(self) -> int:
        return len(self._inputs)

    def has_input(self, position: int) -> bool:
        return position < len(self._inputs) and self._inputs[position] is not None

    def anything(self, position: int = 0) -> Value:
        """An input that may be a tensor, a sequence or an optional."""
        if position >= len(self._inputs) or (value := self._inputs[position]) is None:
            raise ModelError(f"its input {self.input_name(position)} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.input(position) if self.has_input(position) else None

    def input(self, position: int = 0) -> Value:
        if isinstance(value := self.anything(position), Container):
            raise value.refusal(f"its input {self.input_name(position)}")
        return value

    @property
    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(len(self._inputs))]

    def input_name(self, position: int) -> str:
        names = self._schema.input_names
        return repr(names[min(position, len(names) - 1)])

    def _not_known(self, position: int, what: str) -> UnsupportedError:
        inputs = self.graph.inputs_behind(self.input(position))
        return NotConstant(f"its input {self.input_name(position)} must {what}", inputs)

    def integers(self, position: int) -> list[Expr]:
        """The elements of an integer input. Any that hold data must go through `graph.size` or `graph.scalar`."""
        value = self.input(position)
        if value.dtype not in dt.INTEGERS:
            raise ModelError(f"its input {self.input_name(position)} must hold integers, not {value.dtype}")
        if (elements := self.graph.integers(value)) is None:
            raise self._not_known(position, f"have a fixed number of elements, and at most {MOST_INTEGERS}")
        return elements

    def integer(self, position: int) -> Expr:
        return self._only(position, self.integers(position))

    def sizes(self, position: int) -> list[Expr]:
        """The elements of an integer input. Any that only the running model knows must not be negative."""
        return list(map(self.graph.size, self.integers(position)))

    def size(self, position: int) -> Expr:
        return self._only(position, self.sizes(position))

    def numbers(self, position: int) -> list[Any]:
        """The elements of an input that must be constant."""
        value = self.input(position)
        if isinstance(value, Constant):
            return [Const(x, value.dtype).value for x in value.numpy().reshape(-1)]
        if value.type.size is ZERO:
            return []
        elements = None if value.dtype in dt.FLOATS else self.graph.integers(value)
        numbers = [element.value for element in elements or () if isinstance(element, Const)]
        if elements is None or len(numbers) < len(elements):
            raise self._not_known(position, "be a constant; if it depends on symbolic sizes, fix those with shapes")
        return numbers

    def number(self, position: int, default: Any = None) -> Any:
        """The one element of an input that must be constant; `default` if there is one and the input is left out."""
        if default is not None and self.optional(position) is None:
            return default
        return self._only(position, self.numbers(position))

    def _only(self, position: int, elements: Sequence[Any]) -> Any:
        if len(elements) != 1:
            raise ModelError(f"its input {self.input_name(position)} must have one element, not {len(elements)}")
        return elements[0]

    def axes(self, position: int, since: int) -> list[int] | None:
        """The axes, if given: an attribute before opset `since`, and an input from then on."""
        if self.opset < since:
            return self.attribute("axes")
        return None if self.optional(position) is None else list(map(int, self.numbers(position)))
