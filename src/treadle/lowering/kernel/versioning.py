"""Taking guards out of register tiles.

A guard inside unrolled or vectorised loops comes from a remainder or from padding, and passes for nearly every
tile. It is decided once for each tile, as far out as possible: one copy of the body has no guard, and the other is
simplified for the edge. With static shapes that copy knows which tile it is, so its guards turn into constants too.
With symbolic shapes, the loop that sums into the tile has a copy for each number of rows.
"""

from collections.abc import Iterator
from dataclasses import replace

from treadle.analysis.structure import is_hint, iterations_passing, loads_in
from treadle.arith.analyzer import Analyzer, at_least_zero, negate
from treadle.arith.linear import Linear
from treadle.arith.spans import Ranges, sweep
from treadle.ir.expr import (
    ZERO,
    Binary,
    Call,
    Const,
    Expr,
    Select,
    SizeVar,
    Var,
    conjuncts,
    maximum,
    minimum,
    static,
)
from treadle.ir.stmt import Body, For, If, Let, LoopKind, Stmt, Store
from treadle.ir.visit import (
    bodies,
    own_expressions,
    subexpressions,
    updated,
    walk,
    with_fresh_definitions,
)
from treadle.lowering.kernel.broadcasts import read_broadcasts_first
from treadle.lowering.kernel.simplification import simplify_body

_MOST_COPIES = 20
"""How many times its size a loop nest may grow to. The copies for the commonest cases are made first."""
_MOST_OPERATIONS = 100_000
"""In all the copies of a loop nest once they are unrolled. Guards that stay cost less than compiling more would."""
_SMALL_BODY = 2000
"""A test of sizes alone gains little from being further out, so no more operations than this are copied for one."""


def version_loops(body: Body, analyzer: Analyzer) -> Body:
    return tuple(new for stmt in simplify_body(body, analyzer) for new in _Versioner(stmt).descend(stmt, analyzer))


def is_tile(loop: For) -> bool:
    """Whether a loop is unrolled or vectorised."""
    return loop.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED) and isinstance(loop.extent, Const)


