"""Non-maximum suppression: of boxes that overlap, only the best is kept."""

from contextlib import nullcontext
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.errors import ScriptError
from treadle.ir.expr import TRUE, ZERO, Expr, as_index, as_indices, maximum, minimum, select
from treadle.ir.graph import OpKind
from treadle.ops.axes import Index, stage
from treadle.ops.broadcasting import same_shape
from treadle.ops.loops import Loops
from treadle.ops.merging import topk_by_merging
from treadle.ops.operator import operator, require_dtype
from treadle.ops.sorting import Heap, search_sorted
from treadle.te import Tensor

_TILE = 64
"""As many boxes as a mask has bits."""


@operator("vision.suppress_overlaps", OpKind.OPAQUE)
def suppress_overlaps(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    threshold: Tensor,
    least: Tensor | None = None,
    room: Any = None,
    name: str = "T_suppress_overlaps",
) -> Tensor:
    """Greedy non-maximum suppression: for each class, the numbers of the boxes kept from best to worst, and then -1.

    `boxes` is (batch, box, 4), with opposite corners, and `scores` (batch, class, box). A box goes unless its score is
    above `least`, and if its intersection over union with one that is kept is above `threshold`. A class keeps no more
    than `most`, nor than the result has `room` for.
    """
    _require_boxes(boxes, scores, most, threshold, least)
    code, length = Loops(name, scores.shape[:2]), scores.shape[2]
    room = length if room is None else as_index(room)
    kept, chosen = code.result((*scores.shape[:2], room), dt.INDEX), code.scratch("chosen", [room, 4], boxes.dtype)
    with code.range("rank", room) as rank:
        code.store(kept[(*code.row, rank)], -1)

    # Few boxes pass and fewer are looked at, so they are never sorted. With places negated, the first of equals wins.
    heap = Heap(code, length, scores.dtype, descending=False)
    waiting, count = code.local("waiting", ZERO), code.local("count", ZERO)
    with code.range("number", length) as number:
        score = scores[(*code.row, number)]
        with nullcontext() if least is None else code.when(score > least[()]):
            heap[waiting] = score, -number
            code.store(waiting, waiting + 1)
    heap.arrange(code.let("passed", waiting))
    with code.repeat((waiting > 0) & (count < minimum(most[()], room))):
        best = code.let("best", -heap[ZERO][1])
        code.store(waiting, waiting - 1)
        heap.sink(heap[waiting], ZERO, waiting)
        box = _edges(code, boxes, code.row[0], best)
        other, is_kept = code.local("other", ZERO), code.local("is_kept", TRUE)
        with code.repeat(is_kept & (other < count)):
            code.store(is_kept, ~_overlap(box, [chosen[other, edge] for edge in range(4)], threshold[()]))
            code.store(other, other + 1)
        with code.when(is_kept):
            for edge, value in enumerate(box):
                code.store(chosen[count, edge], value)
            code.store(kept[(*code.row, count)], best)
            code.store(count, count + 1)
    return code.finish()[0]


@operator("vision.suppress_overlaps_by_tiles", OpKind.OPAQUE)
def suppress_overlaps_by_tiles(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    threshold: Tensor,
    least: Tensor | None = None,
    room: Any = None,
    name: str = "T_suppress_overlaps",
) -> Tensor:
    """`suppress_overlaps`, in nests whose iterations are independent, for a device with more threads than classes."""
    _require_boxes(boxes, scores, most, threshold, least)
    *classes, length = scores.shape
    room = length if room is None else as_index(room)
    order = topk_by_merging(scores, length, 2, "indices", True, dt.INDEX, f"{name}_order")
    counts = _running_counts(boxes, scores, order, minimum(most[()], room), threshold[()], least, f"{name}_counts")
    ranks = stage((*classes, room), lambda index: index[2], f"{name}_ranks")
    places = search_sorted(counts, ranks, True, f"{name}_places")
    return stage(places.shape, lambda at: select(places[at] < length, order[(*at[:2], places[at])], -1), name)


