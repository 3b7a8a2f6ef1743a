"""Convolution: ordinary, grouped and depthwise."""

from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import Expr
from treadle.ir.graph import OpKind
from treadle.ops.accumulation import compute_as, product_type
from treadle.ops.operator import operator
from treadle.ops.windows import Ints, Window, relayout
from treadle.te import Tensor


@operator("nn.conv2d", OpKind.CONTRACTION)
def conv2d(
    data: Tensor,
    weight: Tensor,
    strides: Ints = (1, 1),
    padding: Any = (0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str | None = None,
    out_dtype: str | None = None,
    name: str = "conv2d",
) -> Tensor:
    """Cross-correlation of images with filters. `padding` is one size, two, or (top, left, bottom, right)."""
    batch, channels, *image = relayout(data.shape, data_layout, "NCHW")
    filters, depth, *sizes = relayout(weight.shape, kernel_layout, "OIHW")
    if groups < 1 or not equal(channels, depth * groups) or not equal(filters % groups, 0):
        raise ScriptError(
            f"conv2d of {channels} channels in {groups} group(s) cannot use {filters} filters of depth {depth}"
        )
    dtype = product_type("conv2d", data, weight, out_dtype)
    wide = dt.accumulator(dtype)
    window = Window.of(sizes, strides, dilation, padding)
    source = window.pad(data, data_layout, "NCHW", 0, f"{name}_pad")
    rc = te.reduce_axis((0, depth), "rc")
    taps = [te.reduce_axis((0, size), f"r{letter}") for size, letter in zip(sizes, "yx")]
    layout = out_layout or data_layout

    def element(*index: Expr) -> Expr:
        n, f, *pixel = relayout(index, layout, "NCHW")
        channel = rc if groups == 1 else simplify(f // (filters // groups) * depth + rc)
        x = source[relayout((n, channel, *window.position(pixel, taps)), "NCHW", data_layout)]
        w = weight[relayout((f, rc, *taps), "OIHW", kernel_layout)]
        return te.sum(x.astype(wide) * w.astype(wide), axis=[rc, *taps] if data_layout[1] == "C" else [*taps, rc])

    shape = relayout((batch, filters, *window.output_shape(image)), "NCHW", layout)
    return compute_as(dtype, shape, element, name, relayout(("nn", "ff", "yy", "xx"), "NCHW", layout))
