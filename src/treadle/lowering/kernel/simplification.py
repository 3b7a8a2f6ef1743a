"""Simplifying flat statements with what the loops and conditions around them say."""

from dataclasses import replace

from treadle import dtype as dt
from treadle.analysis.sites import lies_within
from treadle.analysis.structure import iterations_passing
from treadle.arith.analyzer import Analyzer, negate
from treadle.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Binary,
    Cast,
    Const,
    Expr,
    Select,
    conjunction,
    conjuncts,
    minimum,
    static,
)
from treadle.ir.stmt import Allocate, Assert, Body, For, If, LoopKind, Stmt
from treadle.ir.visit import map_bodies, map_own_expressions, substitute_body, updated


def simplify_body(body: Body, analyzer: Analyzer) -> Body:
    """Also drops what cannot run and loops of one iteration, moves guards outward, and turns guards into extents."""
    result: list[Stmt] = []
    for stmt in (new for old in body for new in _simplify(old, analyzer)):
        if result and (joined := _joined(result[-1], stmt)):
            result[-1] = joined
        else:
            result.append(stmt)
    return () if all(isinstance(stmt, Allocate) for stmt in result) else tuple(result)


def _joined(first: Stmt, second: Stmt) -> If | None:
    """One guard around both, if they have the same."""
    if not (isinstance(first, If) and isinstance(second, If)) or first.otherwise or second.otherwise:
        return None
    is_same = first.condition is second.condition and first.condition.pure
    return If(first.condition, first.body + second.body) if is_same else None


def _simplify(stmt: Stmt, analyzer: Analyzer) -> Body:
    stmt = map_own_expressions(stmt, analyzer.simplify)
    match stmt:
        case For():
            return _simplify_loop(stmt, analyzer)
        case If(condition, body, otherwise):
            body = () if condition is FALSE else simplify_body(body, analyzer.assuming(condition))
            if otherwise:
                otherwise = () if condition is TRUE else simplify_body(otherwise, analyzer.assuming(negate(condition)))
            if condition is TRUE or condition is FALSE:
                return body + otherwise
            if not body:
                return (If(negate(condition), otherwise),) if otherwise else ()
            return (If(condition, body, otherwise),)
        case Assert(condition) if _holds(condition, analyzer):
            return ()
    return (map_bodies(stmt, lambda body: simplify_body(body, analyzer)),)


def _holds(check: Expr, analyzer: Analyzer) -> bool:
    """A check of bounds is one unsigned comparison, which a loop's version may know more of than the loop did."""
    match check:
        case Select(evaluated, inner, Const(True)):
            return _holds(inner, analyzer.assuming(evaluated))
        case Binary("<", Cast(index), limit) if limit.dtype == "uint64" and index.exact:
            size = limit.value if isinstance(limit, Cast) else limit.astype(dt.INDEX)
            return index.dtype == size.dtype == dt.INDEX and size.exact and lies_within(analyzer, index, ZERO, size)
    return check is TRUE


def _simplify_loop(loop: For, analyzer: Analyzer) -> Body:
    loop = _shortened(loop, analyzer)
    count = static(loop.extent)
    if count is not None and count <= 0:
        return ()
    if count == 1 and loop.start.pure and loop.kind is not LoopKind.THREAD:
        return simplify_body(substitute_body(loop.body, {loop.var: loop.start}), analyzer)
    body = simplify_body(loop.body, analyzer.within((loop.var, loop.start, loop.extent)))
    guard = body[0] if len(body) == 1 else None
    if not isinstance(guard, If) or guard.otherwise or not (loop.start.pure and loop.extent.pure):
        return (updated(loop, body=body),) if body else ()
    outside, inside, extent = [], [], loop.extent
    for condition in conjuncts(guard.condition):
        limit = iterations_passing(analyzer, condition, loop)
        if condition.pure and loop.var not in condition.vars:
            outside.append(condition)
        elif limit is not None and (loop.kind is LoopKind.SERIAL or not limit.vars):
            extent = analyzer.simplify(minimum(extent, limit))
        else:
            inside.append(condition)
    loop = replace(loop, extent=extent, body=(If(conjunction(inside), guard.body),) if inside else guard.body)
    result = _simplify_loop(loop, analyzer) if extent is ONE else (loop,)
    return (If(conjunction(outside), result),) if outside else result


def _shortened(loop: For, analyzer: Analyzer) -> For:
    """An unrolled loop whose guard lets only its first copy run.

    Inside that guard, its variable would be written in terms of sizes, and a tile so indexed cannot be in registers.
    """
    match loop.kind, loop.body:
        case LoopKind.UNROLLED, (If(condition, _, ()),) if (static(loop.extent) or 0) > 1 and loop.start is ZERO:
            if any(iterations_passing(analyzer, part, loop) is ONE for part in conjuncts(condition) if part.pure):
                return replace(loop, extent=ONE)
    return loop
