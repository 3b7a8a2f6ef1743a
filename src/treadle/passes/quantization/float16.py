"""Converting the operands of float16 matmuls and convolutions once, and not at each use. A CPU sums them in float32."""

from treadle.arith.analyzer import simplify
from treadle.ir.expr import maximum, static
from treadle.ir.graph import Graph, OpCall, Value
from treadle.passes.quantization.contractions import GemmCall
from treadle.passes.rewriting import IsClaimed, Replacement, Rewriter, op, rewrite

_FEW_ROWS = 4
"""With no more, the weights are read at the speed of memory, and are better left small."""


def widen_operands(graph: Graph, is_claimed: IsClaimed) -> Graph:
    def widened(rewriter: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        gemm = GemmCall.of(call)
        if gemm is None or {arg.dtype for arg in call.args} != {"float16"} or results[0].dtype == "float64":
            return None
        rows = static(simplify(results[0].type.size // maximum(call.args[1].shape[gemm.weight_channels], 1)))
        if (rows is not None and rows <= _FEW_ROWS) or is_claimed(call, results):
            return None
        data, weight = (rewriter.emit(op("astype", arg, "float32"), credited=False) for arg in call.args)
        return rewriter.emit(op("astype", rewriter.emit(gemm.on(data, weight, out_dtype="float32")), results[0].dtype))

    return rewrite(graph, widened)
