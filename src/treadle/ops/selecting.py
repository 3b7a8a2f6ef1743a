"""Operators that pick out some elements. How many is data, so the graph counts them first and passes the count."""

from typing import Any

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import ZERO
from treadle.ir.graph import OpKind
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor


@operator("true_places", OpKind.OPAQUE)
def true_places(mask: Tensor, count: Any, name: str = "T_true_places") -> Tensor:
    """The indices of the first `count` true elements of a vector, and then -1 if it has fewer."""
    require_dtype("true_places", ["bool"], mask)
    if mask.ndim != 1:
        raise ScriptError(f"true_places needs a vector, not a tensor of shape {list(mask.shape)}")
    code = Loops(name)
    places, found = code.result([count], dt.INDEX, lambda _: -1), code.local("found", ZERO)
    with code.range("place", mask.shape[0]) as place, code.when(mask[place] & (found < count)):
        code.store(places[found], place)
        code.store(found, found + 1)
    return code.finish()[0]
