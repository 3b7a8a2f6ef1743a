"""Making one matmul of several that multiply the same tensor by weights, as a query, a key and a value do."""

from functools import partial
from typing import NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.ir.expr import as_indices, static
from treadle.ir.graph import Binding, Constant, Graph, OpCall, OpKind, TensorType, Value
from treadle.ir.visit import same
from treadle.passes.fusion.regions import Dataflow, kind_of
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.simplify.identities import drop_identity


class _Projection(NamedTuple):
    weight: Constant
    bias: Constant | None


def merge_sibling_matmuls(graph: Graph) -> Graph:
    """Only those whose results are next cut into heads: the kernel that reads them takes the slices for free."""
    flow = Dataflow(graph)
    families: dict[Value, dict[Value, _Projection]] = {}
    for binding in graph.bindings:
        if found := _projection(flow, binding):
            result, projection = found
            families.setdefault(binding.call.args[0], {})[result] = projection
    family_of = {value: family for family in families.values() if len(family) > 1 for value in family}
    merged: dict[Value, Value] = {}

    def slice_of_merged(rewriter: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        if results[0] not in family_of:
            return None
        family = family_of[results[0]]
        bias = family[results[0]].bias
        matmul = next(arg for arg in call.args if arg is not bias) if bias else None
        if results[0] not in merged:
            source = rewriter.producer(matmul) if matmul else call
            assert source is not None
            merged.update(dict.fromkeys(family, _emit_merged(rewriter, source.args[0], list(family.values()))))
        widths = [_width(weight) for weight, _ in family.values()]
        position = list(family).index(results[0])
        bounds = [sum(widths[:position])], [sum(widths[: position + 1])]
        rewriter.credit(merged[results[0]], absorbing=[matmul] if matmul else [])
        return rewriter.emit(op("strided_slice", merged[results[0]], [-1], *bounds), credited=False)

    return rewrite(graph, slice_of_merged, drop_identity) if family_of and not graph.data_sizes else graph


def _projection(flow: Dataflow, binding: Binding) -> tuple[Value, _Projection] | None:
    """If this is a matmul with weights that is only biased and reshaped: what is reshaped, and the constants."""
    call, bias = binding.call, None
    if not (isinstance(call, OpCall) and call.op.name == "matmul" and isinstance(weight := call.args[1], Constant)):
        return None
    if len(weight.shape) != 2 or {weight.dtype, binding.result.dtype} != {call.args[0].dtype}:
        return None
    reader = _sole_reader(flow, binding)
    if reader and isinstance(reader.call, OpCall) and reader.call.op.name == "add":
        bias = next((arg for arg in reader.call.args if isinstance(arg, Constant)), None)
        if bias is None or static(bias.type.size) != _width(weight) or not same(bias.shape[-1:], weight.shape[1:]):
            return None
        if reader.result.type != binding.result.type:
            return None
        binding, reader = reader, _sole_reader(flow, reader)
    is_cut = reader and kind_of(reader) is OpKind.RESHAPE and len(reader.result.shape) > len(binding.result.shape)
    return (binding.result, _Projection(weight, bias)) if is_cut else None


def _sole_reader(flow: Dataflow, binding: Binding) -> Binding | None:
    readers = flow.consumers(binding)
    return readers[0] if len(readers) == 1 and binding.result not in flow.outputs else None


def _emit_merged(rewriter: Rewriter, data: Value, family: list[_Projection]) -> Value:
    result = rewriter.emit(op("matmul", data, _side_by_side([weight for weight, _ in family], rank=2)))
    if all(bias is None for _, bias in family):
        return result
    nothing = np.array(-0.0).astype(dt.to_numpy(result.dtype))  # adding 0.0 would change a -0.0
    biases = [bias or Constant.of(np.full(_width(weight), nothing)) for weight, bias in family]
    return rewriter.emit(op("add", result, _side_by_side(biases, rank=1)))


def _side_by_side(parts: list[Constant], rank: int) -> Constant:
    shape = as_indices((*parts[0].shape[-rank:-1], sum(map(_width, parts))))
    return Constant(f"{parts[0].name}_merged", TensorType(shape, parts[0].dtype), partial(_joined, parts, rank))


def _joined(parts: list[Constant], rank: int) -> np.ndarray:
    return np.concatenate([array.reshape(array.shape[-rank:]) for array in (part.numpy() for part in parts)], axis=-1)


def _width(constant: Constant) -> int:
    return static(constant.shape[-1]) or 0
