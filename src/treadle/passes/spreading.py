"""Respelling, for a GPU, the operators whose definitions take a long row one step after another."""

import math
from dataclasses import replace

import numpy as np

from treadle import dtype as dt
from treadle.analysis.typical import is_guess, typical
from treadle.ir.expr import Expr, product
from treadle.ir.graph import Constant, Graph, OpCall, Value
from treadle.ops.axes import position, without_item
from treadle.ops.scans import SCANS
from treadle.passes.rewriting import Replacement, Rewriter, op, rewrite
from treadle.target.gpu import GPUTarget

_SHORT_SCAN = 256
_SHORT_SORT = 64
_FEW_UPDATES = 32
_SMALL_MATRIX = 32
"""Up to these lengths, a thread for each row takes about as long as the further launches would."""


def spread_long_rows(graph: Graph, target: GPUTarget) -> Graph:
    rules = _Spreader(target.costs.busy_threads // 4)
    return rewrite(graph, rules.scan, rules.sort, _true_places, rules.scatter, rules.det, rules.suppress)


class _Spreader:
    def __init__(self, enough_rows: int) -> None:
        self._enough_rows = enough_rows

    def _is_lopsided(self, length: Expr, rows: tuple[Expr, ...], short: int) -> bool:
        """Sizes that are unknown may make the rows long, and few."""
        is_long = is_guess(length) or typical(length) > short
        return is_long and math.prod(typical(size, 1) for size in rows) < self._enough_rows

    def _has_long_rows(self, call: OpCall, short: int) -> bool:
        shape = call.args[0].shape
        axis = position(call.attrs["axis"], len(shape))
        return self._is_lopsided(shape[axis], without_item(shape, axis), short)

    def scan(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        if call.op.name not in SCANS or not self._has_long_rows(call, _SHORT_SCAN):
            return None
        return graph.emit(op("scan_in_chunks", *call.args, call.op.name, **call.attrs))

    def sort(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        if call.op.name not in ("topk", "sort", "argsort") or not self._has_long_rows(call, _SHORT_SORT):
            return None
        attrs = dict(call.attrs)
        if call.op.name != "topk":
            wanted = "values" if call.op.name == "sort" else "indices"
            attrs |= {"k": call.args[0].shape[attrs["axis"]], "ret_type": wanted, "largest": attrs.pop("descending")}
        return graph.emit_all(op("topk_by_merging", *call.args, **attrs))

    def det(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        shape = call.args[0].shape if call.op.name == "det" else ()
        if not shape or not self._is_lopsided(shape[-1], shape[:-2], _SMALL_MATRIX):
            return None
        return graph.emit(op("det_by_steps", *call.args))

    def suppress(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        shape = call.args[1].shape if call.op.name == "vision.suppress_overlaps" else ()
        if not shape or not self._is_lopsided(shape[2], shape[:2], _SHORT_SORT):
            return None
        return graph.emit(op("vision.suppress_overlaps_by_tiles", *call.args, **call.attrs))

    def scatter(self, graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
        """Either spelling leaves updates that may land in any order, which the rule for loops then finds."""
        if call.op.name not in ("scatter_elements", "scatter_nd") or call.attrs["reduction"] == "last":
            return None
        data, indices, updates = call.args
        if call.op.name == "scatter_nd":
            hits, others = product(indices.shape[:-1]), updates.shape[len(indices.shape) - 1 :]
        else:
            axis = position(call.attrs["axis"], len(data.shape))
            hits, others = updates.shape[axis], without_item(updates.shape, axis)
        if not self._is_lopsided(hits, others, _FEW_UPDATES):
            return None
        if call.attrs["reduction"] == "update":
            return graph.emit(replace(call, attrs={**call.attrs, "reduction": "last"}))
        if dt.BITS[data.dtype] >= 32:
            return None
        wide = "float32" if data.dtype in dt.FLOATS else "int32"  # an atomic update takes a whole word
        data, updates = (graph.emit(op("astype", each, wide), credited=False) for each in (data, updates))
        return graph.emit(op("astype", graph.emit(replace(call, args=(data, indices, updates))), call.args[0].dtype))


def _true_places(graph: Rewriter, call: OpCall, _: tuple[Value, ...]) -> Replacement:
    """The n-th true element is where the running count first passes n."""
    if call.op.name != "true_places":
        return None
    (mask,), missing = call.args, Constant.of(np.int64(-1))
    counts = graph.emit(op("cumsum", graph.emit(op("astype", mask, dt.INDEX)), 0))
    ranks = graph.emit(op("arange", 0, call.attrs["count"], 1, dt.INDEX))
    places = graph.emit(op("search_sorted", counts, ranks, right=True))
    is_found = graph.emit(op("less", places, graph.emit(op("shape_to_tensor", mask.shape))))
    return graph.emit(op("where", is_found, places, missing))
