"""Refusing values that an encoder has not seen."""

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.graph import OpKind
from treadle.ops.broadcasting import same_shape
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor


@operator("checked_categories", OpKind.OPAQUE)
def checked_categories(x: Tensor, is_known: Tensor, name: str = "T_categories") -> Tensor:
    """`x`, or an `InputError` that names an element which is not known."""
    require_dtype("categories", dt.INTEGERS, x)
    require_dtype("the second tensor of checked_categories", ["bool"], is_known)
    if not same_shape(x.shape, is_known.shape):
        raise ScriptError(f"checked_categories takes one shape, not {list(x.shape)} and {list(is_known.shape)}")
    code = Loops(name)
    result = code.result(x.shape, x.dtype)
    with code.grid(x.shape) as at:
        code.require(is_known[at], "{0} is not one of the encoder's categories", x[at])
        code.store(result[at], x[at])
    return code.finish()[0]
