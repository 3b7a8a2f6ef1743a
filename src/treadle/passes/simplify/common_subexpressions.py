"""Computing only once what the graph asks for twice."""

from collections.abc import Hashable
from typing import Any

from treadle.ir.expr import static
from treadle.ir.graph import Constant, Graph, OpCall, Value
from treadle.passes.rewriting import Replacement, Rewriter, rewrite

MAX_COMPARED = 1 << 10
"""Constants of at most this many elements are compared by value. Reading larger ones is not worth the time."""


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    seen: dict[Hashable, tuple[Value, ...]] = {}

    def reuse(_: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        earlier = seen.setdefault((operation_key(call), *map(_value_key, call.args)), results)
        return None if earlier is results else earlier

    return rewrite(graph, reuse)


def operation_key(call: OpCall) -> Hashable:
    """Equal for two calls that do the same to their arguments."""
    return call.op, tuple((name, _attribute_key(call.attrs[name])) for name in sorted(call.attrs))


def _attribute_key(attribute: Any) -> Hashable:
    if isinstance(attribute, tuple):
        return tuple(map(_attribute_key, attribute))
    # Python holds 0.0, -0.0 and False to be equal.
    return type(attribute).__name__, (attribute.hex() if isinstance(attribute, float) else attribute)


def _value_key(value: Value) -> Hashable:
    is_small = isinstance(value, Constant) and (static(value.type.size) or 0) <= MAX_COMPARED
    return value.digest if isinstance(value, Constant) and is_small else value
