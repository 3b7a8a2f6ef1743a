"""Operators that read at indices which are data. A negative index counts from the end; one out of range is an error."""

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, as_index, select, static
from treadle.ir.graph import OpKind
from treadle.ops.axes import position, stage, with_item
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor


def wrapped(index: Expr, size: Expr) -> Expr:
    """An index that is out of range stays so, for the bounds check to find."""
    wide = as_index(index)
    return wide if index.dtype in dt.UNSIGNED else select(wide < 0, wide + size, wide)


@operator("take", OpKind.GATHER)
def take(x: Tensor, indices: Tensor, axis: int | None = None, wraps: bool = True, name: str = "T_take") -> Tensor:
    """`numpy.take`. Only a vector may be given no axis. Unless it `wraps`, a negative index is out of range."""
    require_dtype("the indices of take", dt.INTEGERS, indices)
    if axis is None and x.ndim != 1:
        raise ScriptError(f"take from a tensor of shape {list(x.shape)} needs an axis")
    first = position(axis or 0, x.ndim)
    last = first + indices.ndim

    def element(index: tuple[Expr, ...]) -> Expr:
        place = indices[index[first:last]]
        return x[(*index[:first], wrapped(place, x.shape[first]) if wraps else place, *index[last:])]

    return stage((*x.shape[:first], *indices.shape, *x.shape[first + 1 :]), element, name)


@operator("gather_elements", OpKind.GATHER)
def gather_elements(data: Tensor, indices: Tensor, axis: int = 0, name: str = "T_gather") -> Tensor:
    """Each element of `indices` replaces its own coordinate along `axis`."""
    require_dtype("the indices of gather_elements", dt.INTEGERS, indices)
    if data.ndim != indices.ndim:
        raise ScriptError(f"gather_elements needs indices of the data's rank, {data.ndim}, not {indices.ndim}")
    axis = position(axis, data.ndim)
    return stage(indices.shape, lambda i: data[with_item(i, axis, wrapped(indices[i], data.shape[axis]))], name)


@operator("gather_nd", OpKind.GATHER)
def gather_nd(
    data: Tensor, indices: Tensor, batch_dims: int = 0, wraps: bool = True, name: str = "T_gather_nd"
) -> Tensor:
    """The last axis of `indices` holds coordinates along the axes of `data` that follow the shared `batch_dims`."""
    require_dtype("the indices of gather_nd", dt.INTEGERS, indices)
    depth = static(indices.shape[-1]) if 0 <= batch_dims < indices.ndim else None
    if depth is None or batch_dims + depth > data.ndim or not all(map(equal, data.shape[:batch_dims], indices.shape)):
        raise ScriptError(
            f"gather_nd with {batch_dims} batch dimension(s) cannot index {list(data.shape)} by {list(indices.shape)}"
        )
    rank, indexed = indices.ndim - 1, data.shape[batch_dims : batch_dims + depth]

    def element(index: tuple[Expr, ...]) -> Expr:
        given = [indices[(*index[:rank], k)] for k in range(depth)]
        coordinates = map(wrapped, given, indexed) if wraps else given
        return data[(*index[:batch_dims], *coordinates, *index[rank:])]

    return stage((*indices.shape[:-1], *data.shape[batch_dims + depth :]), element, name)
