"""Having matmuls and lookups read weights as they are stored, where folding would swell them to float32."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.ir.expr import product, static
from treadle.ir.graph import Constant, Graph, OpCall, Value
from treadle.ir.instructions import dot_instruction
from treadle.ops.blocks.conversions import ROUNDED_TOGETHER
from treadle.ops.blocks.formats import format_named
from treadle.ops.blocks.packed import sum_factor
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.shapes import permutation
from treadle.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from treadle.target import Target

_NARROW = ("float16", "bfloat16", "int8", "uint8")


def keep_weights_compressed(graph: Graph, target: Target) -> Graph:
    calls = (binding.call for binding in graph.bindings if isinstance(binding.call, OpCall))
    if not any(call.op.name == "dequantize_blocks" or _widens_weights(call) for call in calls):
        return graph
    packer = _Packer(target)
    packed = rewrite(rewrite(graph, packer.multiply, _read_narrow), packer.look_up)
    return eliminate_common_subexpressions(packed)


def _widens_weights(call: OpCall) -> bool:
    is_cast = call.op.name == "astype" and dt.canonical(call.attrs["dtype"]) == "float32"
    return (
        is_cast and isinstance(weight := call.args[0], Constant) and weight.dtype in _NARROW and len(weight.shape) == 2
    )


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
        layout = self._layout(name, is_integer=rounding is not None)
        self._layouts[blocks.args[0], name] = layout
        rows = graph.emit(op("reshape", (rounding or call).args[0], (product(data.shape[:-1]), data.shape[-1])))
        operands = [rows]
        if rounding:
            packing = op("pack_activations", rows, layout.depth, sum_factor(format_named(name)))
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

    def _layout(self, name: str, is_integer: bool) -> _Layout:
        """Without VNNI, a byte is two digits, and the registers hold only half a step of those.

        In floats, one row needs two vectors to hide the latency of its sums.
        """
        found, lanes = format_named(name), max(self._target.lanes("float32"), 4)
        has_room = found.bits < 8 or not is_integer or dot_instruction("uint8", "int8", self._target.features)
        groups = (found.values, *(field.group for field in found.fields))
        is_whole = has_room and not any(group % ROUNDED_TOGETHER for group in groups)
        return _Layout(lanes if is_integer else 2 * lanes, ROUNDED_TOGETHER if is_whole else ROUNDED_TOGETHER // 2)


def _packed(graph: Rewriter, blocks: OpCall, layout: _Layout) -> list[Value]:
    (data,), name = blocks.args, blocks.attrs["format"]
    fields = (op("pack_field", data, name, number, layout.lanes) for number in range(len(format_named(name).fields)))
    return [graph.emit(call, credited=False) for call in (op("pack_codes", data, name, *layout), *fields)]
