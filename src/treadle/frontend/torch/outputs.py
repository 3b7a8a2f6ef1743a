"""The outputs of an imported graph."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.frontend.torch.complex_numbers import Complex
from treadle.ir.expr import Expr
from treadle.ir.graph import Value
from treadle.ir.module import Module


def finish(graph: Emitter, outputs: Sequence[tuple[str, Any]]) -> Module:
    """The module with these named outputs. A number becomes a tensor with no dimensions."""
    tensors = []
    for name, output in outputs:
        graph.builder.sources = (name,)
        if isinstance(output, Complex):
            raise UnsupportedError(f"the output {name!r} is complex; return torch.view_as_real of it")
        if not isinstance(output, Value | Expr | int | float):
            raise UnsupportedError(f"the output {name!r} is a {type(output).__name__}, not a tensor or a number")
        if not isinstance(output, Value):
            output = scalar(output, "float64") if isinstance(output, float) else graph.scalar(output)
        tensors.append(graph.materialize(output))
    return Module({"main": graph.builder.finish(tensors, [name for name, _ in outputs])})
