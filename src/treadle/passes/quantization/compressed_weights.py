"""Having matmuls and lookups read weights as they are stored, where folding would swell them to float32."""

from __future__ import annotations

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.ir.expr import product, static
from treadle.ir.graph import Constant, Graph, OpCall, OpKind, Value
from treadle.ir.instructions import dot_instruction
from treadle.ops.blocks.conversions import ROUNDED_TOGETHER
from treadle.ops.blocks.formats import format_named
from treadle.ops.blocks.packed import sum_factor
from treadle.passes.quantization.linear_weights import MOST_STEPS, LinearWeights
from treadle.passes.rewriting import Replacement, Rewriter, Rule, op, rewrite
from treadle.passes.shapes import permutation
from treadle.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from treadle.target import Target
from treadle.target.gpu import GPUTarget

_NARROW = ("float16", "bfloat16", "int8", "uint8")
_WIDENERS = ("astype", "dequantize_linear", "permute_dims")
_SPELLINGS = (*_WIDENERS, "dequantize_blocks", "spread_blocks", "subtract", "multiply")


def keep_weights_compressed(graph: Graph, target: Target) -> Graph:
    calls = (binding.call for binding in graph.bindings if isinstance(binding.call, OpCall))
    if not any(map(_may_expand_weights, calls)):
        return graph
    rules: list[Rule] = [_Respeller()] if graph.data_sizes else []
    rules += [] if isinstance(target, GPUTarget) else [LinearWeights()]  # a GPU's tiles need the weights whole
    packer, spelled = _Packer(target), rewrite(graph, *rules)
    packed = rewrite(rewrite(spelled, packer.multiply, _read_narrow), packer.look_up)
    is_changed = [each.call for each in packed.bindings] != [each.call for each in graph.bindings]
    return eliminate_common_subexpressions(packed) if is_changed else graph


def _may_expand_weights(call: OpCall) -> bool:
    return call.op.name == "dequantize_blocks" or (call.op.name in _WIDENERS and _is_narrow_matrix(call.args[0]))


def _is_narrow_matrix(value: Value) -> bool:
    return isinstance(value, Constant) and value.dtype in _NARROW and len(value.shape) == 2


