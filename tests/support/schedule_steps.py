"""Starting a schedule in a test, and checking that a step keeps the answer or is refused."""

import json

import pytest

import treadle as td
from support.schedule_programs import PROGRAMS, assert_same_answers, program


def start(*source):
    return td.Schedule(program(*PROGRAMS.get(source[0], source)), debug_mask="all")


def check(sch):
    assert_same_answers(sch.original["main"], sch.mod["main"])


def refused(sch, reason, primitive, *args, **kwargs):
    """Returns the message, having checked that it is complete and that the schedule is as it was."""
    mod, trace = sch.mod, str(sch.trace)
    with pytest.raises(td.ScheduleError, match=reason) as caught:
        getattr(sch, primitive)(*args, **kwargs)
    assert sch.mod is mod and str(sch.trace) == trace
    first, *_, advice = str(caught.value).splitlines()
    assert first.startswith(f"cannot {primitive}") and advice[0].isupper()
    return str(caught.value)


def two_stages(consumer, producer="block B(i: 6) S: B[vi] = A[vi] + 1"):
    return start("A[6] D[6]", "B[6]", f"{producer}\n{consumer}")


def replayed(sch):
    """Returns the scheduled function, having checked that its script and its stored trace both give it again."""
    func, again = sch.mod["main"], td.Schedule(sch.original)
    td.Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))).apply_to_schedule(again)
    assert td.structural_equal(again.mod["main"], func) and td.structural_equal(td.parse(func.script()), func)
    return func
