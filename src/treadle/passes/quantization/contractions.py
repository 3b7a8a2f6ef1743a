"""A matmul or a convolution, as the passes for low-precision numbers see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.ir.expr import ONE, ZERO, Expr, product
from treadle.ir.graph import Constant, OpCall, Value
from treadle.ops.axes import with_item
from treadle.ops.convolution import CONVOLUTIONS
from treadle.ops.windows import Window
from treadle.passes.rewriting import Rewriter, op

_CONVOLUTIONS = {f"nn.conv{rank}d" for rank in CONVOLUTIONS}


@dataclass(frozen=True)
class GemmCall:
    """Each of the four numbers is an axis: `*_depth` is summed over, and `*_channels` has the result's channels."""

    call: OpCall
    data_depth: int
    weight_depth: int
    weight_channels: int
    result_channels: int
    """Counted from the end, as -1 is."""

    @staticmethod
    def of(call: OpCall) -> GemmCall | None:
        if call.op.name == "matmul" and (rank := len(call.args[1].shape)) > 1:
            return GemmCall(call, len(call.args[0].shape) - 1, rank - 2, rank - 1, -1)
        if call.op.name not in _CONVOLUTIONS or call.attrs["skips_padding"]:
            return None
        data, weight = call.attrs["data_layout"], call.attrs["kernel_layout"]
        channels = (call.attrs["out_layout"] or data).index("C") - len(data)
        return GemmCall(call, data.index("C"), weight.index("I"), weight.index("O"), channels)

    @property
    def is_convolution(self) -> bool:
        return self.call.op.name != "matmul"

    @property
    def groups(self) -> int:
        return self.call.attrs.get("groups", 1)

    @property
    def depth(self) -> Expr:
        return self.call.args[1].shape[self.weight_depth]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.depth is ONE

    @property
    def summed_axes(self) -> list[int]:
        """Of the weight."""
        others = [axis for axis in range(len(self.call.args[1].shape)) if axis != self.weight_channels]
        return others if self.is_convolution else [self.weight_depth]

    @property
    def terms(self) -> Expr:
        """How many products make one result."""
        return product(self.call.args[1].shape[axis] for axis in self.summed_axes)

    def on(self, data: Value, weight: Value, **attrs: Any) -> OpCall:
        return OpCall(self.call.op, (data, weight), {**self.call.attrs, **attrs})

    def along_channels(self, graph: Rewriter, value: Value) -> Value:
        """One number, or one for each channel, in a shape that broadcasts to the result's."""
        return graph.emit(op("reshape", value, (value.type.size, *[ONE] * (-self.result_channels - 1))))

    def centred_on(self, graph: Rewriter, data: Value, zero: int, weight: Constant) -> Value:
        """The product of `data - zero` and `weight`, in int32. The zero's part is a constant for each channel."""
        if zero == 0:
            return graph.emit(self.on(data, weight, out_dtype="int32"))
        attrs = {}
        if self.is_convolution:
            data, attrs = self._padded(graph, data, zero), {"padding": (0,) * (len(data.shape) - 2)}
        sums = graph.emit(self.on(data, weight, out_dtype="int32", **attrs))
        array = weight.numpy().sum(tuple(self.summed_axes), "int32") * zero
        offsets = self.along_channels(graph, Constant.of(array, f"{weight.name}_offsets"))
        return graph.emit(op("subtract", sums, offsets))

    def _padded(self, graph: Rewriter, data: Value, value: int) -> Value:
        attrs, rank = self.call.attrs, len(data.shape)
        window = Window.of([1] * (rank - 2), attrs["strides"], attrs["dilation"], attrs["padding"])
        widths: tuple[Expr, ...] = (ZERO,) * (2 * rank)
        for letter, before, after in zip("UVDHW"[2 - rank :], window.before, window.after):
            axis = attrs["data_layout"].index(letter)
            widths = with_item(with_item(widths, 2 * axis, before), 2 * axis + 1, after)
        is_needed = any(width is not ZERO for width in widths)
        return graph.emit(op("nn.pad", data, widths, pad_value=value)) if is_needed else data


def with_other_sign(graph: Rewriter, value: Value) -> Value:
    """uint8 as int8 that is less by 128, or the other way round."""
    signed = value.dtype == "int8"
    bits = graph.emit(op("astype", value, "uint8"), credited=False) if signed else value
    flipped = graph.emit(op("bitwise_xor", bits, _SIGN), credited=False)
    return flipped if signed else graph.emit(op("astype", flipped, "int8"), credited=False)


def unsigned_source(graph: Rewriter, value: Value) -> Value | None:
    """The uint8 that `with_other_sign` made this value of."""
    cast = graph.producer(value, "astype") if value.dtype == "int8" else None
    flip = cast and graph.producer(cast.args[0], "bitwise_xor")
    return flip.args[0] if flip and flip.args[1] is _SIGN else None


_SIGN = Constant.of(np.uint8(128), "sign")
