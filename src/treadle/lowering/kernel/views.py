"""Giving the strides and offsets that views declare the values that they have in the buffers as laid out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from treadle.analysis.naming import layout_variables
from treadle.analysis.views import contradicted_stride, corner, exposed_views, matches_in
from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import ZERO, Buffer, Expr, Var
from treadle.ir.indexing import strided_offset
from treadle.ir.stmt import Block, Body, Match, PrimFunc, Stmt
from treadle.ir.visit import map_statements, substitute_body
from treadle.lowering.kernel.compaction import Compaction

Plan = Mapping[Buffer, Compaction]


def bind_views(func: PrimFunc, plan: Plan) -> Body:
    if not (matches := matches_in(func)):
        return func.body
    for view, source in exposed_views(func):
        if fault := contradicted_stride(func, view, _stored(plan, source).buffer):
            raise ScriptError(f"{fault}; give its match_buffer strides=[s, 1] with a variable s, and pass that too")
    free = layout_variables(func)

    def bind(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, Block) and stmt.matches):
            return stmt
        values: dict[Var, Expr] = {}
        for name, value in (pair for match in stmt.matches for pair in _layout(matches, plan, match.buffer)):
            if isinstance(name, Var) and name in free and not equal(values.setdefault(name, value), value):
                raise ScriptError(f'{name.name} is both {values[name]} and {value} in block "{stmt.name}"; use two')
        return replace(stmt, init=substitute_body(stmt.init, values), body=substitute_body(stmt.body, values))

    return map_statements(func.body, bind)


def _stored(plan: Plan, buffer: Buffer) -> Compaction:
    return plan.get(buffer) or Compaction(buffer, (ZERO,) * len(buffer.shape), None)


def _layout(matches: Mapping[Buffer, Match], plan: Plan, view: Buffer) -> Iterator[tuple[Expr | None, Expr]]:
    """Each stride that a view declares, and its offset, with what they really are."""
    source, first = corner(matches, view)
    stored, origin, _ = _stored(plan, source)
    strides, base = stored.element_strides, ZERO if stored.elem_offset is None else stored.elem_offset
    yield from zip(reversed(view.strides or ()), reversed(strides))
    yield view.elem_offset, strided_offset((index - start for index, start in zip(first, origin)), strides, base)
