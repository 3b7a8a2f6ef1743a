"""Letting a graph's kernel that changes part of a copy, as a scatter does, be given one array for both."""

from dataclasses import replace

from treadle.ir.expr import ZERO, Address, Buffer, Element, Expr, Load, conjunction, product, same_address
from treadle.ir.graph import UPDATES
from treadle.ir.stmt import Allocate, Assert, For, If, PrimFunc, Stmt, Store
from treadle.ir.visit import expressions_in, same, walk
from treadle.ops.appending import RESERVE


def skip_copy_onto_itself(func: PrimFunc) -> PrimFunc:
    """The copy must be the first work that the flat function does, and all that reads its source."""
    if func.attrs.get("fused_ops") == (RESERVE,) and len(func.buffers) == 2:
        return _skip_reserving(func)
    start = next((n for n, stmt in enumerate(func.body) if not isinstance(stmt, Allocate | Assert)), None)
    if start is None or "fused_ops" not in func.attrs or not (pair := _copied(func.body[start])):
        return func
    end = next((n for n in range(start, len(func.body)) if _copied(func.body[n]) != pair), None)
    if end is None or not set(func.buffers).issuperset(pair):
        return func
    before, after = func.body[:start], func.body[end:]
    if any(isinstance(x, Element) and x.buffer is pair[0] for x in expressions_in((*before, *after))):
        return func
    body = (*before, If(~_is_one_array(*pair), func.body[start:end]), *after)
    return replace(func, body=body).with_attr(UPDATES, tuple(map(func.buffers.index, pair)))


def _skip_reserving(func: PrimFunc) -> PrimFunc:
    """Its result is a copy whenever it has the shape of its argument. A caller in C may give one array though not."""
    source, target = func.buffers
    is_itself, fits = _is_one_array(source, target), conjunction(a == b for a, b in zip(source.shape, target.shape))
    is_empty = product(source.shape) == 0
    check = Assert(fits, "an array that is given as both the past and the present has too little room")
    return replace(func, body=(If(is_itself & ~is_empty, (check,), func.body),)).with_attr(UPDATES, (0, 1))


def _is_one_array(*pair: Buffer) -> Expr:
    return same_address(*(Address(buffer, (ZERO,) * len(buffer.shape)) for buffer in pair))


def _copied(stmt: Stmt) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if it only copies elements to the same places in an array of the same shape."""
    pairs = set()
    for inner in walk([stmt]):
        match inner:
            case Store(target, indices, Load(source) as load) if same(indices, load.indices) and target is not source:
                is_dense = not any(each.strides or each.elem_offset is not None for each in (source, target))
                if not (is_dense and same(source.shape, target.shape)):
                    return None
                pairs.add((source, target))
            case For() | If():
                pass
            case _:
                return None
    return pairs.pop() if len(pairs) == 1 else None
