"""Dropping calls that do nothing, and merging those that only move elements. No rule changes any result."""

from collections.abc import Sequence

from treadle import dtype as dt
from treadle.ir.expr import ONE, Expr
from treadle.ir.graph import Constant, Graph, OpCall, OpKind, Value
from treadle.ops.axes import inverse, with_item
from treadle.ops.broadcasting import broadcast_shape, same_shape
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.passes.shapes import matching_runs, permutation, permuted
from treadle.passes.simplify.constant_folding import fold


def simplify_graph(graph: Graph) -> Graph:
    movement = merge_reshapes, merge_permutes, _permute_as_reshape, _merge_across_reshape
    return rewrite(graph, drop_identity, fold, _square, _broadcast_implicitly, *movement)


def drop_identity(_: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    if not call.args or len(results) != 1:
        return None
    name, x, result = call.op.name, call.args[0], results[0]
    if name == "permute_dims":
        return x if permutation(call) == tuple(range(len(x.shape))) else None
    converts = call.op.kind is OpKind.RESHAPE or name in ("astype", "broadcast_to")
    if converts or (name in ("multiply", "divide") and _is_scalar(call.args[1], 1)):
        return x if x.dtype == result.dtype and same_shape(x.shape, result.shape) else None
    return x if name == "concat" and len(call.args) == 1 else None


def merge_reshapes(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    if call.op.kind is OpKind.RESHAPE and (inner := _reshape_giving(graph, call.args[0])):
        return graph.emit(op("reshape", inner.args[0], results[0].shape), absorbing=call.args)
    return None


def merge_permutes(graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
    if call.op.name == "permute_dims" and (inner := graph.producer(call.args[0], "permute_dims")):
        axes = permuted(permutation(inner), permutation(call))
        return graph.emit(op("permute_dims", inner.args[0], axes), absorbing=call.args)
    return None


def _square(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    if call.op.name == "power" and _is_scalar(call.args[1], 2):
        x = call.args[0]
        if x.dtype in dt.FLOATS and x.type == results[0].type:
            return graph.emit(op("multiply", x, x))
    return None


def _broadcast_implicitly(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    if call.op.kind is OpKind.ELEMENTWISE:
        for position, arg in enumerate(call.args):
            if inner := graph.producer(arg, "broadcast_to"):
                args = with_item(call.args, position, inner.args[0])
                if same_shape(broadcast_shape(*(each.shape for each in args)), results[0].shape):
                    return graph.emit(OpCall(call.op, args, call.attrs), absorbing=[arg])
    return None


def _permute_as_reshape(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    if call.op.name == "permute_dims":
        order = [axis for axis in permutation(call) if call.args[0].shape[axis] is not ONE]
        if order == sorted(order):
            return graph.emit(op("reshape", call.args[0], results[0].shape))
    return None


def _merge_across_reshape(graph: Rewriter, call: OpCall, results: tuple[Value, ...]) -> Replacement:
    """Makes one permute of permute, reshape, permute, if either permute can trade places with the reshape."""
    if call.op.name != "permute_dims" or not (reshape := _reshape_giving(graph, call.args[0])):
        return None
    before, after = reshape.args[0], call.args[0]
    if not (first := graph.producer(before, "permute_dims")):
        return None
    if axes := _across_reshape(permutation(call), after.shape, before.shape):
        merged = graph.emit(op("permute_dims", before, axes))
        return graph.emit(op("reshape", merged, results[0].shape), absorbing=[after])
    if axes := _across_reshape(inverse(permutation(first)), before.shape, after.shape):
        reshaped = graph.emit(op("reshape", first.args[0], permuted(after.shape, axes)), [after], credited=False)
        return graph.emit(op("permute_dims", reshaped, permuted(inverse(axes), permutation(call))), [before])
    return None


def _across_reshape(axes: Sequence[int], shape: Sequence[Expr], other: Sequence[Expr]) -> tuple[int, ...] | None:
    """The permutation of `other` that moves elements as `axes` does for `shape`, of which `other` is a reshape."""
    runs = matching_runs(shape, other)
    if runs is None:
        return None
    runs.sort(key=lambda run: axes.index(run[0][0]))
    if [axis for run, _ in runs for axis in run] != [axis for axis in axes if shape[axis] is not ONE]:
        return None
    moved = (axis for _, run in runs for axis in run)
    return tuple(axis if size is ONE else next(moved) for axis, size in enumerate(other))


def _reshape_giving(graph: Rewriter, value: Value) -> OpCall | None:
    call = graph.producer(value)
    return call if call and call.op.kind is OpKind.RESHAPE else None


def _is_scalar(value: Value, number: int) -> bool:
    return isinstance(value, Constant) and value.type.size is ONE and value.numpy().item() == number
