"""Printing statements and `PrimFunc`s."""

from __future__ import annotations

from itertools import groupby

from treadle.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, SizeVar, Var
from treadle.ir.printer.lines import LinePrinter
from treadle.ir.printer.literals import quote
from treadle.ir.stmt import (
    Allocate,
    Assert,
    Axis,
    AxisKind,
    Block,
    Body,
    Evaluate,
    For,
    If,
    Let,
    LoopKind,
    PrimFunc,
    Region,
    Stmt,
    Store,
    While,
)

_REMAP_LETTERS = {AxisKind.SPATIAL: "S", AxisKind.REDUCE: "R"}


class KernelPrinter(LinePrinter):
    """Prints one function or one statement."""

    def __init__(self, underline: Stmt | None) -> None:
        super().__init__()
        self._underline = underline
        self._loops: dict[Expr, For] = {}

    def fragment(self, stmt: Stmt) -> list[str]:
        self._statement(stmt)
        return self.lines

    def function(self, name: str, func: PrimFunc) -> list[str]:
        for param in func.params:
            self.names.bind(param, param.name)
        with self.indented():
            params = [self._parameter(param) for param in func.params]
            attrs = {key: value for key, value in func.attrs.items() if (key, value) != ("global_symbol", name)}
            if attrs:
                self.line(f"T.func_attr({self.attribute(attrs)})")
            self._root(func)
        decorator = "@T.prim_func" if "global_symbol" in func.attrs else "@T.prim_func(private=True)"
        return self.definition(decorator, f"{name}({', '.join(params)})")

    def _parameter(self, param: Buffer | Var) -> str:
        name = self.name(param)
        if isinstance(param, Var):
            return f"{name}: T.{param.dtype}" + ("(is_size_var=True)" if isinstance(param, SizeVar) else "")
        offset = ZERO if param.elem_offset is None else param.elem_offset
        if not any(size.vars for size in (*param.shape, *(param.strides or ()), offset)):
            return f"{name}: T.Buffer({self._layout(param)})"
        handle = self.names.fresh(f"var_{name}")  # Python evaluates annotations before the sizes exist
        self.line(f"{name} = T.match_buffer({handle}, {self._layout(param)})")
        return f"{handle}: T.handle"

    def _root(self, func: PrimFunc) -> None:
        if not func.annotations and not any(isinstance(stmt, Block) and stmt.name == "root" for stmt in func.body):
            self._statements(func.body)
            return
        self.line('with T.block("root"):')
        with self.indented():
            if func.annotations:
                self.line(f"T.block_attr({self.attribute(func.annotations)})")
            self._statements(func.body)

    def _layout(self, buffer: Buffer, usual_scope: str = "global") -> str:
        text = f'{self.shape(buffer.shape)}, "{buffer.dtype}"'
        if buffer.strides is not None:
            text += f", strides={self.shape(buffer.strides)}"
        if buffer.elem_offset is not None:
            text += f", elem_offset={self.expr(buffer.elem_offset)}"
        return text if buffer.scope == usual_scope else f"{text}, scope={quote(buffer.scope)}"

    def _region(self, region: Region) -> str:
        sides = (
            self.expr(start) if extent is ONE else f"{self.expr(start)}:{self.expr(start + extent)}"
            for start, extent in zip(region.starts, region.extents)
        )
        return f"{self.name(region.buffer)}[{', '.join(sides) or '()'}]"

    def _suite(self, body: Body) -> None:
        with self.indented(), self.names.scope():
            self._statements(body)

    def _statements(self, body: Body) -> None:
        for stmt in body:
            self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case For():
                self._loop(stmt)
            case Block():
                self._block(stmt)
            case If():
                self._branch(stmt, "if")
            case While():
                self.line(f"while {self.typed(stmt.condition)}:", stmt is self._underline)
                self._suite(stmt.body)
            case _:
                self.line(self._simple(stmt), stmt is self._underline)

    def _simple(self, stmt: Stmt) -> str:
        match stmt:
            case Store(buffer, indices, value):
                return f"{self.name(buffer)}[{', '.join(map(self.expr, indices)) or '()'}] = {self.expr(value)}"
            case Let(var, value):
                text = self.expr(value)
                return f"{self.names.bind(var, var.name)}: T.{var.dtype} = {text}"
            case Allocate(buffer, offset):
                text = self._layout(buffer) + ("" if offset is None else f", workspace_offset={self.expr(offset)}")
                return f"{self.names.bind(buffer, buffer.name)} = T.alloc_buffer({text})"
            case Evaluate(value):
                return f"T.evaluate({self.typed(value)})"
            case Assert():
                return self.assertion(stmt)
        raise TypeError(f"{type(stmt).__name__} does not print as script")

    def _branch(self, stmt: If, keyword: str) -> None:
        self.line(f"{keyword} {self.typed(stmt.condition)}:", stmt is self._underline)
        self._suite(stmt.body)
        match stmt.otherwise:
            case (If() as chained,):
                self._branch(chained, "elif")
            case (_, *_):
                self.line("else:")
                self._suite(stmt.otherwise)

    def _loop(self, loop: For) -> None:
        nest = self._grid(loop)
        domain = f"T.grid({', '.join(self.expr(each.extent) for each in nest)})" if len(nest) > 1 else self._range(loop)
        self._loops.update((each.var, each) for each in nest)
        with self.names.scope():
            variables = ", ".join(self.names.bind(each.var, each.var.name) for each in nest)
            self.line(f"for {variables} in {domain}:", loop is self._underline)
            with self.indented():
                self._statements(nest[-1].body)

    def _grid(self, loop: For) -> list[For]:
        """`loop` and those inside it that share its line. An underlined loop has a line to itself."""
        nest = [loop]
        while self._is_plain(loop) and len(nest[-1].body) == 1:
            inner = nest[-1].body[0]
            if not (isinstance(inner, For) and self._is_plain(inner)) or any(o.var in inner.extent.vars for o in nest):
                break
            nest.append(inner)
        return nest

    def _is_plain(self, loop: For) -> bool:
        plain = loop.kind is LoopKind.SERIAL and loop.start is ZERO and not loop.annotations and loop.thread is None
        return plain and loop is not self._underline

    def _range(self, loop: For) -> str:
        arguments = self._bounds(loop.start, loop.extent)
        if loop.thread is not None:
            arguments.append(f"thread={quote(loop.thread)}")
        if loop.annotations:
            arguments.append(f"annotations={self.attribute(loop.annotations)}")
        function = "range" if loop.kind is LoopKind.SERIAL and not loop.annotations else f"T.{loop.kind}"
        return f"{function}({', '.join(arguments)})"

    def _bounds(self, start: Expr, extent: Expr) -> list[str]:
        return [self.expr(extent)] if start is ZERO else [self.expr(start), self.expr(start + extent)]

    def _block(self, block: Block) -> None:
        self.line(f"with T.block({quote(block.name)}):", block is self._underline)
        with self.indented(), self.names.scope():
            self._axes(block.axes)
            if block.predicate is not TRUE:
                self.line(f"T.where({self.expr(block.predicate)})")
            for match in block.matches:
                text = f"{self._region(match.source)}, {self._layout(match.buffer, match.source.buffer.scope)}"
                self.line(f"{self.names.bind(match.buffer, match.buffer.name)} = T.match_buffer({text})")
            for access, regions in (("reads", block.declared_reads), ("writes", block.declared_writes)):
                if regions is not None:
                    self.line(f"T.{access}({', '.join(map(self._region, regions))})")
            if block.annotations:
                self.line(f"T.block_attr({self.attribute(block.annotations)})")
            if block.init:
                self.line("with T.init():")
                self._suite(block.init)
            self._statements(block.body)

    def _axes(self, axes: tuple[Axis, ...]) -> None:
        for remapped, group in groupby(axes, self._is_whole_loop):
            run = list(group)
            if remapped and len(run) > 1:
                kinds = "".join(_REMAP_LETTERS[axis.kind] for axis in run)
                loops = ", ".join(self.expr(axis.value) for axis in run)
                variables = ", ".join(self.names.bind(axis.var, axis.var.name) for axis in run)
                self.line(f'{variables} = T.axis.remap("{kinds}", [{loops}])')
                continue
            for axis in run:
                bounds = self._bounds(axis.start, axis.extent)
                domain = bounds[0] if len(bounds) == 1 else f"({', '.join(bounds)})"
                text = f"T.axis.{axis.kind}({domain}, {self.expr(axis.value)})"
                self.line(f"{self.names.bind(axis.var, axis.var.name)} = {text}")

    def _is_whole_loop(self, axis: Axis) -> bool:
        loop = self._loops.get(axis.value)
        return (
            loop is not None and loop.start is axis.start and loop.extent is axis.extent and axis.kind in _REMAP_LETTERS
        )
