"""Every read and write of a function, in terms of the loops around it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer, negate
from treadle.ir.expr import (
    ZERO,
    Address,
    Buffer,
    Call,
    Element,
    Expr,
    Load,
    Select,
    Var,
    conjunction,
    conjuncts,
)
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, If, Let, Match, PrimFunc, Stmt, Store, While
from treadle.ir.visit import own_expressions, substitution

Range = tuple[Var, Expr, Expr]
"""A variable, its start and its extent."""

UNKNOWN: Expr = Call("call_extern", (), dt.INDEX)
"""Stands for an index or a condition that depends on data. It is not pure, so nothing is proved from it."""


@lru_cache(maxsize=256)
def analyzer_for(ranges: tuple[Range, ...], conditions: tuple[Expr, ...] = ()) -> Analyzer:
    """Shared, so that what one primitive has simplified the next need not."""
    if conditions:
        return analyzer_for(ranges).assuming(conjunction(condition for condition in conditions if condition.pure))
    return Analyzer().within(*ranges)


def axis_ranges(axes: Iterable[Axis]) -> tuple[Range, ...]:
    return tuple((axis.var, axis.start, axis.extent) for axis in axes)


@dataclass(frozen=True, eq=False)
class Site:
    """Where something happens: under which loops, and on what conditions. Block axes are written out as loops."""

    given: tuple[Range, ...] = ()
    loops: tuple[Range, ...] = ()
    conditions: tuple[Expr, ...] = ()
    path: tuple[Stmt, ...] = ()

    @cached_property
    def analyzer(self) -> Analyzer:
        return analyzer_for(self.given + self.loops, self.conditions)

    @property
    def block(self) -> Block | None:
        """The innermost block around."""
        return next((stmt for stmt in reversed(self.path) if isinstance(stmt, Block)), None)

    def running(self, depth: int) -> dict[Var, tuple[Expr, Expr]]:
        """The ranges of all loops but the outer `depth`."""
        return {var: (start, extent) for var, start, extent in self.loops[depth:]}

    def shared_depth(self, *others: Site) -> int:
        """How many loops are around this site and all the others."""
        for depth, loop in enumerate(self.loops):
            if any(depth >= len(other.loops) or other.loops[depth][0] is not loop[0] for other in others):
                return depth
        return len(self.loops)

    def assuming(self, condition: Expr) -> Site:
        return replace(self, conditions=(*self.conditions, *conjuncts(condition)))


@dataclass(frozen=True, eq=False)
class Access:
    """A read or a write. `position` orders accesses as one pass through the text would make them."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    is_write: bool
    site: Site
    position: int

    @property
    def is_foreign(self) -> bool:
        """Whether it stands for what code outside may do with an address."""
        return any(condition is UNKNOWN for condition in self.site.conditions)


