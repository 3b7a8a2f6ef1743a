"""Checking that a graph defines each tensor and size once, before its uses, and that its regions fit their calls."""

from collections.abc import Iterator, Sequence, Set
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, Var
from treadle.ir.graph import Binding, Constant, Graph, IfCall, KernelCall, OpCall, RegionCall, SizeCall, Value


def check_scopes(graph: Graph) -> None:
    """Raises `ScriptError` at the first fault."""
    definitions: list[Value | Var] = [*{*graph.params}, *{var for param in graph.params for var in _vars(param.shape)}]
    for binding in graph.all_bindings:
        definitions += (*binding.results, *(param for region in binding.regions for param in region.params))
        if isinstance(binding.call, SizeCall):
            definitions.append(binding.call.size)
    seen = set()
    for each in definitions:
        if each in seen:
            raise ScriptError(f"{each.name} is defined twice")
        seen.add(each)
    _check_region(graph, graph.data_sizes.keys())


def same_type(a: Value, b: Value) -> bool:
    return a.dtype == b.dtype and len(a.shape) == len(b.shape) and all(map(equal, a.shape, b.shape))


def _check_region(graph: Graph, unbound_at_start: Set[Var]) -> None:
    defined, unbound = set(graph.params), set(unbound_at_start)
    for binding in graph.bindings:
        call = binding.call
        for arg in call.args:
            if arg not in defined and not isinstance(arg, Constant):
                raise ScriptError(f"{arg.name} is used before it is defined")
        defined.update(binding.results)
        scalars = (
            call.attrs.values() if isinstance(call, OpCall) else call.sizes if isinstance(call, KernelCall) else ()
        )
        _require_bound([*scalars, *(result.shape for result in binding.results)], unbound)
        if isinstance(call, SizeCall):
            if binding.results or len(call.args) != 1 or call.args[0].shape or call.args[0].dtype not in dt.INTEGERS:
                raise ScriptError(f"the size {call.size.name} must come from one integer tensor with no dimensions")
            unbound.remove(call.size)
        elif isinstance(call, RegionCall):
            _check_control_flow(binding, call)
            for region in call.regions:
                _check_region(region, unbound)
    _require_bound([(requirement.condition, requirement.values) for requirement in graph.requirements], unbound)
    for output in graph.outputs:
        if output not in defined and not isinstance(output, Constant):
            raise ScriptError(f"the output {output.name} is never defined")


def _check_control_flow(binding: Binding, call: RegionCall) -> None:
    what, count = ("a branch", 2) if isinstance(call, IfCall) else ("a loop", 1)
    if len(call.regions) != count or not call.args or call.args[0].shape or call.args[0].dtype != "bool":
        raise ScriptError(f"{what} has {count} region(s), and its first argument is a bool tensor with no dimensions")
    for region in call.regions:
        _require_same_types(f"the arguments of {what} and its region's parameters", call.args, region.params)
        _require_same_types(f"the results of {what} and its region's outputs", binding.results, region.outputs)
    if not isinstance(call, IfCall):
        _require_same_types(
            "the first arguments of a loop and its results", call.args[: call.carried or 1], binding.results
        )


def _require_same_types(what: str, a: Sequence[Value], b: Sequence[Value]) -> None:
    if len(a) != len(b) or not all(map(same_type, a, b)):
        raise ScriptError(f"{what} must have the same types, but are {list(a)} and {list(b)}")


def _require_bound(attribute: Any, unbound: Set[Var]) -> None:
    for var in _vars(attribute) if unbound else ():
        if var in unbound:
            raise ScriptError(f"the size {var.name} is used before R.size_from binds it, or outside that region")


def _vars(attribute: Any) -> Iterator[Var]:
    if isinstance(attribute, Expr):
        yield from attribute.vars
    elif isinstance(attribute, tuple | list):
        for item in attribute:
            yield from _vars(item)
