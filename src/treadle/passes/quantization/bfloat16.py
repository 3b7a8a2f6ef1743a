"""Rounding the operands of matmuls and convolutions to bfloat16, when that is asked for. Sums stay in float32."""

from typing import NamedTuple

from treadle.ir.expr import static
from treadle.ir.graph import Constant, Graph, OpCall, OpKind, Value
from treadle.passes.quantization.contractions import GemmCall
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from treadle.passes.simplify.constant_folding import fold

_LEAST_CHANNELS = 4
_MOST_STEPS = 8
"""From attention's scores to their softmax, or from there to the GEMM with the values."""


class _Origin(NamedTuple):
    """The GEMM that a value comes from, whether a reduction lies between them, and how many calls do."""

    scores: Value
    is_reduced: bool
    steps: int


def round_operands(graph: Graph) -> Graph:
    """Attention stays as it is, and so do convolutions too shallow to gain: depthwise ones, and those of colours."""
    kept = _attention_matmuls(graph)

    def rounded(rewriter: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        gemm = GemmCall.of(call)
        if gemm is None or results[0] in kept or _is_shallow(gemm):
            return None
        if {value.dtype for value in (*call.args, *results)} != {"float32"}:
            return None
        data, weight = (rewriter.emit(op("astype", arg, "bfloat16"), credited=False) for arg in call.args)
        return rewriter.emit(gemm.on(data, weight, out_dtype="float32"))

    return eliminate_common_subexpressions(rewrite(graph, fold, rounded))


def _is_shallow(gemm: GemmCall) -> bool:
    return gemm.is_convolution and (static(gemm.depth) or 0) < _LEAST_CHANNELS


def _attention_matmuls(graph: Graph) -> set[Value]:
    """The results of each two matmuls without weights that have a reduction, such as a softmax, between them."""
    origins: dict[Value, _Origin] = {}
    found: set[Value] = set()
    for binding in graph.bindings:
        call = binding.call
        if not isinstance(call, OpCall):
            continue
        known = [origins[arg] for arg in call.args if arg in origins]
        if call.op.name == "matmul" and not any(isinstance(arg, Constant) for arg in call.args):
            if (left := origins.get(call.args[0])) and left.is_reduced:
                found |= {left.scores, binding.result}
            else:
                origins[binding.result] = _Origin(binding.result, False, 0)
        elif known and call.op.kind is not OpKind.CONTRACTION and (steps := min(x.steps for x in known)) < _MOST_STEPS:
            is_reduced = call.op.kind is OpKind.REDUCTION or any(x.is_reduced for x in known)
            origins.update(dict.fromkeys(binding.results, _Origin(known[0].scores, is_reduced, steps + 1)))
    return found
