"""The calling convention that generated code and the runtime share.

Every function is `i32 f(ptr context, ptr workspace, ptr args)`, and returns 0 on success. `args` has an 8-byte slot
for each parameter (an address, an i64 or a double), then one for each implicit size.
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
    # The latest launch.
    "call_index",
    # Null, or an i64 for each call_index, to which a launch adds the nanoseconds that it took.
    "times",
)
"""The context's fields, of 8 bytes each."""


def symbol(name: str) -> str:
    """The C identifier of a function. Different names have different symbols.

    Any character but a letter or digit becomes `_X<code point>_`. So does an underscore that an X follows.
    """
    return "treadle_" + re.sub(r"[^A-Za-z0-9_]|_(?=X)", lambda found: f"_X{ord(found[0]):x}_", name)
