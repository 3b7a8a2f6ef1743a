"""A trace prints as Python, goes to and from JSON, and replays."""

import json
import runpy
import subprocess
import sys

import pytest
from support.schedule_programs import assert_same_answers, matmul

import treadle as td
from treadle.scheduling.trace import STEP_NAMES

VERSION_1 = """{"version": 1, "steps": [
  ["get_block", ["C"], {}, {"handle": "b0"}],
  ["get_loops", [{"handle": "b0"}], {}, [{"handle": "l1"}, {"handle": "l2"}, {"handle": "l3"}]],
  ["split", [{"handle": "l2"}], {"factors": [null, 4]}, [{"handle": "l4"}, {"handle": "l5"}]],
  ["cache_read", [{"handle": "b0"}, 1, "global"], {}, {"handle": "b6"}],
  ["transform_layout",
   [{"handle": "b6"}, ["write", 0], {"rank": 2, "indices": [["//", "i1", 4], "i0", ["%", "i1", 4]]}], {}, null],
  ["vectorize", [{"handle": "l5"}], {}, null]]}"""


@pytest.fixture
def sch():
    sch = td.Schedule(matmul())
    block = sch.get_block("C")
    _, lanes = sch.split(sch.get_loops(block)[1], factors=[None, 4])
    sch.transform_layout(sch.cache_read(block, 1, "global"), "B_global", lambda k, j: (j // 4, k, j % 4))
    sch.vectorize(lanes)
    return sch


def replayed(trace, func):
    other = td.Schedule(func)
    trace.apply_to_schedule(other)
    return other


def test_it_prints_as_python_that_takes_the_same_steps(sch, tmp_path):
    sch.transform_layout("B_global", ("write", 0), lambda a, b, c: (1 - a) * 20 + b * 4 + c)
    sch.get_child_blocks(sch.get_block("root"))
    sch.get_consumers("B_global")
    assert "_, j_1 = sch.split(j, factors=[None, 4])" in str(sch.trace)
    (path := tmp_path / "trace.py").write_text(str(sch.trace))
    runpy.run_path(path)["apply_trace"](other := td.Schedule(matmul()))
    assert td.structural_equal(other.mod, sch.mod)
    assert str(other.trace) == str(sch.trace)
    assert str(td.Schedule(matmul()).trace) == "def apply_trace(sch):\n    pass\n"


def test_the_stored_format(sch):
    data = sch.trace.as_json()
    assert data.pop("names")["l5"] == "j_1" and data == json.loads(VERSION_1)
    other = replayed(td.Trace.from_json(json.loads(VERSION_1)), matmul())
    assert td.structural_equal(other.mod, sch.mod)


def test_it_loads_before_any_schedule_exists():
    code = f"import json, treadle; assert len(treadle.Trace.from_json(json.loads({VERSION_1!r}))) == 6"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stored_trace_may_name_the_steps_and_nothing_else():
    assert {name for name in dir(td.Schedule) if hasattr(getattr(td.Schedule, name), "is_step")} == STEP_NAMES


def test_it_replays_on_other_sizes(sch):
    other = replayed(sch.trace, matmul(3, 9, 2))
    assert_same_answers(other.original["main"], other.mod["main"])


def test_it_says_when_it_does_not_fit(sch):
    fused = td.Schedule(matmul())
    fused.fuse(*fused.get_loops("C")[:2])
    with pytest.raises(td.ScheduleError, match="get_loops gave 2 handles, not 3"):
        replayed(sch.trace, fused.mod)


def test_it_keeps_a_copy_of_the_arguments():
    sch, factors = td.Schedule(matmul()), [None, 2]
    sch.split(sch.get_loops("C")[0], factors)
    factors[1] = 3
    assert "[None, 2]" in str(sch.trace)


@pytest.mark.parametrize(
    "step",
    [
        "split",
        ["split"],
        ["copy", [], {}, None],
        ["_commit", [], {}, None],
        [3, [], {}, None],
        ["get_block", "C", {}, None],
        ["get_block", [], {"not a name": 1}, None],
        ["get_block", ["C"], [], None],
        ["get_block", ["C"], {}, "b0"],
        ["get_block", ["C"], {}, {"handle": 0}],
        ["get_block", [[[[[[[1]]]]]]], {}, None],
        ["unroll", [{"handle": "l9"}], {}, None],
        ["transform_block_layout", ["C", {"rank": 3, "indices": [["**", "i0", 2]]}], {}, None],
        ["transform_block_layout", ["C", {"rank": 3, "indices": ["i7"]}], {}, None],
        ["transform_block_layout", ["C", {"rank": "3"}], {}, None],
    ],
)
def test_a_malformed_step(step):
    with pytest.raises(td.ScheduleError, match="not a valid trace"):
        td.Trace.from_json({"version": 1, "steps": [step]})


@pytest.mark.parametrize("data", [None, [], "trace", {}, {"version": 1}, {"version": 2, "steps": []}])
def test_malformed_data(data):
    with pytest.raises(td.ScheduleError, match=r"not a valid trace|has format 2"):
        td.Trace.from_json(data)


@pytest.mark.parametrize("name", ["sch", "for", "0 = 1\nraise", "", "float", "j"])
def test_any_name_prints_as_a_variable_of_its_own(name, sch):
    data = sch.trace.as_json()
    trace, scope = td.Trace.from_json(data | {"names": dict.fromkeys(data["names"], name)}), {}
    exec(str(trace), scope)
    scope["apply_trace"](other := td.Schedule(matmul()))
    assert td.structural_equal(other.mod, sch.mod)


def test_a_trace_under_the_names_of_tvm():
    sch = td.Schedule(matmul(8, 8, 4))
    i, j, _ = sch.get_loops(sch.get_block("C"))
    sch.get_block("root")
    sch.split(loop=i, factors=sch.sample_perfect_tile(i, 2, decision=[2, 4]))
    sch.enter_postproc()
    sch.vectorize(j)
    short = sch.trace.simplified(remove_postproc=True)
    assert [inst.kind.name for inst in short.insts] == ["GetBlock", "GetLoops", "SamplePerfectTile", "Split"]
    assert sch.trace.as_python()[-1] == "sch.vectorize(j)" and len(sch.trace.simplified()) == 6

    other, sample = td.Schedule(sch.original), sch.trace.insts[3]
    assert sch.trace.get_decision(sample) == [2, 4]
    td.Trace.apply_json_to_schedule(sch.trace.with_decision(sample, [4, 2]).as_json(remove_postproc=True), other)
    assert [(other.get(x).extent.value, other.get(x).kind) for x in other.get_loops("C")[:3]] == [
        (extent, "serial") for extent in (4, 2, 8)
    ]
    with pytest.raises(td.ScheduleError, match="not a sampling step"):
        sch.trace.with_decision(sch.trace.insts[0], 1)


def test_a_reference_leads_to_the_root():
    sch = td.Schedule(matmul())
    reference = sch.get_sref(sch.get_loops("C")[1])
    assert sch.get(reference).loop_var.name == "j" and reference.parent.stmt.loop_var.name == "i"
    assert reference.parent.parent.stmt.name_hint == "root" and reference.parent.parent.parent is None
    assert not sch.can_decompose_padding("C", sch.get_loops("C")[0])
