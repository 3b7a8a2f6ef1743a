"""Finding where a model whose kernels are all right turns a small difference into a large one."""

from collections.abc import Mapping
from typing import NamedTuple

from treadle.ir.graph import Binding, Graph, KernelCall, Value

_ROUNDING = 1e-7
"""A difference counts as at least this, since one rounding makes as much."""


class Magnifier(NamedTuple):
    """The `kernel` whose arguments differ from the reference's by `before` at most, and its result by `after`."""

    kernel: str
    before: float
    after: float


def find_magnifier(graph: Graph, errors: Mapping[Binding, float], least: float) -> Magnifier | None:
    """The greatest growth that ends above `least`. A binding that has no error of its own passes its arguments' on."""
    reached: dict[Value, float] = {}
    found = []
    for binding in graph.bindings:
        before = max((reached.get(arg, 0.0) for arg in binding.call.args), default=0.0)
        reached.update(dict.fromkeys(binding.results, after := errors.get(binding, before)))
        if isinstance(binding.call, KernelCall) and after > max(before, least):
            found.append(Magnifier(binding.call.kernel, before, after))
    return max(found, key=lambda each: each.after / max(each.before, _ROUNDING), default=None)
