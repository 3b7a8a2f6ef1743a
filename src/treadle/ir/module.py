"""The `Module`: graph functions and `PrimFunc`s under their names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from treadle.errors import ScriptError
from treadle.ir.graph import Graph
from treadle.ir.stmt import PrimFunc, Printable


class Module(Printable):
    """An immutable set of named functions. The one named "main" is what `compile` runs."""

    def __init__(self, functions: Mapping[str, Graph | PrimFunc], attrs: Mapping[str, Any] | None = None) -> None:
        self.functions: Mapping[str, Graph | PrimFunc] = MappingProxyType(dict(functions))
        self.attrs: Mapping[str, Any] = MappingProxyType(dict(attrs or {}))

    def __getitem__(self, name: str) -> Any:
        if name not in self.functions:
            raise ScriptError(f"the module has no function named {name!r}; it has {', '.join(self.functions)}")
        return self.functions[name]

    def __contains__(self, name: str) -> bool:
        return name in self.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def with_func(self, name: str, func: Graph | PrimFunc) -> Module:
        """A module in which `name` is `func`. A kernel that is replaced must keep its signature."""
        from treadle.ir.equality import require_same_signature

        old = self.functions.get(name)
        if isinstance(old, PrimFunc):
            require_same_signature(name, old, func)
        return Module({**self.functions, name: func}, self.attrs)
