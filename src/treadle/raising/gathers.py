"""Loads that are no view, as gathers: at indices that are data, or that follow any pattern at all."""

from collections.abc import Callable, Sequence
from itertools import chain

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import Cast, Expr, Select
from treadle.ir.graph import Value
from treadle.ir.indexing import flat_index
from treadle.ops.gathering import wrapped
from treadle.raising.emitter import Emitter
from treadle.raising.fields import Field, arrange, axes_in, moving, new_axis, one_each, without
from treadle.raising.views import Walk, view


def gather(
    graph: Emitter, analyzer: Analyzer, value: Value, indices: Sequence[Expr], field_of: Callable[[Expr], Field]
) -> Field:
    """One `take` for each set of dimensions whose indices share axes, so that the index tensors stay small."""
    groups = [group for group in _connected(indices) if len(group) > 1 or not _is_slice(analyzer, indices[group[0]])]
    whole = {place: new_axis("whole", value.shape[place]) for place in chain(*groups)}
    analyzer = analyzer.within(*((axis, *axis.dom) for axis in whole.values()))
    field = view(graph, analyzer, value, [whole.get(place, index) for place, index in enumerate(indices)])
    assert field is not None
    for group in groups:
        taken, sizes = [whole[place] for place in group], [value.shape[place] for place in group]
        places, others = [indices[place] for place in group], without(field.axes, taken)
        if len(group) > 1 and not all(place.exact for place in places):  # a flat index would escape the bounds checks
            places, wraps = _unwrapped(places, sizes)
            coordinates = list(map(field_of, places))
            axes = tuple(dict.fromkeys(chain(*(coordinate.axes for coordinate in coordinates))))
            stacked = graph.concat([arrange(graph, each, [*one_each(axes), ()]) for each in coordinates], len(axes))
            source = arrange(graph, field, one_each((*taken, *others)))
            field = Field(graph.call("gather_nd", source, stacked, wraps=wraps), (*axes, *others))
            continue
        (index,), wraps = _unwrapped([analyzer.simplify(flat_index(places, sizes))], sizes)
        chosen = field_of(index.value if isinstance(index, Cast) and index.value.dtype in dt.INTEGERS else index)
        axis = next((at for at, each in enumerate(field.axes) if each in set(moving(taken))), 0)
        source = arrange(graph, field, [*one_each(others[:axis]), taken, *one_each(others[axis:])])
        result = graph.call("take", source, chosen.value, axis=axis, wraps=wraps)
        field = Field(result, (*others[:axis], *chosen.axes, *others[axis:]))
    return field


def _connected(indices: Sequence[Expr]) -> list[list[int]]:
    groups: list[list[int]] = []
    for place, index in enumerate(indices):
        joined = [group for group in groups if axes_in(index) & axes_in(*(indices[other] for other in group))]
        groups = [*(group for group in groups if group not in joined), sorted((*chain(*joined), place))]
    return groups


def _is_slice(analyzer: Analyzer, index: Expr) -> bool:
    walk = Walk.of(analyzer, index)
    return walk is not None and len(walk.steps) <= 1


def _unwrapped(indices: list[Expr], sizes: Sequence[Expr]) -> tuple[list[Expr], bool]:
    """The operators count negative indices from the end themselves, if all those from data do. Also says whether."""
    pairs = zip(indices, sizes)
    bare = [x.otherwise if isinstance(x, Select) and x is wrapped(x.otherwise, size) else x for x, size in pairs]
    wraps = all(index.exact or index is not inner for index, inner in zip(indices, bare))
    return bare if wraps else indices, wraps
