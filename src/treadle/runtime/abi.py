"""The calling convention that generated code and the runtime share.

Every function is `i32 f(ptr context, ptr workspace, ptr args)`, and returns 0 on success. `args` has an 8-byte slot
for each parameter (an address, an i64 or a double), then one for each implicit size.

Saved models have all of this compiled in, and must run in every later release. So a field of the context is never
moved, removed or given another meaning, and new ones go at the end.
"""

import re

ALIGNMENT = 64
"""Of the workspace, of every tensor in it, and of every weight."""

CONTEXT_FIELDS = (
    # i32 (ptr context, ptr task, ptr closure, i64 count): covers [0, count) with calls of
    # i32 task(ptr context, ptr closure, i64 begin, i64 end, i64 thread_index). It is never nested.
    "parallel",
    # i32 (ptr context, ptr function, ptr workspace, ptr args, i64 call_index): how a host function calls a kernel.
    "launch",
    # Greater than every thread_index.
    "threads",
    # A failed check leaves its NUL-terminated UTF-8 message and the values for {0}, {1} and {2}, and returns 1.
    "error_message",
    "error_value0",
    "error_value1",
    "error_value2",
    # The launch that is running or has failed; else -1.
    "call_index",
    # Null, or two i64 for each call_index, to which a launch adds the nanoseconds that it took, and 1.
    "times",
    # i32 (ptr context, i64 block, i64 bytes, ptr result): stores in `result` the address of that many aligned bytes.
    # They last until the same block is allocated again, in this call or a later one.
    "allocate",
    # For `allocate`: the address and the capacity of each block, at first both 0.
    "blocks",
    # `allocate` raises it to the bytes that it is asked for.
    "largest_block",
)
"""The context's fields, of 8 bytes each."""


def symbol(name: str) -> str:
    """The C identifier of a function. Different names have different symbols.

    Any character but a letter or digit becomes `_X<code point>_`. So does an underscore that an X follows.
    """
    return "treadle_" + re.sub(r"[^A-Za-z0-9_]|_(?=X)", lambda found: f"_X{ord(found[0]):x}_", name)
