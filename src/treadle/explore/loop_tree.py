"""A scheduled function reduced to what its picture shows: loops, where they came from, blocks and buffers.

Names take no part in comparisons, so one schedule of one computation gives equal trees whoever named its parts.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from treadle.analysis.regions import outside_accesses
from treadle.explore.diagram import tensor_type
from treadle.explore.stepping import TakenStep
from treadle.ir.expr import Buffer, Expr, Var
from treadle.ir.printer import print_expr
from treadle.ir.stmt import Allocate, AxisKind, Block, Body, For, If, LoopKind, PrimFunc, While
from treadle.ir.visit import bodies, walk
from treadle.scheduling.handles import LoopRV, handles_in
from treadle.scheduling.tree import find

_KINDS = {LoopKind.UNROLLED: "unrolled"}
_AXIS_LETTERS = {AxisKind.SPATIAL: "S", AxisKind.REDUCE: "R", AxisKind.SCAN: "C", AxisKind.OPAQUE: "O"}


@dataclass(frozen=True)
class Derivation:
    """A step, such as a split or a fuse, that replaced the loops `sources`. Steps that make loops are numbered."""

    number: int
    step: str
    sources: tuple[LoopNode, ...]


@dataclass(frozen=True)
class LoopNode:
    """`kind` is "serial", "parallel", "vectorized", "unrolled" or a GPU's axis. A symbolic `extent` is its text."""

    name: str = field(compare=False)
    extent: int | str
    kind: str
    made_by: Derivation | None
    children: tuple[Node, ...] = ()


@dataclass(frozen=True)
class BufferNode:
    """Buffers are numbered, with the parameters first. `scope` is None for a parameter."""

    number: int
    name: str = field(compare=False)
    type: str
    scope: str | None


@dataclass(frozen=True)
class BlockNode:
    """`axes` has a letter for each: S for spatial, R for reduce, C for scan and O for opaque."""

    name: str = field(compare=False)
    axes: str
    reads: tuple[BufferNode, ...]
    writes: tuple[BufferNode, ...]
    children: tuple[Node, ...]


@dataclass(frozen=True)
class BranchNode:
    """An `if`, its `else` or a `while` that has loops or blocks in it."""

    keyword: str
    condition: str = field(compare=False)
    children: tuple[Node, ...]


@dataclass(frozen=True)
class FunctionNode:
    name: str = field(compare=False)
    buffers: tuple[BufferNode, ...]
    children: tuple[Node, ...]


Node = LoopNode | BlockNode | BranchNode


def function_node(name: str, func: PrimFunc, steps: Iterable[TakenStep] = ()) -> FunctionNode:
    """`steps` are those that led to `func`, as the function `name` of their module."""
    made_by = _derivations(name, steps)
    buffers: dict[Buffer, BufferNode] = {}

    def buffer_node(buffer: Buffer) -> BufferNode:
        if buffer not in buffers:
            scope = None if buffer in func.buffers else str(buffer.scope)
            buffers[buffer] = BufferNode(len(buffers), buffer.name, tensor_type(buffer.dtype, buffer.shape), scope)
        return buffers[buffer]

    def nodes(body: Body) -> Iterator[Node]:
        for stmt in body:
            inner = [tuple(nodes(part)) for part in bodies(stmt)]
            if isinstance(stmt, For):
                yield _loop_node(stmt, made_by, *inner)
            elif isinstance(stmt, Block):
                reads, writes = (tuple(map(buffer_node, outside_accesses(stmt, write))) for write in (False, True))
                axes = "".join(_AXIS_LETTERS[axis.kind] for axis in stmt.axes)
                yield BlockNode(stmt.name, axes, reads, writes, tuple(node for part in inner for node in part))
            elif isinstance(stmt, If | While) and any(inner):
                yield BranchNode("if" if isinstance(stmt, If) else "while", print_expr(stmt.condition), inner[0])
                yield from (BranchNode("else", "", part) for part in inner[1:] if part)

    for buffer in (*func.buffers, *(stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Allocate))):
        buffer_node(buffer)
    children = tuple(nodes(func.body))
    return FunctionNode(name, tuple(buffers.values()), children)


def descendants(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, before those inside it."""
    for node in nodes:
        yield node
        yield from descendants(node.children)


def _loop_node(loop: For, made_by: Mapping[Var, Derivation], children: tuple[Node, ...] = ()) -> LoopNode:
    kind = loop.thread or _KINDS.get(loop.kind, str(loop.kind))
    return LoopNode(loop.var.name, _extent(loop.extent), kind, made_by.get(loop.var), children)


def _extent(extent: Expr) -> int | str:
    text = print_expr(extent)
    return int(text) if text.isdecimal() else text


def _derivations(function: str, steps: Iterable[TakenStep]) -> dict[Var, Derivation]:
    """A step derives the new loops that it returns from those of its arguments that are gone after it."""
    made_by: dict[Var, Derivation] = {}
    count = 0
    for taken in steps:
        before, after = taken.before[function], taken.after[function]
        if before is after:
            continue
        given = _loops_in(taken.step.handles_used)
        paths = (find(before, var) for var in given if not find(after, var))
        replaced = [path[-1] for path in paths if path]
        made = [var for var in _loops_in(taken.step.result) if not find(before, var)]
        if replaced and made:
            sources = tuple(_loop_node(loop, made_by) for loop in replaced if isinstance(loop, For))
            made_by |= dict.fromkeys(made, Derivation(count, taken.step.name, sources))
            count += 1
    return made_by


def _loops_in(value: object) -> list[Var]:
    return [handle.var for handle in handles_in(value) if isinstance(handle, LoopRV)]
