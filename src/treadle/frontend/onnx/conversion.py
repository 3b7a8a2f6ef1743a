"""Converting a model: its inputs and weights, the nodes that its outputs need, and those outputs."""

import difflib
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from treadle.errors import InputError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.onnx.buffers import with_state
from treadle.frontend.onnx.files import ModelFile
from treadle.frontend.onnx.functions import default_opset
from treadle.frontend.onnx.inputs import parameters
from treadle.frontend.onnx.ml.labels import label_tables, with_label_indices
from treadle.frontend.onnx.ordering import names_read, needed, producers_of
from treadle.frontend.onnx.scope import Scope
from treadle.frontend.onnx.support import MOST_NODES, require_supported
from treadle.ir.graph import FRESH_SEED, Value
from treadle.ir.module import Module


def _require_tensors(names: Sequence[str], defined: Collection[str]) -> None:
    if not names:
        raise InputError("outputs must name at least one tensor")
    for name in names:
        if name not in defined:
            similar = difflib.get_close_matches(str(name), list(map(str, defined)))
            hint = f"; the nearest names are {', '.join(map(repr, similar))}" if similar else ""
            raise InputError(f"outputs names {name!r}, which is not a tensor of the model{hint}")


def convert(
    model: ModelFile, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None, state: Mapping[str, str]
) -> Module:
    if (count := len(model.proto.graph.node)) > MOST_NODES:
        raise UnsupportedError(f"the model has {count:,} nodes; the limit is {MOST_NODES:,}")
    graph, nodes = model.proto.graph, list(model.proto.graph.node)
    if graph.sparse_initializer:
        raise UnsupportedError(
            f"sparse initializers, such as {graph.sparse_initializer[0].values.name!r}, are not supported"
        )
    initializers = {tensor.name: position for position, tensor in enumerate(graph.initializer)}
    inputs = model.inputs
    given = {*initializers, *(info.name for info in inputs)}
    producers = producers_of(nodes, given)
    if outputs is None:
        outputs = [info.name for info in graph.output]
    else:
        _require_tensors(outputs, {*given, *producers})
    nodes, opset = needed(nodes, producers, given, outputs), default_opset(model.proto.opset_import)
    require_supported(model, nodes, opset)
    params = parameters(inputs, shapes)
    used = {*outputs, *(name for node in nodes for name in names_read(node))}
    values: dict[str, Value | None] = {param.name: param for param in params}
    values |= label_tables(graph.initializer, nodes)
    values |= {name: model.initializer(at) for name, at in initializers.items() if name in used and name not in values}
    emitter, tensors = Emitter(params), []
    scope = Scope(model, emitter, opset, ChainMap(values))
    results = with_label_indices(outputs, scope.convert(nodes, outputs))
    for name, value in results:
        emitter.builder.sources = (name,)
        tensors.append(emitter.materialize(value))
    main = emitter.builder.finish(tensors, [name for name, _ in results])
    if scope.seed in main.consumers:
        main = replace(main, params=(*main.params, scope.seed)).with_attr(FRESH_SEED, True)
    main = with_state(main, state) if state else main
    return Module({**emitter.kernels, "main": main}, {"source_files": model.external_paths})
