"""Drives the thread pool directly, with a task written in LLVM IR."""

import ctypes
from functools import cache

import numpy as np

from treadle.runtime.abi import CONTEXT_FIELDS
from treadle.runtime.linker import Library
from treadle.runtime.native import compile_object
from treadle.runtime.pool import new_context
from treadle.target import Target

# The closure is [visits, guards, failing iteration, total]. Each iteration counts a visit, unless `visits` is null.
# A task holds its thread's guard while it runs, and fails with 2 if that is taken or its index is too large.
TASK = f"""
define i32 @task(ptr %context, ptr %closure, i64 %begin, i64 %end, i64 %thread) {{
entry:
  %fields = load {{ptr, ptr, i64}}, ptr %closure
  %visits = extractvalue {{ptr, ptr, i64}} %fields, 0
  %guards = extractvalue {{ptr, ptr, i64}} %fields, 1
  %failing = extractvalue {{ptr, ptr, i64}} %fields, 2
  %total = getelementptr i64, ptr %closure, i64 3
  %length = sub i64 %end, %begin
  atomicrmw add ptr %total, i64 %length seq_cst
  %threads.at = getelementptr i64, ptr %context, i64 {CONTEXT_FIELDS.index("threads")}
  %threads = load i64, ptr %threads.at
  %guard = getelementptr i64, ptr %guards, i64 %thread
  %taken = atomicrmw xchg ptr %guard, i64 1 seq_cst
  %shared = icmp ne i64 %taken, 0
  %outside = icmp uge i64 %thread, %threads
  %wrong = or i1 %shared, %outside
  br i1 %wrong, label %broken, label %start
broken:
  ret i32 2
start:
  %skip = icmp eq ptr %visits, null
  br i1 %skip, label %done, label %loop
loop:
  %i = phi i64 [%begin, %start], [%next, %visit]
  %fails = icmp eq i64 %i, %failing
  br i1 %fails, label %fail, label %visit
visit:
  %at = getelementptr i64, ptr %visits, i64 %i
  atomicrmw add ptr %at, i64 1 seq_cst
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
fail:
  %value.at = getelementptr i64, ptr %context, i64 {CONTEXT_FIELDS.index("error_value0")}
  store i64 %i, ptr %value.at
  ret i32 1
done:
  store atomic i64 0, ptr %guard seq_cst, align 8
  ret i32 0
}}
"""
PARALLEL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64)


@cache
def library():
    return Library([compile_object(TASK, Target())])


def run(threads, count, failing=-1):
    """The status, each iteration's visits (none if there are very many), their total, and the context."""
    visits, guards = np.zeros(count if 0 < count < 10**6 else 0, np.int64), np.zeros(256, np.int64)
    closure = np.array([visits.ctypes.data if visits.size else 0, guards.ctypes.data, failing, 0], np.int64)
    context = new_context(threads)
    status = PARALLEL(context.parallel)(
        ctypes.addressof(context), library().address("task"), closure.ctypes.data, count
    )
    return status, visits, closure[3], context


def covers(threads, count):
    status, visits, total, _ = run(threads, count)
    return status == 0 and (visits == 1).all() and total == max(count, 0)
