"""Running a graph function: its operators a stage at a time, and its kernels one statement at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import InputError, ScriptError
from treadle.interpreter.arguments import bind, failure
from treadle.interpreter.bulk import evaluate
from treadle.interpreter.scalars import size_of, undefined
from treadle.interpreter.sequential import run_func
from treadle.ir.expr import Buffer, Var
from treadle.ir.graph import (
    IN_PLACE,
    LARGEST_SIZE,
    Binding,
    Constant,
    Graph,
    IfCall,
    KernelCall,
    OpCall,
    RegionCall,
    SizeCall,
    Value,
)
from treadle.ir.stmt import Assert, PrimFunc
from treadle.runtime.signature import fresh_seed


def run_graph(graph: Graph, functions: Mapping[str, Any], inputs: Sequence[Any]) -> tuple[np.ndarray, ...]:
    arrays, sizes = bind([param for param in graph.params if param is not graph.seed], inputs)
    if graph.seed:
        arrays[graph.seed] = fresh_seed()
    native = [np.require(array, array.dtype.newbyteorder("="), ["C", "A"]) for array in arrays.values()]
    return tuple(output.copy() for output in _run_region(graph, native, functions, sizes))


def _run_region(
    graph: Graph, inputs: Sequence[np.ndarray], functions: Mapping[str, Any], enclosing: Mapping[Var, int]
) -> list[np.ndarray]:
    arrays, sizes = dict(zip(graph.params, inputs)), dict(enclosing)
    requirements = graph.by_last_size(graph.requirements)
    _check(requirements[None], sizes)

    def array_of(value: Value) -> np.ndarray:
        return value.numpy() if isinstance(value, Constant) else arrays[value]

    outputs = set(graph.outputs)
    for binding in graph.bindings:
        call, args = binding.call, list(map(array_of, binding.call.args))
        if isinstance(call, SizeCall):
            size = sizes[call.size] = int(args[0])
            if not 0 <= size <= LARGEST_SIZE:
                raise InputError(f"the size {call.size.name} is {size}, but must be from 0 to {LARGEST_SIZE}")
            _check(requirements[call.size], sizes)
        elif isinstance(call, IfCall):
            arrays.update(zip(binding.results, _run_region(call.regions[0 if args[0] else 1], args, functions, sizes)))
        elif isinstance(call, RegionCall):
            while args[0]:
                args[: call.carried] = _run_region(call.regions[0], args, functions, sizes)
            arrays.update(zip(binding.results, args))
        else:
            try:
                arrays.update(zip(binding.results, _run(binding, call, args, functions, sizes)))
            except InputError as error:
                raise InputError(f"in {', '.join(binding.sources) or binding.results[0].name}: {error}") from None
        for arg in call.args:
            if graph.consumers[arg][-1] is binding and arg not in outputs:
                arrays.pop(arg, None)
    return list(map(array_of, graph.outputs))


def _check(requirements: Sequence[Assert], sizes: Mapping[Var, int]) -> None:
    for requirement in requirements:
        if not size_of(requirement.condition, sizes):
            raise failure(requirement, [size_of(value, sizes) for value in requirement.values])


def _run(
    binding: Binding,
    call: OpCall | KernelCall,
    args: list[np.ndarray],
    functions: Mapping[str, Any],
    sizes: Mapping[Var, int],
) -> Sequence[np.ndarray]:
    shapes = [[size_of(size, sizes) for size in result.shape] for result in binding.results]
    if any(size < 0 for shape in shapes for size in shape):
        raise InputError(f"the inputs are too small: a result would have shape {shapes[0]}")
    if not isinstance(call, KernelCall):
        return evaluate(call, args, sizes)
    func = functions.get(call.kernel)
    if not isinstance(func, PrimFunc):
        raise ScriptError(f"the module has no PrimFunc named {call.kernel!r}")
    results = [undefined(shape, result.dtype) for shape, result in zip(shapes, binding.results)]
    if func.attrs.get(IN_PLACE):
        results[0] = args[0].copy()
    tensors, scalars = [*args, *results], [size_of(size, sizes) for size in call.sizes]
    if (len(tensors), len(tensors) + len(scalars)) != (len(func.buffers), len(func.params)):
        raise ScriptError(f"the call of {call.kernel} does not match its {len(func.params)} parameters")
    run_func(func, [(tensors if isinstance(param, Buffer) else scalars).pop(0) for param in func.params])
    return results
