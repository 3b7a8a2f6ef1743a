"""Making one loop of several that stand side by side."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.analysis.accesses import footprint
from treadle.analysis.dependence import disjoint, distances, iteration_at
from treadle.analysis.sites import Access
from treadle.arith.analyzer import equal
from treadle.ir.expr import Expr, Var
from treadle.ir.stmt import Body, For, LoopKind, PrimFunc, Stmt
from treadle.ir.visit import bodies, nest, substitute, substitute_body
from treadle.scheduling.handles import LoopRV
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, path_to, replaced


def merge(state: ScheduleState, *siblings: LoopRV) -> LoopRV:
    """Makes one loop of several with the same range, and so of the loops around them. Bodies keep their order.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
            B = T.alloc_buffer((8,))
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
            for i in range(8):
                with T.block("C"):
                    vi = T.axis.spatial(8, i)
                    C[vi] = B[vi] + 1.0

    Step::

        sch.merge(sch.get_loops("B")[0], sch.get_loops("C")[0])

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
            B = T.alloc_buffer((8,))
            for i_m in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i_m)
                    B[vi] = A[vi] * 2.0
                with T.block("C"):
                    vi = T.axis.spatial(8, i_m)
                    C[vi] = B[vi] + 1.0
    """
    function = state.function_of(siblings)
    func, loops = state.mod[function], [state.loop(loop, function) for loop in siblings]
    body, nests = _side_by_side(func, loops)
    merged, parts = _common_loops(nests)
    tops = [each[0] for each in nests]
    place = _meeting_place(func, body, tops)
    changes: dict[Stmt, Body] = dict.fromkeys(tops, ())
    result = replaced(func, {**changes, place: nest(merged, tuple(itertools.chain(*parts)))})
    _require_same_order(result, merged, parts)
    state.commit(function, result)
    return LoopRV(function, merged[-1].var)


def _side_by_side(func: PrimFunc, loops: Sequence[For]) -> tuple[Body, list[list[For]]]:
    """The body in which the loops part ways, and in its order, the perfect nest from there down to each."""
    if len(loops) < 2 or len(set(loops)) != len(loops):
        raise Refusal("it takes two or more different loops", loops[0], "Give one loop of each nest.")
    paths = [path_to(func, loop) for loop in loops]
    depth = sum(len(set(level)) == 1 for level in zip(*paths))
    advice = "Give loops of one scope, at the same depth of perfect nests."
    if len({len(path) for path in paths}) != 1 or len({path[depth] for path in paths}) != len(paths):
        raise Refusal("the loops are not at the same depth of different nests", loops[0], advice)
    for path in paths:
        for outer, inner in itertools.pairwise(path[depth:]):
            if not isinstance(outer, For) or outer.body != (inner,):
                raise Refusal("something other than a perfect nest lies around one of the loops", outer, advice)
    candidates = bodies(paths[0][depth - 1]) if depth else (func.body,)
    siblings = next((body for body in candidates if all(path[depth] in body for path in paths)), None)
    if siblings is None:
        raise Refusal("the loops run under different conditions", loops[0], advice)
    paths.sort(key=lambda path: siblings.index(path[depth]))
    return siblings, [[stmt for stmt in path[depth:] if isinstance(stmt, For)] for path in paths]


def _common_loops(nests: Sequence[Sequence[For]]) -> tuple[list[For], list[Body]]:
    """The loops that stand for those of every nest, and the body of each nest in terms of them."""
    merged: list[For] = []
    values: dict[Var, Expr] = {}
    for level in zip(*nests):
        first = level[0]
        start, extent = substitute(first.start, values), substitute(first.extent, values)
        for loop in level:
            if loop.annotations or loop.thread:
                raise Refusal(f"loop {loop.var.name} is annotated or bound", loop, "Merge loops before marking them.")
            pairs = zip((start, extent), (loop.start, loop.extent))
            if not all(a.pure and b.pure and equal(a, substitute(b, values)) for a, b in pairs):
                reason = f"loops {first.var.name} and {loop.var.name} may have different ranges"
                raise Refusal(reason, loop, "Use split or loop_partition to make them alike.")
        kind = first.kind if all(loop.kind is first.kind for loop in level) else LoopKind.SERIAL
        merged.append(replace(first, var=Var(f"{first.var.name}_m"), start=start, extent=extent, kind=kind))
        values.update((loop.var, merged[-1].var) for loop in level)
    return merged, [substitute_body(each[-1].body, values) for each in nests]


def _conflicts(earlier: Sequence[Access], later: Sequence[Access], depth: int) -> Iterator[tuple[Access, Access]]:
    """The pairs whose order matters, in one iteration of the outer `depth` loops."""
    for a, b in itertools.product(earlier, later):
        if a.buffer is b.buffer and (a.is_write or b.is_write) and not disjoint(a, b, depth):
            yield a, b


def _described(a: Access, b: Access) -> str:
    first, second = ("writes" if access.is_write else "reads" for access in (a, b))
    return f"{a.author} {first} {a} before {b.author} {second} {b}"


def _meeting_place(func: PrimFunc, siblings: Body, tops: Sequence[For]) -> For:
    """The last nest that the others can move to, past the statements between."""
    found = footprint(func)
    depth = len(found.loop_sites[tops[0].var].loops) - 1

    def obstacles(place: For) -> Iterator[tuple[Access, Access]]:
        for top in tops:
            here, there = siblings.index(top), siblings.index(place)
            crossed = found.under(*(s for s in siblings[min(here, there) : max(here, there)] if s not in tops))
            pair = (found.under(top), crossed) if here < there else (crossed, found.under(top))
            yield from _conflicts(*pair, depth)

    for place in reversed(tops):
        if not any(obstacles(place)):
            return place
    a, b = next(obstacles(tops[-1]))
    raise Refusal(f"{_described(a, b)}, between the loops", b.site.path[-1])


def _require_same_order(func: PrimFunc, merged: Sequence[For], parts: Sequence[Body]) -> None:
    found = footprint(func)
    depth = len(found.loop_sites[merged[0].var].loops) - 1
    for earlier, later in itertools.combinations(parts, 2):
        for a, b in _conflicts(found.under(*earlier), found.under(*later), depth):
            if not _stays_first(a, b, depth, len(merged)):
                raise Refusal(f"{_described(a, b)}, and their order might change", b.site.block or merged[0])


def _stays_first(a: Access, b: Access, depth: int, count: int) -> bool:
    """Whether `a` touches an element in no later an iteration than `b` does."""
    for level, distance in enumerate(distances(a, b, depth, count), depth):
        if distance is None and not _never_later(a, b, depth, level):
            return False
        if distance:
            return distance > 0
    return True


def _never_later(a: Access, b: Access, depth: int, level: int) -> bool:
    var = a.site.loops[level][0]
    of_a, of_b = iteration_at(a, b.indices, depth, level), iteration_at(b, a.indices, depth, level)
    if of_a is not None and of_a.pure and b.site.analyzer.prove(of_a <= var):
        return True
    return of_b is not None and of_b.pure and a.site.analyzer.prove(var <= of_b)
