"""Rounding weights to blocks of integers. Each block tries a few scales, and keeps the one with the least error."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from treadle import dtype as dt
from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Const, Expr, maximum, minimum, reinterpret, select
from treadle.ir.graph import OpKind
from treadle.ops.blocks.conversions import LEAST_PEAK, blocks_in
from treadle.ops.blocks.formats import WeightFormat, format_named
from treadle.ops.blocks.layouts import linear_format
from treadle.ops.operator import operator
from treadle.te import Tensor

_SYMMETRIC = {"q4_0": (8, 15), "q8_0": (127, 254)}
"""The zero point, and the greatest integer before that is taken off."""
_STRETCHES = {4: (1.0, 0.95, 1.05, 1.1), 8: (1.0,)}
"""By the number of bits. At 1 the extremes just fit; above it they are clipped, so that the rest are nearer."""


def affine_format(bits: int, values: int) -> str:
    """The format with a scale and a zero point that `quantize_blocks` makes."""
    return linear_format(bits, values, "float32", "uint8")


@operator("quantize_blocks", OpKind.INJECTIVE)
def quantize_blocks(data: Tensor, format: str, name: str = "T_quantize_blocks") -> Tensor:
    """A float32 matrix as the bytes of "q4_0", of "q8_0", or of a format such as "uint4x32_float32_uint8".

    Each block's scale is fitted to its integers by least squares.
    """
    found = format_named(format)
    is_affine = found.bits in _STRETCHES and format == affine_format(found.bits, found.values)
    if data.ndim != 2 or not (is_affine or format in _SYMMETRIC):
        known = f"q4_0, q8_0, {affine_format(4, 32)} and its like of 4 or 8 bits"
        raise ScriptError(f"quantize_blocks makes {known} of a matrix, not {format!r} of {list(data.shape)}")
    count, (centre, top) = found.values, _SYMMETRIC.get(format, (0, (1 << found.bits) - 1))
    shape = data.shape[0], blocks_in(data, "quantize_blocks", count)

    def by_block(part: str, element: Callable[[Expr, Expr], Expr]) -> Tensor:
        return te.compute(shape, element, f"{name}_{part}")

    def over_block(part: str, reducer: Callable[..., Expr], term: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
        i = te.reduce_axis((0, count), "i")
        return by_block(part, lambda row, block: reducer(term(row, block, data[row, block * count + i]), i))

    most = over_block("most", te.max, lambda _, __, x: maximum(x, 0))
    least = over_block("least", te.min, lambda _, __, x: minimum(x, 0))

    def inverse(row: Expr, block: Expr) -> Expr:
        high, low = most[row, block], least[row, block]
        span, steps = (high - low, top) if is_affine else (select(high > -low, high, low), -centre)
        return select(abs(span) < LEAST_PEAK, 0, steps / span)

    inverses = by_block("inverse", inverse)
    zeros = by_block("zero", lambda *at: te.round(-least[at] * inverses[at]) if is_affine else Const(centre, "float32"))

    def centred(row: Expr, block: Expr, x: Expr, stretch: Expr | float) -> Expr:
        zero = zeros[row, block]
        return te.round(minimum(maximum(x * (inverses[row, block] * stretch), -zero), top - zero))

    def sums(stretch: float) -> tuple[Tensor, Tensor]:
        fit = over_block("fit", te.sum, lambda row, block, x: x * centred(row, block, x, stretch))
        return fit, over_block("norm", te.sum, lambda row, block, x: (step := centred(row, block, x, stretch)) * step)

    tried = {stretch: sums(stretch) for stretch in _STRETCHES[found.bits]}

    def best(row: Expr, block: Expr) -> tuple[Expr, ...]:
        """The error falls as the projection of the weights onto the integers grows."""
        options = []
        for stretch, (fits, norms) in tried.items():
            fit, norm = fits[row, block], maximum(norms[row, block], 1)
            options.append((abs(fit) / te.sqrt(norm), Const(stretch, "float32"), fit / norm))
        return reduce(lambda a, b: tuple(select(b[0] > a[0], new, old) for old, new in zip(a, b)), options)

    stretches, scales = by_block("stretch", lambda *at: best(*at)[1]), by_block("scale", lambda *at: best(*at)[2])

    def code(row: Expr, column: Expr) -> Expr:
        value = centred(row, block := column // count, data[row, column], stretches[row, block])
        return (value if format == "q8_0" else value + zeros[row, block]).astype("int32").astype("uint8")

    return _as_bytes(found, te.compute(data.shape, code, f"{name}_code"), scales, zeros if is_affine else None, name)


def _as_bytes(format: WeightFormat, codes: Tensor, scales: Tensor, zeros: Tensor | None, name: str) -> Tensor:
    """GGUF's formats have a float16 scale, and pair a value with one half a block on. The others pair neighbours."""
    scale_type, share = "float16" if zeros is None else "float32", 8 // format.bits
    scale_bytes, start = dt.itemsize(scale_type), format.size - format.values // share

    def byte(row: Expr, place: Expr) -> Expr:
        block, at = place // format.size, place % format.size
        bits = reinterpret(scales[row, block].astype(scale_type), f"uint{dt.BITS[scale_type]}")
        head = (bits >> (at * 8).astype(bits.dtype)).astype("uint8")
        head = (
            head if zeros is None else select(at < scale_bytes, head, zeros[row, block].astype("int32").astype("uint8"))
        )
        step, apart = (1, format.values // 2) if zeros is None else (share, 1)
        first = block * format.values + maximum(at - start, 0) * step
        return select(
            at < start, head, reduce(or_, (codes[row, first + n * apart] << n * format.bits for n in range(share)))
        )

    return te.compute((scales.shape[0], scales.shape[1] * format.size), byte, name)
