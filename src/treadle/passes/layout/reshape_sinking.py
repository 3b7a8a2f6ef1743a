"""Moving a reshape from between a contraction and its elementwise consumers to after them, where it is a view.

Exporters flatten the batch for a `Gemm` and restore it before the bias, the activation or the residual.
"""

from collections.abc import Mapping, Sequence

from treadle.ir.expr import ONE, Expr
from treadle.ir.graph import Binding, Graph, OpCall, OpKind, Value
from treadle.ops.broadcasting import same_shape
from treadle.passes.fusion.regions import Dataflow, kind_of
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.shapes import matching_runs, permuted, with_rank
from treadle.passes.simplify.constant_folding import fold
from treadle.passes.simplify.identities import drop_identity, merge_reshapes


def sink_reshapes(graph: Graph) -> Graph:
    targets = _epilogue_shapes(graph)

    def sink(rewriter: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
        if results[0] not in targets:
            return None
        shapes = [_operand_shape(arg.shape, results[0].shape, targets[results[0]]) for arg in call.args]
        args = [rewriter.emit(op("reshape", arg, shape), credited=False) for arg, shape in zip(call.args, shapes)]
        moved = rewriter.emit(OpCall(call.op, tuple(args), call.attrs))
        return rewriter.emit(op("reshape", moved, results[0].shape), credited=False)

    return rewrite(graph, sink, drop_identity, fold, merge_reshapes) if targets else graph


def _epilogue_shapes(graph: Graph) -> dict[Value, tuple[Expr, ...]]:
    """The elementwise results that could be in a contraction's epilogue if only they had its shape, and that shape."""
    flow = Dataflow(graph)
    taken: dict[Value, tuple[Expr, ...]] = {}
    for seed in reversed(graph.bindings):
        if kind_of(seed) is OpKind.CONTRACTION:
            taken |= {binding.result: seed.result.shape for binding in _epilogue(flow, seed, taken)}
    return {
        value: shape
        for value, shape in taken.items()
        if kind_of(graph.producers[value]) is OpKind.ELEMENTWISE and not same_shape(value.shape, shape)
    }


def _epilogue(flow: Dataflow, seed: Binding, taken: Mapping[Value, object]) -> list[Binding]:
    def admits(binding: Binding, members: Mapping[Value, Binding]) -> bool:
        if kind_of(binding) not in (OpKind.ELEMENTWISE, OpKind.RESHAPE) or binding.result in taken:
            return False
        shape = binding.result.shape
        return kind_of(binding) is OpKind.RESHAPE or all(
            same_shape(arg.shape, shape)
            or (arg not in members and _operand_shape(arg.shape, shape, seed.result.shape) is not None)
            for arg in binding.call.args
        )

    return flow.grow(seed, admits)


def _operand_shape(operand: Sequence[Expr], shape: Sequence[Expr], target: Sequence[Expr]) -> Sequence[Expr] | None:
    """What an operand that is broadcast to `shape` must become when `shape` is reshaped to `target`, if anything."""
    if same_shape(operand, shape):
        return target
    if all(size is ONE for size in operand):
        return ()
    runs = matching_runs(shape, target)
    if runs is None:
        return None
    result: list[Expr] = [ONE] * len(target)
    for old, new in runs:
        stretched = {size is ONE for size in permuted(with_rank(operand, len(shape)), old)}
        if len(stretched) > 1:
            return None
        if stretched == {False}:
            for axis in new:
                result[axis] = target[axis]
    return result
