"""Adding up windows that overlap: transposed convolution, and folding columns into an image."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import Analyzer, equal, prove, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import ONE, ZERO, Expr, as_indices, ceildiv, product, select
from treadle.ir.graph import OpKind
from treadle.ir.indexing import flat_index
from treadle.ops.accumulation import NUMBERS, compute_as, product_type, widened
from treadle.ops.axes import Index, stage, unravel_index
from treadle.ops.convolution import CONVOLUTIONS
from treadle.ops.operator import operator, require_dtype
from treadle.ops.windows import SPATIAL_RANKS, Ints, Window, per_axis, relayout, standard_layout
from treadle.te import Tensor


def _overlap_sum(window: Window, counts: Sequence[Expr], pixel: Any, term: Callable[[Index, Expr], Expr]) -> Expr:
    """The sum of `term(which window, number of its tap)` over the taps that fall on `pixel`, an index of a stage."""
    origins, taps, conditions = [], [], []
    summed: list[Any] = []
    for axis, (size, stride, dilation) in enumerate(zip(window.sizes, window.strides, window.dilations)):
        place = pixel[axis] + window.before[axis]
        tries = simplify(ceildiv(size, stride)) if dilation == 1 else size  # without gaps, every stride-th tap fits
        step = ZERO if tries is ONE else te.reduce_axis((0, tries), f"rv{axis}")
        if dilation == 1:
            tap, origin, fits = place % stride + step * stride, place // stride - step, te.all()
        else:
            tap, origin, fits = step, (place - step * dilation) // stride, (place - step * dilation) % stride == 0
        summed += [] if step is ZERO else [step]
        origins.append(origin)
        taps.append(tap)
        conditions += [fits, tap < size, origin >= 0, origin < counts[axis]]
    analyzer = Analyzer().within(*((axis, *axis.dom) for axis in (*pixel, *summed)))
    value = term(tuple(map(analyzer.simplify, origins)), flat_index(list(map(analyzer.simplify, taps)), window.sizes))
    value = select(te.all(*map(analyzer.simplify, conditions)), value, 0)
    return te.sum(value, axis=summed) if summed else value


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    op, standard, standard_kernel = f"conv{rank}d_transpose", standard_layout(rank), standard_layout(rank, "IO")
    convolve, channels_last = CONVOLUTIONS[rank], f"N{standard[2:]}C"

    def definition(
        data: Tensor,
        weight: Tensor,
        strides: Ints = (1,) * rank,
        padding: Any = (0,) * rank,
        output_padding: Any = (0,) * rank,
        dilation: Ints = (1,) * rank,
        groups: int = 1,
        data_layout: str = standard,
        kernel_layout: str = standard_kernel,
        out_layout: str | None = None,
        out_dtype: str | None = None,
        name: str = op,
    ) -> Tensor:
        """Each pixel adds its filters to a window of the result. `padding` crops that, and `output_padding` extends it.

        One matmul makes all the windows, so nothing is multiplied by the zeros that a stride would insert.
        """
        batch, channels, *image = relayout(data.shape, data_layout, standard)
        depth, width, *sizes = relayout(weight.shape, kernel_layout, standard_kernel)
        if groups < 1 or not equal(channels, depth) or not equal(depth % groups, 0):
            raise ScriptError(f"{op} of {channels} channels in {groups} group(s) cannot use filters for {depth}")
        dtype, depth = product_type(op, data, weight, out_dtype), simplify(depth // groups)
        window, extra = Window.of(sizes, strides, dilation, padding), per_axis(output_padding, rank, "output_padding")
        layout, taps = out_layout or data_layout, simplify(product(sizes))

        def weight_at(group: Expr, channel: Expr, f: Expr, tap: Sequence[Expr]) -> Expr:
            index = map(simplify, (group * depth + channel, f, *tap))
            return weight[relayout(list(index), standard_kernel, kernel_layout)]

        def in_group(f: Expr, count: Expr) -> tuple[Expr, Expr]:
            return (ZERO, f) if groups == 1 else (f // count, f % count)

        margins = [window.reach(axis, ONE) - 1 - window.before[axis] for axis in range(rank)]
        margins += [window.reach(axis, ONE) - 1 - window.after[axis] + extra[axis] for axis in range(rank)]
        if max(window.strides) == 1 and all(prove(margin >= 0) for margin in margins):

            def mirrored(index: Index) -> Expr:
                group, f = in_group(index[0], width)
                return weight_at(group, index[1], f, [size - 1 - tap for size, tap in zip(sizes, index[2:])])

            filters = stage((width * groups, depth, *sizes), mirrored, f"{name}_weight")
            options = {"data_layout": data_layout, "out_layout": layout, "out_dtype": dtype, "name": name}
            return convolve(data, filters, 1, margins, dilation, groups, **options)

        def by_tap(index: Index) -> Expr:
            group, column = in_group(index[0], taps * width)
            return weight_at(group, index[1], column % width, unravel_index(column // width, sizes))

        filters = stage((groups * taps * width, depth, *[ONE] * rank), by_tap, f"{name}_weight")
        options = {"data_layout": data_layout, "out_layout": channels_last, "out_dtype": dt.accumulator(dtype)}
        windows = convolve(data, filters, groups=groups, name=f"{name}_windows", **options)

        def element(*index: Expr) -> Expr:
            n, f, *pixel = relayout(index, layout, standard)
            group, f = in_group(f, width)
            return _overlap_sum(
                window, image, pixel, lambda at, tap: windows[(n, *at, (group * taps + tap) * width + f)]
            )

        output = [window.reach(a, image[a]) - window.before[a] - window.after[a] + extra[a] for a in range(rank)]
        return compute_as(dtype, relayout((batch, width * groups, *output), standard, layout), element, name)

    return operator(f"nn.{op}", OpKind.CONTRACTION)(definition)


conv1d_transpose, conv2d_transpose, conv3d_transpose, *_ = map(_transposed_convolution, SPATIAL_RANKS)


@operator("nn.fold", OpKind.OPAQUE)
def fold(
    data: Tensor,
    output_size: Sequence[Any],
    kernel_size: Any,
    strides: Ints = 1,
    padding: Any = 0,
    dilation: Ints = 1,
    name: str = "T_fold",
) -> Tensor:
    """Adds up the windows of an image, given as the columns of a tensor [batch, channels * taps, windows].

    Symbolic sizes that cannot be compared here are for the caller to require equal.
    """
    require_dtype("fold", NUMBERS, data)
    image = as_indices(output_size)
    window = Window.of(per_axis(kernel_size, len(image), "kernel_size"), strides, dilation, padding)
    counts, taps = window.output_shape(image), simplify(product(window.sizes))
    if data.ndim != 3 or prove(data.shape[1] % taps != 0) or prove(data.shape[2] != product(counts)):
        raise ScriptError(f"cannot fold {list(data.shape)} as {list(counts)} windows of {taps} taps")

    def element(n: Expr, c: Expr, *pixel: Expr) -> Expr:
        return _overlap_sum(
            window, counts, pixel, lambda at, tap: widened(data[n, c * taps + tap, flat_index(at, counts)])
        )

    return compute_as(data.dtype, (data.shape[0], data.shape[1] // taps, *image), element, name)
