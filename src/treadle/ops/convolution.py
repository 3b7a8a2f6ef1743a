"""Convolution over any number of spatial axes: ordinary, grouped and depthwise."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal, in_range, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, select
from treadle.ir.graph import OpKind
from treadle.ops.accumulation import compute_as, product_type, widened
from treadle.ops.axes import Index
from treadle.ops.loops import Loops
from treadle.ops.operator import operator
from treadle.ops.windows import SPATIAL_RANKS, Ints, Window, relayout, standard_layout
from treadle.te import Tensor


def _convolution(rank: int) -> Callable[..., Tensor]:
    op, standard, standard_kernel = f"conv{rank}d", standard_layout(rank), standard_layout(rank, "OI")
    letters = "uvzyx"[-rank:]

    def definition(
        data: Tensor,
        weight: Tensor,
        strides: Ints = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Ints = (1,) * rank,
        groups: int = 1,
        data_layout: str = standard,
        kernel_layout: str = standard_kernel,
        out_layout: str | None = None,
        out_dtype: str | None = None,
        skips_padding: bool = False,
        name: str = op,
    ) -> Tensor:
        """Cross-correlation of images with filters.

        `padding` is one size, one for each spatial axis, or all those before and then all those after, as in
        (top, left, bottom, right). It holds zeros, which make NaN of an infinite weight, unless `skips_padding`.
        """
        batch, channels, *image = relayout(data.shape, data_layout, standard)
        filters, depth, *sizes = relayout(weight.shape, kernel_layout, standard_kernel)
        if groups < 1 or not equal(channels, depth * groups) or not equal(filters % groups, 0):
            raise ScriptError(
                f"{op} of {channels} channels in {groups} group(s) cannot use {filters} filters of depth {depth}"
            )
        dtype = product_type(op, data, weight, out_dtype)
        wide = dt.accumulator(dtype)
        window = Window.of(sizes, strides, dilation, padding)
        source = window.pad(data, data_layout, standard, 0, f"{name}_pad")
        rc = te.reduce_axis((0, depth), "rc")
        taps = [te.reduce_axis((0, size), f"r{letter}") for size, letter in zip(sizes, letters)]
        layout = out_layout or data_layout

        def term(index: Index, rc: Expr, *taps: Expr) -> Expr:
            n, f, *pixel = relayout(index, layout, standard)
            channel = rc if groups == 1 else simplify(f // (filters // groups) * depth + rc)
            x = source[relayout((n, channel, *window.position(pixel, taps)), standard, data_layout)]
            return x.astype(wide) * weight[relayout((f, rc, *taps), standard_kernel, kernel_layout)].astype(wide)

        def term_on_image(index: Index, rc: Expr, *taps: Expr) -> Expr:
            places = window.position(relayout(index, layout, standard)[2:], taps)
            return select(te.all(*map(in_range, places, image, window.before)), term(index, rc, *taps), 0)

        def element(*index: Expr) -> Expr:
            return te.sum(term(index, rc, *taps), axis=[rc, *taps] if data_layout[1] == "C" else [*taps, rc])

        shape = relayout((batch, filters, *window.output_shape(image)), standard, layout)
        loops = relayout([letter * 2 for letter in f"nf{letters}"], standard, layout)
        result = compute_as(dtype, shape, element, name, loops)
        if skips_padding and source is not data and wide in dt.FLOATS:
            return _nans_summed_again(result, (depth, *sizes), term_on_image, f"{name}_skipping")
        return result

    return operator(f"nn.{op}", OpKind.CONTRACTION)(definition)


def _nans_summed_again(sums: Tensor, extents: Sequence[Expr], term: Callable[..., Expr], name: str) -> Tensor:
    """Only a NaN can show that padding was multiplied, so every other sum comes from a plain contraction."""
    code = Loops(name, sums.shape[:-1])
    result = code.result(sums.shape, sums.dtype)
    with code.range("i", sums.shape[-1]) as last:
        index = (*code.row, last)
        code.store(result[index], sums[index])
        with code.when(te.isnan(sums[index])):
            total = code.local("total", widened(te.const(0, sums.dtype)))
            with code.grid(extents, "r") as point:
                code.store(total, total + term(index, *point))
            code.store(result[index], total)
    return code.finish()[0]


CONVOLUTIONS = {rank: _convolution(rank) for rank in SPATIAL_RANKS}
conv1d, conv2d, conv3d = CONVOLUTIONS[1], CONVOLUTIONS[2], CONVOLUTIONS[3]