def _running_counts(
    boxes: Tensor, scores: Tensor, order: Tensor, most: Expr, threshold: Expr, least: Tensor | None, name: str
) -> Tensor:
    """How many boxes are kept, from the best up to each.

    The boxes go in tiles. Each is settled from masks of its own overlaps, and what it keeps removes later boxes.
    """
    code, (*classes, length) = Loops(name), scores.shape
    counts, is_alive = code.result(scores.shape, dt.INDEX), code.scratch("is_alive", scores.shape, "bool")
    rivals, kept = code.scratch("rivals", scores.shape, "uint64"), code.scratch("kept", (*classes, _TILE), "uint64")
    before = code.scratch("before", (*classes, _TILE), dt.INDEX)

    def bit(place: Expr) -> Expr:
        return te.const(1, "uint64") << place.astype("uint64")

    def overlaps_in_tile(index: Index, start: Expr, among: Expr) -> Expr:
        """Those of the bits `among` whose boxes, counted from `start`, overlap this one."""
        box, found = _edges(code, boxes, index[0], order[index]), code.local("found", te.const(0, "uint64"))
        with code.range("other", _TILE) as other, code.when(among & bit(other) != 0):
            rival = _edges(code, boxes, index[0], order[(*index[:2], start + other)])
            code.store(found, select(_overlap(box, rival, threshold), found | bit(other), found))
        return found

    with code.grid(scores.shape) as index:
        code.store(is_alive[index], TRUE if least is None else scores[(*index[:2], order[index])] > least[()])
        with code.when(is_alive[index]):
            place = index[2] % _TILE
            code.store(rivals[index], overlaps_in_tile(index, index[2] - place, bit(place) - 1))
    with code.range("tile", (length + _TILE - 1) // _TILE) as tile:
        start = tile * _TILE
        with code.grid(kept.shape) as own:  # each settles the whole tile, and stores one count
            count = code.local("count", select(tile > 0, before[own], 0))
            mask = code.local("mask", te.const(0, "uint64"))
            with code.range("other", _TILE) as other, code.when(start + other < length):
                index = (*own[:2], start + other)
                with code.when(is_alive[index] & (count < most)), code.when(rivals[index] & mask == 0):
                    code.store(mask, mask | bit(other))
                    code.store(count, count + 1)
                with code.when(other == own[2]):
                    code.store(counts[(*own[:2], start + own[2])], count)
            code.store(before[own], count)
            code.store(kept[own], mask)
        with code.grid(scores.shape) as index:
            among = code.let("among", kept[(*index[:2], 0)])
            with code.when(is_alive[index] & (index[2] >= start + _TILE) & (among != 0)):
                code.store(is_alive[index], overlaps_in_tile(index, start, among) == 0)
    return code.finish()[0]


def _require_boxes(boxes: Tensor, scores: Tensor, most: Tensor, threshold: Tensor, least: Tensor | None) -> None:
    require_dtype("the boxes, scores and thresholds", ["float32", "float64"], boxes, scores, threshold, least)
    require_dtype("the limit of boxes", [dt.INDEX], most)
    if boxes.ndim != 3 or scores.ndim != 3 or not same_shape(boxes.shape, as_indices([*scores.shape[::2], 4])):
        raise ScriptError(f"boxes of shape {list(boxes.shape)} do not fit scores of {list(scores.shape)}")


def _edges(code: Loops, boxes: Tensor, image: Expr, number: Expr) -> list[Any]:
    """The lower ones along both axes, and then the higher."""
    pairs = [(boxes[image, number, axis], boxes[image, number, axis + 2]) for axis in (0, 1)]
    return [code.let("edge", extreme(*pair)) for extreme in (minimum, maximum) for pair in pairs]


def _area(box: list[Any]) -> Expr:
    return maximum(box[2] - box[0], 0) * maximum(box[3] - box[1], 0)


def _overlap(a: list[Any], b: list[Any], threshold: Expr) -> Expr:
    shared = _area([*map(maximum, a[:2], b[:2]), *map(minimum, a[2:], b[2:])])
    return te.all(shared > 0, shared / (_area(a) + _area(b) - shared) > threshold)
