"""Converting the nodes of an FX graph of functional ATen operators, be it a whole program or a branch of one."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from treadle.arith.analyzer import simplify
from treadle.errors import ScriptError, TreadleError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.torch import complex_numbers, scalars
from treadle.frontend.torch.node import CONVERTERS, Node
from treadle.frontend.torch.patches import Patch
from treadle.frontend.torch.symbols import Symbols, formula_of
from treadle.frontend.torch.tensors import dtype_of, require_dense
from treadle.ir.expr import Const, Expr
from treadle.ir.graph import Constant, Value

_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad")
_signature = cache(inspect.signature)


class RefusedNodeError(UnsupportedError):
    """`node` is of the outermost graph that was being converted."""

    node: fx.Node


class Scope:
    """What each node has become: a tensor, a number as `scalars` has them, a list of those, or a subgraph."""

    def __init__(self, graph: Emitter, outer: Scope | None = None) -> None:
        self.graph = graph
        self.symbols: Symbols = Symbols(graph, outer.symbols if outer else None)
        self.values: dict[fx.Node, Any] = {}
        self.patches: dict[fx.Node, Patch] = {}
        self._named: set[Value] = outer._named if outer else set(graph.builder.params)

    def convert(self, module: fx.GraphModule, args: Sequence[Any]) -> list[Any]:
        """The outputs of a graph, given its inputs."""
        self.values.update(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        sources = self.graph.builder.sources
        for node in module.graph.nodes:
            self.graph.builder.sources = (node.name,)
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                self.values[node] = (
                    complex_numbers.weight_of(found, node.name) if isinstance(found, torch.Tensor) else found
                )
            elif node.op == "call_function":
                try:
                    self.values[node] = self._result(node)
                except TreadleError as error:
                    # Torch has checked the program, so what an operator refuses is valid, but beyond us.
                    if isinstance(error, ScriptError | UnsupportedError):
                        error = RefusedNodeError(*error.args)
                        error.node = node
                    error.args = (f"node {node.name!r} ({node.target}): {error}",)
                    raise error from None
        self.graph.builder.sources = sources
        outputs = fx.map_arg(module.graph.output_node().args[0], self.values.__getitem__)
        return list(outputs) if isinstance(outputs, tuple | list) else [outputs]

    def _result(self, source: fx.Node) -> Any:
        args: Any = fx.map_arg(source.args, self.values.__getitem__)
        kwargs: Any = fx.map_arg(source.kwargs, self.values.__getitem__)
        if source.target is operator.getitem:
            if args[0][args[1]] is None and source.users:
                raise UnsupportedError(
                    f"result {args[1]} of {source.args[0]} is only for training, and is not computed"
                )
            return args[0][args[1]]
        node = Node(source, self)
        if source.target in scalars.DIVISIONS and isinstance(args[1], Expr):
            self.graph.require(args[1] != 0, scalars.ZERO_DIVISION)
        if source.target in scalars.FUNCTIONS:
            return self._fitted(node, scalars.apply(self.graph, source.target, *args), node.examples[0])
        converter = CONVERTERS[source.target]
        if complex_numbers.are_involved(node, args):
            converter = complex_numbers.converter_for(node, converter)
        if hasattr(source.target, "_schema"):
            args, kwargs = _with_defaults(source.target._schema, args, kwargs)
        try:
            _signature(converter).bind(node, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"its arguments are not understood: {error}") from None
        result = converter(node, *args, **kwargs)
        if isinstance(result, tuple | list):
            return [self._fitted(node, *pair) for pair in zip(result, node.examples, strict=True)]
        return self._fitted(node, result, node.examples[0])

    def _fitted(self, node: Node, result: Any, example: Any) -> Any:
        """A result with the type and the shape that torch expects."""
        if isinstance(example, torch.SymInt | int) and isinstance(result, Value):
            result = scalars.item(self.graph, self.graph.cast(result, "int64"))
        if isinstance(result, Expr):
            result = simplify(result)
            if isinstance(example, torch.SymInt) and not isinstance(formula_of(example), int):
                self.symbols.learn(example, result)
            return result.value if isinstance(result, Const) else result
        if not isinstance(result, Value) or not isinstance(example, torch.Tensor) or example.is_complex():
            return result
        require_dense(example, "its result")
        result = self.graph.cast(result, dtype_of(example.dtype, "its result"))
        if len(result.shape) != example.ndim:
            result = self.graph.reshape(result, [1] * example.ndim)
        result = self.symbols.conformed(result, example)
        if result not in self._named and not isinstance(result, Constant):
            result.name = node.source.name
            self._named.add(result)
        return result


def _with_defaults(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = list(args), {}
    for argument in schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _PLACEMENT:
            keywords[argument.name] = value
    return positional, keywords
