"""Computing with the integers of a model that spells its quantisation as dequantise, compute, quantise.

The sums become exact, and the scales between a sum and the next quantisation become one factor. So a result that was
within a rounding error of the middle between two steps may land on the other one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from treadle import dtype as dt
from treadle.ir.expr import ONE, static
from treadle.ir.graph import Constant, Graph, OpCall, OpKind, Value
from treadle.passes.quantization.contractions import GemmCall, unsigned_source, with_other_sign
from treadle.passes.rewriting import IsClaimed, Replacement, Rewriter, op, rewrite
from treadle.passes.shapes import with_rank
from treadle.passes.simplify.constant_folding import fold

_BYTES = ("uint8", "int8")
_MOST_TERMS = 2**31 // 255**2
"""A longer sum might not fit in int32."""
_SCALES = 2.0**-40, 2.0**40
"""Within these, the products and quotients of a few scales neither overflow nor vanish."""


def use_integer_gemms(graph: Graph, is_claimed: IsClaimed) -> Graph:
    if not any(isinstance(b.call, OpCall) and b.call.op.name == "dequantize_linear" for b in graph.bindings):
        return graph
    sums = _Sums(is_claimed)
    movement = _make_unsigned, _read_unsigned, _dequantize_later, _cancel_round_trip
    return rewrite(graph, _fold_but_weights, *movement, sums.multiply, sums.requantize)


@dataclass(frozen=True)
class _Quantized:
    """The operands of a quantisation to or from 8 bits, whose parameters are ordinary constants."""

    data: Value
    scale: Constant
    zero: Constant

    @staticmethod
    def of(call: OpCall | None, name: str = "dequantize_linear") -> _Quantized | None:
        if call is None or call.op.name != name:
            return None
        data, scale, zero = call.args
        if not (isinstance(scale, Constant) and isinstance(zero, Constant)) or zero.dtype not in _BYTES:
            return None
        source, result = (zero.dtype, "float32")[:: 1 if name == "dequantize_linear" else -1]
        if (data.dtype, scale.dtype, dt.canonical(call.attrs["out_dtype"] or result)) != (source, "float32", result):
            return None
        for parameter in (scale, zero):  # one that stretches the data cannot be moved
            sizes = zip(with_rank(parameter.shape, len(data.shape)), data.shape)
            if len(parameter.shape) > len(data.shape) or any(a is not ONE and a is not b for a, b in sizes):
                return None
        scales = scale.numpy()
        return _Quantized(data, scale, zero) if ((scales > _SCALES[0]) & (scales < _SCALES[1])).all() else None

    @property
    def uniform(self) -> tuple[float, int] | None:
        """The scale and the zero point, if there is one of each for the whole tensor."""
        is_uniform = self.scale.type.size is ONE and self.zero.type.size is ONE
        return (self.scale.numpy().item(), self.zero.numpy().item()) if is_uniform else None


def _dequantized(graph: Rewriter, value: Value) -> _Quantized | None:
    return _Quantized.of(graph.producer(value))


def _emit(graph: Rewriter, name: str, data: Value, scale: float, zero: int) -> Value:
    """Quantises to uint8, or dequantises."""
    zero_point = np.array(zero, data.dtype if name == "dequantize_linear" else "uint8")
    return graph.emit(op(name, data, Constant.of(np.float32(scale), "scale"), Constant.of(zero_point, "zero_point")))


def _fold_but_weights(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    return None if _Quantized.of(call) and len(call.args[0].shape) > 1 else fold(graph, call, results)


def _make_unsigned(graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
    """The instructions multiply unsigned activations by signed weights."""
    found = _Quantized.of(call, "quantize_linear")
    if not (found and found.uniform and found.zero.dtype == "int8"):
        return None
    scale, zero = found.uniform
    return with_other_sign(graph, _emit(graph, "quantize_linear", found.data, scale, zero + 128))


def _read_unsigned(graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
    found = _Quantized.of(call)
    if not (found and found.uniform and (source := unsigned_source(graph, found.data))):
        return None
    scale, zero = found.uniform
    return _emit(graph, "dequantize_linear", source, scale, zero + 128)


def _dequantize_later(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """What only moves or picks elements does so as well on the integers, which take a quarter of the memory."""
    picks = call.op.name.startswith("nn.max_pool") and len(results) == 1 and results[0].dtype == "float32"
    permutes = call.op.name == "permute_dims"
    if not (picks or permutes or call.op.kind is OpKind.RESHAPE) or not (found := _dequantized(graph, call.args[0])):
        return None

    def moved(value: Value) -> Value:
        return graph.emit(OpCall(call.op, (value,), call.attrs))

    if found.uniform:
        return _emit(graph, "dequantize_linear", moved(found.data), *found.uniform)
    if not permutes:
        return None
    rank = len(found.data.shape)
    scale, zero = (moved(graph.emit(op("reshape", x, with_rank(x.shape, rank)))) for x in (found.scale, found.zero))
    return graph.emit(op("dequantize_linear", moved(found.data), scale, zero))


def _cancel_round_trip(graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
    outer = _Quantized.of(call, "quantize_linear")
    inner = outer and _dequantized(graph, outer.data)
    if outer and inner and outer.uniform and outer.uniform == inner.uniform and outer.zero.dtype == inner.data.dtype:
        return inner.data
    return None


class _Sums:
    def __init__(self, is_claimed: IsClaimed) -> None:
        self._is_claimed = is_claimed
        self._scaled: set[Value] = set()
        """Integer sums as float32 times a constant, and what has been quantised of those."""

    def multiply(self, graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        gemm = GemmCall.of(call)
        if gemm is None or results[0].dtype != "float32" or not 0 < (static(gemm.terms) or 0) <= _MOST_TERMS:
            return None
        data, weight = (_dequantized(graph, arg) for arg in call.args)
        if not (data and data.uniform and weight and isinstance(weight.data, Constant)):
            return None
        rank = len(weight.data.shape)
        others = (x for axis, x in enumerate(with_rank(weight.scale.shape, rank)) if axis != gemm.weight_channels)
        if any(size is not ONE for size in others) or (rank > 2 and not gemm.is_convolution):
            return None
        if self._is_claimed(call, results):
            return None
        scale, zero = data.uniform
        sums = gemm.centred_on(graph, data.data, zero, _centred(weight))
        factor = Constant.of(weight.scale.numpy().reshape(-1) * np.float32(scale), f"{results[0].name}_scale")
        floats = graph.emit(op("astype", sums, "float32"))
        scaled = graph.emit(op("multiply", floats, gemm.along_channels(graph, factor)))
        self._scaled.add(scaled)
        return scaled

    def requantize(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        """A division takes longer than all the rest of a short sum."""
        found = _Quantized.of(call, "quantize_linear")
        if not (found and found.uniform) or found.uniform[0] == 1 or not self._is_scaled(graph, found.data, 4):
            return None
        scale, zero = found.uniform
        result = _emit(graph, "quantize_linear", self._divided(graph, found.data, scale), 1, zero)
        self._scaled.add(result)
        return result

    def _is_scaled(self, graph: Rewriter, value: Value, steps: int) -> bool:
        """Whether `value` is a scaled sum, to which at most constants and dequantised tensors have been added."""
        call, found = graph.producer(value), _dequantized(graph, value)
        if value in self._scaled or (found and found.data in self._scaled):
            return True
        if call is None or call.op.name not in ("add", "nn.relu", "clip") or not steps:
            return False
        scaled = [self._is_scaled(graph, arg, steps - 1) for arg in call.args]
        plain = [isinstance(arg, Constant) or _dequantized(graph, arg) is not None for arg in call.args]
        return any(scaled) and all(a or b for a, b in zip(scaled, plain))

    def _divided(self, graph: Rewriter, value: Value, step: float) -> Value:
        if isinstance(value, Constant):
            with np.errstate(over="ignore"):
                return Constant.of(value.numpy() / np.float32(step), value.name)
        call = graph.producer(value)
        assert call is not None
        args, attrs = list(call.args), call.attrs
        if call.op.name in ("multiply", "dequantize_linear"):
            args[1] = self._divided(graph, args[1], step)
        else:
            args = [self._divided(graph, arg, step) for arg in args]
            attrs = {key: None if bound is None else bound / step for key, bound in attrs.items()}
        return graph.emit(OpCall(call.op, tuple(args), attrs), absorbing=[value])


def _centred(weight: _Quantized) -> Constant:
    """The weights less their zero points, which may take 16 bits."""
    result = weight.data
    if weight.zero.numpy().any() or result.dtype != "int8":
        assert isinstance(result, Constant)
        array = result.numpy().astype("int16") - weight.zero.numpy()
        fits = array.min(initial=0) >= -128 and array.max(initial=0) <= 127
        result = Constant.of(array.astype("int8") if fits else array, result.name)
    assert isinstance(result, Constant)
    return result
