"""The process's one thread pool, which is written in LLVM IR (pool.ll) so that its workers never enter Python."""

import ctypes
import os
from functools import cache
from importlib.resources import files
from string import Template

from treadle.runtime.abi import ALIGNMENT, CONTEXT_FIELDS
from treadle.runtime.cores import MAX_THREADS
from treadle.runtime.linker import Library
from treadle.runtime.native import compile_object
from treadle.target import Target

_SETTINGS = {
    "max_threads": MAX_THREADS,
    "chunks_per_thread": 256,
    "spin_nanoseconds": 300_000,  # a few times what it costs to wake a sleeper
    "alignment": ALIGNMENT,
    "context_bytes": 8 * len(CONTEXT_FIELDS),
    "futex": 202,  # x86-64 Linux's system call, and its operations on a futex private to the process
    "futex_wait": 128,
    "futex_wake": 129,
}


class Context(ctypes.Structure):
    """What generated code takes as its first argument. A call in flight has one to itself."""

    _fields_ = tuple((name, ctypes.c_int64) for name in CONTEXT_FIELDS)


def new_context(threads: int) -> Context:
    return Context(**_entry_points(), threads=threads)


@cache
def _entry_points() -> dict[str, int]:
    template = Template((files("treadle.runtime") / "pool.ll").read_text())
    text = template.substitute(_SETTINGS, **{name: index for index, name in enumerate(CONTEXT_FIELDS)})
    library = Library([compile_object(text, Target(isa="sse2"))])
    # Workers run this code until the process ends, so nothing need stop them at exit.
    library.keep_forever()
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(library.address("pool_forget_workers")))
    return {field: library.address(f"pool_{field}") for field in ("parallel", "launch", "allocate")}
