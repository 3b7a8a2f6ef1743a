"""Taking one kernel from its loops to an object file, and to the code that packs its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property

from treadle.driver.backends import backend_for
from treadle.driver.manifest import UnitRecord
from treadle.driver.scheduling import Scheduler
from treadle.ir.expr import Buffer
from treadle.ir.graph import IN_PLACE, UPDATES
from treadle.ir.stmt import PrimFunc
from treadle.lowering.graph.host import host_for_func
from treadle.lowering.kernel.hoist import Hoisted, hoist_constants, reversed_copy
from treadle.runtime.program import Program
from treadle.runtime.signature import Signature
from treadle.schedules import Report
from treadle.scheduling.trace import Trace
from treadle.target import Target


@dataclass(frozen=True)
class Job:
    """The first `arg_count` buffers are arguments, and the parameters at the positions `constants` are constant."""

    name: str
    func: PrimFunc
    constants: tuple[int, ...]
    arg_count: int


@dataclass(frozen=True)
class Code:
    """An object file, which may still be in the making."""

    source: bytes | Future[bytes]

    def object_file(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else self.source.result()

    def __reduce__(self) -> tuple[type[Code], tuple[bytes]]:
        return Code, (self.object_file(),)


@dataclass(frozen=True)
class Unit:
    """A compiled function. `interface` has its parameters and the size of its workspace."""

    record: UnitRecord
    code: Code
    interface: PrimFunc


@dataclass(frozen=True)
class Packing:
    """How a unit's arguments are made from a call's, which are numbered by their positions.

    `prepare` takes the constants `sources` and fills arrays like `prepared`. The unit takes those, then `kept`.
    `unpackers` has, for each prepared array that is a plain copy, its source and the script that reverses the copy.
    """

    prepare: tuple[Code, Signature] | None
    sources: Mapping[int, Buffer]
    prepared: Sequence[Buffer]
    kept: Sequence[int]
    unpackers: Mapping[Buffer, tuple[int, str]]
    threads: int

    @cached_property
    def native(self) -> Program | None:
        if self.prepare is None:
            return None
        code, signature = self.prepare
        return backend_for(Target()).program([code.object_file()], signature, self.threads)


def compile_unit(job: Job, scheduler: Scheduler, compiler: Executor) -> tuple[Unit, Packing]:
    """The native compiler runs on `compiler`, so that the next kernel can be scheduled meanwhile."""
    name, func, constants = job.name, job.func, job.constants
    sch, origin, report = scheduler.schedule(func, constants)
    backend = backend_for(scheduler.target)
    scheduled = sch.mod["main"]
    hoisted = hoist_constants(scheduled, constants)
    lowered = backend.lower(hoisted.kernel)
    attrs = {key: lowered.attrs[key] for key in ("workspace", IN_PLACE, UPDATES) if key in lowered.attrs}
    interface = PrimFunc(lowered.params, (), attrs)
    record = unit_record(name, origin, constants, interface, sch.trace, report)
    unit = Unit(record, Code(compiler.submit(backend.translate({name: lowered}))), interface)
    return unit, _packing(hoisted, scheduled.buffers[: job.arg_count], scheduler.threads, compiler)


def unit_record(
    name: str, origin: str, constants: Sequence[int], interface: PrimFunc, trace: Trace, report: Report
) -> UnitRecord:
    trace = trace.simplified()
    return UnitRecord(
        name=name,
        origin=origin,
        constants=list(constants),
        interface=interface.script(wrap=False),
        trace=trace.as_json(),
        printed=str(trace),
        rule=report.rule,
        warnings=list(report.warnings),
        choices={key: (choice.value, choice.options) for key, choice in report.choices.items()},
        cost=report.cost,
    )


def _packing(hoisted: Hoisted, args: Sequence[Buffer], threads: int, compiler: Executor) -> Packing:
    unpackers = {}
    for buffer in hoisted.prepared:
        undo = reversed_copy(hoisted.nests[buffer])
        if undo is not None and undo.buffers[1] in hoisted.sources:
            unpackers[buffer] = args.index(undo.buffers[1]), undo.script(wrap=False)
    kept = [index for index, buffer in enumerate(args) if buffer in hoisted.kernel.params]
    sources = {args.index(source): source for source in hoisted.sources}
    prepare = None if hoisted.prepare is None else _compile_for_here(hoisted.prepare, compiler)
    return Packing(prepare, sources, hoisted.prepared, kept, unpackers, threads)


def _compile_for_here(prepare: PrimFunc, compiler: Executor) -> tuple[Code, Signature]:
    """It runs on this machine, whatever the model is compiled for. Optimizing it would cost more than it saved."""
    backend = backend_for(Target())
    host = host_for_func(backend.lower(prepare), "prepare")
    return Code(compiler.submit(backend.translate(host.functions, optimize=False))), host.signature
