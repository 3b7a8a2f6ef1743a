"""One engine running one program in its own process: engines.py ENGINE PROGRAM THREADS OUTPUTS.npz

It speaks as ../engine.py does. Its answer is that of a first run, on fresh inputs.
"""

import inspect
import os
import re
import sys
import warnings
from pathlib import Path

import arrays
import dialects
import loops
import numpy as np
from pipelines import PIPELINES

sys.path.append(str(Path(__file__).parent.parent))


def inputs_of(name):
    return (PIPELINES.get(name) or loops.PROGRAMS[name])[1]()


def in_place(function, name, inputs):
    """A call of a program of loops, which gives the arrays that hold its results."""
    return lambda: (function(*inputs), inputs[-loops.PROGRAMS[name][2] :])[1]


def treadle_function(name, inputs, threads=None):
    """The function, and all its arguments."""
    import treadle as td
    from treadle import te

    if name in PIPELINES:
        tensors = [te.placeholder(array.shape, name="image") for array in inputs]
        result = PIPELINES[name][0](dialects.TensorExpressions(), *tensors)
        return td.compile([*tensors, result], threads=threads), [
            *inputs,
            np.empty(list(map(int, result.shape)), "float32"),
        ]
    function = loops.PROGRAMS[name][0]
    body = inspect.getsource(function).partition("def ")[2].partition("\n")[2]
    body = re.sub(r"\bmath\.|\b(?=float32\()", "T.", body).replace("prange", "range")
    names = inspect.signature(function).parameters
    parameters = ", ".join(f'{each}: T.Buffer({array.shape}, "{array.dtype}")' for each, array in zip(names, inputs))
    return td.compile(td.parse(f"@T.prim_func\ndef {name}({parameters}):\n{body}"), threads=threads), inputs


def treadle(name, inputs, threads):
    function, arguments = treadle_function(name, inputs, threads)
    return (
        (lambda: (function(*arguments), arguments[-1:])[1]) if name in PIPELINES else in_place(function, name, inputs)
    )


def numba(name, inputs, threads):
    import numba

    numba.set_num_threads(threads)
    loops.prange, function = numba.prange, loops.PROGRAMS[name][0]
    return in_place(numba.njit(parallel="prange" in function.__code__.co_names)(function), name, inputs)


def with_arrays(xp, name):
    if name not in PIPELINES:
        return lambda *inputs: getattr(arrays, name)(xp, *inputs)
    return lambda *inputs: (PIPELINES[name][0](dialects.Arrays(xp), *map(dialects.Arrays.Stage, inputs)).array,)


def numpy(name, inputs, threads):
    return lambda: with_arrays(np, name)(*inputs)


def jax(name, inputs, threads):
    import jax

    function, placed = jax.jit(with_arrays(jax.numpy, name)), list(map(jax.numpy.asarray, inputs))
    return lambda: jax.block_until_ready(function(*placed))


def inductor(name, inputs, threads):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.set_num_threads(threads)
    tensors, traced = list(map(torch.from_numpy, inputs)), with_arrays(torch, name)
    function = torch.compile(make_fx(traced, tracing_mode="fake")(*tensors))
    return lambda: function(*tensors)


def halide(autoscheduler, name, inputs, threads):
    os.environ["HL_NUM_THREADS"] = str(threads)
    warnings.filterwarnings("ignore", "The floating-point value")
    e = dialects.Halide()
    hl, parameters = e.hl, [e.hl.ImageParam(e.hl.Float(32), array.ndim) for array in inputs]
    for parameter, array in zip(parameters, inputs):
        parameter.set(hl.Buffer(array))
        parameter.set_estimates([hl.Range(0, size) for size in array.shape[::-1]])
    result = PIPELINES[name][0](e, *(e.Stage(each, array.shape) for each, array in zip(parameters, inputs)))
    result.func.set_estimates([hl.Range(0, size) for size in result.shape[::-1]])
    hl.load_plugin(str(next(Path(hl.install_dir()).rglob(f"libautoschedule_{autoscheduler.lower()}.so"))))
    pipeline, target, output = hl.Pipeline(result.func), hl.get_host_target(), np.empty(result.shape, "float32")
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, {"parallelism": str(threads)}))
    pipeline.compile_jit(target)
    buffer = hl.Buffer(output)
    return lambda alive=inputs: (pipeline.realize(buffer, target), [output])[1]  # Halide only borrows the arrays


RUNNERS = {
    **{runner.__name__: runner for runner in (treadle, numba, numpy, jax, inductor)},
    "mullapudi": lambda *args: halide("Mullapudi2016", *args),
    "adams": lambda *args: halide("Adams2019", *args),
}

if __name__ == "__main__":
    from engine import serve

    engine, program, threads, outputs = sys.argv[1:]
    serve(lambda: RUNNERS[engine](program, inputs_of(program), int(threads)), outputs)
