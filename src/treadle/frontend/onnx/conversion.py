"""Converting a model: finding the nodes that its outputs need, and running their converters in order."""

import difflib
import heapq
from collections.abc import Collection, Mapping, Sequence

import onnx
from onnx import ModelProto, NodeProto

from treadle.errors import InputError, ModelError, ScriptError, TreadleError, UnsupportedError
from treadle.frontend.onnx import arithmetic, creation, images, movement, products, reductions  # noqa: F401
from treadle.frontend.onnx.emitter import Emitter
from treadle.frontend.onnx.files import ModelFile
from treadle.frontend.onnx.inputs import parameters
from treadle.frontend.onnx.node import CONVERTERS, Node
from treadle.ir.graph import Graph, Value

OLDEST_OPSET, NEWEST_OPSET = 11, 29
_DEFAULT_DOMAINS = ("", "ai.onnx")
_NODES_NAMED = 5


def _label(node: NodeProto) -> str:
    """What messages and kernels call a node."""
    return str(node.name) or f"{node.op_type}({next(filter(None, node.output), '')})"


def _opset(model: ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _DEFAULT_DOMAINS]
    if not versions:
        raise ModelError("the model does not say which opset of ONNX it uses")
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if not OLDEST_OPSET <= max(versions) <= newest:
        raise UnsupportedError(
            f"the model uses opset {max(versions)}, but only {OLDEST_OPSET} to {newest} are supported; "
            "export it again, or convert it with onnx.version_converter"
        )
    return max(versions)


def _producers(nodes: Sequence[NodeProto], given: Collection[str]) -> dict[str, int]:
    """The position of the node that makes each tensor."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(f"tensor {name!r} is defined twice, the second time by node {_label(node)!r}")
            producers[name] = position
    return producers


def _needed(
    nodes: Sequence[NodeProto], producers: Mapping[str, int], given: Collection[str], outputs: Sequence[str]
) -> list[NodeProto]:
    """The nodes that `outputs` depend on, each after those it reads, and otherwise in the file's order."""

    def sources(names: Sequence[str], reader: NodeProto | None) -> list[int]:
        for name in names:
            if name not in producers and name not in given and (name or reader is None):
                what = "an output of the model" if reader is None else f"an input of node {_label(reader)!r}"
                raise ModelError(f"tensor {name!r}, {what}, is defined nowhere")
        return [producers[name] for name in names if name in producers]

    reads: dict[int, list[int]] = {}
    pending = sources(outputs, None)
    while pending:
        if (position := pending.pop()) not in reads:
            reads[position] = sources(nodes[position].input, nodes[position])
            pending += reads[position]
    waiting = {position: len(set(inputs)) for position, inputs in reads.items()}
    readers: dict[int, list[int]] = {position: [] for position in reads}
    for position, inputs in reads.items():
        for source in set(inputs):
            readers[source].append(position)
    ready, ordered = sorted(position for position, count in waiting.items() if not count), []
    while ready:
        ordered.append(nodes[position := heapq.heappop(ready)])
        for reader in readers[position]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := [position for position, count in waiting.items() if count]:
        raise ModelError(f"the graph has a cycle, which node {_label(nodes[min(stuck)])!r} is in or depends on")
    return ordered


def _require_supported(nodes: Sequence[NodeProto]) -> None:
    missing: dict[str, list[str]] = {}
    for node in nodes:
        op_type = node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        if op_type not in CONVERTERS:
            missing.setdefault(op_type, []).append(repr(_label(node)))
    lines = []
    for op_type, labels in missing.items():
        more = f" and {len(labels) - _NODES_NAMED} more" if len(labels) > _NODES_NAMED else ""
        lines.append(f"\n  {op_type}: {', '.join(labels[:_NODES_NAMED])}{more}")
    if lines:
        advice = "To compile the part before them, name its tensors in outputs."
        raise UnsupportedError(f"the model uses operators that are not supported:{''.join(lines)}\n{advice}")


def _require_tensors(names: Sequence[str], defined: Collection[str]) -> None:
    if not names:
        raise InputError("outputs must name at least one tensor")
    for name in names:
        if name not in defined:
            similar = difflib.get_close_matches(str(name), list(map(str, defined)))
            hint = f"; the nearest names are {', '.join(map(repr, similar))}" if similar else ""
            raise InputError(f"outputs names {name!r}, which is not a tensor of the model{hint}")


def convert(model: ModelFile, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None) -> Graph:
    graph, nodes = model.proto.graph, list(model.proto.graph.node)
    if graph.sparse_initializer:
        raise UnsupportedError(
            f"sparse initializers, such as {graph.sparse_initializer[0].values.name!r}, are not supported"
        )
    initializers = {tensor.name: position for position, tensor in enumerate(graph.initializer)}
    inputs = [info for info in graph.input if info.name not in initializers]
    given = {*initializers, *(info.name for info in inputs)}
    producers = _producers(nodes, given)
    if outputs is None:
        outputs = [info.name for info in graph.output]
    else:
        _require_tensors(outputs, {*given, *producers})
    nodes = _needed(nodes, producers, given, outputs)
    _require_supported(nodes)
    opset, params = _opset(model.proto), parameters(inputs, shapes)
    used = {*outputs, *(name for node in nodes for name in node.input)} - {""}
    values = {param.name: param for param in params}
    values |= {name: model.initializer(position) for name, position in initializers.items() if name in used}
    emitter, named = Emitter(params), set(values.values())
    for proto in nodes:
        emitter.builder.sources = (_label(proto),)
        try:
            results = _convert_node(Node(proto, opset, list(map(values.get, proto.input)), emitter, model), used)
        except TreadleError as error:
            kind = ModelError if isinstance(error, ScriptError) else type(error)
            raise kind(f"node {_label(proto)!r} ({proto.op_type}): {error}") from None
        values |= results
        for name, value in results.items():
            if value not in named:
                value.name = name
                named.add(value)
    tensors = []
    for name in outputs:
        emitter.builder.sources = (name,)
        tensors.append(emitter.materialize(values[name]))
    return emitter.builder.finish(tensors, outputs)


def _convert_node(node: Node, used: Collection[str]) -> dict[str, Value]:
    result = CONVERTERS[node.op_type](node)
    node.require_all_read()
    results = [result] if isinstance(result, Value) else result
    for name in node.outputs[len(results) :]:
        if name in used:
            raise UnsupportedError(f"its output {name!r} is used, but only its first {len(results)} can be computed")
    return {name: value for name, value in zip(node.outputs, results) if name}
