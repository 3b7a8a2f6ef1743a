"""Proving that a block's body is an intrinsic's description, on some regions of its buffers."""

from collections.abc import Iterator
from typing import NoReturn

from treadle import dtype as dt
from treadle.arith.analyzer import Analyzer
from treadle.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, Load, Var
from treadle.ir.stmt import AxisKind, Block, Body, For, If, Let, PrimFunc, Region, Stmt, Store
from treadle.ir.visit import substitute, substitute_body
from treadle.scheduling.tree import Refusal

_ADVICE = "Split and reorder the loops until the innermost are the description's, or register another intrinsic."


def match_description(block: Block, description: PrimFunc) -> list[Region]:
    """The region that each of the description's buffers stands for."""
    matcher = _Matcher(block, description)
    matcher.bodies(description.body, block.body)
    return [matcher.region(buffer) for buffer in description.buffers]


def _essentials(body: Body) -> Iterator[Stmt]:
    """The statements, without loops of one iteration, and without blocks that only wrap others."""
    for stmt in body:
        if isinstance(stmt, For) and stmt.extent is ONE and stmt.start.pure:
            yield from _essentials(substitute_body(stmt.body, {stmt.var: stmt.start}))
        elif isinstance(stmt, Block) and _only_wraps(stmt):
            yield from _essentials(substitute_body(stmt.body, _bindings(stmt)))
        else:
            yield stmt


def _only_wraps(block: Block) -> bool:
    constant = all(axis.value.pure and not axis.value.vars for axis in block.axes)
    return constant and not (block.init or block.matches) and block.predicate is TRUE


def _bindings(block: Block) -> dict[Var, Expr]:
    return {axis.var: axis.value for axis in block.axes}


