"""What kind of computation a block or a statement is, judged by its body and never by its name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer, simplify
from treadle.ir.expr import EFFECTS, Binary, Call, Const, Expr, Load, Select, Var, select
from treadle.ir.stmt import Axis, AxisKind, Block, Body, Evaluate, For, If, Let, Stmt, Store
from treadle.ir.visit import expressions_in, subexpressions, substitute, substitution

COMMUTATIVE = ("+", "*", "min", "max", "and", "or", "&", "|", "^")


class Accumulation(NamedTuple):
    """A store of `op(what is there, term)`, whose terms may therefore come in any order."""

    store: Store
    op: str
    term: Expr


def identity_of(op: str, dtype: str) -> Const:
    low, high = (-float("inf"), float("inf")) if dtype in dt.FLOATS else dt.limits(dtype)
    return Const({"*": 1, "and": 1, "&": -1, "min": high, "max": low}.get(op, 0), dtype)


def loads_in(*exprs: Expr) -> list[Load]:
    return [expr for expr in subexpressions(*exprs) if isinstance(expr, Load)]


def load_at(load: Load, values: Mapping[Var, Expr]) -> Load:
    """The element that it reads where these variables have these values."""
    return Load(load.buffer, tuple(simplify(substitute(index, values)) for index in load.indices))


def has_effects(body: Body) -> bool:
    """Whether it calls anything that may do more than give a value."""
    return any(isinstance(x, Call) and x.op in EFFECTS for x in expressions_in(body))


def sole_store(block: Block) -> Store | None:
    store = block.body[0] if len(block.body) == 1 and not block.matches else None
    return store if isinstance(store, Store) else None


def accumulation(block: Block) -> Accumulation | None:
    store = sole_store(block)
    return None if store is None else store_accumulation(store)


def accumulations(block: Block) -> list[Accumulation]:
    """One for each result, if all of them accumulate and none looks at another, as a sum beside a sum of squares."""
    if fold := accumulation(block):
        return [fold]
    lets = list(takewhile(lambda stmt: isinstance(stmt, Let), block.body))
    stores = [stmt for stmt in block.body if isinstance(stmt, Store)]
    results = {store.buffer for store in stores}
    if block.matches or len(lets) + len(stores) != len(block.body) or len(results) != len(stores):
        return []
    values: dict[Var, Expr] = {}
    for let in lets:
        if not isinstance(let, Let) or not any(let.var in x.vars for x in expressions_in(block.body)):
            return []
        values[let.var] = substitute(let.value, values)
    named = substitution(values)
    folds = []
    for store in stores:
        fold = store_accumulation(Store(store.buffer, tuple(map(named, store.indices)), named(store.value)))
        if fold is None or any(load.buffer in results for load in loads_in(fold.term, *fold.store.indices)):
            return []
        folds.append(fold)
    return folds


def store_accumulation(store: Store) -> Accumulation | None:
    found = _split_off(store.value, Load(store.buffer, store.indices))
    if not found or any(x.buffer is store.buffer for x in loads_in(found[1], *store.indices)):
        return None
    return Accumulation(store, *found)


def _split_off(value: Expr, old: Expr) -> tuple[str, Expr] | None:
    """`op` and `term` such that `value` is `op(old, term)`, up to the order of operations."""
    match value:
        case Binary("-", a, b):
            return _split_off(Binary("+", a, -b), old)
        case Binary(op, a, b) if op in COMMUTATIVE:
            for this, that in ((a, b), (b, a)):
                if this is old:
                    return op, that
                if (inner := _split_off(this, old)) and inner[0] == op:
                    return op, Binary(op, inner[1], that)
        case Select(condition, then, otherwise) if otherwise is old and (inner := _split_off(then, old)):
            return inner[0], select(condition, inner[1], identity_of(inner[0], old.dtype))
    return None


@dataclass(frozen=True)
class Contraction:
    """A sum of products, seen as a batched matrix product whose columns are the result's last axes.

    `left` varies with the rows and `right` with the columns. A convolution's windows are reduction axes that
    `left` adds to a row axis. In a depthwise convolution the channels are batch axes, and there are no columns.
    """

    left: Expr
    right: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    reduction: tuple[Axis, ...]


def contraction(block: Block) -> Contraction | None:
    found = accumulation(block)
    if not (found and found.op == "+" and isinstance(found.term, Binary) and found.term.op == "*"):
        return None
    left, right = found.term.a, found.term.b
    spatial, reduction = block.axes_of(AxisKind.SPATIAL), block.axes_of(AxisKind.REDUCE)
    if left.pure or right.pure or not reduction or len(spatial) + len(reduction) != len(block.axes):
        return None
    last = {axis.var for axis in spatial[-1:]}
    if (last <= left.vars, -len(left.vars)) > (last <= right.vars, -len(right.vars)):
        left, right = right, left
    return Contraction(
        left,
        right,
        batch=tuple(axis for axis in spatial if axis.var in left.vars and axis.var in right.vars),
        rows=tuple(axis for axis in spatial if axis.var not in right.vars),
        columns=tuple(axis for axis in spatial if axis.var in right.vars and axis.var not in left.vars),
        reduction=tuple(reduction),
    )


def is_hint(stmt: Stmt) -> bool:
    """Whether a statement only prefetches."""
    if isinstance(stmt, If):
        return stmt.condition.pure and all(map(is_hint, stmt.body + stmt.otherwise))
    return isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) and stmt.value.op == "prefetch"


def iterations_passing(analyzer: Analyzer, condition: Expr, loop: For) -> Expr | None:
    """How many iterations pass `condition`, if it is an upper bound on the loop's variable."""
    forms = analyzer.inequalities(condition)
    if len(forms) != 1 or forms[0].terms.get(loop.var, 0) >= 0:
        return None
    rest = forms[0].without(loop.var).expr()
    if loop.var in rest.vars:
        return None
    count = analyzer.simplify(rest // -forms[0].terms[loop.var] + 1 - loop.start)
    least, most = analyzer.bounds(analyzer.linear(count)) if count.pure and count.exact else (0, math.inf)
    is_known = least == most or (most == 1 and analyzer.prove(count > 0))
    return Const(int(most)) if is_known else count
