"""ONNX's own node cases, through the backend, as `benchmarks/onnx_node_cases.py` runs them."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import assert_same, single

import treadle as td
from treadle import onnx_backend

ROOT = Path(__file__).parents[2]
PARTS = 32
REFUSED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_dequantizepacked_iq4_nl_float16",
    "test_dequantizepacked_mxfp4",
}
X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture(scope="module")
def runner():
    return runpy.run_path(str(ROOT / "benchmarks" / "onnx_node_cases.py"))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_passes_but_those_that_are_listed(runner, part):
    outcomes, failures = runner["Outcome"], {}
    for case in runner["cases"]()[part::PARTS]:
        outcome, reason = runner["run"](case)
        passing = (outcomes.PASSED, outcomes.SPECIALISED, outcomes.ROUNDING)
        if outcome not in ((outcomes.UNSUPPORTED,) if case.name in REFUSED else passing):
            failures[case.name] = f"{outcome}: {reason}"
    assert not failures


def test_the_lists_leave_the_share_that_the_readme_claims(runner):
    (claimed,) = re.findall(r"(\d+)% of ONNX's node tests pass", (ROOT / "README.md").read_text())
    names = {case.name for case in runner["cases"]()}
    assert 100 * len(names - REFUSED - set(runner["rounding_misses"]())) >= int(claimed) * len(names)


def test_each_listed_rounding_miss_is_one(runner):
    cases, listed = {case.name: case for case in runner["cases"]()}, runner["rounding_misses"]()
    for name in list(listed)[::5]:
        assert runner["run"](cases[name])[0] is runner["Outcome"].ROUNDING, name


def test_the_table_of_operators_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "onnx_operators.py"))
    if f"with onnx {onnx.__version__}." not in generator["PAGE"].read_text():
        pytest.skip("the table was written with another version of onnx")
    assert generator["PAGE"].read_text() == generator["page"](), "run python docs/onnx_operators.py"


def test_the_backend_specializes_on_axes_and_on_nothing_else():
    model, _ = single("ReduceSum", X, np.array([0]), keepdims=0)
    prepared = onnx_backend.prepare(model)
    for axis in (0, 1, 0):
        assert_same(prepared.run({"in0": X + axis, "in1": np.array([axis])})["out0"], [(X + axis).sum(axis)])
    assert prepared.specialized_on == ("in1",)
    assert onnx_backend.prepare(single("Reshape", X, np.array([6]))[0]).specialized_on == ()


def test_the_rest_of_the_backends_interface():
    assert_same(onnx_backend.run_node(helper.make_node("Sub", ["a", "b"], ["c"]), [X, X[0]]), [X - X[0]])
    assert_same(onnx_backend.run_model(single("Neg", X)[0], [X]), [-X])
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    assert onnx_backend.is_compatible(single("Neg", X)[0]) and not onnx_backend.is_compatible(single("Nag", X)[0])
    with pytest.raises(td.InputError, match="takes 1 inputs"):
        onnx_backend.run_model(single("Neg", X)[0], [X, X])
