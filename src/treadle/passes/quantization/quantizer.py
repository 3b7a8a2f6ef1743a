"""Finding a float32 graph's layers, and spelling each with quantised weights, or quantised activations too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from treadle.ir.builder import GraphBuilder
from treadle.ir.closures import map_regions
from treadle.ir.dead_code import eliminate_dead_code
from treadle.ir.expr import ZERO, static
from treadle.ir.graph import Binding, Constant, Graph, OpCall, OpKind, Value
from treadle.ops.blocks.linear import Blocks
from treadle.passes.quantization.contractions import GemmCall
from treadle.passes.rewriting import op
from treadle.passes.simplify.constant_folding import SMALL


@dataclass(frozen=True)
class Layer:
    """A matmul or a convolution by a constant, or a lookup in one. Its weight's `channels` axis has its outputs."""

    binding: Binding
    call: OpCall
    weight: Constant
    channels: int

    @property
    def name(self) -> str:
        """That of its node in the model."""
        return (*self.binding.sources, self.binding.result.name)[0]

    @property
    def is_lookup(self) -> bool:
        return self.call.op.name == "take"

    @property
    def is_matrix(self) -> bool:
        return len(self.weight.shape) == 2

    def rows(self) -> np.ndarray:
        """The weight, with a row for each output."""
        moved = np.moveaxis(self.weight.numpy(), self.channels, 0)
        return np.ascontiguousarray(moved).reshape(len(moved), -1)


def layers_of(graph: Graph) -> Iterator[Layer]:
    """Those in its branches and loops too. A small matrix, or one that is not finite, is not worth its error."""
    for binding in graph.bindings:
        for region in binding.regions:
            yield from layers_of(region)
        if isinstance(call := binding.call, OpCall) and (found := _weight_of(graph, binding, call)):
            weight, channels = found
            is_float32 = weight.dtype == binding.result.dtype == "float32"
            is_large = (static(weight.type.size) or 0) > (SMALL if len(weight.shape) == 2 else 0)
            if isinstance(weight, Constant) and is_float32 and is_large and np.isfinite(weight.numpy()).all():
                yield Layer(binding, call, weight, channels)


def _weight_of(graph: Graph, binding: Binding, call: OpCall) -> tuple[Value, int] | None:
    if call.op.name == "take":
        is_table = len(call.args[0].shape) == 2 and call.attrs["axis"] in (0, -2)
        return (call.args[0], 0) if is_table and not _is_coefficient(graph, binding.result) else None
    gemm = GemmCall.of(call)
    return (
        (call.args[1], gemm.weight_channels) if gemm and (gemm.is_convolution or len(call.args[1].shape) == 2) else None
    )


def _is_coefficient(graph: Graph, value: Value) -> bool:
    """Whether activations are multiplied by it, as by a rotation's sines. That is no embedding."""
    for reader in graph.consumers.get(value, ()):
        if isinstance(call := reader.call, OpCall):
            is_moved = call.op.kind in (OpKind.RESHAPE, OpKind.PERMUTE, OpKind.INJECTIVE)
            is_product = call.op.name == "multiply" and not any(isinstance(arg, Constant) for arg in call.args)
            if is_product or call.op.name == "nn.rotary_embedding":
                return True
            if is_moved and any(_is_coefficient(graph, result) for result in reader.results):
                return True
    return False


Spelling = Callable[[GraphBuilder], OpCall]
"""Emits what a layer needs, and gives the call that has its result."""


def respelled(graph: Graph, spellings: Mapping[Binding, Spelling]) -> Graph:
    """Every result is still the same `Value`, so the two graphs can be compared."""
    builder = GraphBuilder()
    for binding in graph.bindings:
        builder.sources = binding.sources
        builder.add(spellings[binding](builder) if binding in spellings else binding.call, binding.results)
    changed = replace(graph, bindings=tuple(builder.bindings))
    return eliminate_dead_code(map_regions(changed, lambda region: respelled(region, spellings)))


def with_blocks(layer: Layer, blocks: Blocks, graph: GraphBuilder) -> OpCall:
    """Only the weights are quantised. Their rows may have been filled up to whole blocks."""
    rows, width = graph.emit(op("dequantize_blocks", *blocks)), layer.weight.shape[1 - layer.channels]
    if layer.is_lookup:
        taken = graph.emit(OpCall(layer.call.op, (rows, layer.call.args[1]), layer.call.attrs))
        return op("strided_slice", taken, axes=(len(taken.shape) - 1,), begin=(0,), end=(width,))
    data = layer.call.args[0]
    if spare := static(rows.shape[1] - width):
        data = graph.emit(op("nn.pad", data, pad_width=(ZERO,) * (2 * len(data.shape) - 1) + (spare,)))
    return op("matmul", data, graph.emit(op("permute_dims", rows, (1, 0))))


def by_channel(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row as int8, and its scale, which is fitted to the integers by least squares."""
    peaks = np.abs(rows).max(1, keepdims=True).astype("float64")
    codes = np.rint(rows / np.where(peaks > 0, peaks, 1) * 127)
    scales = (rows * codes).sum(1) / np.maximum(np.square(codes).sum(1), 1)
    return codes.astype("int8"), np.where(scales > 0, scales, 1).astype("float32")


def with_integers(
    layer: Layer, codes: np.ndarray, scales: np.ndarray, low: float, high: float, graph: GraphBuilder
) -> OpCall:
    """Its input, which is from `low` to `high`, is rounded to uint8. Its result stays in float32."""
    low, high, name = min(low, 0.0), max(high, 0.0), layer.weight.name
    step = np.float32((high - low) / 255) or np.float32(1)
    parameters = Constant.of(step, "scale"), Constant.of(np.uint8(round(-low / step)), "zero_point")
    data = graph.emit(
        op("dequantize_linear", graph.emit(op("quantize_linear", layer.call.args[0], *parameters)), *parameters)
    )
    others = [int(size) for axis, size in enumerate(layer.weight.type.static_shape or ()) if axis != layer.channels]
    weight, scale = (
        Constant.of(np.moveaxis(array.reshape(-1, *shape), 0, layer.channels), f"{name}_{part}")
        for array, shape, part in ((codes, others, "int8"), (scales, [1] * len(others), "scale"))
    )
    restored = graph.emit(op("dequantize_linear", weight, scale, Constant.of(np.int8(0), "zero_point")))
    return OpCall(layer.call.op, (data, restored), layer.call.attrs)
