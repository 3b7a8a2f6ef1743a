"""Finding statements in a function, replacing them, and refusing to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.ir.expr import Buffer, Var
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Block, Body, For, PrimFunc, Stmt
from treadle.ir.visit import blocks_in, bodies, map_bodies, map_statements, walk

Path = tuple[Stmt, ...]
"""A statement, after those around it."""


class Refusal(Exception):
    """Why a primitive is not legal, where, and what would work. `Schedule` turns it into a `ScheduleError`."""

    def __init__(self, reason: str, at: Stmt | None = None, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.at, self.advice = reason, at, advice


def find(body: Body, wanted: Callable[[Stmt], bool]) -> Path | None:
    for stmt in body:
        if wanted(stmt):
            return (stmt,)
        for inner in bodies(stmt):
            if path := find(inner, wanted):
                return (stmt, *path)
    return None


def path_to(func: PrimFunc, target: Stmt) -> Path:
    path = find(func.body, lambda stmt: stmt is target)
    assert path is not None
    return path


def find_block(func: PrimFunc, identity: object) -> Block | None:
    return next((block for block in blocks_in(func.body) if block.identity is identity), None)


def find_loop(func: PrimFunc, var: Var) -> For | None:
    return next((stmt for stmt in walk(func.body) if isinstance(stmt, For) and stmt.var is var), None)


class Position(NamedTuple):
    """Where a statement is in its scope: the block around it, or None at the root, and what lies between."""

    scope: Block | None
    between: Path

    @property
    def loops(self) -> list[For]:
        return [stmt for stmt in self.between if isinstance(stmt, For)]


def position_of(func: PrimFunc, stmt: Stmt) -> Position:
    around = path_to(func, stmt)[:-1]
    for index in reversed(range(len(around))):
        if isinstance(scope := around[index], Block):
            return Position(scope, around[index + 1 :])
    return Position(None, around)


def plain_position(func: PrimFunc, stmt: Stmt) -> Position:
    """The position of a statement that has only loops around it in its scope's body."""
    position = position_of(func, stmt)
    for between in position.between:
        if not isinstance(between, For):
            raise Refusal("it runs under a condition that would be lost", between, "Use T.where in the block instead.")
    if position.scope is not None and (*position.between, stmt)[0] not in position.scope.body:
        raise Refusal("it is part of a block's init", stmt, "Use decompose_reduction first.")
    return position


def own_loops(func: PrimFunc, block: Block) -> list[For]:
    """The loops directly around a block that hold nothing else."""
    loops: list[For] = []
    for stmt in reversed(position_of(func, block).between):
        if not isinstance(stmt, For) or len(stmt.body) != 1:
            break
        loops.insert(0, stmt)
    return loops


def replaced(func: PrimFunc, changes: Mapping[Stmt, Body]) -> PrimFunc:
    """Puts any number of statements in place of each of some. Loops that end up empty go too."""

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if stmt in changes:
                result += changes[stmt]
            elif not isinstance(new := map_bodies(stmt, visit), For) or new.body:
                result.append(new)
        return tuple(result)

    return replace(func, body=visit(func.body))


def nest(loops: Sequence[For], body: Body) -> Body:
    """`body` inside loops like these."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def with_allocation(func: PrimFunc, scope: Block | None, buffer: Buffer) -> PrimFunc:
    """Allocates a buffer after the others of a scope. Lowering finds the innermost loop that can own it."""
    owner = func if scope is None else find_block(func, scope.identity)
    assert owner is not None
    count = next((i for i, stmt in enumerate(owner.body) if not isinstance(stmt, Allocate)), len(owner.body))
    new = replace(owner, body=(*owner.body[:count], Allocate(buffer), *owner.body[count:]))
    return new if isinstance(new, PrimFunc) else replaced(func, {owner: (new,)})  # type: ignore[dict-item]


def without_allocation(func: PrimFunc, buffer: Buffer) -> PrimFunc:
    body = map_statements(func.body, lambda s: () if isinstance(s, Allocate) and s.buffer is buffer else s)
    return replace(func, body=body)


def unused_name(func: PrimFunc, hint: str) -> str:
    """A name that no block and no buffer has."""
    named = (stmt.buffer if isinstance(stmt, Allocate) else stmt for stmt in walk(func.body))
    return NameSupply(each.name for each in (*func.buffers, *named) if isinstance(each, Block | Buffer)).fresh(hint)
