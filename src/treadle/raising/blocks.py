"""Reading a nest that is laid out as `te` would lay it out: one loop for each axis of one block."""

from collections.abc import Sequence

from treadle import te
from treadle.analysis.accesses import written_buffers
from treadle.analysis.structure import loads_in
from treadle.arith.analyzer import equal
from treadle.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Load, Select, Var, only_of_sizes, static
from treadle.ir.stmt import Allocate, AxisKind, Block, Body, Bounds, For, Let, Store
from treadle.ir.visit import map_operands, replace_buffers, same, substitute_body, substitution, walk
from treadle.raising.contents import Contents
from treadle.te.tensor import IterVar, LoopsOp, Reduce, ReduceVar


def read_block(nest: Body, contents: Contents) -> dict[Buffer, te.Tensor] | None:
    """The tensors that the nest leaves in the buffers that it writes, formula for formula; None if it is otherwise."""
    loops, block = _opened(nest)
    if block is None or (axes := _axes(loops, block)) is None:
        return None
    stores, first = _stores(block.body, axes), _stores(block.init, axes)
    summed = tuple(axes[loop.var] for loop in loops if isinstance(axes[loop.var], ReduceVar))
    if not stores or first is None or list(first) != (list(stores) if summed else []):
        return None
    index = next(iter(stores)).indices
    spatial = tuple(axis for axis in index if isinstance(axis, IterVar) and not isinstance(axis, ReduceVar))
    if not len(set(spatial)) == len(index) == len(loops) - len(summed):
        return None
    if not all(same(target.indices, index) and _fills(spatial, target.buffer) for target in stores):
        return None
    written = {target.buffer for target in stores}
    starts = {load.buffer for load in loads_in(*first.values())}
    own = {load for load in loads_in(*stores.values()) if load.buffer in written}
    if starts & written or not own <= set(first):
        return None
    body = _reduction(stores, first, summed, contents) if summed else tuple(map(contents.on_tensors, stores.values()))
    if body is None:
        return None
    op = te.ComputeOp(block.name, spatial, body, attrs=block.annotations)
    return {target.buffer: tensor for target, tensor in zip(stores, op.outputs)}


def read_rows_of_loops(nest: Body, contents: Contents) -> dict[Buffer, te.Tensor] | None:
    """Likewise for a block that is itself loops over independent rows, which stay as they are written."""
    loops, block = _opened(nest)
    if block is None or (axes := _axes(loops, block)) is None or not same(block.axes_of(AxisKind.SPATIAL), block.axes):
        return None
    results = tuple(written_buffers(nest))
    is_new = not any(buffer in contents for buffer in results) and not any(isinstance(x, Allocate) for x in walk(nest))
    is_box = all(loop.start is ZERO and only_of_sizes(loop.extent) for loop in loops)
    if not (is_new and is_box and any(isinstance(stmt, For) for stmt in walk(block.body))):
        return None
    body = replace_buffers(substitute_body(block.body, dict(axes)), dict(contents))
    return dict(zip(results, LoopsOp(block.name, tuple(axes[loop.var] for loop in loops), results, body).outputs))


def _opened(nest: Body) -> tuple[list[For], Block | None]:
    """The loops of a perfect nest, and the block inside them if it has no predicate and no views."""
    loops = []
    while len(nest) == 1 and isinstance(nest[0], For):
        loops.append(nest[0])
        nest = nest[0].body
    block = nest[0] if len(nest) == 1 else None
    return loops, block if isinstance(block, Block) and block.predicate is TRUE and not block.matches else None


def _axes(loops: Sequence[For], block: Block) -> dict[Var, IterVar] | None:
    """The axis that each loop's variable, and each of the block's, stands for."""
    bound = {axis.value: axis for axis in block.axes}
    if len(block.axes) != len(loops) or any(loop.var not in bound for loop in loops):
        return None
    axes: dict[Var, IterVar] = {}
    for loop in loops:
        axis, rename = bound[loop.var], substitution(dict(axes))
        domain = Bounds(rename(loop.start), rename(loop.extent))
        if not (domain.min.pure and domain.extent.pure) or static(domain.extent) == 0:
            return None
        is_summed = axis.kind is AxisKind.REDUCE
        if is_summed and not equal(rename(axis.start), domain.min):
            return None
        axes[loop.var] = axes[axis.var] = (ReduceVar if is_summed else IterVar)(loop.var.name, domain)
    return axes


def _fills(axes: Sequence[IterVar], buffer: Buffer) -> bool:
    return all(axis.dom.min is ZERO and equal(axis.dom.extent, size) for axis, size in zip(axes, buffer.shape))


def _stores(body: Body, axes: dict[Var, IterVar]) -> dict[Load, Expr] | None:
    """The value for each element, if they are all worked out from what was there before any is stored."""
    values: dict[Var, Expr] = dict(axes)
    stores: dict[Load, Expr] = {}
    for stmt in body:
        rename, written = substitution(values), {target.buffer for target in stores}
        if not isinstance(stmt, Let | Store) or any(load.buffer in written for load in loads_in(stmt.value)):
            return None
        if isinstance(stmt, Let):
            values[stmt.var] = rename(stmt.value)
        elif stmt.buffer in written:
            return None
        else:
            stores[Load(stmt.buffer, tuple(map(rename, stmt.indices)))] = rename(stmt.value)
    return stores


def _reduction(
    steps: dict[Load, Expr], first: dict[Load, Expr], axes: tuple[IterVar, ...], contents: Contents
) -> tuple[Expr, ...] | None:
    """The steps as a combiner and its terms, which are the largest parts that do not read the results so far."""
    so_far, values = list(steps), list(steps.values())
    condition: Expr = TRUE

    def is_term(expr: Expr) -> bool:
        return not any(load in steps for load in loads_in(expr))

    guarded = [value for old, value in steps.items() if isinstance(value, Select) and value.otherwise is old]
    if len(guarded) == len(values) and len({x.condition for x in guarded}) == 1 and is_term(guarded[0].condition):
        condition, values = guarded[0].condition, [value.then for value in guarded]

    def terms_in(expr: Expr) -> list[Expr]:
        if is_term(expr):
            return [expr]
        return [] if expr in steps else [term for operand in reversed(expr.operands) for term in terms_in(operand)]

    spare = list(dict.fromkeys(term for value in values for term in terms_in(value)))
    terms = []
    for old, value in zip(so_far, values):
        fitting = [term for term in terms_in(value) if term in spare and term.dtype == old.dtype]
        if not fitting:
            return None
        terms.append(min(fitting, key=lambda term: isinstance(term, Const)))
        spare.remove(terms[-1])
    if not all(isinstance(term, Const) for term in spare):
        return None

    def combine(lhs: Sequence[Expr], rhs: Sequence[Expr]) -> list[Expr]:
        operands: dict[Expr, Expr] = dict(zip((*so_far, *terms), (*lhs, *rhs)))

        def rewrite(expr: Expr) -> Expr:
            return operands[expr] if expr in operands else map_operands(expr, rewrite)

        return list(map(rewrite, values))

    identity, source = (tuple(map(contents.on_tensors, each)) for each in (first.values(), terms))
    return tuple(Reduce(combine, identity, source, axes, contents.on_tensors(condition), i) for i in range(len(terms)))
