"""The buffers and inputs that an exported program changes in place, as a module's state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from treadle.errors import UnsupportedError
from treadle.frontend.torch.outputs import finish
from treadle.frontend.torch.patches import mark_changed
from treadle.frontend.torch.scope import Scope
from treadle.frontend.torch.tensors import constant_of, to_array
from treadle.ir.graph import Graph
from treadle.ir.module import Module
from treadle.ir.names import NameSupply
from treadle.ir.state import BUFFERS, INITIAL_STATE, RESULTS, STATE

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
_NORMS = (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default)


class State:
    """Of a functional program. `changes` has the new value of each placeholder that is state.

    `buffers` has the name and the tensor of those that are the module's own, and `returned` the nodes of its results.
    """

    def __init__(self, program: ExportedProgram, mutable_inputs: bool) -> None:
        signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
        inputs = list(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs))
        own = {spec.target: node for node, spec in inputs if spec.kind is not InputKind.USER_INPUT}
        given = {spec.arg.name: node for node, spec in inputs if spec.kind is InputKind.USER_INPUT}
        results = list(zip(program.graph.output_node().args[0], signature.output_specs))
        self.returned: list[Any] = [node for node, spec in results if spec.kind is OutputKind.USER_OUTPUT]
        self.changes: dict[fx.Node, fx.Node] = {}
        self.buffers: dict[fx.Node, tuple[str, torch.Tensor]] = {}
        for new, spec in (each for each in results if each[1].kind in _MUTATIONS):
            if spec.kind is not OutputKind.USER_INPUT_MUTATION:
                self.changes[own[spec.target]] = new
                self.buffers[own[spec.target]] = spec.target, tensors[spec.target]
            elif mutable_inputs or new in self.returned:
                self.changes[given[spec.target]] = new
        _require_unshared(self.buffers, {node: (name, tensors.get(name)) for name, node in own.items() if node.users})
        mark_changed(program.graph, list(self.changes))

    def finish(self, scope: Scope, results: Sequence[tuple[str, Any, Any]]) -> Module:
        """The module whose inputs end with the buffers, and whose outputs end with the state that is no result.

        Each of `results` is a name, a value and its node.
        """
        outputs = [(name, x) for name, x, _ in results]
        if not self.changes:
            return finish(scope.graph, outputs)
        params = {param.name: param for param in scope.graph.builder.params}
        buffers = [params[node.name] for node in self.buffers]
        inputs = [param for param in params.values() if param not in buffers]
        names, updated = NameSupply([*(param.name for param in inputs), *(name for name, _ in outputs)]), {}
        for param, (name, _) in zip(buffers, self.buffers.values()):
            param.name = names.fresh(name)
        for old, new in self.changes.items():
            param = params[old.name]
            # A result that is a buffer is a copy, as it would otherwise change with the next call.
            same = [name for name, _, node in results if node is new and old not in self.buffers]
            updated[name := same[0] if same else names.fresh(f"{param.name}.next")] = param.name
            if not same:
                outputs.append((name, scope.graph.shaped(scope.values[new], param.shape)))
        main = replace(finish(scope.graph, outputs)["main"], params=(*inputs, *buffers))
        firsts = {
            param.name: constant_of(tensor, param.name)
            for param, (_, tensor) in zip(buffers, self.buffers.values())
            if not _is_zeros(tensor)
        }
        initial = {INITIAL_STATE: Graph((), (), tuple(firsts.values()), tuple(firsts))} if firsts else {}
        attrs = {STATE: updated, BUFFERS: tuple(param.name for param in buffers), RESULTS: len(results)}
        return Module({**initial, "main": main}, attrs)


def require_no_training(original: ExportedProgram, state: State) -> None:
    """A norm that still gathers statistics has nearly always been left so by mistake."""
    changed, names = [name for name, _ in state.buffers.values()], original.graph_signature.inputs_to_buffers
    for node in original.graph.find_nodes(op="placeholder"):
        if names.get(node.name) in changed and any(user.target in _NORMS for user in node.users):
            raise UnsupportedError(f"each call changes the module's {names[node.name]!r}, as in training; call eval()")


def _is_zeros(tensor: torch.Tensor) -> bool:
    """By its bits, since -0.0 equals 0."""
    is_readable = not tensor.is_meta and type(tensor.detach()) is torch.Tensor
    return is_readable and not to_array(tensor.cpu().contiguous()).reshape(-1).view("uint8").any()


def _require_unshared(changed: dict[fx.Node, tuple[str, Any]], read: dict[fx.Node, tuple[str, Any]]) -> None:
    """Each becomes an array of its own, so a change to one would no longer show in the other."""
    spans = {node: span for node, (_, tensor) in (read | changed).items() if (span := _span(tensor))}
    for node in (node for node in changed if node in spans):
        for other, span in spans.items():
            if other is not node and max(span.start, spans[node].start) < min(span.stop, spans[node].stop):
                names = f"{changed[node][0]!r}, which shares its memory with {(read | changed)[other][0]!r}"
                raise UnsupportedError(f"each call changes the module's {names}; clone one, or use torch.compile")


def _span(tensor: Any) -> range:
    """The addresses from its first element to its last."""
    if not isinstance(tensor, torch.Tensor) or type(tensor.detach()) is not torch.Tensor or tensor.is_meta:
        return range(0)
    if tensor.layout != torch.strided or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
