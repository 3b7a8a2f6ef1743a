"""Tells mkdocstrings what it cannot read from the source: functions bound by assignment, and the names of script."""

import inspect
import re
import textwrap
from functools import partial
from importlib import import_module

import griffe

from treadle.script.forms import Namespace

MODULES = ("treadle", "treadle.ops", "treadle.schedules", "treadle.script", "treadle.te", "treadle.tune")
"""Those of api.md whose names need it."""
LITERAL_BLOCK = re.compile(r"::\n\n((?:    .*\n?|\n)+)")
QUALIFIER = re.compile(r"\b(treadle|collections|typing)(\.[a-z_]+)*\.")


class RuntimeMembers(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = with_fences(obj.docstring.value)

    def on_package(self, *, pkg, **_):
        for path in MODULES:
            module = import_module(path)
            for name in module.__all__:
                complete(pkg.modules_collection[path], name, getattr(module, name))


def complete(parent, name, value):
    """Makes the member `name` of a module or a class describe the value that it has at run time."""
    if isinstance(value, Namespace):
        names = ", ".join(f"`{each}`" for each in names_in(value))
        parent.set_member(name, griffe.Attribute(name, docstring=griffe.Docstring(names)))
    elif inspect.isclass(value) and parent.is_module:
        cls = parent[name].final_target if parent[name].is_alias else parent[name]
        for key, member in cls.all_members.items():
            if member.is_attribute and not key.startswith("_"):
                complete(cls, key, getattr(value, key, None))
    elif (inspect.isfunction(value) or isinstance(value, partial)) and not is_read_as_function(parent, name):
        parent.set_member(name, function(name, value, is_method=parent.is_class))


def is_read_as_function(parent, name):
    return name in parent.members and parent[name].kind is griffe.Kind.FUNCTION


def names_in(namespace):
    for name in dir(namespace):
        member = getattr(namespace, name)
        yield from names_in(member) if isinstance(member, Namespace) and name != "op" else [f"{namespace}.{name}"]


def function(name, value, is_method):
    signature = inspect.signature(value)
    parameters = [
        griffe.Parameter(
            each.name,
            annotation=spelled(each.annotation),
            kind=griffe.ParameterKind(each.kind.description),
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in list(signature.parameters.values())[1 if is_method else 0 :]
    ]
    text = None if isinstance(value, partial) else inspect.getdoc(value)
    return griffe.Function(
        name,
        parameters=griffe.Parameters(*parameters),
        returns=spelled(signature.return_annotation),
        docstring=griffe.Docstring(with_fences(text)) if text else None,
    )


def spelled(annotation):
    if annotation is inspect.Signature.empty:
        return None
    return QUALIFIER.sub("", annotation if isinstance(annotation, str) else inspect.formatannotation(annotation))


def with_fences(docstring):
    """An example that follows `::` becomes a block of Python."""
    return LITERAL_BLOCK.sub(lambda block: f":\n\n```python\n{textwrap.dedent(block[1]).strip()}\n```\n\n", docstring)
