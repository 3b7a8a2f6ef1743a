"""Marking the integer variables that hold data, so that nothing is proved as if arithmetic on them could not wrap."""

from treadle import dtype as dt
from treadle.ir.expr import DataVar, SizeVar, Var
from treadle.ir.stmt import Allocate, Body, For, Let, PrimFunc, Stmt
from treadle.ir.visit import map_own_expressions, map_statements, substitute, substitution, updated, walk


def mark_data(body: Body, func: PrimFunc) -> Body:
    """Those are the names for values that are not exact, and the scalar parameters that are the size of nothing."""
    stmts = list(walk(body))
    buffers = [*func.buffers, *(stmt.buffer for stmt in stmts if isinstance(stmt, Allocate))]
    sizes = [size for buffer in buffers for size in (*buffer.shape, *(buffer.strides or ()))]
    sizes += [stmt.extent for stmt in stmts if isinstance(stmt, For)]
    kept = {var for size in sizes if size.pure for var in size.vars}
    scalars = [p for p in func.params if isinstance(p, Var) and not isinstance(p, SizeVar) and p not in kept]
    marked: dict[Var, Var] = {var: DataVar(var.name, var.dtype) for var in scalars if var.dtype in dt.INTEGERS}
    copies = tuple(Let(data, var) for var, data in marked.items())
    for let in stmts:
        if isinstance(let, Let) and let.var.dtype in dt.INTEGERS and not substitute(let.value, marked).exact:
            marked[let.var] = DataVar(let.var.name, let.var.dtype)
    if not marked:
        return body
    rename = substitution(marked)

    def rewrite(stmt: Stmt) -> Stmt:
        stmt = map_own_expressions(stmt, rename)
        return updated(stmt, var=rename(stmt.var)) if isinstance(stmt, Let) else stmt

    return copies + map_statements(body, rewrite)
