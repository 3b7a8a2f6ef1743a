"""The programs that test the schedule primitives, under random schedules: a hard test of reading loops."""

import warnings
from random import Random

import numpy as np
import pytest
from support.schedule_programs import PROGRAMS, program, random_pipeline, results

import treadle as td

UNTOUCHED = 113


def scheduled(func, random):
    sch = td.Schedule(func)
    for _ in range(random.randint(0, 8)):
        block = random.choice(sch.get_child_blocks(sch.get_block("root")) or [None])
        loops = sch.get_loops(block) if block else []
        others = [loop for other in sch.get_child_blocks(sch.get_block("root")) for loop in sch.get_loops(other)]
        if not loops:
            continue
        loop, start = random.choice(loops), random.randrange(len(loops))
        name, *arguments = random.choice(
            [
                ("split", loop, [None, random.randint(2, 3)]),
                ("fuse", *loops[start : start + 2]),
                ("reorder", *random.sample(loops, len(loops))),
                ("cache_read", block, 0, "global"),
                ("cache_write", block, 0, "global"),
                ("decompose_reduction", block, loop),
                ("rfactor", loop, 0),
                *[(name, block, random.choice(others)) for name in ("compute_at", "reverse_compute_at")] * 2,
            ]
        )
        try:
            getattr(sch, name)(*arguments)
        except td.ScheduleError:
            continue
    return sch.mod["main"]


def check_a_program(seed):
    """Whether it was raised whole. Either way the answers must agree."""
    random = Random(seed)
    listed = list(PROGRAMS.values())
    func = scheduled(random_pipeline(random) if seed % 2 else program(*listed[seed // 2 % len(listed)]), random)
    with warnings.catch_warnings(action="ignore"):
        mod = td.raise_to_graph(func)
    td.verify(mod)
    inputs = [param.name for param in mod["main"].params]

    def run(*arrays):
        named = {buffer.name: array for buffer, array in zip(func.buffers, arrays)}
        for name in named.keys() - set(inputs):
            named[name][...] = UNTOUCHED
        found = td.interpret(mod, *(named.get(name, np.array(7)) for name in inputs))
        td.interpret(func, *arrays)
        for name, value in zip(mod["main"].output_names, found if isinstance(found, tuple) else [found]):
            untouched = (named[name] == UNTOUCHED) & (value == 0) & (name not in inputs)
            np.testing.assert_allclose(value[~untouched], named[name][~untouched], 1e-6, err_msg=f"{func}\n{mod}")

    results(run, func, 7)
    return "not_raised" not in mod.attrs


@pytest.mark.parametrize("first", range(0, 80, 40))
def test_a_scheduled_program_keeps_its_answer(first):
    assert sum(map(check_a_program, range(first, first + 40))) >= 10