class _Matcher:
    """Walks the two in step. Each method takes a part of the description, then the part of the block."""

    def __init__(self, block: Block, description: PrimFunc) -> None:
        self._block, self._open_sizes = block, set(description.implicit_sizes)
        self._analyzer = Analyzer()
        self._values: dict[Var, Expr] = {}  # the description's variables, in the block's terms
        self._inner: set[Var] = set()
        self._origins: dict[Buffer, tuple[Buffer, tuple[Expr, ...]]] = {}

    def region(self, described: Buffer) -> Region:
        buffer, origin = self._origins[described]
        shape = tuple(substitute(size, self._values) for size in described.shape)
        if any(size.vars & self._open_sizes for size in shape):
            self._fail(f"no loop gives the size of the description's {described.name}")
        return Region(buffer, origin, (ONE,) * (len(origin) - len(shape)) + shape)

    def _fail(self, difference: str, advice: str = _ADVICE) -> NoReturn:
        raise Refusal(f'block "{self._block.name}" does not match the description: {difference}', self._block, advice)

    def bodies(self, described: Body, actual: Body) -> None:
        wanted, found = list(_essentials(described)), list(_essentials(actual))
        if len(wanted) != len(found):
            self._fail(f"it has {len(found)} statements where the description has {len(wanted)}")
        for a, b in zip(wanted, found):
            self._statements(a, b)

    def _statements(self, a: Stmt, b: Stmt) -> None:
        match a, b:
            case For(), For():
                self._loops(a, b)
            case Block(), Block():
                self._blocks(a, b)
            case Store(), Store():
                self._elements(Load(a.buffer, a.indices), Load(b.buffer, b.indices))
                self._expressions(a.value, b.value)
            case If(), If():
                self._expressions(a.condition, b.condition)
                self.bodies(a.body, b.body)
                self.bodies(a.otherwise, b.otherwise)
            case Let(), Let():
                self._expressions(a.value, b.value)
                self._define(a.var, b.var)
            case _:
                found, wanted = (stmt.script(wrap=False).strip().splitlines()[0] for stmt in (b, a))
                self._fail(f"it has `{found}` where the description has `{wanted}`")

    def _define(self, described: Var, actual: Var) -> None:
        self._values[described] = actual
        self._inner.add(actual)

    def _loops(self, a: For, b: For) -> None:
        if isinstance(a.extent, Var) and a.extent in self._open_sizes and self._is_fixed(b.extent):
            self._open_sizes.remove(a.extent)
            self._values[a.extent] = b.extent
        if not (self._equal(a.start, b.start) and self._equal(a.extent, b.extent)):
            self._fail(f"loop {b.var.name} has {b.extent} iterations from {b.start}, not {a.extent} from {a.start}")
        self._define(a.var, b.var)
        self._analyzer = self._analyzer.within((b.var, b.start, b.extent))
        self.bodies(a.body, b.body)

    def _blocks(self, a: Block, b: Block) -> None:
        if a.matches or b.matches or not all(axis.value.pure for axis in (*a.axes, *b.axes)):
            self._fail("an inner block has views, or axes that are read from memory", "Index the buffers directly.")
        if not self._equal(a.predicate, b.predicate):
            advice = "Split by factors that divide the loops, after pad_einsum or loop_partition if need be."
            self._fail(f"it runs where {b.predicate}, and the description where {a.predicate}", advice)
        if self._summed(a) != self._summed(b):
            self._fail("they reduce over different loops")
        if bool(a.init) != bool(b.init):
            advice = "Use decompose_reduction first, or tensorize a loop around the whole sum."
            self._fail(f"only {'the description' if a.init else 'the block'} starts its sum with an init", advice)
        for wanted, found in ((a.init, b.init), (a.body, b.body)):
            self.bodies(substitute_body(wanted, _bindings(a)), substitute_body(found, _bindings(b)))

    def _summed(self, block: Block) -> set[Expr]:
        """What must be 0 for a sum to be at its start."""
        offsets = (substitute(a.value - a.start, _bindings(block)) for a in block.axes_of(AxisKind.REDUCE))
        return {self._analyzer.simplify(substitute(offset, self._values)) for offset in offsets} - {ZERO}

    def _is_fixed(self, expr: Expr) -> bool:
        return expr.pure and expr.vars.isdisjoint(self._inner)

    def _equal(self, a: Expr, b: Expr) -> bool:
        if not (a.pure and b.pure and a.dtype == b.dtype):
            return False
        a, simplify = substitute(a, self._values), self._analyzer.simplify
        return a is b or (self._analyzer.equal(a, b) if a.dtype == dt.INDEX else simplify(a) is simplify(b))

    def _expressions(self, a: Expr, b: Expr) -> None:
        if isinstance(a, Load) and isinstance(b, Load):
            self._elements(a, b)
        elif not self._equal(a, b):
            wanted, found = ((type(x), x.dtype, getattr(x, "op", None), len(x.operands)) for x in (a, b))
            if a.pure or a.dtype == dt.HANDLE or wanted != found:
                self._fail(f"it computes {b} where the description computes {a}")
            for x, y in zip(a.operands, b.operands):
                self._expressions(x, y)

    def _elements(self, a: Load, b: Load) -> None:
        """The indices differ by an origin that is the same throughout. The block's buffer may have more dimensions."""
        wanted, found, extra = a.buffer, b.buffer, len(b.indices) - len(a.indices)
        if wanted.dtype != found.dtype or wanted.scope not in ("global", found.scope):
            difference = f'{found.name} is {found.dtype} in "{found.scope}", not {wanted.dtype} in "{wanted.scope}"'
            self._fail(difference, "Use cache_read or cache_write for another scope, or another intrinsic.")
        indices = (ZERO,) * extra + tuple(substitute(index, self._values) for index in a.indices)
        origin = tuple(self._analyzer.simplify(y - x) for x, y in zip(indices, b.indices))
        if extra < 0 or not all(map(self._is_fixed, origin)):
            self._fail(f"it uses {b} where the description uses {a}")
        first, start = self._origins.setdefault(wanted, (found, origin))
        if first is not found or not all(map(self._analyzer.equal, start, origin)):
            self._fail(f"the description's {wanted.name} would be both a region of {first.name} and that of {b}")
