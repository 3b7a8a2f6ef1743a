"""From blocks of bytes to the numbers that they hold, and back."""

from collections.abc import Callable

from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, maximum, minimum, reinterpret, select, static
from treadle.ir.graph import OpKind
from treadle.ops.axes import Index, stage
from treadle.ops.blocks.formats import WeightFormat, format_named
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

ROUNDED_TOGETHER = 32
"""How many neighbouring activations share a scale as int8."""
_LEAST_PEAK = 1e-35
"""127 over this is finite."""
_CODES = {"q4_0": (-8, 7), "q8_0": (-127, 127)}


def columns_of(data: Tensor, format: WeightFormat) -> int:
    """How many values each row of bytes holds."""
    require_dtype(f"blocks of {format.name}", ["uint8"], data)
    size = static(data.shape[-1]) if data.ndim == 2 else None
    if not size or size % format.size:
        raise ScriptError(f"{list(data.shape)} is not a matrix whose rows are blocks of {format.size} bytes")
    return size // format.size * format.values


def blocks_in(data: Tensor, what: str) -> int:
    """How many times `ROUNDED_TOGETHER` goes into a row."""
    require_dtype(what, ["float32"], data)
    size = static(data.shape[-1]) if data.ndim else None
    if not size or size % ROUNDED_TOGETHER:
        raise ScriptError(f"{what} needs rows that are a multiple of {ROUNDED_TOGETHER}, not {list(data.shape)}")
    return size // ROUNDED_TOGETHER


@operator("dequantize_blocks", OpKind.INJECTIVE)
def dequantize_blocks(data: Tensor, format: str, name: str = "T_dequantize_blocks") -> Tensor:
    """The float32 matrix whose rows are these bytes, in a weight format such as "q4_0".

    A matmul by its transpose, and a `take` of its rows, read the weights compressed.
    """
    found = format_named(format)

    def element(row: Expr, column: Expr) -> Expr:
        return found.read(found.formula, lambda at: data[row, at], column)

    columns = columns_of(data, found)
    return te.compute((data.shape[0], columns), element, name)


@operator("round_blocks", OpKind.OPAQUE)
def round_blocks(data: Tensor, name: str = "T_round_blocks") -> Tensor:
    """Rounds each 32 neighbours in a row to multiples of a 127th of their largest magnitude.

    A matmul of this by the transpose of `dequantize_blocks` sums in integers.
    """
    scales, inverses = int8_scales(data, name)

    def element(index: Index) -> Expr:
        block = (*index[:-1], index[-1] // ROUNDED_TOGETHER)
        return te.round(data[index] * inverses[block]) * scales[block]

    return stage(data.shape, element, name)


def int8_scales(data: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The scale of each block of activations, and its reciprocal."""
    shape, i = (*data.shape[:-1], blocks_in(data, "rounding to int8")), te.reduce_axis((0, ROUNDED_TOGETHER), "i")
    peaks = stage(shape, lambda at: te.max(abs(data[(*at[:-1], at[-1] * ROUNDED_TOGETHER + i)]), i), f"{name}_peak")
    scales = stage(shape, lambda at: maximum(peaks[at], _LEAST_PEAK) / 127, f"{name}_scale")
    return scales, stage(shape, lambda at: 127 / maximum(peaks[at], _LEAST_PEAK), f"{name}_inverse")


@operator("quantize_blocks", OpKind.INJECTIVE)
def quantize_blocks(data: Tensor, format: str, name: str = "T_quantize_blocks") -> Tensor:
    """A float32 matrix as the bytes of "q4_0" or "q8_0".

    A block's extreme becomes the extreme integer, and the scale is then fitted to the integers by least squares.
    """
    if format not in _CODES or data.ndim != 2:
        raise ScriptError(f"quantize_blocks makes {' or '.join(_CODES)} of a matrix, not {format!r} of {data.shape}")
    found, (low, high) = format_named(format), _CODES[format]
    shape, count = (data.shape[0], blocks_in(data, "quantize_blocks")), found.values

    def over_block(reducer: Callable[..., Expr], term: Callable[..., Expr], part: str) -> Tensor:
        i = te.reduce_axis((0, count), "i")
        return te.compute(shape, lambda row, block: reducer(term(row, block * count + i), i), f"{name}_{part}")

    most, least = over_block(te.max, lambda *at: data[at], "most"), over_block(te.min, lambda *at: data[at], "least")

    def inverse(at: Index) -> Expr:
        extreme = select(most[at] > -least[at], most[at], least[at])
        return select(abs(extreme) < _LEAST_PEAK, 0, low / extreme)

    inverses = stage(shape, inverse, f"{name}_inverse")

    def rounded(row: Expr, column: Expr) -> Expr:
        return te.round(minimum(maximum(data[row, column] * inverses[row, column // count], low), high))

    codes = te.compute(data.shape, rounded, f"{name}_code")
    fit = over_block(te.sum, lambda *at: data[at] * codes[at], "fit")
    norm = over_block(te.sum, lambda *at: codes[at] * codes[at], "norm")
    scales = stage(shape, lambda at: (fit[at] / maximum(norm[at], 1)).astype("float16"), f"{name}_scale")

    def byte(row: Expr, block: Expr, at: Expr) -> Expr:
        first, half = block * count + maximum(at - 2, 0), reinterpret(scales[row, block], "uint16")
        value = codes[row, first].astype("int32")
        if found.bits == 4:
            value = value - low | codes[row, first + count // 2].astype("int32") - low << 4
        return select(at < 2, (half >> (at * 8).astype("uint16")).astype("uint8"), value.astype("uint8"))

    def element(row: Expr, at: Expr) -> Expr:
        return byte(row, at // found.size, at % found.size)

    return te.compute((shape[0], shape[1] * found.size), element, name)
