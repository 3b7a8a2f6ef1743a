"""A rough count of the cycles that loops take, one iteration at a time or with one loop in vector lanes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import cached_property

from treadle import dtype as dt
from treadle.analysis.accesses import footprint
from treadle.analysis.sites import Access
from treadle.analysis.structure import has_effects
from treadle.analysis.typical import value_at
from treadle.arith.division import by_constant
from treadle.ir.expr import ZERO, Binary, Buffer, Call, Const, Expr, Load, Var
from treadle.ir.stmt import Allocate, Block, For, If, LoopKind, PrimFunc, Stmt, Store, While
from treadle.ir.visit import bodies, own_expressions, subexpressions, substitute, walk
from treadle.schedules.context import stride
from treadle.target import Target

LARGE_SIZE = 1024
"""What a symbolic size in a user's own loops is taken to be. Nobody compiles a kernel for small arrays."""
_UNKNOWN_TRIPS = 32
_SLOW_OPERATIONS = {"/": 3, "sqrt": 3, "//": 8, "%": 8, "truncdiv": 8, "truncmod": 8}
_FUNCTION = 10
_CHEAP_CALLS = ("neg", "abs", "not", "floor", "ceil", "round", "trunc", "fma", "fmuladd", "reinterpret", "isnan")
_MISPREDICTION = 4
"""For a branch on data, on average."""
_GATHERED = 1.2
"""For each lane of an access whose lanes are not neighbours."""


