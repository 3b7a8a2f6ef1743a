"""Letting a loop write a row of a tensor that it carries, where a new tensor would cost a copy of all the rows."""

from collections.abc import Callable
from dataclasses import replace

from treadle.ir.expr import Buffer, Var, as_index
from treadle.ir.graph import IN_PLACE, Binding, Graph, KernelCall, OpCall, Value, WhileCall
from treadle.ir.stmt import Axis, AxisKind, Block, Body, For, PrimFunc, Store


def update_rows_in_place(loop: WhileCall, call_of: Callable[[PrimFunc, tuple[Value, ...]], KernelCall]) -> Graph:
    """The loop's region. Each `put_row` that takes a carried tensor to its next value, alone, becomes a kernel."""
    (region,) = loop.regions

    def rewritten(binding: Binding) -> Binding:
        call = binding.call
        if isinstance(call, OpCall) and call.op.name == "put_row" and region.replaces_param(binding):
            return replace(binding, call=call_of(_row_writer(*call.args), call.args))
        return binding

    return replace(region, bindings=tuple(map(rewritten, region.bindings)))


def _row_writer(*args: Value) -> PrimFunc:
    before, place, row, after = (Buffer(name, x.shape, x.dtype) for name, x in zip("ABCD", (*args, args[0])))
    loops = [Var(f"ax{axis}") for axis in range(len(row.shape))]
    axes = tuple(Axis(Var(f"v_{var.name}"), size, AxisKind.OPAQUE, var) for var, size in zip(loops, row.shape))
    index = tuple(axis.var for axis in axes)
    body: Body = (Block("T_put_row", axes, (Store(after, (as_index(place[()]), *index), row[index]),)),)
    for var, size in reversed(list(zip(loops, row.shape))):
        body = (For(var, size, body),)
    func = PrimFunc((before, place, row, after), body, {IN_PLACE: True, "fused_ops": ("put_row",)})
    unbound = {var for size in before.shape for var in size.vars} - set(func.implicit_sizes)
    return replace(func, params=(*func.params, *sorted(unbound, key=lambda var: var.serial)))
