"""From blocks of bytes to the numbers that they hold, and rounding the activations that meet those."""

from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, maximum, static
from treadle.ir.graph import OpKind
from treadle.ops.axes import Index, stage
from treadle.ops.blocks.formats import WeightFormat, format_named
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

ROUNDED_TOGETHER = 32
"""How many neighbouring activations share a scale as int8."""
LEAST_PEAK = 1e-35
"""127 over this is finite."""


def columns_of(data: Tensor, format: WeightFormat) -> int:
    """How many values each row of bytes holds."""
    require_dtype(f"blocks of {format.name}", ["uint8"], data)
    size = static(data.shape[-1]) if data.ndim == 2 else None
    if not size or size % format.size:
        raise ScriptError(f"{list(data.shape)} is not a matrix whose rows are blocks of {format.size} bytes")
    return size // format.size * format.values


def blocks_in(data: Tensor, what: str, values: int = ROUNDED_TOGETHER) -> int:
    """How many blocks of so many values make a row."""
    require_dtype(what, ["float32"], data)
    size = static(data.shape[-1]) if data.ndim else None
    if not size or size % values:
        raise ScriptError(f"{what} needs rows that are a multiple of {values}, not {list(data.shape)}")
    return size // values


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
    scales = stage(shape, lambda at: maximum(peaks[at], LEAST_PEAK) / 127, f"{name}_scale")
    return scales, stage(shape, lambda at: 127 / maximum(peaks[at], LEAST_PEAK), f"{name}_inverse")
