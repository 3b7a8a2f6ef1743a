"""Running convolution and pooling with the channels last, and keeping them last in between.

Each such call gets a permute on either side. The one after it is then pushed on through every call that can work
in either order of axes, until it meets the permute before the next convolution, or one of the model's, and cancels.
"""

from typing import Any

from treadle.ir.expr import ONE
from treadle.ir.graph import Constant, Graph, OpCall, OpKind, Value
from treadle.ops.axes import position, positions
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.shapes import permutation, permuted, same_shape, with_rank
from treadle.passes.simplification import drop_identity, merge_permutes

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)

_REDUCTIONS = ("sum", "prod", "max", "min", "mean", "argmax", "argmin")
_NAME_THEIR_AXES = (
    *_REDUCTIONS,
    *("concat", "split", "strided_slice", "cumsum", "nn.prelu", "nn.softmax", "nn.log_softmax"),
    *("nn.batch_norm", "nn.group_norm", "nn.layer_norm", "nn.rms_norm"),
)


def choose_layout(graph: Graph) -> Graph:
    if not any(isinstance(binding.call, OpCall) and _slides_a_window(binding.call) for binding in graph.bindings):
        return graph
    return rewrite(graph, drop_identity, merge_permutes, _convert_window, _push_through_elementwise, _push_through)


def _slides_a_window(call: OpCall) -> bool:
    layout = call.attrs.get("data_layout", call.attrs.get("layout"))
    return call.op.kind is OpKind.CONTRACTION and layout == "NCHW" and call.attrs.get("out_layout") in (None, "NCHW")


def _convert_window(graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
    if not _slides_a_window(call):
        return None
    attrs = {**call.attrs, "data_layout" if "data_layout" in call.attrs else "layout": "NHWC", "out_layout": None}
    return _run_permuted(graph, OpCall(call.op, (_channels_last(graph, call.args[0]), *call.args[1:]), attrs))


def _push_through_elementwise(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    shape = results[0].shape
    if call.op.kind is not OpKind.ELEMENTWISE or len(shape) != 4:
        return None
    permutes = [arg for arg in call.args if _is_channels_last(graph, arg)]
    whole = [arg for arg in call.args if same_shape(arg.shape, shape) and not isinstance(arg, Constant)]
    if not permutes or (whole and set(whole).isdisjoint(permutes)):  # never permute the large to suit the small
        return None
    args = tuple(
        arg if arg.type.size is ONE and len(arg.shape) < 4 else _channels_last(graph, arg) for arg in call.args
    )
    return _run_permuted(graph, OpCall(call.op, args, call.attrs))


def _push_through(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    count = len(call.args) if call.op.name == "concat" else 1
    images, parameters = call.args[:count], call.args[count:]
    if not any(_is_channels_last(graph, image) for image in images) or (changes := _permuted_attributes(call)) is None:
        return None
    moved = OpCall(
        call.op, (*(_channels_last(graph, image) for image in images), *parameters), {**call.attrs, **changes}
    )
    if len(results[0].shape) == 4:
        return _run_permuted(graph, moved)
    kept = [axis for axis in CHANNELS_FIRST if axis not in positions(changes["axis"], 4)]
    return _run_permuted(graph, moved, tuple(sorted(kept).index(axis) for axis in kept))


def _permuted_attributes(call: OpCall) -> dict[str, Any] | None:
    """The attributes that change if the call's images have their channels last. None if it cannot work that way."""
    name, attrs = call.op.name, call.attrs
    if name in ("argmax", "argmin") and attrs["axis"] is None:
        return None
    if name in _NAME_THEIR_AXES:
        return {key: _permuted_axes(attrs[key]) for key in ("axis", "axes", "channel_axis") if key in attrs}
    if name == "nn.pad":
        widths = attrs["pad_width"]
        return {"pad_width": tuple(widths[2 * axis + side] for axis in CHANNELS_LAST for side in (0, 1))}
    if name == "image.resize2d" and attrs["layout"] == "NCHW":
        return {"layout": "NHWC"}
    key = {"broadcast_to": "shape", "tile": "repeats"}.get(name)
    if key and isinstance(attrs[key], tuple) and len(attrs[key]) == 4:
        return {key: permuted(attrs[key], CHANNELS_LAST)}
    return None


def _permuted_axes(axes: Any) -> Any:
    if axes is None or isinstance(axes, tuple):
        return permuted(CHANNELS_FIRST, positions(axes, 4))
    return CHANNELS_FIRST[position(axes, 4)]


def _is_channels_last(graph: Rewriter, value: Value) -> bool:
    """Whether `value` is only a permute of an image that has its channels last."""
    call = graph.producer(value, "permute_dims")
    return call is not None and permutation(call) == CHANNELS_FIRST


def _channels_last(graph: Rewriter, value: Value) -> Value:
    image = (
        graph.emit(op("reshape", value, with_rank(value.shape, 4)), credited=False) if len(value.shape) < 4 else value
    )
    return graph.emit(op("permute_dims", image, CHANNELS_LAST), credited=False)


def _run_permuted(graph: Rewriter, call: OpCall, back: tuple[int, ...] = CHANNELS_FIRST) -> tuple[Value, ...]:
    return tuple(graph.emit(op("permute_dims", result, back), credited=False) for result in graph.emit_all(call))