class _Respeller:
    """No rule sees past the binding of a size, so what was computed from constants before one is spelled again."""

    def __init__(self) -> None:
        self._calls: dict[Value, OpCall] = {}
        self._steps: Counter[Value] = Counter()

    def __call__(self, graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        hidden = [arg for arg in dict.fromkeys(call.args) if arg in self._calls and not graph.producer(arg)]
        is_fixed = len(results) == 1 and all(isinstance(arg, Constant) or arg in self._calls for arg in call.args)
        if hidden and (is_fixed or call.op.name in ("matmul", "take")):
            again = {arg: graph.emit(self._calls[arg]) for arg in hidden}
            return graph.emit_all(OpCall(call.op, tuple(again.get(arg, arg) for arg in call.args), call.attrs))
        if is_fixed and (call.op.name in _SPELLINGS or call.op.kind is OpKind.RESHAPE):
            self._steps[results[0]] = steps = 1 + max(self._steps[arg] for arg in call.args)
            if steps <= MOST_STEPS:
                self._calls[results[0]] = call
        return None


def _widens_weights(call: OpCall) -> bool:
    is_cast = call.op.name == "astype" and dt.canonical(call.attrs["dtype"]) == "float32"
    return is_cast and _is_narrow_matrix(call.args[0])


def _before_transpose(graph: Rewriter, value: Value) -> Value | None:
    call = graph.producer(value, "permute_dims")
    return call.args[0] if call and permutation(call) == (1, 0) else None


def _is_float32_matmul(call: OpCall, result: Value) -> bool:
    return call.op.name == "matmul" and {value.dtype for value in (*call.args, result)} == {"float32"}


def _read_narrow(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """A matmul widens each element as it loads it, and a lookup widens only the rows that it takes."""
    if call.op.name == "take" and (cast := graph.producer(call.args[0])) and _widens_weights(cast):
        rows = graph.emit(OpCall(call.op, (cast.args[0], call.args[1]), call.attrs))
        return graph.emit(op("astype", rows, "float32"), absorbing=call.args[:1])
    source = _before_transpose(graph, call.args[0]) if call.op.name == "astype" else None
    if source and _widens_weights(widening := OpCall(call.op, (source,), call.attrs)):
        return graph.emit(op("permute_dims", graph.emit(widening), (1, 0)), absorbing=call.args)
    if not _is_float32_matmul(call, results[0]):
        return None
    data, weight = call.args
    transposed = _before_transpose(graph, weight)
    if not ((cast := graph.producer(transposed or weight)) and _widens_weights(cast)):
        return None
    narrow = graph.emit(op("permute_dims", cast.args[0], (1, 0))) if transposed else cast.args[0]
    return graph.emit(op("matmul", data, narrow, "float32"), absorbing=[weight, *filter(None, [transposed])])


class _Layout(NamedTuple):
    lanes: int
    depth: int


class _Packer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._layouts: dict[tuple[Value, str], _Layout] = {}
        self._row_numbers = cache(lambda count: Constant.of(np.arange(count, dtype="int32"), "rows"))

    def multiply(self, graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        weight = _before_transpose(graph, call.args[1]) if _is_float32_matmul(call, results[0]) else None
        if weight is None or not (blocks := graph.producer(weight, "dequantize_blocks")):
            return None
        data, name, rounding = call.args[0], blocks.attrs["format"], graph.producer(call.args[0], "round_blocks")
        layout = self._layout(name)
        self._layouts[blocks.args[0], name] = layout
        rows = graph.emit(op("reshape", (rounding or call).args[0], (product(data.shape[:-1]), data.shape[-1])))
        operands = [rows]
        if rounding:
            packing = self._packing_of(rows, name, layout)
            operands = list(graph.emit_all(packing, absorbing=[data], credited=False))
        tensors = [*operands, *_packed(graph, blocks, layout)]
        matmul = op("packed_dot" if rounding else "packed_matmul", tensors, name, layout.depth, weight.shape[0])
        return graph.emit(op("reshape", graph.emit(matmul, absorbing=[call.args[1], weight]), results[0].shape))

    def look_up(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        """Only in a matrix that a matmul has packed, as where a language model's first and last layers share one."""
        blocks = graph.producer(call.args[0], "dequantize_blocks") if call.op.name == "take" else None
        if blocks is None or call.attrs["axis"] not in (0, -2):
            return None
        (data,), name, count = blocks.args, blocks.attrs["format"], static(call.args[0].shape[0])
        if (layout := self._layouts.get((data, name))) is None or count is None:
            rows = graph.emit(OpCall(call.op, (data, call.args[1]), call.attrs))
            flat = graph.emit(op("reshape", rows, (call.args[1].type.size, data.shape[1])))
            values = graph.emit(op("dequantize_blocks", flat, name), absorbing=call.args[:1])
            return graph.emit(op("reshape", values, (*call.args[1].shape, values.shape[1])))
        checked = graph.emit(OpCall(call.op, (self._row_numbers(count), call.args[1]), {**call.attrs, "axis": 0}))
        tensors = [checked, *_packed(graph, blocks, layout)]
        return graph.emit(op("packed_rows", tensors, name, layout.depth), absorbing=call.args[:1])

    def _layout(self, name: str) -> _Layout:
        """A panel is two vectors wide, which share each broadcast of an activation."""
        found, lanes = format_named(name), max(self._target.lanes("float32"), 4)
        is_whole = not any(group % ROUNDED_TOGETHER for group in (found.values, *(x.group for x in found.fields)))
        return _Layout(2 * lanes, ROUNDED_TOGETHER if is_whole else ROUNDED_TOGETHER // 2)

    def _packing_of(self, rows: Value, name: str, layout: _Layout) -> OpCall:
        """Without VNNI, two products of whole bytes may overflow 16 bits. It is then quicker to multiply int16."""
        found, has_vnni = format_named(name), dot_instruction("uint8", "int8", self._target.features)
        return op("pack_activations", rows, layout.depth, sum_factor(found), shorts=found.bits == 8 and not has_vnni)


def _packed(graph: Rewriter, blocks: OpCall, layout: _Layout) -> list[Value]:
    (data,), name = blocks.args, blocks.attrs["format"]
    fields = (op("pack_field", data, name, number, layout.lanes) for number in range(len(format_named(name).fields)))
    return [graph.emit(call, credited=False) for call in (op("pack_codes", data, name, *layout), *fields)]
