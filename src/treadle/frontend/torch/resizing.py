"""Converters of operators that resize and sample images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import equal, simplify
from treadle.errors import UnsupportedError
from treadle.frontend.torch import scalars
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.tensors import memory_order
from treadle.ir.expr import FALSE, Expr, as_index
from treadle.ir.graph import Value

_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_SMOOTH = [f"upsample_{kind}d" for kind in ("linear1", "bilinear2", "trilinear3", "bicubic2")]
_SMOOTH += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_LARGEST_EXACT_DENOMINATOR = 1024
_SMALL_IMAGE = 128
"""The height and the width together."""


def _targets(node: Node, x: Value, sizes: list[Any] | None, scales: Sequence[Any]) -> tuple[list[Expr], list[Any]]:
    """The new size of each spatial axis, and its scale or None. One overload has a list of scales, and one has each."""
    given = scales[0] if node.source.target._overloadname == "vec" else scales  # type: ignore[union-attr]
    factors = [scale or None for scale in node.constant(given or [None] * len(x.shape[2:]), "scale")]
    return node.sizes(sizes or [_scaled(node, *pair) for pair in zip(x.shape[2:], factors)]), factors


def _scaled(node: Node, size: Expr, scale: Any) -> Any:
    """Torch rounds the product to float64, and then down."""
    up, down = float(scale).as_integer_ratio()
    if down <= _LARGEST_EXACT_DENOMINATOR:
        return simplify(size * up // down)
    return scalars.apply(node.graph, math.floor, node.compute("multiply", node.tensor(size, "float64"), scale))


def _is_exact(old: Expr, new: Expr, scale: float | None) -> bool:
    """Whether an axis grows by a power of two, so that float32 finds each pixel with no rounding."""
    return any(equal(new, old * 2**n) and scale in (None, 2**n) for n in range(5))


def _ignores_scale(node: Node, x: Value, counts: Sequence[Expr], axis: int) -> Expr:
    """For small images and for channels that come last, torch has a loop that only repeats pixels where it can."""
    old, new, example = x.shape[axis], counts[axis - 2], node.source.all_input_nodes[0].meta["val"]
    is_small = counts[0] + counts[1] <= _SMALL_IMAGE if len(counts) == 2 else FALSE
    has_channels_last = x.shape[1] > 3 if len(counts) > 1 and memory_order(example)[-1] == 1 else FALSE
    return simplify((is_small | has_channels_last) & ((new == old) | (new == old * 2)))


@converts(*_NEAREST, *(f"{name}.vec" for name in _NEAREST))
def nearest(node: Node, x: Value, sizes: list[Any] | None, *scales: Any) -> Value:
    counts, factors = _targets(node, x, sizes, scales)
    if len(counts) == 2 and all(map(_is_exact, x.shape[2:], counts, factors)):
        options = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
        return node.emit("image.resize2d", x, size=counts, method="nearest_neighbor", **options)
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], counts, factors), 2):
        # Which pixel is taken at a tie is decided by torch's rounding, so this repeats its arithmetic.
        real = "float64" if x.dtype == "float64" else "float32"
        step = node.tensor(1 / scale, real) if scale else node.compute("divide", node.tensor(old, real), new)
        if scale and "exact" not in node.name and (is_ignored := _ignores_scale(node, x, counts, axis)) is not FALSE:
            by_sizes = node.compute("divide", node.tensor(old, real), new)
            step = node.emit("where", node.graph.scalar(is_ignored), by_sizes, step)
        if "exact" in node.name:
            centres = node.compute("add", node.emit("arange", start=new, dtype="float64"), 0.5)
            points = node.emit("multiply", centres, node.tensor(step, "float64"))
        else:
            points = node.emit("multiply", node.emit("arange", start=new, dtype=real), step)
        pixels = node.compute("minimum", node.tensor(node.tensor(points, "float32"), dt.INDEX), old - 1)
        x = node.emit("take", x, pixels, axis=axis)
    return x


@converts(*_SMOOTH, *(f"{name}.vec" for name in _SMOOTH))
def _interpolate(node: Node, x: Value, sizes: list[Any] | None, align_corners: bool, *scales: Any) -> Value:
    (counts, factors), antialias = _targets(node, x, sizes, scales), node.name.endswith("_aa")
    if x.dtype not in dt.FLOATS or (antialias and align_corners):
        raise UnsupportedError("integer images, and antialias with align_corners, are not supported")
    options = {
        "method": "cubic" if "cubic" in node.name else "linear",
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
    }
    kept = [equal(old, new) and ("cubic" not in node.name or antialias) for old, new in zip(x.shape[2:], counts)]
    ratios = [float(np.float32(scale)) if scale and not same else None for scale, same in zip(factors, kept)]
    if len(counts) == 2 and not antialias:
        return node.emit("image.resize2d", x, size=counts, scales=ratios if any(ratios) else None, **options)
    x = node.operand(x)
    filtering = {"antialias": True, "exclude_outside": True, "cubic_alpha": -0.5} if antialias else {}
    for axis, (size, scale) in enumerate(zip(counts, ratios), 2):
        x = node.emit("image.resize_axis", x, size=size, axis=axis, scale=scale, **options, **filtering)
    return x


@converts("grid_sampler_2d grid_sampler_3d")
def _grid_sample(node: Node, x: Value, grid: Value, method: int, padding: int, align_corners: bool) -> Value:
    return node.emit(
        "image.grid_sample",
        x,
        node.graph.shaped(grid, [x.shape[0], *grid.shape[1:-1], as_index(len(x.shape) - 2)]),
        method=("bilinear", "nearest", "bicubic")[method],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=align_corners,
    )
