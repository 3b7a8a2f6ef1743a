"""Converters of operators that resize and sample images."""

from functools import partial, reduce
from typing import Any, NamedTuple

from treadle import dtype as dt
from treadle.arith.analyzer import equal, simplify
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, Expr, as_index, as_indices, maximum, select, static
from treadle.ir.graph import Constant, Value
from treadle.ops.axes import positions, with_item
from treadle.ops.resizing import COORDINATE_MODES, as_ratio

_METHODS = {"nearest": "nearest_neighbor", "linear": "linear", "cubic": "cubic"}
_SAMPLING_METHODS = {
    "linear": "bilinear",
    "bilinear": "bilinear",
    "nearest": "nearest",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}
_SCALE_UNIT = 2**30
"""The denominator of a scale that comes from data."""

_Scale = float | Value


class _Target(NamedTuple):
    """What becomes of one axis. Its `scale` is None where that is the ratio of the sizes."""

    size: Expr
    scale: Any = None


def _scales(node: Node, position: int, count: int) -> list[_Scale]:
    """Old exporters divide one shape by another, and put constants for the batch and the channels in front."""
    graph, scales = node.graph, []
    if isinstance(node.input(position), Constant):
        return node.numbers(position)
    for part in graph.parts(graph.reshape(node.input(position), [count])):
        if isinstance(part, Constant):
            scales += part.numpy().tolist()
        elif (length := static(part.type.size)) is None:
            raise UnsupportedError("its scales are joined from parts whose lengths are symbolic; give it sizes instead")
        else:
            scales += [graph.reshape(graph.cut(part, 0, n, n + 1), ()) for n in range(length)]
    return scales