class Footprint:
    """The accesses of a function, or of a block in terms of its own axes. Matched buffers give way to their sources."""

    def __init__(self, root: PrimFunc | Block | Body) -> None:
        self.accesses: list[Access] = []
        self.by_buffer: dict[Buffer, list[Access]] = {}
        self.instances: dict[object, Access] = {}
        """By each block's identity, its instances as if they were writes: the indices are its axes' values."""
        self.loop_sites: dict[Var, Site] = {}
        """The site of each loop's body."""
        self.locals: set[Var] = set()
        """The variables that `Let` defines."""
        self.private_depths: dict[Buffer, int] = {}
        """What `coverage.private_depth` has worked out so far."""
        self._values: dict[Var, Expr] = {}
        self._expand = substitution(self._values)
        self._matches: dict[Buffer, Match] = {}
        if isinstance(root, Block):
            self._enter(root, Site(axis_ranges(root.axes)))
        else:
            self._visit(root if isinstance(root, tuple) else root.body, Site())

    def under(self, *stmts: Stmt) -> list[Access]:
        wanted = set(stmts)
        return [access for access in self.accesses if not wanted.isdisjoint(access.site.path)]

    def reads(self, buffer: Buffer) -> list[Access]:
        return [access for access in self.by_buffer.get(buffer, ()) if not access.is_write]

    def writes(self, buffer: Buffer) -> list[Access]:
        return [access for access in self.by_buffer.get(buffer, ()) if access.is_write]

    def _bind(self, values: Mapping[Var, Expr]) -> None:
        self._values.update(values)
        self._expand = substitution(self._values)

    def _visit(self, body: Body, outer: Site) -> None:
        for stmt in body:
            site = Site(outer.given, outer.loops, outer.conditions, (*outer.path, stmt))
            if isinstance(stmt, Block):
                self._read(stmt.predicate, site)
                site = site.assuming(self._expand(stmt.predicate))
                for axis in stmt.axes:
                    self._read(axis.value, site)
                values = {axis.var: self._expand(axis.value) for axis in stmt.axes}
                point = Access(Buffer(stmt.name, ()), tuple(values.values()), True, site, len(self.accesses))
                self.instances[stmt.identity] = point
                self._bind(values)
                self._enter(stmt, site)
                continue
            if isinstance(stmt, While):  # a loop of unknown length, whose body may not run at all
                site = replace(site, loops=(*site.loops, (Var("while"), ZERO, UNKNOWN)))
            seen: set[Expr] = set()
            for expr in own_expressions(stmt):
                self._read(expr, site, seen)
            match stmt:
                case Store():
                    self._record(stmt.buffer, stmt.indices, True, site)
                case Let():
                    self.locals.add(stmt.var)
                    self._bind({stmt.var: self._expand(stmt.value)})
                case For():
                    loop = stmt.var, self._expand(stmt.start), self._expand(stmt.extent)
                    self.loop_sites[stmt.var] = Site(site.given, (*site.loops, loop), site.conditions, site.path)
                    self._visit(stmt.body, self.loop_sites[stmt.var])
                case If():
                    self._visit(stmt.body, site.assuming(self._expand(stmt.condition)))
                    self._visit(stmt.otherwise, site.assuming(negate(self._expand(stmt.condition))))
                case While():
                    self._visit(stmt.body, site)

    def _enter(self, block: Block, site: Site) -> None:
        self._matches.update({match.buffer: match for match in block.matches})
        if block.init:
            first = conjunction(axis.var == axis.start for axis in block.axes_of(AxisKind.REDUCE))
            self._visit(block.init, site.assuming(self._expand(first)))
        self._visit(block.body, site)

    def _read(self, expr: Expr, site: Site, seen: set[Expr] | None = None) -> None:
        seen = set() if seen is None else seen
        if expr.pure or expr in seen or (isinstance(expr, Call) and expr.op == "prefetch"):
            return
        seen.add(expr)
        if isinstance(expr, Select) and expr.condition.pure:
            condition = self._expand(expr.condition)
            self._read(expr.then, site.assuming(condition), set(seen))
            self._read(expr.otherwise, site.assuming(negate(condition)), set(seen))
            return
        for operand in expr.operands:
            self._read(operand, site, seen)
        if isinstance(expr, Load):
            self._record(expr.buffer, expr.indices, False, site)
        elif isinstance(expr, Address):
            self._escape(expr, site)

    def _escape(self, address: Element, site: Site) -> None:
        """Foreign code may read and write any element, and need not write any."""
        loops = tuple((Var("element"), ZERO, self._expand(size)) for size in address.buffer.shape)
        anywhere = replace(site, loops=site.loops + loops, conditions=(*site.conditions, UNKNOWN))
        for is_write in (False, True):
            self._record(address.buffer, tuple(var for var, _, _ in loops), is_write, anywhere)

    def _record(self, buffer: Buffer, indices: tuple[Expr, ...], is_write: bool, site: Site) -> None:
        buffer, indices = resolve_match(self._matches, buffer, indices)
        access = Access(buffer, tuple(map(self._expand, indices)), is_write, site, len(self.accesses))
        self.accesses.append(access)
        self.by_buffer.setdefault(buffer, []).append(access)


def resolve_match(
    matches: Mapping[Buffer, Match], buffer: Buffer, indices: tuple[Expr, ...]
) -> tuple[Buffer, tuple[Expr, ...]]:
    """The element of a real buffer that an element of a matched one stands for."""
    while buffer in matches:
        source = matches[buffer].source
        padded = (ZERO,) * (len(source.starts) - len(indices)) + indices
        buffer, indices = source.buffer, tuple(start + index for start, index in zip(source.starts, padded))
    return buffer, indices


_recent: WeakKeyDictionary[PrimFunc, Footprint] = WeakKeyDictionary()


def footprint(root: PrimFunc | Block) -> Footprint:
    """Remembered for the function last asked about, which the checks of one primitive share."""
    if isinstance(root, Block):
        return Footprint(root)
    found = _recent.get(root)
    if found is None:
        _recent.clear()
        found = _recent[root] = Footprint(root)
    return found


def read_buffers(body: Iterable[Stmt]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(a.buffer for a in Footprint(tuple(body)).accesses if not a.is_write))


def written_buffers(body: Iterable[Stmt]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(a.buffer for a in Footprint(tuple(body)).accesses if a.is_write))
