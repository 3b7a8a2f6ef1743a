"""Turning tensor expressions into a `PrimFunc` with one block for each stage."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.empty_sums import require_terms
from treadle.arith.analyzer import Analyzer
from treadle.errors import ScriptError
from treadle.ir.expr import (
    TRUE,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    cast,
    conjunction,
    maximum,
    only_of_sizes,
    product,
    select,
)
from treadle.ir.names import NameSupply
from treadle.ir.stmt import Allocate, Assert, Axis, AxisKind, Block, Body, For, Let, PrimFunc, Stmt, Store
from treadle.ir.visit import Rewrite, bottom_up, expressions_in, nest, replace_buffers, substitute_body, walk
from treadle.te.tensor import ComputeOp, IterVar, LoopsOp, PlaceholderOp, Reduce, Tensor


def create_prim_func(ops: Sequence[Tensor | Var]) -> PrimFunc:
    """The function whose parameters are `ops`: every input, the results, and any scalars.

    Sizes that no parameter's shape gives are added as scalar parameters at the end.
    """
    if not isinstance(ops, Sequence) or not all(isinstance(param, Tensor | Var) for param in ops):
        raise ScriptError(f"create_prim_func takes a list of tensors and variables, not {ops}")
    tensors = [param for param in ops if isinstance(param, Tensor)]
    if len(set(tensors)) != len(tensors):
        raise ScriptError("create_prim_func is given the same tensor twice")
    names, block_names = NameSupply(), NameSupply()
    buffers: dict[Buffer, Buffer] = {t: Buffer(names.fresh(t.name), t.shape, t.dtype) for t in tensors}
    allocations: list[Stmt] = []
    stages: list[Stmt] = []
    ops_in_order = stages_in_order(tensors)
    homes = {
        op.initial[result]: output
        for op in ops_in_order
        if isinstance(op, LoopsOp)
        for result, output in zip(op.results, op.outputs)
        if result in op.initial
    }
    for op in ops_in_order:
        for tensor in op.input_tensors:
            if tensor not in buffers:
                raise ScriptError(f"{op.name} reads the placeholder {tensor.name}: pass it to create_prim_func too")
        for tensor in op.outputs:
            if (home := homes.get(tensor, tensor)) not in buffers:
                buffers[home] = Buffer(names.fresh(home.name), home.shape, home.dtype)
                allocations.append(Allocate(buffers[home]))
            buffers[tensor] = buffers[home]
        name = block_names.fresh(op.name)
        stages += _stage(op, name, buffers) if isinstance(op, ComputeOp) else _opaque_stage(op, name, buffers)
    params = tuple(buffers[param] if isinstance(param, Tensor) else param for param in ops)
    formulas = [op for op in ops_in_order if isinstance(op, ComputeOp)]
    func = PrimFunc(params, (*allocations, *_refuse_empty_sums(formulas, tensors), *stages))
    return replace(func, params=params + _unbound_variables(func, list(buffers.values())))


def _refuse_empty_sums(stages: Sequence[ComputeOp], params: Sequence[Tensor]) -> list[Assert]:
    """A block's init runs in the first step of its sum, so a symbolic size of 0 would leave a result unwritten."""
    checks: dict[Expr, Assert] = {}
    results = [product(tensor.shape) for tensor in params if not isinstance(tensor.op, PlaceholderOp)]
    for stage in stages:
        for size in (axis.dom.extent for axis in stage.reduce_axis):
            is_symbolic = size.vars and only_of_sizes(size)
            if is_symbolic and (check := require_terms(size, product(stage.outputs[0].shape), results)):
                checks[check.condition] = check
    return list(checks.values())


def _extent(axis: IterVar, op: ComputeOp) -> Expr:
    """A range that is empty for some elements takes one idle step there, so that the block's init still runs."""
    extent = axis.dom.extent
    if axis in set(op.axis) or only_of_sizes(extent):
        return extent
    analyzer = Analyzer().within(*((each, *each.dom) for each in op.axis))
    return extent if analyzer.prove(extent > 0) else maximum(extent, 1)


def stages_in_order(results: Sequence[Tensor]) -> list[ComputeOp | LoopsOp]:
    """The stages that the tensors need, producers first. A chain may be longer than Python's recursion limit."""
    done: dict[ComputeOp | LoopsOp, None] = {}
    pending = [tensor.op for tensor in reversed(results) if not isinstance(tensor.op, PlaceholderOp)]
    while pending:
        read = (tensor.op for tensor in pending[-1].input_tensors)
        producers = [op for op in read if not isinstance(op, PlaceholderOp) and op not in done]
        if producers:
            pending += reversed(producers)
        else:
            done.setdefault(pending.pop())
    return list(done)


