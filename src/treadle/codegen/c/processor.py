"""C for a processor that runs the loops itself: with OpenMP and vector types if asked, and a device's own memories."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from treadle.codegen.c.dialect import Dialect, short_name
from treadle.codegen.c.functions import CFunction, print_function
from treadle.codegen.c.names import Names
from treadle.codegen.c.syntax import Code, infix
from treadle.codegen.c.vectors import VectorStatements, vector_body
from treadle.errors import TargetError
from treadle.ir.expr import Buffer, Call, DataVar, Expr, Var, static
from treadle.ir.stmt import Allocate, Assert, Body, For, Let, LoopKind, PrimFunc
from treadle.ir.visit import walk
from treadle.lowering.kernel.workspace import allocated_bytes
from treadle.runtime.abi import ALIGNMENT

_MOST_COPIES = 256
"""Past this many copies of a body, an unrolled loop stays a loop."""
_MOST_VECTORS = 16
_ORDINARY_SCOPES = ("global", "local", "shared")

_OPENMP = """\
#ifdef _OPENMP
#include <omp.h>
#else
#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#define omp_get_thread_num() 0
#define omp_get_max_threads() 1
#endif"""

_NO_CONTRACTION = """\
/* A product is rounded before it is added to anything, except where the code says otherwise. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif"""

_FMULADD = """\
#if defined(FP_FAST_FMA{suffix}) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define {name} {fma}
#else
#define {name}(a, b, c) ((a) * (b) + (c))
#endif"""

_FLOAT_MODE = """\
/* OpenMP's threads round, and flush subnormal numbers, as their caller does. They are shared, so they change back. */
#include <fenv.h>
static inline fenv_t td_swap_float_mode(const fenv_t *mode) {
    fenv_t old;
    fegetenv(&old);
    if (mode) fesetenv(mode);
    return old;
}"""

_PREFETCH = (
    "#define td_prefetch(address, bytes) __builtin_prefetch((const void *)((uintptr_t)(address) + (bytes)), 0, 2)"
)

_MEMORY = """\
/* The address of the device's scope "{scope}". Unless its header defines that, ordinary memory stands in. */
#ifndef {macro}
static _Thread_local _Alignas({alignment}) char td_{macro}[{size}];
#define {macro} td_{macro}
#endif"""


@dataclass(frozen=True)
class Options:
    """With `vector_bits` of 0 there are no vector types. `scopes` has the size of each of the `device`'s memories."""

    vector_bits: int = 0
    openmp: bool = False
    device: str = ""
    headers: tuple[str, ...] = ()
    scopes: Mapping[str, int | None] = field(default_factory=dict)


class ProcessorDialect(Dialect):
    def __init__(self, options: Options) -> None:
        super().__init__(options.headers)
        self.options = options
        self.macros = {scope: _macro(f"{options.device}_{scope}") for scope in options.scopes}
        if len(set(self.macros.values())) < len(self.macros):
            raise TargetError(f"the scopes {', '.join(self.macros)} must differ in their letters or digits")
        self.reserved = self.reserved | set(self.macros.values())
        self.peaks: dict[str, int] = {}
        """The most bytes that any function needs of each of the device's memories."""
        self.define("contraction", _NO_CONTRACTION)

    def function(self, name: str, func: PrimFunc, read_only: Iterable[Buffer] = ()) -> CFunction:
        return print_function(name, func, self, _ProcessorStatements, tuple(read_only))

    def source(self, functions: Iterable[str]) -> str:
        functions = list(functions)
        for scope, size in self.peaks.items():
            macro = self.macros[scope]
            self.define(macro, _MEMORY.format(scope=scope, macro=macro, alignment=ALIGNMENT, size=max(size, 1)))
        return super().source(functions)

    def math(self, op: str, dtype: str) -> str:
        if op != "fmuladd":
            return super().math(op, dtype)
        name, suffix = f"td_fmuladd_{short_name(dtype)}", "F" * (dtype == "float32")
        return self.define(name, _FMULADD.format(name=name, suffix=suffix, fma=super().math("fma", dtype)))

    def parallel(self) -> str:
        """The pragma of the region around a parallel loop."""
        self.define("openmp", _OPENMP)
        self.define("td_float_mode", _FLOAT_MODE)
        return "#pragma omp parallel"

    def call(self, call: Call, args: list[str]) -> str:
        if self.options.openmp and call.op in ("thread_index", "thread_count"):
            self.define("openmp", _OPENMP)
            function = "omp_get_thread_num" if call.op == "thread_index" else "omp_get_max_threads"
            return f"({self.scalar(call.dtype)}){function}()"
        return super().call(call, args)

    def prefetch(self) -> str | None:
        return self.define("td_prefetch", _PREFETCH) if self.options.vector_bits else None


def _macro(name: str) -> str:
    macro = re.sub(r"[^A-Z0-9]+", "_", name.upper())
    return macro if macro[0].isalpha() else f"DEVICE_{macro}"


