"""Parsing an `R.function`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, SizeVar, as_index
from treadle.ir.graph import Constant, Graph, Value
from treadle.ir.stmt import Assert
from treadle.script.forms import Alias, Declaration, Directive
from treadle.script.function_parser import FunctionParser
from treadle.script.graph_scope import Application, GraphScope, TensorSpec, Variable
from treadle.script.sandbox import Sandbox
from treadle.script.source import LocatedError, Source


class GraphParser(FunctionParser):
    """`find_constant` resolves the key of an `R.constant`."""

    def __init__(
        self,
        source: Source,
        names: Mapping[str, Any],
        sandbox: Sandbox | None,
        find_constant: Callable[[str], Constant],
    ) -> None:
        super().__init__(source, names, sandbox)
        self._find_constant = find_constant
        self._graph = GraphScope()
        self._sizes: dict[str, SizeVar] = {}
        self._in_string = False
        self._unnamed: set[Value] = set()
        self._requirements: list[Assert] = []
        self._attrs: dict[str, Any] = {}
        self._output_names: tuple[str, ...] | None = None

    def function(self, node: ast.FunctionDef) -> Graph:
        params = {arg.arg: self._parameter(arg, self.evaluate(type)) for arg, type in self.parameters(node)}
        declared = None if node.returns is None else self.evaluate(node.returns)
        self.names.update({**self._sizes, **params})
        *body, last = node.body
        self.statements(body)
        if not isinstance(last, ast.Return) or last.value is None:
            raise self.source.error(last, "a graph function must end by returning its results")
        try:
            outputs = self._graph.outputs(self.evaluate(last.value))
            if declared is not None:
                self._check(outputs, _flatten(declared))
            names = self._name_outputs(outputs, last.value)
        except Exception as error:
            raise self.source.error(last, error) from None
        bindings = tuple(self._graph.bindings)
        return Graph(tuple(params.values()), bindings, outputs, names, tuple(self._requirements), self._attrs)

    def _parameter(self, arg: ast.arg, spec: Any) -> Value:
        if not isinstance(spec, TensorSpec):
            raise self.source.error(arg, 'a graph\'s parameter is a tensor, such as R.Tensor(("n", 4), "float32")')
        try:
            return Variable(arg.arg if spec.name is None else spec.name, spec.complete())
        except ScriptError as error:
            raise self.source.error(arg, error) from None

    def _name_outputs(self, outputs: tuple[Value, ...], node: ast.expr) -> tuple[str, ...]:
        if self._output_names is not None:
            if len(self._output_names) != len(outputs):
                raise ScriptError(f"R.output_names gives {len(self._output_names)} names for {len(outputs)} outputs")
            return self._output_names
        returned = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
        if len(returned) != len(outputs):
            returned = [ast.Constant(None)] * len(outputs)
        return tuple(
            each.id if isinstance(each, ast.Name) else self._default_name(outputs, position)
            for position, each in enumerate(returned)
        )

    def _default_name(self, outputs: tuple[Value, ...], position: int) -> str:
        name = "output" if len(outputs) == 1 else f"output_{position}"
        while name in self.names.maps[0]:
            name += "_"
        return name

    def complete(self, value: Any) -> Any:
        match value:
            case Application():
                bound = self._graph.bind(value)
                self._unnamed.update(_flatten(bound))
                return bound
            case TensorSpec(tuple(shape)) if any(isinstance(size, str) for size in shape):
                return replace(value, shape=tuple(self._size(s) if isinstance(s, str) else s for s in shape))
            case Directive("R.constant", key):
                return self._find_constant(key)
        return value

    def _size(self, text: str) -> Expr:
        """A size written as a string. A name that is new there is a new symbolic size."""
        outer, self._in_string = self.source, True
        try:
            self.source = Source(text.strip(), "<size>")
            match self.source.tree.body:
                case [ast.Expr(value)]:
                    return as_index(self.evaluate(value))
            raise ScriptError(f"the size {text!r} is not an expression")
        except LocatedError as error:
            raise ScriptError(f"in the size {text!r}: {str(error).splitlines()[0].partition(' ')[2]}") from None
        finally:
            self.source, self._in_string = outer, False

    def look_up(self, name: str) -> Any:
        """In a string, a name that the function has not defined is a size, whatever it means outside."""
        if self._in_string and name not in self.names.maps[0] and name != "T":
            return self._size_named(name)
        return super().look_up(name)

    def _size_named(self, name: str) -> SizeVar:
        if name not in self._sizes:
            self._sizes[name] = SizeVar(name)
        return self._sizes[name]

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], value):
                self._assign(target, self.evaluate(value))
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                result = self.evaluate(value)
                self._check(_flatten(result), _flatten(self.evaluate(annotation)))
                self._assign(target, result)
            case ast.With():
                self.context(node, "R.dataflow")
                self.statements(node.body)
            case ast.If(test, body, otherwise):
                condition = self.evaluate(test)
                if isinstance(condition, Expr | Value):
                    raise ScriptError("a graph cannot branch when it runs; R.where chooses between elements")
                self.statements(body if condition else otherwise)
            case ast.Assert():
                if requirement := self.assertion(node):
                    self._requirements.append(requirement)
            case ast.Expr(value):
                self._perform(self.evaluate(value))
            case ast.Return():
                raise ScriptError("a graph function returns once, in its last statement")
            case _:
                raise ScriptError(f"a graph function cannot have this kind of {type(node).__name__} statement")

    def _perform(self, value: Any) -> None:
        match value:
            case Directive("R.func_attr", attrs):
                self._attrs.update(attrs)
            case Directive("R.output_names", names):
                self._output_names = names
            case Directive("R.output"):  # no operator has an effect, so all of a graph is one dataflow block
                pass
            case _:
                raise ScriptError("this statement does nothing; assign its value")

    def _assign(self, target: ast.expr, value: Any) -> None:
        for name, item in self.unpack(target, value.value if isinstance(value, Alias) else value):
            if isinstance(item, Declaration):
                if item.dtype not in dt.INTEGERS:
                    raise ScriptError("the only scalars of a graph are its sizes, declared with T.int64()")
                item = self._size_named(name)
            for result in _flatten(item):
                if isinstance(result, Value) and result in self._unnamed:
                    self._unnamed.remove(result)
                    result.name = name
            self.names[name] = item

    def _check(self, values: tuple[Any, ...], specs: tuple[Any, ...]) -> None:
        """Annotations are checked, not trusted. A new result takes its annotation's way of writing its sizes."""
        if len(values) != len(specs):
            raise ScriptError(f"the annotation is of {len(specs)} tensor(s), but there are {len(values)}")
        for value, spec in zip(values, specs):
            if callable(spec):  # `R.Tensor` with no arguments
                continue
            if not isinstance(value, Value) or not isinstance(spec, TensorSpec):
                raise ScriptError("only tensors are annotated in a graph function, with R.Tensor")
            shape = value.shape if spec.shape is None else tuple(map(as_index, spec.shape))
            rank_fits = len(shape) == len(value.shape) and spec.ndim in (-1, len(shape))
            sizes_fit = all(a is b or equal(a, b) for a, b in zip(shape, value.shape))
            if not (rank_fits and sizes_fit and spec.dtype in (None, value.dtype)):
                raise ScriptError(f"the annotation is wrong: the tensor is {value.dtype}{list(value.shape)}")
            if value in self._unnamed:
                value.type = replace(value.type, shape=shape)


def _flatten(value: Any) -> tuple[Any, ...]:
    return tuple(leaf for item in value for leaf in _flatten(item)) if isinstance(value, tuple | list) else (value,)
