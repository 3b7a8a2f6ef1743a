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
from treadle.ir.graph import Binding, Constant, Graph, KernelCall, Value
from treadle.ir.stmt import PrimFunc


def run_graph(graph: Graph, functions: Mapping[str, Any], inputs: Sequence[Any]) -> tuple[np.ndarray, ...]:
    arrays, sizes = bind(graph.params, inputs)
    arrays = {param: np.require(array, array.dtype.newbyteorder("="), ["C", "A"]) for param, array in arrays.items()}
    for requirement in graph.requirements:
        if not size_of(requirement.condition, sizes):
            raise failure(requirement, [size_of(value, sizes) for value in requirement.values])

    def array_of(value: Value) -> np.ndarray:
        return value.numpy() if isinstance(value, Constant) else arrays[value]

    outputs = set(graph.outputs)
    for binding in graph.bindings:
        try:
            arrays.update(zip(binding.results, _run(binding, list(map(array_of, binding.call.args)), functions, sizes)))
        except InputError as error:
            raise InputError(f"in {', '.join(binding.sources) or binding.results[0].name}: {error}") from None
        for arg in binding.call.args:
            if graph.consumers[arg][-1] is binding and arg not in outputs:
                arrays.pop(arg, None)
    return tuple(array_of(output).copy() for output in graph.outputs)


def _run(
    binding: Binding, args: list[np.ndarray], functions: Mapping[str, Any], sizes: Mapping[Var, int]
) -> Sequence[np.ndarray]:
    call = binding.call
    shapes = [[size_of(size, sizes) for size in result.shape] for result in binding.results]
    if any(size < 0 for shape in shapes for size in shape):
        raise InputError(f"the inputs are too small: a result would have shape {shapes[0]}")
    if not isinstance(call, KernelCall):
        return evaluate(call, args, sizes)
    func = functions.get(call.kernel)
    if not isinstance(func, PrimFunc):
        raise ScriptError(f"the module has no PrimFunc named {call.kernel!r}")
    results = [undefined(shape, result.dtype) for shape, result in zip(shapes, binding.results)]
    tensors, scalars = [*args, *results], [size_of(size, sizes) for size in call.sizes]
    if (len(tensors), len(tensors) + len(scalars)) != (len(func.buffers), len(func.params)):
        raise ScriptError(f"the call of {call.kernel} does not match its {len(func.params)} parameters")
    run_func(func, [(tensors if isinstance(param, Buffer) else scalars).pop(0) for param in func.params])
    return results
