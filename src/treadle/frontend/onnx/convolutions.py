"""Converters of convolutions."""

from treadle.errors import ModelError
from treadle.frontend.builder.movement import with_channels
from treadle.frontend.onnx.node import Node, converts
from treadle.frontend.onnx.windows import (
    along_channels,
    auto_pad,
    filter_sizes,
    given_window,
    shared_padding,
    spatial_rank,
    window_attributes,
)
from treadle.ir.expr import maximum, product
from treadle.ir.graph import Value


def _with_bias(node: Node, result: Value, bias: Value | None) -> Value:
    return result if bias is None else node.emit("add", result, along_channels(node, bias, result))


@converts("Conv")
def _conv(node: Node) -> Value:
    x, weight, groups = node.input(), node.input(1), node.attribute("group")
    window = window_attributes(node, filter_sizes(node, weight))
    x = with_channels(node.graph, x, weight.shape[1] * groups)
    result = node.emit(f"nn.conv{spatial_rank(x)}d", x, weight, groups=groups, **window)
    return _with_bias(node, result, node.optional(2))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Value:
    x, weight, rank = node.input(), node.input(1), spatial_rank(node.input())
    window, mode = given_window(node, filter_sizes(node, weight), rank), auto_pad(node)
    padding, extra = [*window.before, *window.after], node.attribute("output_padding") or [0] * rank
    wanted = (node.attribute("output_shape") or [])[-rank:]  # exporters have put the batch and the channels in front
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], window.strides)]
    if len(extra) != rank or min(extra) < 0 or len(wanted) not in (0, rank):
        raise ModelError(f"its output_padding and output_shape do not describe {rank} axes")
    if wanted:
        excess = [window.reach(axis, size) + extra[axis] - wanted[axis] for axis, size in enumerate(x.shape[2:])]
        padding = shared_padding([maximum(each, 0) for each in excess], mode == "SAME_UPPER")
        extra = [given + maximum(-each, 0) for given, each in zip(extra, excess)]
    result = node.emit(
        f"nn.conv{rank}d_transpose",
        with_channels(node.graph, x, weight.shape[0]),
        weight,
        strides=window.strides,
        padding=padding,
        output_padding=extra,
        dilation=window.dilations,
        groups=node.attribute("group"),
    )
    return _with_bias(node, result, node.optional(2))


@converts("DeformConv")
def _deform_conv(node: Node) -> Value:
    x, weight, mask, groups = node.input(), node.input(1), node.optional(4), node.attribute("group")
    sizes = filter_sizes(node, weight)
    window = given_window(node, sizes, spatial_rank(x))
    output = window.output_shape(x.shape[2:])

    def fitted(field: Value) -> Value:
        return node.graph.shaped(field, (x.shape[0], *field.shape[1:2], *output))

    columns = node.emit(
        "nn.deformable_unfold",
        with_channels(node.graph, x, weight.shape[1] * groups),
        fitted(node.input(2)),
        mask and fitted(mask),
        kernel_size=sizes,
        offset_groups=node.attribute("offset_group"),
        **window_attributes(node, sizes),
    )
    depth = product(weight.shape[1:])
    filters = node.graph.reshape(weight, (groups, weight.shape[0] // groups, depth))
    result = node.emit("matmul", filters, node.graph.reshape(columns, (x.shape[0], groups, depth, product(output))))
    return _with_bias(node, node.graph.respell(result, (x.shape[0], weight.shape[0], *output)), node.optional(3))


@converts("Col2Im")
def _col2im(node: Node) -> Value:
    x, image, sizes = node.input(), node.sizes(1), node.sizes(2)
    window = given_window(node, sizes, len(image))
    geometry = {"strides": window.strides, "padding": (*window.before, *window.after), "dilation": window.dilations}
    result = node.emit("nn.fold", x, output_size=image, kernel_size=sizes, **geometry)
    node.graph.agree(x.shape[1], result.shape[1] * product(sizes))
    node.graph.agree(x.shape[2], product(window.output_shape(image)))
    return result
