"""Printing graph functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from treadle import dtype as dt
from treadle.ir.closures import open_regions
from treadle.ir.expr import Const, Var
from treadle.ir.graph import (
    Binding,
    Constant,
    Graph,
    IfCall,
    KernelCall,
    OpCall,
    RegionCall,
    SizeCall,
    TensorType,
    Value,
)
from treadle.ir.printer.lines import LinePrinter
from treadle.ir.printer.literals import array, quote, tuple_of
from treadle.ir.stmt import Assert

_MOST_INLINE_ELEMENTS = 16

_referenced: WeakSet[Constant] = WeakSet()


def printed_constants() -> dict[str, Constant]:
    """The constants that were printed as references in this process and are still alive, by digest."""
    return {constant.digest: constant for constant in list(_referenced)}


class GraphPrinter(LinePrinter):
    """Prints one graph. `functions` gives the identifier of each function of the module around it."""

    def __init__(self, name_constant: Callable[[Constant], str] | None, functions: Mapping[str, str]) -> None:
        super().__init__()
        self._name_constant, self._functions = name_constant, functions
        self._output_names: dict[Value, str] = {}

    def function(self, name: str, graph: Graph) -> list[str]:
        self._output_names = dict(zip(graph.outputs, graph.output_names))
        identifiers = [self.names.bind(param, param.name) for param in graph.params]
        params = [
            f"{identifier}: {self._type(param.type, True, None if identifier == param.name else param.name)}"
            for identifier, param in zip(identifiers, graph.params)
        ]
        types = [self._type(output.type, quoted=True) for output in graph.outputs]
        with self.indented():
            self._body(graph)
        result = types[0] if len(types) == 1 else f"R.Tuple({', '.join(types)})"
        return self.definition("@R.function", f"{name}({', '.join(params)}) -> {result}")

    def _body(self, graph: Graph) -> None:
        if graph.attrs:
            self.line(f"R.func_attr({self.attribute(graph.attrs)})")
        if any(isinstance(b.call, KernelCall) and b.call.kernel in self._functions for b in graph.all_bindings):
            self.line("cls = Module")
        checks = graph.by_last_size(graph.requirements)
        self._assertions(checks[None])
        regions = (region for binding in graph.all_bindings for region in binding.regions)
        for constant in dict.fromkeys(constant for each in (graph, *regions) for constant in each.constants):
            self._reference(constant)
        if graph.bindings and not any(binding.regions for binding in graph.bindings):
            self.line("with R.dataflow():")
            with self.indented():
                self._bindings(graph, checks)
                computed = (output for output in self._output_names if output in graph.producers)
                self.line(f"R.output({', '.join(map(self._value, computed))})")
        else:
            self._bindings(graph, checks)
        outputs = [self._value(output) for output in graph.outputs]
        if tuple(outputs) != graph.output_names:
            self.line(f"R.output_names({', '.join(map(quote, graph.output_names))})")
        self.line(f"return {outputs[0] if len(outputs) == 1 else tuple_of(outputs)}")

    def _type(self, type: TensorType, quoted: bool = False, name: str | None = None) -> str:
        """Python evaluates a signature before its sizes exist, so there they are `quoted`."""
        sizes = [quote(self.expr(size)) if quoted and size.vars else self.expr(size) for size in type.shape]
        return f'R.Tensor({tuple_of(sizes)}, "{type.dtype}"' + (")" if name is None else f", name={quote(name)})")

    def _reference(self, constant: Constant) -> None:
        """Names a constant, unless it is small enough to print where it is used."""
        if self._name_constant is not None:
            key = self._name_constant(constant)
        elif math.prod(max(size, 1) for size in constant.type.static_shape or ()) > _MOST_INLINE_ELEMENTS:
            key = constant.digest
            _referenced.add(constant)
        else:
            return
        self.line(f"{self._define(constant)}: {self._type(constant.type)} = R.constant({quote(key)})")

    def _define(self, value: Value) -> str:
        return self.names.bind(value, self._output_names.get(value, value.name))

    def _value(self, value: Value | None) -> str:
        if value is None:
            return "None"
        if value in self.names.bound:
            return self.names.bound[value]
        if not isinstance(value, Constant):
            return self._define(value)
        data = value.numpy()
        if not data.size:
            return f'R.const([], "{value.dtype}", shape={self.shape(value.shape)})'
        return f'R.const({array(data, value.dtype)}, "{value.dtype}")'

    def _assertions(self, checks: Sequence[Assert]) -> None:
        for check in checks:
            self.line(self.assertion(check))

    def _bindings(self, graph: Graph, checks: Mapping[Var | None, Sequence[Assert]]) -> None:
        for binding in graph.bindings:
            call = binding.call
            if isinstance(call, SizeCall):
                name = self.names.bound.get(call.size) or self.names.bind(call.size, call.size.name)
                self.line(f"{name} = R.size_from({self._value(call.args[0])})")
                self._assertions(checks[call.size])
            elif isinstance(call, RegionCall):
                self._control_flow(call, [self._define(result) for result in binding.results])
            else:
                self._binding(binding, call)

    def _control_flow(self, call: RegionCall, results: Sequence[str]) -> None:
        """No two tensors share an identifier, so the results are all that the parser finds to come out of a region."""
        if isinstance(call, IfCall):
            headers = [f"if {self._value(call.args[0])}:", "else:"]
        else:
            self._assign(results, call.args[: call.carried])
            headers = [f"while {results[0]}:"]
        for header, region in zip(headers, open_regions(call)):
            self.names.bound.update(zip(region.params, results))
            self.line(header)
            with self.indented():
                checks = region.by_last_size(region.requirements)
                self._assertions(checks[None])
                self._bindings(region, checks)
                self._assign(results, region.outputs)

    def _assign(self, names: Sequence[str], values: Sequence[Value]) -> None:
        if names:
            self.line(f"{', '.join(names)} = {', '.join(map(self._value, values))}")

    def _binding(self, binding: Binding, call: OpCall | KernelCall) -> None:
        function, arguments = self._operator(call) if isinstance(call, OpCall) else self._kernel(call, binding.results)
        if binding.sources:
            arguments.append(f"sources=[{', '.join(map(quote, binding.sources))}]")
        if len(binding.results) == 1:
            target = f"{self._define(binding.result)}: {self._type(binding.result.type)}"
        else:
            target = ", ".join(map(self._define, binding.results)) or "()"
        self.line(f"{target} = R.{function}({', '.join(arguments)})")

    def _operator(self, call: OpCall) -> tuple[str, list[str]]:
        keywords = getattr(call.op, "keywords", {})
        arguments = [(f"{keywords[n]}=" if n in keywords else "") + self._value(arg) for n, arg in enumerate(call.args)]
        if getattr(call.op, "variadic", False):
            arguments = [tuple_of(arguments)]
        defaults = getattr(call.op, "defaults", {})
        for key, value in call.attrs.items():
            text = self.attribute(_plain(value))
            if key not in defaults or text != self.attribute(defaults[key]):
                arguments.append(f"{key}={text}")
        return call.op.name, arguments

    def _kernel(self, call: KernelCall, results: tuple[Value, ...]) -> tuple[str, list[str]]:
        identifier = self._functions.get(call.kernel)
        types = [self._type(result.type) for result in results]
        arguments = [
            f"cls.{identifier}" if identifier == call.kernel else quote(call.kernel),
            tuple_of([self._value(arg) for arg in call.args]),
            f"out_sinfo={types[0]}" if len(types) == 1 else f"out_sinfo=[{', '.join(types)}]",
        ]
        if call.sizes:
            arguments.append(f"tir_vars=R.shape([{', '.join(map(self.typed, call.sizes))}])")
        return "call_tir", arguments


def _plain(value: Any) -> Any:
    """An operator's attribute with Python numbers for its constant sizes."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.value if isinstance(value, Const) and value.dtype == dt.INDEX else value
