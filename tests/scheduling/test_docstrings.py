"""The example in each primitive's docstring is what the primitive does, and keeps the answer."""

import inspect
import re
import runpy
import textwrap

import numpy as np
import pytest
from support.schedule_programs import results

import treadle as td
from treadle.script import T

STEPS = [name for name, method in inspect.getmembers(td.Schedule) if getattr(method, "is_step", False)]
PRIMITIVES = [name for name in STEPS if not name.startswith("get_") and name not in ("work_on", "enter_postproc")]
EXAMPLE = re.compile(r"^Before::\n(.*)^Step::\n(.*)^After::\n(.*)", re.MULTILINE | re.DOTALL)


def interpreted(func):
    return results(lambda *arrays: td.interpret(func, *arrays), func, 5)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_example(name, tmp_path):
    example = EXAMPLE.search(inspect.getdoc(getattr(td.Schedule, name)))
    assert example, f"the docstring of {name} must end with Before::, Step:: and After::"
    before, step, after = map(textwrap.dedent, example.groups())
    before, after = td.parse(before), td.parse(after)
    sch = td.Schedule(before, debug_mask="all")
    (path := tmp_path / "step.py").write_text(step)
    runpy.run_path(path, {"sch": sch, "td": td, "T": T})
    assert name in [each.name for each in sch.trace]
    assert td.structural_equal(sch.mod["main"], after), sch.mod["main"].script()
    assert not td.structural_equal(before, after)
    for got, wanted in zip(interpreted(after), interpreted(before)):
        if name == "online_softmax":  # the one step whose example cannot have exact sums
            np.testing.assert_allclose(got, wanted, rtol=1e-6)
        else:
            np.testing.assert_array_equal(got, wanted)
