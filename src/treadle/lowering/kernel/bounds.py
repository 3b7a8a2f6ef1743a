"""Checking, in the kernel, each index that is not proved to be in bounds."""

from collections.abc import Iterator

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer, negate
from treadle.ir.expr import ONE, TRUE, Expr, Load, Select, maximum, select
from treadle.ir.stmt import Assert, Body, For, If, Let, Stmt, Store, While
from treadle.ir.visit import own_expressions, updated


def check_bounds(body: Body, analyzer: Analyzer) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        checks = tuple(_statement_checks(stmt, analyzer))
        match stmt:
            case For():
                stmt = updated(stmt, body=check_bounds(stmt.body, analyzer.within((stmt.var, stmt.start, stmt.extent))))
            case If():
                otherwise = stmt.otherwise and check_bounds(stmt.otherwise, analyzer.assuming(negate(stmt.condition)))
                stmt = updated(
                    stmt, body=check_bounds(stmt.body, analyzer.assuming(stmt.condition)), otherwise=otherwise
                )
            case While():
                stmt = updated(stmt, body=check_bounds(stmt.body, analyzer) + checks)
            case Let() if stmt.value.exact and stmt.value.dtype == dt.INDEX:
                analyzer = analyzer.within((stmt.var, stmt.value, ONE))
        result += (*checks, stmt)
    return tuple(result)


def _statement_checks(stmt: Stmt, analyzer: Analyzer) -> Iterator[Assert]:
    seen: set[Expr] = set()
    if isinstance(stmt, Assert):  # its values are needed only if it fails
        yield from _checks(stmt.condition, analyzer, TRUE, seen)
        for value in stmt.values:
            yield from _checks(value, analyzer, negate(stmt.condition), seen)
        return
    for expr in own_expressions(stmt) + ([Load(stmt.buffer, stmt.indices)] if isinstance(stmt, Store) else []):
        yield from _checks(expr, analyzer, TRUE, seen)


def _checks(expr: Expr, analyzer: Analyzer, evaluated: Expr, seen: set[Expr]) -> Iterator[Assert]:
    """Checks for the loads in `expr`, inner ones first. `evaluated` is when the selects around it choose it."""
    if expr.pure or expr in seen:
        return
    seen.add(expr)
    if isinstance(expr, Select):
        yield from _checks(expr.condition, analyzer, evaluated, seen)
        for condition, arm in ((expr.condition, expr.then), (negate(expr.condition), expr.otherwise)):
            if not arm.pure:
                yield from _checks(arm, analyzer.assuming(condition), select(evaluated, condition, False), set(seen))
        return
    for operand in expr.operands:
        yield from _checks(operand, analyzer, evaluated, seen)
    if isinstance(expr, Load):
        name = expr.buffer.name.replace("{", "(").replace("}", ")")
        for axis, (index, size) in enumerate(zip(expr.indices, expr.buffer.shape)):
            offset, length = analyzer.linear(index), analyzer.linear(size)
            if not (analyzer.nonnegative(offset) and analyzer.nonnegative(length - offset - 1)):
                # Unsigned, one comparison checks both ends, and no rearrangement can make it overflow.
                limit = size if analyzer.nonnegative(length) else maximum(size, 0)
                inside = index.astype("uint64") < limit.astype("uint64")
                message = f"index {{0}} is out of range for axis {axis} of {name}, whose size is {{1}}"
                yield Assert(select(evaluated, inside, True), message, (_as_written(index, size), size))


def _as_written(index: Expr, size: Expr) -> Expr:
    """An index as the user gave it, before a negative one was counted from the end."""
    return index.otherwise if isinstance(index, Select) and index.then is index.otherwise + size else index
