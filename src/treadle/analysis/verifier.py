"""Checking that a function is well formed, and that what it declares about itself is true."""

from typing import NoReturn

from treadle import dtype as dt
from treadle.analysis.accesses import Access, Footprint, footprint
from treadle.analysis.dependence import Dependence, dependences
from treadle.analysis.regions import outside_accesses
from treadle.arith.analyzer import Analyzer, equal, prove
from treadle.arith.linear import Linear
from treadle.errors import ScriptError
from treadle.ir.expr import Buffer, Element, Expr, Var
from treadle.ir.graph import Binding, Constant, Graph, KernelCall, Value
from treadle.ir.module import Module
from treadle.ir.printer import print_script
from treadle.ir.stmt import (
    Allocate,
    Assert,
    AxisKind,
    Block,
    Body,
    For,
    If,
    Let,
    PrimFunc,
    Region,
    Stmt,
    Store,
    While,
)
from treadle.ir.visit import bodies, own_expressions, subexpressions, substitute, walk


def verify(program: PrimFunc | Graph | Module) -> None:
    """Raises `ScriptError` at the first fault."""
    if isinstance(program, Module):
        for func in dict.fromkeys(program.functions.values()):
            _verify_graph(func, program) if isinstance(func, Graph) else _verify_func(func)
    elif isinstance(program, Graph):
        _verify_graph(program, None)
    else:
        _verify_func(program)


def _fail(func: PrimFunc, stmt: Stmt, message: str) -> NoReturn:
    raise ScriptError(f"{message}\n{print_script(func, underline=stmt)}")


def _verify_func(func: PrimFunc) -> None:
    visible: set[object] = {*func.params, *func.implicit_sizes}
    if len(set(func.params)) != len(func.params):
        raise ScriptError("a function has the same parameter twice")
    for buffer in func.buffers:
        for var in _size_variables(buffer) - visible:
            raise ScriptError(
                f"{var.name}, in the shape of {buffer.name}, must also be a parameter or a whole dimension"
            )
    _check_names(func, func.body, visible, set(visible))
    for stmt in walk(func.body):
        if isinstance(stmt, Block):
            _check_block(func, footprint(func), stmt)
    if race := first_race(func):
        _fail(func, race[0], f"loop {race[0].var.name} is {race[0].kind.name.lower()}, but {describe(race[1])}")


def first_race(func: PrimFunc) -> tuple[For, Dependence] | None:
    """A loop whose iterations may run at once though they depend on each other."""
    for stmt in walk(func.body):
        if isinstance(stmt, For) and stmt.is_concurrent and (found := next(dependences(func, [stmt]), None)):
            return stmt, found
    return None


def describe(dependence: Dependence) -> str:
    def name(access: Access) -> str:
        return f'block "{access.site.block.name}"' if access.site.block else "the body"

    def element(access: Access) -> str:
        return f"{access.buffer.name}[{', '.join(map(str, access.indices))}]"

    write, other, _ = dependence
    if other.is_write and other.site.block is write.site.block:
        return f"two iterations of {name(write)} may write the same {element(write)}"
    verb = "write" if other.is_write else "read"
    return f"{name(write)} writes {element(write)}, which in another iteration {name(other)} may {verb} as {element(other)}"


def _size_variables(buffer: Buffer) -> set[Var]:
    sizes = (*buffer.shape, *(buffer.strides or ()), buffer.elem_offset)
    return {var for size in sizes if size is not None for var in size.vars}


def _check_names(func: PrimFunc, body: Body, outer: set[object], defined: set[object]) -> None:
    """Every variable and buffer is defined once, and used where it is visible, with the right rank and type."""
    visible = set(outer)

    def define(stmt: Stmt, names: list[Var | Buffer]) -> set[object]:
        for name in names:
            if name in defined:
                _fail(func, stmt, f"{name.name} is defined twice")
        defined.update(names)
        return set(names)

    def use(stmt: Stmt, exprs: list[Expr], scope: set[object]) -> None:
        for expr in subexpressions(*exprs):
            name = expr.buffer if isinstance(expr, Element) else expr
            if isinstance(name, Var | Buffer) and name not in scope:
                _fail(func, stmt, f"{name.name} is used where it is not defined")
            if isinstance(expr, Element) and len(expr.indices) != len(expr.buffer.shape):
                _fail(func, stmt, f"{expr.buffer.name} needs {len(expr.buffer.shape)} indices")

    for stmt in body:
        inner: set[object] = set()
        match stmt:
            case Block():
                use(stmt, [stmt.predicate, *(axis.value for axis in stmt.axes)], visible)
                inner = define(stmt, [*(axis.var for axis in stmt.axes), *(match.buffer for match in stmt.matches)])
            case For():
                inner = define(stmt, [stmt.var])
            case Store():
                use(stmt, [stmt.buffer[stmt.indices]], visible)
                if stmt.value.dtype != stmt.buffer.dtype:
                    _fail(func, stmt, f"{stmt.buffer.name} holds {stmt.buffer.dtype}, not {stmt.value.dtype}")
            case If() | While() | Assert() if stmt.condition.dtype != "bool":
                _fail(func, stmt, f"the condition is {stmt.condition.dtype}, not bool")
        use(stmt, own_expressions(stmt), visible | inner if isinstance(stmt, Block) else visible)
        if isinstance(stmt, Let):
            visible |= define(stmt, [stmt.var])
        elif isinstance(stmt, Allocate):
            use(stmt, list(stmt.buffer.shape), visible)
            visible |= define(stmt, [stmt.buffer])
        for nested in bodies(stmt):
            _check_names(func, nested, visible | inner, defined)