def _by_scales(graph: Emitter, x: Value, axes: tuple[int, ...], scales: list[_Scale]) -> dict[int, _Target]:
    if len(scales) != len(axes) or not all(isinstance(scale, Value) or 0 < scale < 2**31 for scale in scales):
        raise ModelError(f"it needs either {len(axes)} positive scales or {len(axes)} sizes")

    def target(old: Expr, scale: _Scale) -> _Target:
        if isinstance(scale, Value):
            return _by_data(graph, old, scale)
        return _Target(old * as_ratio(scale).numerator // as_ratio(scale).denominator, scale)

    return {axis: target(x.shape[axis], scale) for axis, scale in zip(axes, scales)}


def _by_data(graph: Emitter, old: Expr, scale: Value) -> _Target:
    """The scale stands for the ratio of the two sizes if that rounds to it."""
    emit, length = graph.emit, graph.cast(graph.scalar(old), scale.dtype)
    new = emit("floor", emit("multiply", length, scale))
    is_ratio, unit = emit("equal", emit("divide", new, length), scale), scalar(_SCALE_UNIT, scale.dtype)
    up, down = emit("where", is_ratio, new, emit("multiply", scale, unit)), emit("where", is_ratio, length, unit)
    size, *ratio = (graph.size_from(graph.cast(each, dt.INDEX)) for each in (new, up, down))
    graph.require(ratio[0] > 0, "its scales must be positive")
    return _Target(size, tuple(ratio))


def _by_sizes(x: Value, axes: tuple[int, ...], sizes: list[Expr], policy: str) -> dict[int, _Target]:
    if len(sizes) != len(axes):
        raise ModelError(f"it needs {len(axes)} sizes, not {len(sizes)}")
    if policy == "stretch":
        return {axis: _Target(size) for axis, size in zip(axes, sizes)}

    def chosen(a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
        keep = a[0] * b[1] <= b[0] * a[1] if policy == "not_larger" else a[0] * b[1] >= b[0] * a[1]
        return simplify(select(keep, a[0], b[0])), simplify(select(keep, a[1], b[1]))

    up, down = reduce(chosen, [(size, x.shape[axis]) for axis, size in zip(axes, sizes)])
    return {axis: _Target((x.shape[axis] * up * 2 + down) // (down * 2), (up, down)) for axis in axes}


def _resized(node: Node, x: Value, targets: dict[int, _Target], roi: Value | None = None, **options: Any) -> Value:
    """One pass over an ordinary image, and otherwise one for each axis that changes."""
    dtype = x.dtype
    moves = options["coordinate_transformation_mode"] == "tf_half_pixel_for_nn" or roi is not None
    changed = {
        axis: target
        for axis, target in targets.items()
        if target.scale not in (None, 1) or not equal(target.size, x.shape[axis]) or (moves and (axis > 1 or roi))
    }
    for axis, target in changed.items():
        node.graph.require((x.shape[axis] > 0) | (target.size == 0), "an empty axis cannot be resized")
    interpolates = options["method"] != "nearest_neighbor"
    if interpolates and x.dtype not in dt.FLOATS:
        x = node.graph.cast(x, "float32" if dt.BITS[x.dtype] <= 16 else "float64")
    if len(x.shape) == 4 and changed and min(changed) >= 2 and roi is None and not options.get("antialias"):
        sizes, scales = zip(*(changed.get(axis, _Target(x.shape[axis])) for axis in (2, 3)))
        options["cubic_exclude"] = options.pop("exclude_outside", False)
        options.pop("antialias", None)
        x = node.emit("image.resize2d", x, size=sizes, scales=scales if any(scales) else None, **options)
    else:
        x = node.graph.cast(x, dt.accumulator(x.dtype)) if interpolates else x
        for axis, (size, scale) in changed.items():
            first, count = list(targets).index(axis), len(targets)  # all the starts come first, and then all the ends
            span = roi and node.emit("strided_slice", roi, axes=[0], begin=[first], end=[2 * count], strides=[count])
            x = node.emit("image.resize_axis", x, span, size=size, axis=axis, scale=scale, **options)
    if x.dtype != dtype and dtype not in dt.FLOATS:
        low, high = map(float, dt.limits(dtype))
        x = node.emit("clip", node.emit("round", x), min=low, max=high)
    return node.graph.cast(x, dtype)


def _upsample(node: Node) -> Value:
    """These opsets leave the coordinates unsaid. This is what their test data and ONNX Runtime do."""
    x, method = node.input(), _METHODS[node.choice("mode", ("nearest", "linear"))]
    graph, axes = node.graph, positions(None, len(x.shape))
    scales = node.attribute("scales") if node.opset < 9 else _scales(node, 1, len(axes))

    def bounded(scale: _Scale, bound: str) -> _Scale:
        if isinstance(scale, Value):
            return node.emit(f"{bound}imum", scale, scalar(1, scale.dtype))
        return min(scale, 1.0) if bound == "min" else max(scale, 1.0)

    for bound, rounding in (("min", "ceil"), ("max", "floor")):
        targets = _by_scales(graph, x, axes, [bounded(scale, bound) for scale in scales])
        x = _resized(
            node, x, targets, method=method, coordinate_transformation_mode="asymmetric", rounding_method=rounding
        )
    return x


@converts("Resize", "Upsample")
def _resize(node: Node) -> Value:
    if node.op_type == "Upsample" or node.opset < 11:
        return _upsample(node)
    x, method = node.input(), _METHODS[node.choice("mode", _METHODS)]
    axes = positions(node.attribute("axes"), len(x.shape))
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    by_scale, by_size = (v is not None and v.type.static_shape != (0,) for v in (node.optional(2), node.optional(3)))
    if by_scale == by_size:
        raise ModelError(f"it needs either {len(axes)} positive scales or {len(axes)} sizes")
    if by_scale:
        targets = _by_scales(node.graph, x, axes, _scales(node, 2, len(axes)))
    else:
        targets = _by_sizes(x, axes, node.sizes(3), policy)
    mode = node.choice("coordinate_transformation_mode", (*COORDINATE_MODES, "tf_crop_and_resize"))
    options = {
        "method": method,
        "coordinate_transformation_mode": mode,
        "rounding_method": node.choice("nearest_mode", ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
        "cubic_alpha": node.attribute("cubic_coeff_a"),
        "exclude_outside": bool(node.attribute("exclude_outside")),
        "antialias": bool(node.attribute("antialias")) and method != "nearest_neighbor",
    }
    outside = node.attribute("extrapolation_value")
    if mode != "tf_crop_and_resize":
        return _resized(node, x, targets, **options)
    options |= {"coordinate_transformation_mode": "align_corners", "extrapolation_value": outside}
    return _resized(node, x, targets, node.graph.reshape(node.input(1), [2 * len(axes)]), **options)


@converts("AffineGrid")
def _affine_grid(node: Node) -> Value:
    graph, emit, sizes, aligned = node.graph, node.emit, node.sizes(1), node.attribute("align_corners")
    if len(sizes) not in (4, 5):
        raise ModelError(f"its size must have 4 or 5 elements, not {len(sizes)}")
    batch, _, *image = sizes
    rank, dtype = len(image), node.input().dtype
    theta = graph.shaped(node.input(), as_indices((batch, rank, rank + 1)))

    def column(number: int) -> Value:
        return graph.respell(graph.cut(theta, 2, number, number + 1), (batch, *[ONE] * rank, rank))

    def coordinates(axis: int) -> Value:
        """From -1 to 1. A lone pixel with aligned corners is at -1, as in ONNX's reference."""
        span = maximum(image[axis] - 1, 1) if aligned else image[axis]
        odd = emit("subtract", emit("arange", 0, image[axis] * 2, 2), graph.scalar(span if aligned else span - 1))
        points = emit("divide", graph.cast(odd, dtype), graph.cast(graph.scalar(span), dtype))
        return graph.respell(points, with_item([ONE] * (rank + 1), axis, image[axis]))

    terms = [emit("multiply", column(rank - 1 - axis), coordinates(axis)) for axis in range(rank)]
    return reduce(partial(emit, "add"), terms, column(rank))


@converts("GridSample")
def _grid_sample(node: Node) -> Value:
    x, grid = node.inputs
    if len(x.shape) != len(grid.shape) or len(x.shape) < 3:
        raise ModelError(f"it cannot sample {list(x.shape)} on a grid of shape {list(grid.shape)}")
    batch = node.graph.agree(x.shape[0], grid.shape[0])
    rank = node.graph.agree(grid.shape[-1], as_index(len(x.shape) - 2))
    return node.emit(
        "image.grid_sample",
        node.graph.respell(x, with_item(x.shape, 0, batch)),
        node.graph.respell(grid, (batch, *grid.shape[1:-1], rank)),
        method=_SAMPLING_METHODS[node.choice("mode", _SAMPLING_METHODS)],
        padding_mode=node.choice("padding_mode", ("zeros", "border", "reflection")),
        align_corners=bool(node.attribute("align_corners")),
    )


@converts("RoiAlign")
def _roi_align(node: Node) -> Value:
    x, rois, images = node.inputs
    count = node.graph.agree(rois.type.size // 4, images.type.size)
    return node.emit(
        "vision.roi_align",
        x,
        node.graph.reshape(rois, (count, 4)),
        node.graph.respell(images, [count]),
        pooled_size=(node.attribute("output_height"), node.attribute("output_width")),
        spatial_scale=node.attribute("spatial_scale"),
        sample_ratio=node.attribute("sampling_ratio"),
        aligned=node.choice("coordinate_transformation_mode", ("output_half_pixel", "half_pixel")) == "half_pixel",
        mode=node.choice("mode", ("avg", "max")),
    )


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Value:
    size, scale = node.attribute("pooled_shape"), node.attribute("spatial_scale")
    return node.emit("vision.roi_pool", *node.inputs, pooled_size=size, spatial_scale=scale)
