"""A whole model as one C file that needs no runtime: its kernels, its host function and its public functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from string import Template

from treadle.codegen.c.functions import CFunction
from treadle.codegen.c.interface import Interface
from treadle.codegen.c.names import global_identifier
from treadle.codegen.c.processor import Options, ProcessorDialect
from treadle.codegen.c.syntax import called, string
from treadle.ir.expr import ZERO, Address, Call, Expr, Text, static
from treadle.ir.graph import LARGEST_SIZE
from treadle.ir.names import NameSupply
from treadle.ir.stmt import PrimFunc
from treadle.ir.visit import expressions_in, map_expressions
from treadle.runtime.abi import ALIGNMENT

_KERNEL = """\
/* Inlined into one function, the kernels would take far longer to compile. */
#ifdef __GNUC__
#define TD_KERNEL static __attribute__((noinline))
#else
#define TD_KERNEL static
#endif"""

_HEAP = Template("""\
/* Memory whose size depends on data comes from the rest of the arena. */
typedef struct {
    int64_t used, capacity;
    struct { int64_t offset, bytes; } blocks[$blocks];
} td_heap;

static int td_allocate(td_heap *heap, int64_t block, int64_t bytes, int64_t *offset, td_error *error) {
    if (bytes > heap->blocks[block].bytes) {
        const int is_last = heap->blocks[block].offset + heap->blocks[block].bytes == heap->used;
        if (!is_last) heap->blocks[block].offset = heap->used;
        heap->blocks[block].bytes = (bytes + $alignment - 1) / $alignment * $alignment;
        heap->used = heap->blocks[block].offset + heap->blocks[block].bytes;
    }
    *offset = heap->blocks[block].offset;
    if (heap->used <= heap->capacity) return 0;
    td_fail(error, "the arena needs at least {0} bytes for these inputs, but has {1}", heap->used, heap->capacity, 0);
    return 1;
}""")

_SEED = Template("""\
/* Each run takes its seed from ${NAME}_SEED(). Define that to repeat runs, or to use a source of your own. */
#ifndef ${NAME}_SEED
#include <stdatomic.h>
#include <time.h>
#if defined(__unix__) || defined(__APPLE__)
#include <unistd.h>
#define td_process() (uint64_t)getpid()
#else
#define td_process() (uintptr_t)&td_fresh_seed
#endif

static uint64_t td_fresh_seed(void) {
    static atomic_uint runs;
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    const uint64_t parts[] = {(uint64_t)now.tv_sec, (uint64_t)now.tv_nsec, td_process(), atomic_fetch_add(&runs, 1)};
    uint64_t seed = 0;
    for (int i = 0; i < 4; i++) seed = (seed ^ seed >> 32 ^ parts[i]) * 0xD6E8FEB86659FD93u;
    return seed;
}
#define ${NAME}_SEED() td_fresh_seed()
#endif""")

_FUNCTIONS = Template("""\
$measure_head {
    int64_t results[$results] = {0};
$measure_body
    return ${NAME}_OK;
}

$arena_head {
    ${name}_layout layout;
    return ${name}_measure($sizes&layout, NULL) ? 0 : layout.arena_bytes;
}

$run_head {
    ${name}_layout layout;
    if (${name}_measure($sizes&layout, error)) return ${NAME}_BAD_INPUT;
    if (arena_bytes < layout.arena_bytes) {
        td_fail(error, "the arena needs {0} bytes, but has {1}", (int64_t)layout.arena_bytes, (int64_t)arena_bytes, 0);
        return ${NAME}_SMALL_ARENA;
    }
$run_body
    return ${NAME}_OK;
}""")


def emit_model(
    interface: Interface, kernels: Mapping[str, PrimFunc], host: Mapping[str, PrimFunc], options: Options
) -> str:
    """`host` has the functions that the interface's signature names."""
    dialect = _StandaloneDialect(interface, options)
    calls = (expr for func in kernels.values() for expr in expressions_in(func.body) if isinstance(expr, Call))
    dialect.reserved |= {dialect.callee(call) for call in calls if call.op == "call_extern"}
    supply = NameSupply(dialect.reserved)
    for name, func in kernels.items():
        dialect.kernels[name] = dialect.function(supply.fresh(global_identifier(f"kernel_{name}")), func)

    signature = interface.signature
    main, measure = host[signature.name], host[signature.measure]
    outputs = {buffer for buffer, parameter in zip(main.buffers, signature.parameters) if parameter.is_written}
    graph = dialect.function(
        "run_graph", _without_idle_workspaces(main, dialect.kernels), read_only=set(main.buffers) - outputs
    )
    sizer = dialect.function("measure_graph", measure)
    weights = main.buffers[len(signature.parameters) + (1 if signature.takes_seed else 0) :]
    segments = [static(buffer.shape[0]) or 0 for buffer in weights]
    public = _FUNCTIONS.substitute(
        interface.fields(),
        results=1 + len(signature.computed),
        measure_body=_indented(_measure_body(interface, sizer)),
        run_body=_indented(_run_body(interface, graph, segments)),
    )
    own = [f"TD_KERNEL {kernel.text}" for kernel in dialect.kernels.values()]
    seed = [_SEED.substitute(interface.fields())] if signature.takes_seed else []
    return dialect.source([*own, f"static {sizer.text}", f"static {graph.text}", *seed, public])


