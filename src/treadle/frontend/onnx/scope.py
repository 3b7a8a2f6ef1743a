"""Converting a list of nodes, be it a model's graph, a subgraph or a function's body."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import FunctionProto, GraphProto, NodeProto

from treadle import dtype as dt
from treadle.errors import ModelError, ScriptError, TreadleError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.onnx.custom import definition_of
from treadle.frontend.onnx.files import ModelFile
from treadle.frontend.onnx.functions import default_opset, instantiated, standard_body
from treadle.frontend.onnx.kernels import call_definition
from treadle.frontend.onnx.ml.labels import StringLabels, on_indices
from treadle.frontend.onnx.narrow_integers import NARROW_READERS, refuse_narrow
from treadle.frontend.onnx.node import CONVERTERS, InvalidOperands, Node, extension_of
from treadle.frontend.onnx.ordering import label, names_read, needed, producers_of
from treadle.ir.graph import TensorType, Value
from treadle.ops.blocks.linear import Blocks

_WIDENED = frozenset(
    """AffineGrid Celu Mean Mish NegativeLogLikelihoodLoss Pow Selu SoftmaxCrossEntropyLoss Sum SwiGLU Swish
    ThresholdedRelu""".split()  # noqa: SIM905
)
"""These take several steps, or have float attributes. Half precision would round each, and might overflow."""


@dataclass(frozen=True)
class Scope:
    """The tensors that nodes can name, and where their operators go. A function's missing input is None.

    `prefix` goes before the label of each node. The nodes that define a standard operator are all credited to `alias`.
    `iterations` are the counters of the loops around. Unseeded random nodes share the call's `seed`, and each takes a
    number from `streams`. `blocks` are the weights that nodes have joined so far, by what they were made of.
    """

    model: ModelFile
    graph: Emitter
    opset: int | None
    values: ChainMap[str, Value | None]
    prefix: str = ""
    alias: str | None = None
    iterations: tuple[Value, ...] = ()
    named: set[Value] = field(default_factory=set)
    seed: Value = field(default_factory=lambda: Value("seed", TensorType((), "int64")))
    streams: Iterator[int] = field(default_factory=itertools.count)
    blocks: dict[Hashable, Blocks] = field(default_factory=dict)

    def convert(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        """Converts nodes that are in order, and gives the values of `outputs`."""
        used = {*outputs, *(name for node in nodes for name in names_read(node))}
        self.named.update(filter(None, self.values.maps[0].values()))
        sources = self.graph.builder.sources
        for proto in nodes:
            self.graph.builder.sources = (self.alias or self.prefix + label(proto),)
            try:
                results = self._results(proto, used)
            except TreadleError as error:
                error = InvalidOperands(*error.args) if isinstance(error, ScriptError) else error
                error.args = (f"node {label(proto)!r} ({proto.op_type}): {error}",)
                raise error from None
            for name, value in results.items():
                self.values[name] = value
                if value not in self.named and not self.alias:
                    value.name = self.prefix + name
                    self.named.add(value)
        self.graph.builder.sources = sources
        if missing := [name for name in outputs if self.values[name] is None]:
            raise ModelError(f"its output {missing[0]!r} is an input that is left out")
        refuse_narrow(map(self.values.__getitem__, outputs))
        return list(filter(None, map(self.values.__getitem__, outputs)))

    def inline(self, graph: GraphProto, args: Sequence[Value], emitter: Emitter, *iteration: Value) -> list[Value]:
        """The outputs of a subgraph, whose operators go to `emitter`."""
        own: dict[str, Value | None] = {each.name: self.model.constant(each, each.name) for each in graph.initializer}
        names = [info.name for info in graph.input]
        if len(names) < len(args) or not own.keys() >= set(names[len(args) :]):
            raise ModelError(f"its graph {graph.name!r} must have {len(args)} inputs, not {len(names)}")
        values = self.values.new_child(own | dict(zip(names, args)))
        inner = replace(self, graph=emitter, values=values, iterations=(*self.iterations, *iteration))
        return inner._convert_needed(graph.node, [info.name for info in graph.output])

    def _convert_needed(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        return self.convert(needed(nodes, producers_of(nodes, self.values.maps[0]), self.values, outputs), outputs)

    def _results(self, proto: NodeProto, used: Collection[str]) -> Mapping[str, Value]:
        inputs = [self.values[name] if name else None for name in proto.input]
        if definition := definition_of(proto.domain, proto.op_type):
            refuse_narrow(inputs)
            return _by_name(proto, call_definition(definition, proto, inputs, self.graph, self.model), used)
        if function := self.model.function(proto):
            return self._call(function, proto, inputs, used, self.alias)
        if inputs and isinstance(inputs[0], StringLabels) and (moving := on_indices(proto)):
            moved = self._standard(moving, [inputs[0].indices, *inputs[1:]], used)
            return {name: StringLabels(indices) for name, indices in moved.items()}
        dtype = inputs[0].dtype if proto.op_type in _WIDENED and inputs and inputs[0] else None
        if dtype is None or not dt.is_half(dtype):
            return self._standard(proto, inputs, used)
        wide = [self.graph.cast(x, "float32") if x and x.dtype == dtype else x for x in inputs]
        return {name: self.graph.cast(x, dtype) for name, x in self._standard(proto, wide, used).items()}

    def _standard(self, proto: NodeProto, inputs: Sequence[Value | None], used: Collection[str]) -> Mapping[str, Value]:
        refuse_narrow(() if proto.op_type in NARROW_READERS else inputs)
        node = Node(proto, inputs, self)
        converter = extension.converter if (extension := extension_of(proto)) else CONVERTERS.get(proto.op_type)
        if converter is None:
            body = standard_body(proto, node.opset, inputs)
            return self._call(body, proto, inputs, used, self.graph.builder.sources[0])
        try:
            result = converter(node)
        except ModelError as error:
            if any(each.HasField("g") or each.HasField("t") for each in proto.attribute):
                raise  # the fault may lie in the graph or the tensor that it holds
            raise InvalidOperands(*error.args) from None
        node.require_all_read()
        return _by_name(proto, [result] if isinstance(result, Value) else result, used)

    def _call(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: Sequence[Value | None],
        used: Collection[str],
        alias: str | None,
    ) -> Mapping[str, Value]:
        if any(call.input[len(function.input) :]) or any(call.output[len(function.output) :]):
            raise ModelError(f"its function has {len(function.input)} input(s) and {len(function.output)} output(s)")
        wanted = {outer: inner for outer, inner in zip(call.output, function.output) if outer in used}
        values = ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs)))
        opset, prefix = default_opset(function.opset_import) or self.opset, f"{self.prefix}{label(call)}/"
        inner = replace(self, opset=opset, values=values, prefix=prefix, alias=alias)
        return dict(zip(wanted, inner._convert_needed(instantiated(function, call), list(wanted.values()))))


def _by_name(node: NodeProto, results: Sequence[Value | None], used: Collection[str]) -> dict[str, Value]:
    if beyond := [name for name in node.output[len(results) :] if name in used]:
        raise UnsupportedError(f"its output {beyond[0]!r} is used, but only its first {len(results)} can be computed")
    if lacking := [name for name, value in zip(node.output, results) if name in used and name and value is None]:
        raise UnsupportedError(f"its output {lacking[0]!r} is used, but cannot be computed")
    return {name: value for name, value in zip(node.output, results) if name and value}
