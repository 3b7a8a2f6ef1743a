"""Decomposing a long program call by call, so that equal layers cost once. Torch would trace all of it twice more.

The decompositions are torch's own. A program that needs more than those, such as one that changes a view in place or
has control flow, is left to torch.
"""

import copy
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.exported_program import (
    _override_composite_implicit_decomp,
    _split_decomp_table_to_cia_and_python_decomp,
)
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.frontend.torch.support import is_supported, nodes_in
from treadle.frontend.torch.symbols import formula_of, layout_of
from treadle.frontend.torch.views import viewed_by

FEWEST_NODES = 400
"""Torch takes a second or two over a program of so many."""

_ATEN, _HIGHER = torch.ops.aten, torch.ops.higher_order


class _LeftToTorch(Exception):
    """The program needs more than each call's decomposition."""


def decomposed_by_call(program: ExportedProgram, table: Any) -> ExportedProgram | None:
    """What `program.run_decompositions(table)` gives, but for names. None if only that will do."""
    placeholders = program.graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in placeholders])
    is_plain = all(spec.kind is OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs)
    if len(program.graph.nodes) < FEWEST_NODES or not (is_plain and mode and mode.shape_env):
        return None
    composites, others = _split_decomp_table_to_cia_and_python_decomp(table.materialize())
    buffers, assumptions = program.graph_signature.inputs_to_buffers, _assumptions(mode.shape_env)
    inliner = _Inliner(others)
    args = [inliner.graph.node_copy(node) for node in placeholders]
    inliner.versions = {node: node for node in args if node.name in buffers}
    try:
        with mode, enable_python_dispatcher(), _override_composite_implicit_decomp(composites):
            results = inliner.latest(inliner.inline(program.graph_module, args))
    except Exception:  # if torch's own pass fails too, it says why
        return None
    if _assumptions(mode.shape_env) != assumptions:
        return None
    changes = {buffers[old.name]: new for old, new in inliner.versions.items() if new is not old}
    inliner.graph.output((*changes.values(), *results))
    specs = [OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(new.name), name) for name, new in changes.items()]
    functional, signature = copy.copy(program), program.graph_signature
    inliner.graph.eliminate_dead_code()
    functional._graph_module = fx.GraphModule(torch.nn.Module(), inliner.graph)
    functional._graph_signature = replace(signature, output_specs=[*specs, *signature.output_specs])
    return functional


def _assumptions(shapes: Any) -> set[Any]:
    checks = (check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks)
    return {*(guard.expr for guard in shapes.guards), *checks}


class _Inliner:
    """Builds the functional graph. `versions` has the latest value of each buffer."""

    def __init__(self, decompositions: dict[Any, Any]) -> None:
        self.graph, self._decompositions = fx.Graph(), decompositions
        self.versions: dict[fx.Node, fx.Node] = {}
        self._viewed: set[fx.Node] = set()
        self._templates: dict[Hashable, fx.Graph] = {}

    def inline(self, module: fx.GraphModule, args: Sequence[Any]) -> Any:
        """A buffer stands for itself among the `values`, whichever call gave it, and is looked up where it is read."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def latest(self, x: Any) -> Any:
        return fx.map_arg(x, lambda node: self.versions.get(node, node))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = _ATEN.detach.default if node.target is _ATEN.detach_.default else node.target
        if target is operator.getitem and not isinstance(args[0], fx.Node):
            return args[0][args[1]]
        if target is _HIGHER.wrap_with_set_grad_enabled:
            return self.inline(args[1], args[2:])
        if target is _HIGHER.wrap_with_autocast and not args[2]:
            return self.inline(args[4], args[5:])
        if isinstance(target, torch._ops.HigherOrderOperator) or node.meta.get("unbacked_bindings"):
            raise _LeftToTorch
        if (schema := getattr(target, "_schema", None)) and schema.is_mutable:
            return self._change(node, args, kwargs)
        latest = self.latest((args, kwargs))
        if target is node.target and is_supported(node) and target not in self._decompositions:
            result = self._added(node, latest, node.name)
        else:
            result = self._expanded(node.name, target, *latest)
        buffers = {self.versions[each]: each for each in nodes_in((args, kwargs)) if each in self.versions}
        return fx.map_arg(result, partial(self._noting_views, buffers)) if buffers else result

    def _added(self, like: fx.Node, arguments: Any, name: str) -> fx.Node:
        node = self.graph.create_node("call_function", like.target, arguments[0], arguments[1], name)
        node.meta["val"] = like.meta.get("val")
        return node

    def _noting_views(self, buffers: dict[fx.Node, fx.Node], result: fx.Node) -> fx.Node:
        """`buffers` are a call's arguments, by their latest values. It may have returned one as it is."""
        view: fx.Node | None = result
        while view and view not in buffers:
            view = viewed_by(view)
        if view and view is not result:
            self._viewed.add(buffers[view])
        return buffers.get(result, result)

    def _change(self, node: Any, args: Any, kwargs: Any) -> fx.Node:
        name, _, variant = node.target.__name__.partition(".")
        if not name.endswith("_") or args[0] not in self.versions or args[0] in self._viewed:
            raise _LeftToTorch
        target = getattr(getattr(_ATEN, name[:-1]), variant)
        new = self._expanded(node.name, target, *self.latest((args, kwargs)))
        if _described([new.meta["val"]]) != _described([args[0].meta["val"]]):
            raise _LeftToTorch
        self.versions[args[0]] = new
        return args[0]

    def _expanded(self, name: str, target: Any, args: Any, kwargs: Any) -> Any:
        """Adds a copy of the graph that torch traces for the first call like this one."""
        inputs = list(dict.fromkeys(nodes_in((args, kwargs))))
        examples = [each.meta["val"] for each in inputs]
        key = target, repr(fx.map_arg((args, kwargs), lambda x: f"#{inputs.index(x)}")), _described(examples)

        def call(*given: Any) -> Any:
            positional, keywords = fx.map_arg((args, kwargs), dict(zip(inputs, given)).__getitem__)
            return target(*positional, **keywords)

        if key not in self._templates:
            self._templates[key] = _traced(call, examples, self._decompositions)
        template = self._templates[key]
        values, output = dict(zip(template.find_nodes(op="placeholder"), inputs)), template.output_node().args[0]
        for node in (node for node in template.nodes if node.op == "call_function"):
            arguments = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = self._added(node, arguments, name if node is output else f"{name}_{node.name}")
        return fx.map_arg(output, values.__getitem__)


def _traced(call: Any, examples: Sequence[Any], decompositions: dict[Any, Any]) -> fx.Graph:
    """Torch tells inputs apart by their identity, so each gets an example of its own."""
    examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
    graph = make_fx(call, decompositions)(*examples).graph
    for node in graph.nodes:
        if node.op == "get_attr" or node.meta.get("unbacked_bindings") or not is_supported(node):
            raise _LeftToTorch
    return graph


def _described(examples: Sequence[Any]) -> Hashable:
    return tuple(layout_of(x) if isinstance(x, torch.Tensor) else (type(x), formula_of(x)) for x in examples)