class Cycles:
    """The estimates for one version of a function."""

    def __init__(self, func: PrimFunc, target: Target) -> None:
        self._target, self._found = target, footprint(func)

    @cached_property
    def _accesses(self) -> dict[Stmt, list[Access]]:
        by_statement: dict[Stmt, list[Access]] = {}
        for access in self._found.accesses:
            by_statement.setdefault(access.site.path[-1], []).append(access)
        return by_statement

    def trips(self, loop: For) -> int:
        """Halfway through the loops around it."""
        middle: dict[Var, Expr] = {}
        count = 1
        for var, start, extent in self._found.loop_sites[loop.var].loops:
            first, known = (value_at(substitute(x, middle), LARGE_SIZE) if x.pure else None for x in (start, extent))
            count = _UNKNOWN_TRIPS if known is None else max(known, 1)
            middle[var] = Const((first or 0) + count // 2)
        return count

    def lanes(self, loop: For) -> int:
        stored = (stmt.buffer.dtype for stmt in walk(loop.body) if isinstance(stmt, Store))
        # A narrow vector of indices is no reason to halve one of data.
        return self._target.lanes(max(["float32", *(each for each in stored if each != dt.INDEX)], key=dt.itemsize))

    def periods(self, loop: For) -> list[int]:
        """After how many iterations each quotient in an index changes. A vector must be no longer."""
        parts = (x for access in self._found.inside(loop) for x in subexpressions(*access.indices))
        quotients = (
            (self._found.loop_sites[loop.var].analyzer, found) for x in parts if (found := by_constant(x, "//"))
        )
        steps = ((analyzer.linear(x).terms.get(loop.var, 0), divisor) for analyzer, (x, divisor) in quotients)
        return [period for step, divisor in steps if step > 0 and (period := math.gcd(divisor // step, 64)) >= 8]

    def scalar(self, stmt: Stmt) -> float:
        return self._of(stmt, None, 1, ())

    def in_lanes(self, loop: For, packed: Collection[Buffer] = ()) -> float:
        """Infinite if the iterations cannot run in lockstep. Those `packed` are taken to be contiguous."""
        if not self._can_be_in_lockstep(loop):
            return math.inf
        lanes = self.lanes(loop)
        return -(-self.trips(loop) // lanes) * (sum(self._of(stmt, loop, lanes, packed) for stmt in loop.body) + 1)

    def _can_be_in_lockstep(self, loop: For) -> bool:
        for stmt in walk(loop.body):
            if isinstance(stmt, For):
                _, start, extent = self._found.loop_sites[stmt.var].loops[-1]
                if stmt.is_concurrent or any(not x.pure or loop.var in x.vars for x in (start, extent)):
                    return False
            elif isinstance(stmt, Allocate) and (value_at(math.prod(stmt.buffer.shape, start=Const(1)), 999) or 0) > 64:
                return False
        return not has_effects(loop.body)

    def _of(self, stmt: Stmt, lane: For | None, lanes: int, packed: Collection[Buffer]) -> float:
        values = [] if isinstance(stmt, Block) else own_expressions(stmt)
        own = sum(_operation(x, lanes) for x in subexpressions(*values) if not x.pure and x.operands)
        own += sum(self._access(access, lane, lanes, packed) for access in self._accesses.get(stmt, ()))
        inner = [sum(self._of(each, lane, lanes, packed) for each in body) for body in bodies(stmt)]
        if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED:
            return self.trips(stmt) * sum(inner)
        if isinstance(stmt, For | While):
            # One chain of dependent operations sets the pace of a scalar loop. Lanes come in several vectors.
            chain = self._target.costs.fma_latency / (1 if lane is None else 2) if self._carries(stmt) else 1
            return (self.trips(stmt) if isinstance(stmt, For) else _UNKNOWN_TRIPS) * max(own + sum(inner), chain)
        if isinstance(stmt, If) and lane is None:
            return own + sum(inner) / 2 + _MISPREDICTION * (not stmt.condition.pure)
        return own + sum(inner)

    def _carries(self, loop: For | While) -> bool:
        """Whether it plainly updates one element again and again."""
        writes = (access for access in self._found.under(loop) if access.is_write)
        return isinstance(loop, While) or any(all(loop.var not in x.vars for x in each.indices) for each in writes)

    def _access(self, access: Access, lane: For | None, lanes: int, packed: Collection[Buffer]) -> float:
        if not access.indices and access.buffer in self._found.allocated:
            return 0  # a register
        plain = 1 if access.is_write else 0.5
        if lane is None or access.buffer in packed or self.is_contiguous(access, lane):
            return plain
        if not access.is_write and stride(Load(access.buffer, access.indices), lane.var) in (2, 3, 4):
            return 2  # whole vectors, and a shuffle
        inner = access.site.loops[len(self._found.loop_sites[lane.var].loops) :]
        is_hoisted = (
            inner and not access.is_write and all(x.pure and inner[-1][0] not in x.vars for x in access.indices)
        )
        return plain if is_hoisted else _GATHERED * lanes * (1 + access.is_write)

    def is_contiguous(self, access: Access, lane: For) -> bool:
        """Or else the same in all the lanes."""
        if all(index.pure for index in access.indices):
            return stride(Load(access.buffer, tuple(map(_within_a_vector, access.indices))), lane.var) in (0, 1)
        written = {each.buffer for each in self._found.inside(lane) if each.is_write}
        reads = (x for x in subexpressions(*access.indices) if isinstance(x, Load))
        is_uniform = all(lane.var not in x.vars and x.buffer not in written for x in reads)
        return is_uniform and stride(Load(access.buffer, access.indices), lane.var) in (0, 1)


def sharing_period(indices: Sequence[Expr], var: Var) -> int:
    """How many neighbouring values of the variable share an element, if that is a few."""
    divisions = (by_constant(part, "//") for part in subexpressions(*indices[-1:]))
    return max((found[1] for found in divisions if found and found[0] is var and found[1] in (2, 4, 8)), default=1)


def _within_a_vector(index: Expr) -> Expr:
    """Lowering takes the clamps out of an array's interior. A quotient by a large number is the same in all lanes."""
    if isinstance(index, Binary) and index.op in ("min", "max"):
        return _within_a_vector(max(index.operands, key=lambda part: sum(type(var) is Var for var in part.vars)))
    return ZERO if (found := by_constant(index, "//")) and found[1] % 16 == 0 else index


def _operation(expr: Expr, lanes: int) -> float:
    if isinstance(expr, Load):
        return 0
    op = expr.op if isinstance(expr, Binary | Call) else ""
    if op in _SLOW_OPERATIONS and not (expr.dtype in dt.INTEGERS and isinstance(expr.operands[-1], Const)):
        return _SLOW_OPERATIONS[op] * (lanes if expr.dtype in dt.INTEGERS else 1)
    return _FUNCTION if isinstance(expr, Call) and op not in _CHEAP_CALLS else 0.5
