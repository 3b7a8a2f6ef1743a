"""Appending to a cache whose rows follow each other, as ONNX's decoders keep theirs. Both steps may be in place."""

from treadle import dtype as dt
from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, as_index, maximum
from treadle.ir.graph import OpKind
from treadle.ops.axes import position, with_item, without_item
from treadle.ops.broadcasting import same_shape
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.ops.slicing import pad_or_crop
from treadle.te import Tensor

RESERVE = "reserve"


@operator(RESERVE, OpKind.OPAQUE)
def reserve(data: Tensor, axis: int, size: Expr | int, name: str = "T_reserve") -> Tensor:
    """`data` with zeros after it, if it is shorter than `size` along an axis. If not, the result may be its array."""
    axis = position(axis, data.ndim)
    return pad_or_crop(data, with_item(data.shape, axis, maximum(data.shape[axis], as_index(size))), name)


@operator("append_rows", OpKind.OPAQUE)
def append_rows(
    data: Tensor, rows: Tensor, starts: Tensor, axis: int, end: Expr | int, name: str = "T_append_rows"
) -> Tensor:
    """`scatter_rows`, and then zeros up to `end` after each sample's rows, so that none is stale below that."""
    require_dtype("the starts of append_rows", dt.INTEGERS, starts)
    axis = position(axis, data.ndim)
    fits = data.ndim == rows.ndim and same_shape(without_item(data.shape, axis), without_item(rows.shape, axis))
    if not (axis and fits and same_shape(starts.shape, data.shape[:1])):
        raise ScriptError(f"cannot write {list(rows.shape)} along axis {axis} of {list(data.shape)}")
    code, count = Loops(name, without_item(data.shape, axis)), rows.shape[axis]
    result = code.result(data.shape, data.dtype, data.__getitem__)
    outer, inner, start = code.row[:axis], code.row[axis:], as_index(starts[code.row[0]])
    with code.range("row", count) as row:
        code.store(result[(*outer, start + row, *inner)], rows[(*outer, row, *inner)])
    with code.range("stale", maximum(as_index(end) - start - count, 0)) as row:
        code.store(result[(*outer, start + count + row, *inner)], te.const(0, data.dtype))
    return code.finish()[0]