def _stage(op: ComputeOp, name: str, buffers: dict[Buffer, Buffer]) -> Body:
    # The init of a sum with no terms would never run, so that stage just stores its identity.
    empty = any(isinstance(a.dom.extent, Const) and a.dom.extent.value <= 0 for a in op.reduce_axis)
    kinds = dict.fromkeys(op.axis, AxisKind.SPATIAL) | dict.fromkeys(() if empty else op.reduce_axis, AxisKind.REDUCE)
    extents = {axis: _extent(axis, op) for axis in kinds}
    inner: dict[Expr, Var] = {axis: Var(f"v_{axis.name}") for axis in kinds}
    loops: dict[Expr, Var] = {axis: Var(axis.name) for axis in kinds}

    def renaming(variables: dict[Expr, Var]) -> Rewrite:
        def rename(expr: Expr) -> Expr:
            if isinstance(expr, Load):
                return Load(buffers.get(expr.buffer, expr.buffer), expr.indices)
            return variables.get(expr, expr)

        return bottom_up(rename)

    rewrite, outside = renaming(inner), renaming(loops)
    targets = [buffers[tensor] for tensor in op.outputs]
    index = tuple(inner[axis] for axis in op.axis)
    init: Body = ()
    if isinstance(reduction := op.body[0], Reduce) and empty:
        values = list(map(rewrite, reduction.identity))
    elif isinstance(reduction, Reduce):
        identity = list(map(rewrite, reduction.identity))
        so_far = [Load(target, index) for target in targets] if reduction.axis else identity
        combined = reduction.combine(so_far, list(map(rewrite, reduction.source)))
        in_range = conjunction(a < a.dom.min + a.dom.extent for a in kinds if extents[a] is not a.dom.extent)
        condition = rewrite(select(in_range, reduction.condition, False))
        values = [new if condition is TRUE else select(condition, new, old) for new, old in zip(combined, so_far)]
        if reduction.axis:
            init = tuple(Store(target, index, value) for target, value in zip(targets, identity))
    else:
        values = list(map(rewrite, op.body))
    values = [cast(value, target.dtype) for value, target in zip(values, targets)]
    lets: list[Let] = []
    if init and len(targets) > 1:  # each new value is computed from the old ones, before any is stored
        lets = [Let(Var(f"v_{target.name}", target.dtype), value) for target, value in zip(targets, values)]
        values = [let.var for let in lets]
    stores = (Store(target, index, value) for target, value in zip(targets, values))
    axes = tuple(Axis(inner[a], rewrite(extents[a]), kinds[a], loops[a], rewrite(a.dom.min)) for a in kinds)
    block = Block(name, axes, (*lets, *stores), init, annotations=op.attrs)
    return nest([For(loops[a], outside(extents[a]), (), start=outside(a.dom.min)) for a in kinds], (block,))


def _opaque_stage(op: LoopsOp, name: str, buffers: dict[Buffer, Buffer]) -> Body:
    loops = [For(Var(axis.name), axis.dom.extent, ()) for axis in op.axis]
    axes = tuple(Axis(Var(f"v_{loop.var.name}"), loop.extent, AxisKind.SPATIAL, loop.var) for loop in loops)
    results = {result: buffers[output] for result, output in zip(op.results, op.outputs)}
    body = substitute_body(op.body, {old: new.var for old, new in zip(op.axis, axes)})
    return nest(loops, (Block(name, axes, replace_buffers(body, buffers | results)),))


def _unbound_variables(func: PrimFunc, buffers: list[Buffer]) -> tuple[Var, ...]:
    bound: set[object] = {*func.params, *func.implicit_sizes}
    for stmt in walk(func.body):
        if isinstance(stmt, For | Let):
            bound.add(stmt.var)
        elif isinstance(stmt, Block):
            bound.update(axis.var for axis in stmt.axes)
    used = {var for buffer in buffers for size in buffer.shape for var in size.vars}
    used.update(expr for expr in expressions_in(func.body) if isinstance(expr, Var))
    return tuple(sorted(used - bound, key=lambda var: var.serial))
