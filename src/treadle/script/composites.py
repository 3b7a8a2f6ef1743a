"""Relax's operators that are spellings of others here. Each becomes ordinary calls, which fuse and print as such."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, product, static
from treadle.ops.masking import Band, Mask
from treadle.ops.operator import OPERATORS
from treadle.script.graph_scope import Application

COMPOSITES: dict[str, Callable[..., Any]] = {}
"""By the name that follows `R.`. Each is called once the types of its tensors are known."""


def _composite(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: COMPOSITES.setdefault(name, function)


def apply_operator(name: str, /, *args: Any, **attrs: Any) -> Application:
    return Application(OPERATORS[name](*args, **attrs))


def _axis(tensor: Any, axis: int) -> int:
    if not -len(tensor.shape) <= axis < len(tensor.shape):
        raise ScriptError(f"axis {axis} is out of range for a tensor of {len(tensor.shape)} dimensions")
    return axis % len(tensor.shape)


@_composite("linear")
def _linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    result = apply_operator("matmul", data, apply_operator("permute_dims", weight), out_dtype)
    return result if bias is None else result + bias


@_composite("ewise_fma")
def _multiply_add(x1: Any, x2: Any, x3: Any) -> Any:
    return x1 * x2 + x3


@_composite("outer")
def _outer(x1: Any, x2: Any) -> Any:
    if len(x1.shape) != 1 or len(x2.shape) != 1:
        raise ScriptError("R.outer takes two tensors of one dimension")
    return apply_operator("expand_dims", x1, 1) * x2


@_composite("zeros_like")
def _zeros_like(x: Any, dtype: Any = None) -> Any:
    return apply_operator("zeros", x.shape, dtype or x.dtype)


@_composite("ones_like")
def _ones_like(x: Any, dtype: Any = None) -> Any:
    return apply_operator("ones", x.shape, dtype or x.dtype)


@_composite("full_like")
def _full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    if isinstance(fill_value, int | float):
        return apply_operator("full", x.shape, fill_value, dtype or x.dtype)
    return apply_operator("broadcast_to", fill_value.astype(dtype or x.dtype), x.shape)


@_composite("stack")
def _stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return apply_operator("concat", [apply_operator("expand_dims", tensor, axis) for tensor in tensors], axis)


@_composite("flip")
def _flip(data: Any, axis: int) -> Any:
    last = data.shape[_axis(data, axis)] - 1
    return apply_operator("take", data, apply_operator("arange", last, -1, -1, "int64"), axis)


@_composite("repeat")
def _repeat(data: Any, repeats: int, axis: int | None = None) -> Any:
    shape, at = ((product(data.shape),), 0) if axis is None else (data.shape, _axis(data, axis))
    before, size, after = shape[:at], shape[at], shape[at + 1 :]
    copies = apply_operator(
        "broadcast_to", apply_operator("reshape", data, (*before, size, ONE, *after)), (*before, size, repeats, *after)
    )
    return apply_operator("reshape", copies, (*before, size * repeats, *after))


def _wide_variance(x: Any, axis: Any, keepdims: bool) -> Any:
    """Half precision would round the mean, and its squares soon overflow."""
    x = x.astype("float32") if dt.is_half(x.dtype) else x
    return apply_operator("mean", apply_operator("square", x - apply_operator("mean", x, axis, True)), axis, keepdims)


def _rounded(result: Any, dtype: str) -> Any:
    return result.astype(dtype) if dt.is_half(dtype) else result


@_composite("variance")
def _variance(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _rounded(_wide_variance(x, axis, keepdims), x.dtype)


@_composite("std")
def _deviation(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _rounded(apply_operator("sqrt", _wide_variance(x, axis, keepdims)), x.dtype)


@_composite("masked_fill")
def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return apply_operator("where", mask, _full_like(x, value), x)


@_composite("eye")
def _eye(n: Any, m: Any = None, k: Any = 0, dtype: Any = "float32") -> Any:
    rows, columns = (apply_operator("arange", 0, size, 1, "int64") for size in (n, n if m is None else m))
    return apply_operator("equal", apply_operator("expand_dims", rows, 1) + int(k), columns).astype(dtype)


@_composite("nn.selu")
def _selu(data: Any) -> Any:
    return apply_operator("nn.elu", data, 1.6732632423543772) * 1.0507009873554805


@_composite("nn.instance_norm")
def _instance_norm(data: Any, gamma: Any, beta: Any, channel_axis: int, axes: Any, *args: Any, **attrs: Any) -> Any:
    groups = int(data.shape[_axis(data, channel_axis)])
    return apply_operator("nn.group_norm", data, gamma, beta, groups, channel_axis, axes, *args, **attrs)


@_composite("nn.pixel_shuffle")
def _pixel_shuffle(data: Any, upscale_factor: int) -> Any:
    *batch, channels, height, width = data.shape
    first, factor = len(batch), upscale_factor
    planes = apply_operator("reshape", data, (*batch, channels // factor**2, factor, factor, height, width))
    woven = apply_operator("permute_dims", planes, (*range(first), *(first + axis for axis in (0, 3, 1, 4, 2))))
    return apply_operator("reshape", woven, (*batch, channels // factor**2, height * factor, width * factor))


@_composite("nn.relu6")
def _relu6(data: Any) -> Any:
    return apply_operator("minimum", apply_operator("nn.relu", data), 6)


@_composite("nn.batch_flatten")
def _batch_flatten(data: Any) -> Any:
    return apply_operator("reshape", data, (data.shape[_axis(data, 0)], product(data.shape[1:])))


@_composite("nn.adaptive_avg_pool2d")
def _adaptive_pool(data: Any, output_size: Any = None, layout: str = "NCHW", out_layout: str | None = None) -> Any:
    if layout not in ("NCHW", "NHWC") or out_layout not in (None, layout) or len(data.shape) != 4:
        raise ScriptError("R.nn.adaptive_avg_pool2d takes a tensor of 4 dimensions, and keeps it NCHW or NHWC")
    axes = layout.index("H"), layout.index("W")
    sizes = [static(data.shape[axis]) for axis in axes]
    listed = sizes if output_size is None else output_size if isinstance(output_size, tuple | list) else [output_size]
    height, width = listed * 2 if len(listed) == 1 else listed
    if height == width == 1:
        return apply_operator("mean", data, axes, True)
    window = [size // count for size, count in zip(sizes, (height, width)) if size and count and size % count == 0]
    if len(window) != 2:
        raise ScriptError("R.nn.adaptive_avg_pool2d needs an output size of 1, or one that divides a constant size")
    return apply_operator("nn.avg_pool2d", data, window, window, layout=layout)


@_composite("nn.attention")
def _attention(query: Any, key: Any, value: Any, bias: Any = None, scale: Any = None, causal_mask: Any = None) -> Any:
    """Each tensor is (batch, position, head, feature). Groups of the query's heads may share one of the key's."""
    if any(len(x.shape) != 4 or not (static(x.shape[2]) and static(x.shape[3])) for x in (query, key, value)):
        raise ScriptError("R.nn.attention takes tensors of (batch, position, head, feature), the last two constant")
    if causal_mask not in (None, "TopLeft", "BottomRight"):
        raise ScriptError(f'causal_mask is None, "TopLeft" or "BottomRight", not {causal_mask!r}')
    (_, rows, heads, features), (_, columns, shared, _) = query.shape, key.shape
    if int(heads) > int(shared):
        key, value = (_repeat(x, int(heads) // int(shared), 2) for x in (key, value))
    dtype, wide = query.dtype, dt.accumulator(query.dtype)
    queries, values = (apply_operator("permute_dims", x, (0, 2, 1, 3)) for x in (query, value))
    scores = apply_operator("matmul", queries, apply_operator("permute_dims", key, (0, 2, 3, 1)), wide)
    scores *= int(features) ** -0.5 if scale is None else float(scale)
    band = Band(rows, columns, highest=0 if causal_mask == "TopLeft" else columns - rows) if causal_mask else None
    mask = Mask(apply_operator, wide, bias=None if bias is None else bias.astype(wide), band=band)
    weights = _rounded(apply_operator("nn.softmax", mask.on_scores(scores)), dtype)
    mixed = mask.on_values(lambda kept: apply_operator("matmul", weights, _rounded(kept, dtype), wide), values)
    return apply_operator("permute_dims", _rounded(mixed, dtype), (0, 2, 1, 3))
