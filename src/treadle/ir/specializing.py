"""A function with constants for some of its scalar parameters and sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import Buffer, Const, Expr, Var, static
from treadle.ir.stmt import Allocate, PrimFunc
from treadle.ir.visit import blocks_in, replace_buffers, substitute, substitute_body, walk


def specialize(func: PrimFunc, given: Mapping[Any, Any]) -> PrimFunc:
    pairs = [(what, _constant(what, value)) for key in given for what, value in _parts(func, key, given[key])]
    values: dict[Var, Expr] = {what: value for what, value in pairs if isinstance(what, Var)}
    for what, value in pairs:
        if (found := substitute(what, values)) is not value:
            raise ScriptError(f"cannot specialize {what} to {value}: it is {found}")
    func = with_values(func, values)
    for buffer in func.buffers:
        if any((static(size) or 0) < 0 for size in buffer.shape):
            raise ScriptError(f"cannot specialize: {buffer.name} would have a negative size, in {list(buffer.shape)}")
    return func


def _parts(func: PrimFunc, key: Any, value: Any) -> Iterator[tuple[Expr, Any]]:
    candidates = (*func.params, *func.implicit_sizes)
    found = [each for each in candidates if each is key or (isinstance(key, str) and each.name == key)]
    if len(found) != 1:
        names = ", ".join(each.name for each in candidates)
        raise ScriptError(f"cannot specialize {getattr(key, 'name', key)!r}: the parameters and sizes are {names}")
    if isinstance(found[0], Var):
        yield found[0], value
    elif isinstance(shape := getattr(value, "shape", value), tuple | list) and len(shape) == len(found[0].shape):
        yield from zip(found[0].shape, shape)
    else:
        raise ScriptError(f"cannot specialize {found[0].name} to {shape}: it takes {len(found[0].shape)} sizes")


def _constant(what: Expr, value: Any) -> Const:
    number = value.value if isinstance(value, Const) else value
    if not isinstance(number, Real if what.dtype in dt.FLOATS else Integral):
        raise ScriptError(f"cannot specialize {what} to {value}: it takes a constant of type {what.dtype}")
    return Const(number, what.dtype)


def with_values(func: PrimFunc, values: Mapping[Var, Expr]) -> PrimFunc:
    """The variables are no longer parameters, and every buffer's layout follows."""

    def each(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(substitute(size, values) for size in sizes)

    def fixed(buffer: Buffer) -> Buffer:
        offset = None if buffer.elem_offset is None else substitute(buffer.elem_offset, values)
        strides = buffer.strides and each(buffer.strides)
        return replace(buffer, shape=each(buffer.shape), strides=strides, elem_offset=offset)

    params = tuple(param for param in func.params if param not in values)
    func = replace(func, params=params, body=substitute_body(func.body, values))
    return with_buffers(func, {buffer: fixed(buffer) for buffer in declared_buffers(func)})


def declared_buffers(func: PrimFunc) -> list[Buffer]:
    allocated = (stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Allocate))
    matched = (match.buffer for block in blocks_in(func.body) for match in block.matches)
    return [*func.buffers, *allocated, *matched]


def with_buffers(func: PrimFunc, buffers: Mapping[Buffer, Buffer]) -> PrimFunc:
    params = tuple(buffers[param] if isinstance(param, Buffer) else param for param in func.params)
    return replace(func, params=params, body=replace_buffers(func.body, buffers))