def _without_idle_workspaces(main: PrimFunc, kernels: Mapping[str, CFunction]) -> PrimFunc:
    """A kernel that takes no workspace is passed none, and so what its address was made from counts as unused."""

    def rewrite(expr: Expr) -> Expr:
        match expr:
            case Call("call_kernel", (Text(name) as callee, _, *args)) if "workspace" not in kernels[name].extras:
                return expr.with_operands((callee, ZERO, *args))
        return expr

    return replace(main, body=map_expressions(main.body, rewrite))


def _indented(lines: Sequence[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _call(function: CFunction, args: Sequence[str], failure: str) -> str:
    extras = ({"workspace": "arena", "heap": "&heap"}.get(name, name) for name in function.extras)
    call = called(function.name, *args, *extras)
    return f"if ({call}) return {failure};" if function.can_fail else f"{call};"


def _measure_body(interface: Interface, sizer: CFunction) -> list[str]:
    refusal, lines = f"{interface.name.upper()}_BAD_INPUT", ["(void)error;"] * (not interface.sizes)
    for name, given in interface.sizes.items():
        message = string(f"the size {name} is {{0}}, but must be from 0 to {LARGEST_SIZE}")
        lines += [f"if ({given} < 0 || {given} > {LARGEST_SIZE}) {{", f"    td_fail(error, {message}, {given}, 0, 0);"]
        lines += [f"    return {refusal};", "}"]
    lines.append(_call(sizer, ["results", *interface.sizes.values()], refusal))
    lines.append(f"layout->arena_bytes = results[0] > 0 ? (size_t)results[0] : {ALIGNMENT};")
    values = interface.sizes | {name: f"results[{n}]" for n, name in enumerate(interface.signature.computed, 1)}
    for tensor in interface.tensors:
        for axis, size in enumerate(() if tensor.parameter.is_from_data else tensor.parameter.shape):
            lines.append(f"layout->{tensor.name}[{axis}] = {values[size] if isinstance(size, str) else size};")
    return lines


def _run_body(interface: Interface, graph: CFunction, segments: Sequence[int]) -> list[str]:
    prefix, before, after, args = interface.name.upper(), [], [], []
    for tensor in interface.tensors:
        if tensor.parameter.is_from_data:
            report, rank = f"td_{tensor.name}", len(tensor.parameter.shape)
            before.append(f"int64_t {report}[{1 + rank}] = {{0}};")
            after.append(f"*{tensor.name} = ({tensor.element} *)((char *)arena + {report}[0]);")
            after += (f"{tensor.shape}[{axis}] = {report}[{1 + axis}];" for axis in range(rank))
        args.append(f"td_{tensor.name}" if tensor.parameter.is_from_data else tensor.name)
    if interface.signature.takes_seed:
        args.append(f"&(const int64_t){{(int64_t)({prefix}_SEED())}}")
    starts = accumulate(segments[:-1], initial=0)
    args += (f"(const uint8_t *)weights + {start}" if start else "weights" for start in starts)
    failure = f"{prefix}_BAD_INPUT"
    if "heap" in graph.extras:
        used = f"(int64_t)(layout.arena_bytes + {ALIGNMENT - 1}) / {ALIGNMENT} * {ALIGNMENT}"
        before.append(f"td_heap heap = {{.used = {used}, .capacity = (int64_t)arena_bytes}};")
        failure = f"heap.used > heap.capacity ? {prefix}_SMALL_ARENA : {failure}"
    before += ["(void)arena;"] * ("workspace" not in graph.extras)
    return [*before, _call(graph, [*args, *interface.sizes.values()], failure), *after]


class _StandaloneDialect(ProcessorDialect):
    """The host function calls the `kernels` directly."""

    def __init__(self, interface: Interface, options: Options) -> None:
        super().__init__(options)
        self.kernels: dict[str, CFunction] = {}
        self.reserved |= interface.reserved
        self._blocks = interface.signature.blocks
        self.define("td_error", f'#include "{interface.name}.h"\n\ntypedef {interface.name}_error td_error;')
        self.failure("", [])  # the public functions need what this defines
        self.define("TD_KERNEL", _KERNEL)

    def callee(self, call: Call) -> str:
        return self.kernels[super().callee(call)].name if call.op == "call_kernel" else super().callee(call)

    def gives_status(self, call: Call) -> bool:
        return call.op == "call_kernel" and self.kernels[super().callee(call)].can_fail

    def call(self, call: Call, args: list[str]) -> str:
        match call:
            case Call("call_kernel", (Text(name), _, *operands)):
                kernel, passed = self.kernels[name], []
                for operand, arg, wanted in zip(operands, args[2:], kernel.types):
                    passed.append(f"({wanted}){arg}" if isinstance(operand, Address) else arg)
                extras = (f"(char *){args[1]}" if each == "workspace" else self.error() for each in kernel.extras)
                return called(kernel.name, *passed, *extras).text
        return super().call(call, args)

    def allocate_block(self, block: str, size: str, result: str) -> str:
        self.define("td_heap", _HEAP.substitute(blocks=self._blocks, alignment=ALIGNMENT))
        return f"td_allocate({self.parameter('heap', 'td_heap *heap')}, {block}, {size}, &{result}, {self.error()})"