def _operations(stmt: Stmt) -> int:
    """About how many it is unrolled to, in vectors of 16."""
    inside = sum(_operations(inner) for body in bodies(stmt) for inner in body)
    if isinstance(stmt, For) and is_tile(stmt):
        count = static(stmt.extent) or 0
        inside *= count if stmt.kind is LoopKind.UNROLLED else min(count // 16 + 1, 16)
    return 1 + inside + len(subexpressions(*own_expressions(stmt)))


class _Versioner:
    def __init__(self, nest: Stmt) -> None:
        self.room = min(_MOST_COPIES * _operations(nest), _MOST_OPERATIONS) - _operations(nest)

    def descend(self, stmt: Stmt, analyzer: Analyzer) -> Body:
        match stmt:
            case For() if not is_tile(stmt):
                body = self.version(stmt.body, analyzer.within((stmt.var, stmt.start, stmt.extent)))
                return _peeled(updated(stmt, body=body), analyzer)
            case For():
                return read_broadcasts_first(stmt, analyzer)
            case If(condition, body, otherwise):
                otherwise = otherwise and self.version(otherwise, analyzer.assuming(negate(condition)))
                return (If(condition, self.version(body, analyzer.assuming(condition)), otherwise),)
        return (stmt,)

    def version(self, body: Body, analyzer: Analyzer) -> Body:
        size = sum(map(_operations, body))
        tests = _tests(body, analyzer) if size <= self.room else ()
        test = next((x for x in tests if size <= _SMALL_BODY or not all(type(v) is SizeVar for v in x.vars)), None)
        if test is not None and (start := _guarded_epilogue(body, analyzer)):
            return (*self.version(body[:start], analyzer), *self.version(body[start:], analyzer))
        if test is not None and self._affords(size):
            return self._both(body, test, analyzer)
        for end, stmt in enumerate(body, 1):
            test = _most_rows_test(stmt, analyzer) if isinstance(stmt, For) and not is_tile(stmt) else None
            if test is not None and self._affords(_operations(stmt) // 2):
                # With the tile's init in each copy, no sum is live across the branches, and LLVM spills none.
                start = end - 2 if end > 1 and isinstance(init := body[end - 2], For) and is_tile(init) else end - 1
                versions = self._both(body[start:end], test, analyzer)
                # What comes before is not copied, since its definitions last to the end of the body.
                return (*self._inside(body[:start], analyzer), *versions, *self.version(body[end:], analyzer))
        return self._inside(body, analyzer)

    def _inside(self, body: Body, analyzer: Analyzer) -> Body:
        return tuple(new for stmt in body for new in self.descend(stmt, analyzer))

    def _affords(self, operations: int) -> bool:
        if operations > self.room:
            return False
        self.room -= operations
        return True

    def _both(self, body: Body, test: Expr, analyzer: Analyzer) -> Body:
        passed, failed = analyzer.assuming(test), analyzer.assuming(negate(test))
        usual = self.version(simplify_body(body, passed), passed)
        return (If(test, usual, self.version(with_fresh_definitions(simplify_body(body, failed)), failed)),)


def _guarded_epilogue(body: Body, analyzer: Analyzer) -> int:
    """Where an epilogue starts, if only that has guards, so that the sum before it need not be copied. Otherwise 0."""
    start = len(body) - 1
    is_epilogue = isinstance(last := body[start], For) and is_tile(last)
    has_sum = any(isinstance(stmt, For) and not is_tile(stmt) for stmt in body[:start])
    return start if is_epilogue and has_sum and next(_tests(body[:start], analyzer), None) is None else 0


def _most_rows_test(loop: For, analyzer: Analyzer) -> Expr | None:
    """If `loop` is only around a guarded, unrolled one: that as many of its copies pass the guard as can."""
    inner: For | If = loop
    around: set[Var] = set()
    while True:
        match [stmt for stmt in inner.body if not is_hint(stmt)]:
            case [If() as nested] if isinstance(inner, For) and inner.kind is LoopKind.UNROLLED and is_tile(inner):
                if (test := _most_copies_test(inner, nested, around, analyzer)) is not None:
                    return test
            case [For() as nested]:
                pass
            case _:
                return None
        around |= {inner.var} if isinstance(inner, For) else set()
        inner = nested


def _most_copies_test(unrolled: For, guard: If, around: set[Var], analyzer: Analyzer) -> Expr | None:
    for condition in conjuncts(guard.condition):
        limit = iterations_passing(analyzer, condition, unrolled)
        if limit is not None and limit.vars.isdisjoint(around):
            _, most = analyzer.bounds(analyzer.linear(limit))
            if 1 < most < (static(unrolled.extent) or 0):
                test = at_least_zero(analyzer.linear(limit) - int(most))
                if not analyzer.prove(test) and _settles(analyzer, test):
                    return test
    return None


def _peeled(loop: For, analyzer: Analyzer) -> Body:
    """An innermost loop whose last iterations take the other copy, as two. LLVM hoists nothing out of a branch."""
    branch = loop.body[0] if len(loop.body) == 1 and loop.kind is LoopKind.SERIAL else None
    if not (isinstance(branch, If) and branch.otherwise and branch.condition.pure and loop.extent.pure):
        return (loop,)
    is_innermost = all(is_tile(inner) for inner in walk(branch.body) if isinstance(inner, For))
    limit = iterations_passing(analyzer, branch.condition, loop) if is_innermost and loop.start is ZERO else None
    if limit is None:
        return (loop,)
    count = analyzer.simplify(maximum(minimum(limit, loop.extent), 0))
    rest = replace(loop, start=count, extent=loop.extent - count, body=branch.otherwise)
    if analyzer.prove(rest.extent <= 1):
        rest = replace(rest, body=tuple(map(_rolled_up, rest.body)))
    return (replace(loop, extent=count, body=branch.body), *simplify_body(with_fresh_definitions((rest,)), analyzer))


def _rolled_up(stmt: Stmt) -> Stmt:
    """The last few steps of an unrolled sum, as a loop. They are too few to be worth a copy of the tile each."""
    if not (isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED):
        return stmt
    indices = (index for inner in walk(stmt.body) if isinstance(inner, Store) for index in inner.indices)
    return stmt if any(stmt.var in index.vars for index in indices) else replace(stmt, kind=LoopKind.SERIAL)


def _tests(body: Body, analyzer: Analyzer) -> Iterator[Expr]:
    """Conditions, still open here, under which a guard in the loops of `body` always passes or never does."""
    for comparison, tile, unavailable in _guards(body, {}, frozenset(), False):
        for form in _forms(comparison, tile, analyzer) if comparison.vars.isdisjoint(unavailable) else ():
            span = sweep(analyzer, form.expr(), tile)
            for candidate in (span.first, -span.first - span.width - 1) if span else ():
                if not analyzer.nonnegative(candidate) and not analyzer.nonnegative(-candidate - 1):
                    test = at_least_zero(candidate)
                    if _settles(analyzer, test):
                        yield test


def _forms(guard: Expr, tile: Ranges, analyzer: Analyzer) -> list[Linear]:
    """What is not negative where a guard passes. A remainder that wraps around at most once is two such guards."""
    if not (isinstance(guard, Binary) and guard.op == "%"):
        return analyzer.inequalities(guard)
    inside = analyzer.within(*((var, *bounds) for var, bounds in tile.items()))
    wraps_once = inside.prove((-guard.b <= guard.a) & (guard.a < guard.b * 2))
    return [*analyzer.inequalities(guard.a >= 0), *analyzer.inequalities(guard.a < guard.b)] if wraps_once else []


def _settles(analyzer: Analyzer, test: Expr) -> bool:
    """Whether each copy will know its own case, and so not be split on it again."""
    return all(analyzer.assuming(case).prove(case) for case in (test, negate(test)))


def _guards(
    body: Body, tile: Ranges, inner: frozenset[Var], looped: bool
) -> Iterator[tuple[Expr, Ranges, frozenset[Var]]]:
    """Each comparison that decides something inside a loop, with the tile loops and the other variables around it."""
    for stmt in body:
        if looped and not is_hint(stmt):
            conditions = [e.condition for e in subexpressions(*own_expressions(stmt)) if isinstance(e, Select)]
            conditions += _clamps(stmt, tile)
            for condition in conditions + ([stmt.condition] if isinstance(stmt, If) else []):
                yield from ((comparison, tile, inner) for comparison in _comparisons(condition))
        if isinstance(stmt, For) and is_tile(stmt) and stmt.start.vars.isdisjoint(inner):
            yield from _guards(stmt.body, {**tile, stmt.var: (stmt.start, stmt.extent)}, inner, True)
        elif isinstance(stmt, For):
            yield from _guards(stmt.body, tile, inner | {stmt.var}, True)
        elif isinstance(stmt, Let):
            inner |= {stmt.var}
        else:
            for nested in bodies(stmt):
                yield from _guards(nested, tile, inner, looped)


def _clamps(stmt: Stmt, tile: Ranges) -> list[Expr]:
    """What decides each minimum or maximum in a last index, and each remainder. Until then, lanes must gather."""
    last = (load.indices[-1] for load in loads_in(*own_expressions(stmt)) if load.indices)
    parts = (part for part in subexpressions(*last) if isinstance(part, Binary) and part.op in ("min", "max", "%"))
    moving = (part for part in parts if part.exact and not part.vars.isdisjoint(tile))
    return [part if part.op == "%" else part.a <= part.b for part in moving]


def _comparisons(condition: Expr) -> list[Expr]:
    if isinstance(condition, Binary | Call) and condition.op in ("and", "or", "not"):
        return [part for operand in condition.operands for part in _comparisons(operand)]
    return [condition]