class _ProcessorStatements(VectorStatements):
    dialect: ProcessorDialect

    def __init__(self, dialect: ProcessorDialect, names: Names) -> None:
        super().__init__(dialect, names)
        self._options = dialect.options
        self._copies, self._is_parallel = 1, False
        self._taken = dict.fromkeys(dialect.options.scopes, 0)

    def body(self, body: Body) -> None:
        """A device's memory is laid out like a stack."""
        taken = dict(self._taken)
        super().body(body)
        self._taken = taken

    def allocate(self, buffer: Buffer, offset: Expr | None) -> None:
        scope, scopes, device = buffer.scope, self._options.scopes, self._options.device
        if scope not in scopes:
            if scopes and scope.partition(".")[0] not in _ORDINARY_SCOPES:
                known = ", ".join((*scopes, *_ORDINARY_SCOPES[:2]))
                raise TargetError(
                    f"{buffer.name} is in {scope!r}, which {device} does not have; its scopes are {known}"
                )
            return super().allocate(buffer, offset)
        start, size, capacity = self._taken[scope], static(allocated_bytes(buffer)), scopes[scope]
        if size is None or (capacity is not None and start + size > capacity):
            need = "an amount that varies" if size is None else f"{start + size} bytes of its {capacity}"
            raise TargetError(
                f"with {buffer.name}, the scope {scope!r} of {device} would hold {need}; "
                "use compute_at to keep one tile there at a time"
            )
        self._taken[scope] += size
        self.dialect.peaks[scope] = max(self.dialect.peaks.get(scope, 0), start + size)
        base = Code(f"(char *)({self.dialect.macros[scope]})")
        return self.point(buffer, infix("+", base, Code(str(start))) if start else base)

    def unrolling(self, count: int, is_vector: bool) -> str | None:
        fits = 1 < count <= _MOST_VECTORS if is_vector else 1 < count <= _MOST_COPIES // self._copies
        return f"#pragma GCC unroll {count}" if fits and self._options.vector_bits else None

    def loop(self, loop: For) -> None:
        count, bits = static(loop.extent), self._options.vector_bits
        if loop.kind is LoopKind.PARALLEL and self._can_share(loop):
            self._parallel(loop)
        elif loop.kind is LoopKind.VECTORIZED and bits and count and (body := vector_body(loop, self.known)):
            if rest := self.vector_loop(loop, body, bits):
                self._unrolled(rest)
        elif loop.kind is LoopKind.UNROLLED:
            self._unrolled(loop)
        else:
            super().loop(loop)

    def _unrolled(self, loop: For) -> None:
        count = static(loop.extent) or 0
        pragma, copies = self.unrolling(count, is_vector=False), self._copies
        self._copies *= count if pragma else 1
        with self.counting(loop, pragma):
            self.body(loop.body)
        self._copies = copies

    def _can_share(self, loop: For) -> bool:
        """Threads cannot each have their own part of a device's memory."""
        scopes = (stmt.buffer.scope for stmt in walk(loop.body) if isinstance(stmt, Allocate))
        return self._options.openmp and not self._is_parallel and self._options.scopes.keys().isdisjoint(scopes)

    def _parallel(self, loop: For) -> None:
        """Nothing may leave an OpenMP loop early, so a failure ends only its own iteration."""
        pragma, leave, flag, label = self.dialect.parallel(), self.leave, "", ""
        if any(isinstance(stmt, Assert) for stmt in walk(loop.body)):
            flag, label = self.names.bind(object(), "failed"), self.names.fresh("next")
            self.line(f"int {flag} = 0;")
            pragma, self.leave = f"{pragma} reduction(| : {flag})", f"{flag} = 1; goto {label};"
        bounds: dict[Expr, Var] = {x: DataVar("bound") for x in (loop.start, loop.extent) if not x.pure}
        for value, var in bounds.items():  # each thread would read them, perhaps after another has written
            self.statement(Let(var, value))
        loop = replace(loop, start=bounds.get(loop.start, loop.start), extent=bounds.get(loop.extent, loop.extent))
        callers, own = (self.names.bind(object(), name) for name in ("callers_mode", "own_mode"))
        self._is_parallel = True
        for line in (f"const fenv_t {callers} = td_swap_float_mode(0);", pragma, "{"):
            self.line(line)
        with self.block():
            self.line(f"const fenv_t {own} = td_swap_float_mode(&{callers});")
            with self.counting(loop, "#pragma omp for schedule(guided) nowait"):
                self.body(loop.body)
                if flag:
                    self.line(f"{label}:;")
            self.line(f"td_swap_float_mode(&{own});")
        self.line("}")
        self._is_parallel, self.leave = False, leave
        if flag:
            self.line(f"if ({flag}) {leave}")

    def fail(self, message: str, values: list[str]) -> None:
        if self._is_parallel:
            self.line("#pragma omp critical")
        super().fail(message, values)