def _check_block(func: PrimFunc, found: Footprint, block: Block) -> None:
    instance = found.instances[block.identity]
    for axis, value in zip(block.axes, instance.indices):
        if axis.var.dtype != dt.INDEX or axis.value.dtype != dt.INDEX:
            _fail(func, block, f"axis {axis.var.name} must be an index")
        if not instance.site.conditions and _leaves(instance.site.analyzer, value - axis.start, axis.extent):
            _fail(func, block, f'{axis.var.name} of block "{block.name}" leaves its domain; guard it with T.where')
    for match in block.matches:
        sizes, source = match.buffer.shape, match.source
        wanted = (1,) * (len(source.extents) - len(sizes)) + sizes
        if match.buffer.dtype != source.buffer.dtype or len(wanted) != len(source.extents):
            _fail(func, block, f"{match.buffer.name} differs in dtype or rank from the region that it matches")
        if any(prove(extent != size) for extent, size in zip(source.extents, wanted)):
            _fail(func, block, f"{match.buffer.name} differs in shape from the region that it matches")
    summed = {axis.var for axis in block.axes_of(AxisKind.REDUCE)}
    for store in walk(block.init):
        if isinstance(store, Store) and any(index.vars & summed for index in store.indices):
            _fail(func, store, f'block "{block.name}" indexes its result by a reduce axis; make that axis spatial')
    for declared, write in ((block.declared_reads, False), (block.declared_writes, True)):
        for buffer, accesses in outside_accesses(block, write).items() if declared is not None else ():
            regions = [region for region in declared or () if region.buffer is buffer]
            if not write:  # updating a result in place need not be declared as a read
                regions += [region for region in block.declared_writes or () if region.buffer is buffer]
            if any(not any(_holds(region, access) for region in regions) for access in accesses):
                kind = "writes" if write else "reads"
                _fail(
                    func, block, f'block "{block.name}" {kind} more of {buffer.name} than T.{kind} says; fix or drop it'
                )


def _leaves(analyzer: Analyzer, offset: Expr, extent: Expr) -> bool:
    """Whether an offset surely takes a value outside [0, extent): bounds are attained only by plain sums of loops."""
    x: Linear = analyzer.linear(offset)
    if not all(isinstance(atom, Var) for atom in x.terms) or extent.vars:
        return False
    low, high = analyzer.bounds(x)
    return 0 <= high - low < float("inf") and (low < 0 or prove(extent <= int(high)))


def _holds(region: Region, access: Access) -> bool:
    """Indices that are data cannot be judged. A region as large as its dimension holds any, as bounds are checked."""
    analyzer = access.site.analyzer
    return access.is_foreign or all(
        not index.pure
        or (equal(start, 0) and equal(extent, size))
        or analyzer.prove((start <= index) & (index < start + extent))
        for index, start, extent, size in zip(access.indices, region.starts, region.extents, region.buffer.shape)
    )


def _verify_graph(graph: Graph, mod: Module | None) -> None:
    defined: set[Value] = set(graph.params)
    for binding in graph.bindings:
        for arg in binding.call.args:
            if arg not in defined and not isinstance(arg, Constant):
                raise ScriptError(f"{arg.name} is used before it is defined")
        if not defined.isdisjoint(binding.results):
            raise ScriptError(f"{binding.results[0].name} is defined twice")
        defined.update(binding.results)
        if isinstance(binding.call, KernelCall) and mod is not None:
            _check_kernel_call(binding, binding.call, mod[binding.call.kernel])
    for output in graph.outputs:
        if output not in defined and not isinstance(output, Constant):
            raise ScriptError(f"the output {output.name} is never defined")


def _check_kernel_call(binding: Binding, call: KernelCall, func: PrimFunc | Graph) -> None:
    tensors = (*call.args, *binding.results)
    if not isinstance(func, PrimFunc) or len(func.buffers) != len(tensors):
        raise ScriptError(
            f"{call.kernel} must be a PrimFunc of {len(tensors)} buffers: its arguments, then its results"
        )
    scalars = [param for param in func.params if isinstance(param, Var)]
    if len(scalars) != len(call.sizes):
        raise ScriptError(f"{call.kernel} takes {len(scalars)} scalars, but is given {len(call.sizes)} in tir_vars")
    sizes = dict(zip(scalars, call.sizes))
    for buffer, tensor in zip(func.buffers, tensors):
        for size, given in zip(buffer.shape, tensor.shape):
            if isinstance(size, Var):
                sizes.setdefault(size, given)
    for buffer, tensor in zip(func.buffers, tensors):
        differs = any(prove(substitute(size, sizes) != given) for size, given in zip(buffer.shape, tensor.shape))
        if buffer.dtype != tensor.dtype or len(buffer.shape) != len(tensor.shape) or differs:
            raise ScriptError(f"{call.kernel} takes {buffer.name}: {buffer.dtype}{list(buffer.shape)}, not {tensor}")
    for buffer in func.buffers[: len(call.args)]:
        if any(not write.is_foreign for write in footprint(func).writes(buffer)):
            raise ScriptError(
                f"{call.kernel} writes its argument {buffer.name}; a graph's kernel writes only its results"
            )
