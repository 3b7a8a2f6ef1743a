"""Raising a kernel with its names scrambled, and comparing the graph's answer with the kernel's."""

import warnings
from dataclasses import replace

import numpy as np

import treadle as td
from treadle import dtype as dt
from treadle import te
from treadle.analysis.accesses import written_buffers
from treadle.interpreter.scalars import size_of
from treadle.ir.expr import Buffer
from treadle.ir.graph import KernelCall, OpCall
from treadle.ir.stmt import Allocate, Block, For
from treadle.ir.visit import map_statements, replace_buffers, walk, with_fresh_definitions

DECOYS = ("matmul", "conv2d", "T_softmax", "T_add", "pool_max", "T_reshape", "pad")


def scrambled(func, seed=0):
    """The same computation, with misleading names and tags in place of its own."""
    rng = np.random.default_rng(seed)

    def decoy():
        return f"{rng.choice(DECOYS)}_{rng.integers(1 << 30)}"

    body = with_fresh_definitions(func.body)
    for stmt in walk(body):
        for holder in stmt.axes if isinstance(stmt, Block) else [stmt] if isinstance(stmt, For) else []:
            holder.var.name = decoy()
    allocated = (stmt.buffer for stmt in walk(body) if isinstance(stmt, Allocate))
    buffers = {old: Buffer(decoy(), old.shape, old.dtype, old.scope) for old in (*func.buffers, *allocated)}
    body = map_statements(
        replace_buffers(body, buffers),
        lambda stmt: replace(stmt, name=decoy(), annotations={"tag": decoy()}) if isinstance(stmt, Block) else stmt,
    )
    return td.PrimFunc(tuple(buffers.get(param, param) for param in func.params), body, {"fused_ops": (decoy(),)})


def calls(mod):
    """The operators of a raised module in order, with "call_tir" for each kernel."""
    found = (binding.call for binding in mod["main"].bindings)
    return [c.op.name if isinstance(c, OpCall) else "call_tir" for c in found if isinstance(c, OpCall | KernelCall)]


def attributes(mod, op):
    (call,) = (b.call for b in mod["main"].bindings if isinstance(b.call, OpCall) and b.call.op.name == op)
    return dict(call.attrs)


def arguments(func, sizes=None, seed=0):
    """Random inputs and zeroed results. Integers are 0 or 1, so that they are good indices too."""
    rng, results = np.random.default_rng(seed), written_buffers(func.body)
    known = {var: (sizes or {})[var.name] for var in func.sizes}
    arrays = []
    for param in func.params:
        if not isinstance(param, Buffer):
            arrays.append(known[param])
            continue
        shape = [size_of(size, known) for size in param.shape]
        data = rng.standard_normal(shape, "float32") if param.dtype in dt.FLOATS else rng.integers(0, 2, shape)
        arrays.append(np.array(np.zeros(shape) if param in results else data, dt.to_numpy(param.dtype)))
    return arrays


def both_answers(func, mod, arrays, native=False):
    """The results of the raised module and those of the function, in pairs."""
    results = written_buffers(func.body)
    inputs = [np.asarray(x) for p, x in zip(func.params, arrays) if not any(p is result for result in results)]
    found = td.compile(mod, threads=1)(*inputs) if native else td.interpret(mod, *inputs)
    td.build(func)(*arrays) if native else td.interpret(func, *arrays)
    wanted = [x for p, x in zip(func.params, arrays) if any(p is result for result in results)]
    return list(zip(found if isinstance(found, tuple) else [found], wanted, strict=True))


def raised(source, sizes=None, native=False):
    """The raised module, once it is seen to be well formed and to give the same answer."""
    func = source if isinstance(source, td.PrimFunc) else te.create_prim_func(source)
    with warnings.catch_warnings(record=True, action="always") as reports:
        mod = td.raise_to_graph(scrambled(func))
    assert bool(reports) == ("call_tir" in calls(mod))
    td.verify(mod)
    for found, wanted in both_answers(func, mod, arguments(func, sizes), native):
        assert found.dtype == wanted.dtype
        tolerance = 1e-2 if wanted.dtype.itemsize == 2 else 1e-4
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), tolerance, tolerance, strict=True)
    return mod
