"""Finding statements in a function, replacing them, and refusing to."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

from treadle.analysis.views import views_stand_alone
from treadle.ir.expr import Buffer
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Block, Body, For, PrimFunc, Stmt
from treadle.ir.visit import bodies, map_bodies, updated

Path = tuple[Stmt, ...]
"""A statement, after those around it."""


class Refusal(Exception):
    """Why a primitive is not legal, where, and what would work. `Schedule` turns it into a `ScheduleError`.

    Advice to take another step belongs in `scheduling.advice`, which tries it first.
    """

    def __init__(self, reason: str, at: Stmt | None = None, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.at, self.advice = reason, at, advice


class Reference(NamedTuple):
    """TVM's `StmtSRef`: a block or a loop, and the one around it. The root block has none."""

    stmt: Block | For
    parent: "Reference | None"


def identity(stmt: Stmt) -> object:
    """What a statement is known by. For a loop or a block, that lasts through rewrites."""
    return stmt.var if isinstance(stmt, For) else stmt.identity if isinstance(stmt, Block) else stmt


@lru_cache(maxsize=128)
def paths_in(nest: Stmt) -> dict[object, Path]:
    """The path to each statement of a nest, by its identity, in the order of the text."""
    paths: dict[object, Path] = {}
    _add_paths((nest,), (), paths)
    return paths


def _add_paths(body: Body, around: Path, paths: dict[object, Path]) -> None:
    for stmt in body:
        path = (*around, stmt)
        if isinstance(stmt, For):
            paths[stmt.var] = path
            _add_paths(stmt.body, path, paths)
        else:
            paths[identity(stmt)] = path
            for inner in bodies(stmt):
                _add_paths(inner, path, paths)


@lru_cache(maxsize=128)
def _statements_in(nest: Stmt) -> list[Stmt]:
    return [path[-1] for path in paths_in(nest).values()]


@lru_cache(maxsize=128)
def _blocks_in(nest: Stmt) -> list[Block]:
    return [stmt for stmt in _statements_in(nest) if isinstance(stmt, Block)]


def blocks(body: Sequence[Stmt]) -> list[Block]:
    """The blocks among `statements`."""
    return list(chain.from_iterable(map(_blocks_in, body)))


def statements(body: Sequence[Stmt]) -> list[Stmt]:
    """Every statement, each before those inside it. The nests that earlier steps left alone are not walked again."""
    return list(chain.from_iterable(map(_statements_in, body)))


def find(func: PrimFunc, wanted: object) -> Path | None:
    """The path to the statement that has this identity."""
    for paths in map(paths_in, func.body):
        if wanted in paths:
            return paths[wanted]
    return None


def path_to(func: PrimFunc, target: Stmt) -> Path:
    path = find(func, identity(target))
    assert path is not None
    return path


def current(func: PrimFunc, block: Block) -> Block:
    """A block from an earlier version of the function, as it is now."""
    found = path_to(func, block)[-1]
    assert isinstance(found, Block)
    return found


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
    """The position of a statement that has only loops around it in its scope's body, and no tangled views in sight."""
    for outer in path_to(func, stmt)[:-1]:
        if isinstance(outer, Block) and outer.matches and not views_stand_alone(func, outer):
            advice = "Index the buffers themselves, or schedule the outer block as a whole."
            raise Refusal(f'it is inside block "{outer.name}", whose views may overlap or overhang', outer, advice)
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
    around = {outer for stmt in changes for outer in path_to(func, stmt)}
    return PrimFunc(func.params, _changed(changes, around, func.body), func.attrs, func.annotations)


def _changed(changes: Mapping[Stmt, Body], around: set[Stmt], body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if stmt in changes:
            result += changes[stmt]
        elif stmt not in around:
            result.append(stmt)
        elif not isinstance(stmt, For):
            result.append(map_bodies(stmt, partial(_changed, changes, around)))
        elif inner := _changed(changes, around, stmt.body):
            result.append(updated(stmt, body=inner))
    return tuple(result)


def replaced_in(stmt: Stmt, changes: Mapping[Stmt, Body]) -> Body:
    """What becomes of one statement when it, or some inside it, are replaced."""
    return replaced(PrimFunc((), (stmt,)), changes).body


def unused_names(func: PrimFunc) -> NameSupply:
    """Names that no block and no buffer has."""
    named = (stmt.buffer if isinstance(stmt, Allocate) else stmt for stmt in statements(func.body))
    return NameSupply(each.name for each in (*func.buffers, *named) if isinstance(each, Block | Buffer))


def unused_name(func: PrimFunc, hint: str) -> str:
    return unused_names(func).fresh(hint)
