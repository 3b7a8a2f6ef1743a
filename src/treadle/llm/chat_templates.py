"""Rendering a model's chat template, which is a stranger's program, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from treadle.errors import InputError, ModelError


class ChatTemplate:
    """Templates are written for transformers, so they find here the options and the functions that it gives them."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        extensions = [loopcontrols, _GenerationTag]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": _now, "dict": _dict, "namespace": _Namespace}
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **functions})
        except Exception as error:  # compiling evaluates its constants, so it can raise anything
            raise ModelError(f"the model's chat template is malformed: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's answer starts."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except InputError:
            raise
        except Exception as error:
            raise ModelError(f"the model's chat template failed: {type(error).__name__}: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Jinja's own lets a template make an object with special attributes of its choice."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _dict(*args: Any, **kwargs: Any) -> dict:
    """The class itself has methods that change their argument."""
    return dict(*args, **kwargs)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _now(format: str) -> str:
    return datetime.now().strftime(format)
