"""The compiled model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from treadle.analysis.verifier import verify
from treadle.driver import cache
from treadle.driver.assembler import Assembler, Reused, kernel_calls
from treadle.driver.function import only_function, require_positive
from treadle.driver.kernels import ByKernel, Contents, Kernel, replay
from treadle.driver.manifest import parse_script
from treadle.driver.profile import KernelProfile, Profile, count_work
from treadle.driver.unit import Unit
from treadle.errors import InputError, ScheduleError
from treadle.ir.equality import structural_equal
from treadle.ir.expr import Const, Expr, Var
from treadle.ir.module import Module
from treadle.ir.stmt import PrimFunc
from treadle.ir.visit import substitute
from treadle.lowering.host import bind_sizes
from treadle.runtime.artifact import Artifact
from treadle.runtime.program import ALLOCATE, Call, Program
from treadle.runtime.signature import Signature
from treadle.schedule.schedule import Schedule

_NODES_IN_ERRORS = 6


class Model:
    """Native code and its weights. It never changes, and any number of threads may call it at once.

    Each of `inputs` and `outputs` has a `name`, a `dtype` and a `shape`, in which a symbolic size is its name.
    """

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self._contents = contents = Contents(artifact)
        self.target, self.threads = contents.target, threads
        self.kernels = ByKernel(Kernel(contents, record) for record in contents.manifest["kernels"])
        signature = Signature.from_json(contents.manifest["signature"])
        self.inputs = tuple(parameter for parameter in signature.parameters if not parameter.is_written)
        self.outputs = tuple(parameter for parameter in signature.parameters if parameter.is_written)
        self._input_names = [parameter.name for parameter in self.inputs]
        self._output_names = [parameter.name for parameter in self.outputs]
        labels = [_label(kernel) for kernel in self.kernels]
        self._program = Program(artifact.objects, signature, self.target, threads, artifact.weights, labels)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{p.name}: {p.dtype}[{', '.join(map(str, p.shape))}]" for p in side)
            for side in (self.inputs, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs}), {len(self.kernels)} kernels>"

    @property
    def mod(self) -> Module:
        """The module after the graph passes and before the default schedules."""
        return self._contents.mod

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """The outputs by name, in order. Those named in `out` are written to the arrays there, and the rest are new."""
        call = self._prepare(feeds, out)
        self._program.run(call)
        return dict(zip(self._output_names, call.given[len(self.inputs) :]))

    def __call__(self, *inputs: Any) -> Any:
        """Takes the inputs in order, and returns the one output or a tuple."""
        if len(inputs) != len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, {self._input_names}, not {len(inputs)}")
        call = self._program.prepare([*inputs, *[ALLOCATE] * len(self.outputs)])
        self._program.run(call)
        return call.given[-1] if len(self.outputs) == 1 else tuple(call.given[len(inputs) :])

    def profile(self, feeds: Mapping[str, Any], repeat: int = 9) -> Profile:
        """Each kernel's median time over `repeat` runs of the whole model, so with the caches as the model has them."""
        require_positive("repeat", repeat)
        call = self._prepare(feeds, None)
        nanoseconds = np.zeros((1 + repeat, len(self.kernels)), np.int64)
        for times in nanoseconds:
            self._program.run(call, times)
        medians = np.median(nanoseconds[1:], axis=0) / 1e9

        graph = self.mod["main"]
        dimensions = (
            pair for value, shape in zip(graph.params, call.layout.shapes) for pair in zip(value.shape, shape)
        )
        known: dict[Var, Expr] = {var: Const(size) for var, size in dimensions if isinstance(var, Var)}
        rows = []
        for kernel, (binding, step), seconds in zip(self.kernels, kernel_calls(graph), medians):
            sizes = bind_sizes(kernel.func, binding, (*step.args, *binding.results))
            work = count_work(kernel.func, {var: substitute(size, known) for var, size in sizes.items()})
            rows.append(KernelProfile(kernel.name, kernel.ops, float(seconds), *work))
        return Profile(rows)

    def with_kernel(self, name: str, schedule: Schedule | Module | PrimFunc) -> Model:
        """A model in which the kernel `name` is replaced. It shares the code and weights of all the others."""
        old: Kernel = self.kernels[name]
        source = schedule.mod if isinstance(schedule, Schedule) else schedule
        func = source[name] if isinstance(source, Module) and name in source else only_function(source)[1]
        mod = self.mod.with_func(name, func)
        if "fused_ops" not in func.attrs:
            mod = mod.with_func(name, func.with_attr("fused_ops", old.ops))
        verify(func)
        assembler = Assembler(mod, self.target, self.threads, reused=self._all_but(name))
        if isinstance(schedule, Schedule) and func.is_scheduled:
            # The trace is worth showing only if it is the whole way from the old function to the new.
            with suppress(ScheduleError):
                if structural_equal(replay(schedule.trace, old.func), func):
                    record = assembler.compiled[name][0].record
                    record["original"], record["trace"] = old.func.script(), schedule.trace.as_json()
        return Model(cache.store(None, lambda file: assembler.write(file, {})), self.threads)

    def _all_but(self, name: str) -> Reused:
        artifact, manifest = self._contents.artifact, self._contents.manifest
        records = zip(manifest["units"], artifact.objects[1:])
        units = [Unit(record, code, parse_script(record["interface"])) for record, code in records]
        kernels = {k["name"]: (k, units[k["unit"]]) for k in manifest["kernels"] if k["name"] != name}
        return Reused(kernels, self._contents.constants, artifact.weights)

    def _prepare(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None) -> Call:
        _require_names("feeds", feeds, "input", self._input_names)
        if missing := [name for name in self._input_names if name not in feeds]:
            raise InputError(f"the input {missing[0]!r} is missing; the model's inputs are {self._input_names}")
        outputs = [ALLOCATE] * len(self.outputs)
        if out is not None:
            _require_names("out", out, "output", self._output_names)
            # Of outputs that share a name, the last is the one that `run` returns.
            positions = {name: index for index, name in enumerate(self._output_names)}
            for name in out:
                outputs[positions[name]] = out[name]
        return self._program.prepare([*(feeds[name] for name in self._input_names), *outputs])


def _require_names(argument: str, arrays: Any, role: str, names: Sequence[str]) -> None:
    if not isinstance(arrays, dict | Mapping):
        raise InputError(f"{argument} must be a dict of arrays by name, not {type(arrays).__name__}; see {names}")
    for name in arrays:
        if name not in names:
            raise InputError(f"the model has no {role} named {name!r}; its {role}s are {names}")


def _label(kernel: Kernel) -> str:
    nodes = ", ".join(kernel.nodes[:_NODES_IN_ERRORS]) + (", ..." if len(kernel.nodes) > _NODES_IN_ERRORS else "")
    return f"in kernel {kernel.name}" + (f" (from {nodes})" if nodes else "")
