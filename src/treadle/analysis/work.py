"""How much arithmetic and memory traffic a function stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.ir.expr import Buffer, Cast, Expr, Load, Select, Var, product, static
from treadle.ir.stmt import Body, For, If, PrimFunc, Store
from treadle.ir.visit import bodies, own_expressions, subexpressions, substitute


def count_work(func: PrimFunc, sizes: Mapping[Var, Expr]) -> tuple[int, int]:
    """The float operations and the bytes of parameters touched.

    A loop of varying length counts as one iteration, and a branch on data as not taken.
    """
    accesses: Counter[Buffer] = Counter()

    def number(size: Expr) -> int:
        value = static(simplify(substitute(size, sizes)))
        return 1 if value is None else max(value, 0)

    def flops(body: Body, trips: int) -> int:
        total = 0
        for stmt in body:
            for expr in subexpressions(*own_expressions(stmt)):
                if isinstance(expr, Load):
                    accesses[expr.buffer] += trips
                elif expr.dtype in dt.FLOATS and expr.operands and not isinstance(expr, Cast | Select):
                    total += trips
            if isinstance(stmt, Store):
                accesses[stmt.buffer] += trips
            inner_trips = trips * number(stmt.extent) if isinstance(stmt, For) else trips
            if not isinstance(stmt, If) or stmt.condition.pure:
                total += sum(flops(inner, inner_trips) for inner in bodies(stmt))
        return total

    operations = flops(func.body, 1)
    # A gather reads only a few elements of its table.
    return operations, sum(min(number(product(b.shape)), accesses[b]) * dt.itemsize(b.dtype) for b in func.buffers)
