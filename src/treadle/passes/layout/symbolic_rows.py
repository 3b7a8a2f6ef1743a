"""Numbering the rows that meet one matrix of weights along one axis, so that a tile may span two short sequences.

The schedule does that itself where the sizes are known.
"""

from treadle.arith.analyzer import simplify
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Constant, Graph, OpCall, Value
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.simplify.identities import merge_reshapes


def flatten_symbolic_rows(graph: Graph) -> Graph:
    def flatten(rewriter: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        if call.op.name != "matmul" or not isinstance(call.args[1], Constant) or len(call.args[1].shape) != 2:
            return None
        leading = [size for size in call.args[0].shape[:-1] if size is not ONE]
        if len(leading) < 2 or not leading[-1].vars:
            return None
        shape = (simplify(product(leading)), call.args[0].shape[-1])
        rows = rewriter.emit(op("reshape", call.args[0], shape), credited=False)
        flat = rewriter.emit(OpCall(call.op, (rows, call.args[1]), call.attrs))
        return rewriter.emit(op("reshape", flat, results[0].shape), credited=False)

    return rewrite(graph, flatten, merge_reshapes)
