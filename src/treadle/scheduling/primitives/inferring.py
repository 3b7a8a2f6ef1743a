"""The primitive that gives plain loops the blocks that other primitives work on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.analysis.accesses import Footprint, footprint
from treadle.analysis.coverage import fresh_depth
from treadle.analysis.dependence import dependences
from treadle.analysis.sites import Access
from treadle.arith.analyzer import simplify
from treadle.ir.expr import ZERO, Address, Buffer, Expr, TooDeep, Var
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Axis, AxisKind, Block, Body, For, Let, PrimFunc, Stmt, Store
from treadle.ir.visit import (
    always_evaluated,
    blocks_in,
    expressions_in,
    map_bodies,
    map_statements,
    replace_buffers,
    substitute,
    substitute_body,
    walk,
)
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.state import ScheduleState


def infer_blocks(state: ScheduleState) -> list[BlockRV]:
    """Puts each statement that is in a loop but in no block into a block of its own, and returns the new blocks.

    A block is named after what it writes. An axis is spatial if its iterations are independent, and a reduce axis if
    they only add up; otherwise it is opaque. Loops then count from 0, and a scalar that several nests use in turn
    becomes one for each.

    Before::

        @T.prim_func
        def main(A: T.Buffer((4, 6)), B: T.Buffer((4,))):
            for i in range(4):
                for k in range(1, 6):
                    B[i] = B[i] + A[i, k]

    Step::

        sch.infer_blocks()

    After::

        @T.prim_func
        def main(A: T.Buffer((4, 6)), B: T.Buffer((4,))):
            for i, k in T.grid(4, 5):
                with T.block("B"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    B[vi] = B[vi] + A[vi, vk + 1]
    """
    function = state.function_name()
    func = state.mod[function]
    old = {block.identity for block in blocks_in(func.body)}
    if has_plain_loops(func):
        names = NameSupply(block.name for block in blocks_in(func.body))
        func = _with_own_temporaries(func)
        func = replace(func, body=_wrapped(func.body, (), names))
        func = replace(func, body=map_statements(func.body, lambda stmt: _with_kinds(func, stmt, old)))
        state.commit(function, func, mark=False)
    return [BlockRV(function, block.identity) for block in blocks_in(func.body) if block.identity not in old]


def has_plain_loops(func: PrimFunc) -> bool:
    """Whether some loop holds a store that is in no block."""
    writes = (access.site for access in footprint(func).accesses if access.is_write)
    return any(site.block is None and any(isinstance(stmt, For) for stmt in site.path) for site in writes)


def _wrapped(body: Body, loops: tuple[For, ...], names: NameSupply) -> Body:
    result: list[Stmt] = []
    for stmt in _with_names_inlined(body) if loops else body:
        if isinstance(stmt, Let | Allocate | Block):
            result.append(stmt)
        elif isinstance(stmt, For):
            loop = _from_zero(stmt) if not blocks_in([stmt]) else stmt
            result.append(replace(loop, body=_wrapped(loop.body, (*loops, loop), names)))
        elif not loops or any(isinstance(inner, For | Block) for inner in walk([stmt])):
            result.append(map_bodies(stmt, lambda inner: _wrapped(inner, loops, names)))
        else:
            result.append(_block_around(stmt, loops, names))
    return tuple(result)


def _from_zero(loop: For) -> For:
    if loop.start is ZERO or not (loop.start.exact and loop.extent.exact):
        return loop
    return replace(loop, start=ZERO, body=substitute_body(loop.body, {loop.var: loop.var + loop.start}))


def _with_names_inlined(body: Body) -> Body:
    """Drops the name of an index, and that of a value which only the store after it uses."""
    result: Body = ()
    for stmt in reversed(body):
        if isinstance(stmt, Let) and (stmt.value.exact or _is_sole_use(stmt, result)):
            try:
                result = substitute_body(result, {stmt.var: stmt.value})
                continue
            except TooDeep:
                pass
        result = (stmt, *result)
    return result


def _is_sole_use(let: Let, rest: Body) -> bool:
    """A read that the store would make only under a condition stays named, since it may be out of bounds."""
    if not (rest and isinstance(store := rest[0], Store)) or any(let.var in x.vars for x in expressions_in(rest[1:])):
        return False
    return let.value.pure or any(let.var is part for part in always_evaluated(*store.indices, store.value))


def _block_around(stmt: Stmt, loops: Sequence[For], names: NameSupply) -> Block:
    """Its axes are opaque so far. A loop whose range comes from data has none."""
    values: dict[Var, Expr] = {}
    axes, variables = [], {loop.var for loop in loops}
    for loop in loops:
        bounds = loop.start, loop.extent
        if all(x.exact and x.vars & variables <= values.keys() for x in bounds):
            start, extent = (simplify(substitute(x, values)) for x in bounds)
            axes.append(Axis(Var(f"v{loop.var.name}"), extent, AxisKind.OPAQUE, loop.var, start))
            values[loop.var] = axes[-1].var
    written = next((inner.buffer.name for inner in walk([stmt]) if isinstance(inner, Store)), "statement")
    return Block(names.fresh(written), tuple(axes), substitute_body((stmt,), values))


def _with_kinds(func: PrimFunc, stmt: Stmt, old: set[object]) -> Stmt:
    if not isinstance(stmt, Block) or stmt.identity in old:
        return stmt
    site = footprint(func).instances[stmt.identity].site
    loops = {loop.var: loop for loop in site.path if isinstance(loop, For)}
    written = (store for store in walk(stmt.body) if isinstance(store, Store))
    indexing = {var for store in written for index in store.indices for var in index.vars}

    def kind(axis: Axis) -> AxisKind:
        assert isinstance(axis.value, Var)
        own = [d for d in dependences(func, [loops[axis.value]]) if d.write.site.block is stmt is d.other.site.block]
        if not own:
            return AxisKind.SPATIAL
        is_sum = axis.var not in indexing and all(each.summing_block for each in own)
        return AxisKind.REDUCE if is_sum else AxisKind.OPAQUE

    return replace(stmt, axes=tuple(replace(axis, kind=kind(axis)) for axis in stmt.axes))


def _with_own_temporaries(func: PrimFunc) -> PrimFunc:
    """Where each read of a buffer follows a write in the same iteration of some loop, each such loop gets its own."""
    found, addressed = footprint(func), {x.buffer for x in expressions_in(func.body) if isinstance(x, Address)}
    addressed |= {match.source.buffer for block in blocks_in(func.body) for match in block.matches}
    owned: dict[Var, dict[Buffer, Buffer]] = {}
    for buffer in (stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Allocate)):
        owners = (
            set(_owners(found, buffer)) if buffer not in addressed and not any(x.vars for x in buffer.shape) else ()
        )
        if len(owners) > 1 and None not in owners:
            for owner in (each for each in owners if each is not None):
                owned.setdefault(owner, {})[buffer] = replace(buffer)

    def localized(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, For) and (own := owned.get(stmt.var))):
            return stmt
        return replace(stmt, body=(*map(Allocate, own.values()), *replace_buffers(stmt.body, own)))

    return replace(func, body=map_statements(func.body, localized)) if owned else func


def _owners(found: Footprint, buffer: Buffer) -> Iterator[Var | None]:
    """For each read, the outermost loop that is the innermost of some read to hold all that it needs."""

    def loops_of(read: Access) -> list[Var]:
        depth = fresh_depth(found.writes(buffer), read, least=1) or 0
        return [var for var, _, _ in read.site.loops[:depth]]

    chains = list(map(loops_of, found.reads(buffer)))
    innermost = {chain[-1] for chain in chains if chain}
    for chain in chains:
        owner = next((var for var in chain if var in innermost), None)
        yield owner if owner in found.loop_sites else None
