"""Mutated traces in JSON. One that is accepted must leave the answer as it was."""

import json
from collections import Counter
from random import Random

from support.random_schedules import check_sequence
from support.schedule_programs import assert_same_answers

import treadle as td
from fuzz.mutation import LARGE_NUMBERS, mutated_json, showing

_MUTANTS = 40


def check(seed):
    random, source = Random(seed), check_sequence(seed, Counter(), Counter(), native=False, thorough=False)
    original, seen = source.original["main"], {source.mod.script()}
    for _ in range(_MUTANTS):
        data, sch = mutated_json(random, source.trace.simplified().as_json()), td.Schedule(original, seed=0)
        with showing((original.script(), data)):
            try:
                trace = td.Trace.from_json(data)
                compile(str(trace), "trace", "exec")
                trace.apply_to_schedule(sch)
                td.Trace.from_json(json.loads(json.dumps(sch.trace.as_json())))
                if (text := sch.mod.script()) in seen:
                    yield "the same schedule"
                elif any(str(abs(number))[:-1] in json.dumps(data) for number in LARGE_NUMBERS):
                    td.build(sch.mod)  # it would rightly take long to run
                    yield "compiled"
                else:
                    seen.add(text)
                    assert_same_answers(original, sch.mod["main"], all(step.name != "bind" for step in trace))
                    yield "right"
            except (td.ScheduleError, td.TargetError, td.UnsupportedError):
                yield "refused"
