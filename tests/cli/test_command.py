import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_lookup import EXPECTED, IDS, save_lookup
from support.onnx_models import written
from support.small_models import make_model

from treadle import driver
from treadle.cli import main, terminal
from treadle.cli.arguments import make_parser
from treadle.cli.arrays import read_arrays, write_arrays

RUN = ["run", "m.onnx", "--input", "feeds.npz"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "QUIET_SECONDS", float("inf"))
    save_lookup("m.onnx")
    np.savez("feeds.npz", ids=IDS)


@pytest.fixture
def output(capsys):
    def succeed(*arguments):
        status, captured = main(arguments), capsys.readouterr()
        assert (status, captured.err) == (0, "")
        return captured.out

    return succeed


@pytest.fixture
def refusal(capsys):
    def fail(*arguments, status=1):
        found, captured = main(arguments), capsys.readouterr()
        assert (found, captured.out) == (status, "")
        assert captured.err.startswith("treadle: ") and captured.err.count("\n") == 1
        return captured.err

    return fail


def test_run_saves_and_describes_the_outputs(output):
    assert "float32[1, 5, 3]" in output(*RUN, "--output", "out")
    np.testing.assert_array_equal(np.load("out")["y"], EXPECTED)
    assert json.loads(output(*RUN, "--json"))["outputs"] == [{"name": "y", "dtype": "float32", "shape": [1, 5, 3]}]


def test_any_name_survives(output):
    names = ["file", "allow_pickle", "a/b:0", 'x"; //', "../up", "/root", "é\n\x1b[31m"]
    save_lookup("m.onnx", "a=b,c", names)
    np.savez("feeds.npz", **{"a=b,c": IDS})
    assert "\x1b" not in output(*RUN, "--shape", "a=b,c=1,5", "--output", "out.npz")
    saved = np.load("out.npz")
    assert list(saved) == names
    for name in names:
        np.testing.assert_array_equal(saved[name], EXPECTED)


def test_npz_files_keep_what_numpy_would_confuse():
    arrays = {"x": np.ones(2, ml_dtypes.bfloat16), "x.npy": np.array(3), "": np.zeros((0, 2), bool)}
    write_arrays(Path("out.npz"), arrays)
    found = read_arrays(Path("out.npz"))
    assert list(found) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.fixture
def difference():
    """m.onnx and m.treadle compute a - b."""
    nodes = [helper.make_node("Sub", ["a", "b"], ["y"])]
    onnx.save(make_model(nodes, dict.fromkeys("ab", ("float32", ("n", 2))), ["y"]), "m.onnx")
    driver.compile("m.onnx").save("m.treadle")
    for names, value in ((("a", "five", "x=5"), 5), (("b", "one"), 1)):
        for name in names:
            np.save(name, np.full((3, 2), value, "float32"))
        np.savez(names[0], **{names[0]: np.load(f"{names[0]}.npy")})


@pytest.mark.parametrize("model", ["m.onnx", "m.treadle"])
def test_inputs_come_from_several_files_of_either_kind(difference, output, refusal, model):
    def run(files):
        return "run", model, *(f"--input={each}" for each in files.split()), "--output", "y.npy"

    for files in (
        "a.npz b.npz",
        "b.npy a.npy",
        "b=one.npy a=five.npy",
        "one.npy a.npy",
        "x=5.npy b.npz",
        "a=x=5.npy b.npy",
    ):
        output(*run(files))
        np.testing.assert_array_equal(np.load("y.npy"), np.full((3, 2), 4, "float32"), strict=True)
        Path("y.npy").unlink()
    mistakes = {"five.npy one.npy": "NAME=five.npy", "a.npz a.npy": "twice", "a=a.npz": "own names", "c=a.npy": "'c'"}
    for files, cause in mistakes.items():
        assert cause in refusal(*run(files))


def test_an_npy_file_is_a_models_only_input_or_output(output, refusal):
    np.save("tokens.npy", IDS)
    output("run", "m.onnx", "--input", "tokens.npy", "--output", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), EXPECTED)
    save_lookup("m.onnx", "ids", ["y", "z"])
    assert "use .npz" in refusal(*RUN, "--output", "y.npy")


def test_shape_sizes_the_inputs_that_are_made_up_for_a_saved_model(difference, output, refusal):
    def moved(shape):
        return json.loads(output("bench", "m.treadle", "--shape", shape, "--runs", "1", "--json"))["kernels"][0][
            "bytes"
        ]

    assert "--shape a=n,2" in refusal("bench", "m.treadle")
    assert (moved("a=10,2"), moved("b=100,2")) == (240, 2400)
    for shapes in (["a=10,3"], ["a=10"], ["a=10,2", "b=9,2"]):
        assert "cannot be" in refusal("bench", "m.treadle", *(f"--shape={each}" for each in shapes))
    assert "cannot be" in refusal("explore", "m.treadle", "--shape", "a=10,3")


def test_bench_makes_up_inputs(output, refusal):
    assert "GFLOP/s" in output("bench", "m.onnx", "--shape", "ids=1,5", "--runs", "2")
    report = json.loads(output("bench", "m.onnx", "--input", "feeds.npz", "--runs", "3", "--threads", "1", "--json"))
    assert (report["runs"], report["threads"]) == (3, 1)
    assert 0 < report["min_seconds"] <= report["median_seconds"]
    assert [kernel["name"] for kernel in report["kernels"]] == ["take", "fused_matmul_relu"]
    assert "--shape" in refusal("bench", "m.onnx")


def test_show_prints_every_stage(output, refusal):
    show = ["show", "m.onnx", "--shape", "ids=1,5"]
    listing = output(*show)
    assert "lookup" in listing and "fused_matmul_relu" in listing and "\x1b" not in listing
    assert "call_tir" in output(*show, "--stage", "graph")
    marks = {"func": "T_take", "trace": "apply_trace", "scheduled": "T_take", "lowered": "for ", "llvm": "define"}
    for stage, mark in (marks | {"asm": "ret"}).items():
        assert mark in output(*show, "--kernel", "take", "--stage", stage)
    assert output(*show, "--stage", "trace").count("def apply_trace") == 2
    (kernel,) = json.loads(output(*show, "--kernel", "take", "--json"))["kernels"]
    assert kernel["nodes"] == ["lookup"] and "T_take" in kernel["func"]
    assert "take" in refusal(*show, "--kernel", "tkae")


def test_demo_checks_its_answer(output):
    text = output("demo")
    assert "matches NumPy" in text and "def apply_trace" in text and "GFLOP/s" in text


def test_progress_is_plain_lines_when_stderr_is_no_terminal(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
    with terminal.progress_report() as report:
        for done in range(100):
            report("compiling", done, 100)
    assert capsys.readouterr().err.endswith("s] compiling 0/100\n")


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda _: b"", lambda _: b"<html>\xff" * 9])
@pytest.mark.parametrize("name", ["m.onnx", "feeds.npz"])
def test_a_damaged_file_is_named(refusal, name, damage):
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    assert name in refusal(*RUN)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"idz": IDS}, "idz"),
        ({"ids": IDS, "extra": IDS}, "extra"),
        ({}, "ids"),
        ({"ids": IDS[0]}, "ids"),
        ({"ids": IDS.T}, "ids"),
        ({"ids": IDS.astype(np.float32)}, "int64"),
        ({"ids": IDS.astype(str)}, "int64"),
        ({"ids": IDS + 1}, "range"),
        ({"ids": IDS.astype(object)}, "never loaded"),
    ],
)
def test_wrong_feeds_are_refused_and_nothing_is_written(refusal, feeds, cause):
    np.savez("feeds.npz", **feeds)
    assert cause in refusal(*RUN, "--output", "out.npz")
    assert not Path("out.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "cause", "status"),
    [
        (["run", "absent.onnx"], "absent.onnx", 1),
        (["run", "."], ".", 1),
        (["run", "m.onnx"], "--input", 1),
        (["run", "m.onnx", "--input", "absent.npz"], "absent.npz", 1),
        ([*RUN, "--output", "absent/out.npz"], "no folder", 1),
        ([*RUN, "--output", "."], "is a folder", 1),
        ([*RUN, "--shape", "ids=1,6"], "shape", 1),
        ([*RUN, "--target", "abacus"], "abacus", 1),
        ([*RUN, "--precision", "int4"], "int4", 1),
        (["show", "m.onnx", "--stage", "graph", "--kernel", "take"], "--kernel", 1),
        ([*RUN, "--shape", "ids=1,-5"], "input_ids=1,128", 2),
        ([*RUN, "--threads", "0"], "positive", 2),
        (["show", "m.onnx", "--stage", "fortran"], "lowered", 2),
        ([], "--help", 2),
    ],
)
def test_wrong_arguments_are_refused(refusal, arguments, cause, status):
    assert cause in refusal(*arguments, status=status)


def test_ctrl_c_is_one_line(refusal, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(driver, "compile", interrupt)
    assert "interrupted" in refusal(*RUN, status=130)


def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "treadle", *RUN], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141
    assert done.stderr.endswith("treadle: the output was closed before all of it was written\n")


def test_the_manual_has_every_command_flag_and_choice():
    page = (Path(__file__).parents[2] / "docs" / "command.md").read_text()
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`[^`\n]+`", page))))
    parsers = [make_parser()]
    for parser in parsers:
        for action in parser._actions:
            assert {*action.option_strings, *(action.choices or ())} <= words, parser.prog
            parsers += action.choices.values() if action.nargs == argparse.PARSER else ()
    assert len(parsers) > 10


def test_info_lists_a_model_and_what_is_not_supported(output, monkeypatch):
    output("compile", "m.onnx")
    monkeypatch.setattr(driver, "compile", None)
    assert re.search(r"input +ids +int64\[1, length\]\n.*1 +MatMul\n.*is supported", output("info", "m.onnx"), re.S)
    assert json.loads(output("info", "m.treadle", "--json"))["operators"]["matmul"] == 1
    model = onnx.load("m.onnx")
    model.graph.node[0].op_type = "Strange\x1b[2J"
    onnx.save(model, "odd.onnx")
    assert "Strange" in json.loads(output("info", "odd.onnx", "--json"))["unsupported"]
    assert "not supported" in (text := output("info", "odd.onnx")) and "\x1b" not in text


@pytest.mark.parametrize(("file", "inner_name"), [("input_0.pb", ""), ("x.pb", "b"), ("b.PB", "other")])
def test_run_takes_onnxs_tensors_and_makes_up_the_rest(output, file, inner_name):
    nodes = [helper.make_node("Identity", [name], [f"same_{name}"]) for name in "ba"]
    types = [[helper.make_tensor_value_info(prefix + name, 1, ["n"]) for name in "ba"] for prefix in ("", "same_")]
    onnx.save(helper.make_model(helper.make_graph(nodes, "two", *types)), "two.onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(given := np.arange(3, dtype="float32"), inner_name), file)
    output("run", "two.onnx", "--input", file, "--random", "--output", "out.npz")
    found = read_arrays(Path("out.npz"))
    assert (found["same_b"] == given).all() and found["same_a"].shape == (3,) and found["same_a"].all()


def test_inputs_are_checked_before_compiling(refusal, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_SIZE", "0")
    monkeypatch.setattr("treadle.passes.pipeline.get_pipeline", None)
    np.save("floats.npy", IDS.astype("float32"))
    Path("bad.pb").write_bytes(b"\xff" * 9)
    Path("empty.pb").write_bytes(b"")
    assert "needs the inputs ['ids']" in refusal("run", "m.onnx")
    assert "must be int64" in refusal("run", "m.onnx", "--input", "floats.npy")
    assert "not one of ONNX's tensors" in refusal("run", "m.onnx", "--input", "bad.pb")
    assert "no valid element type" in refusal("run", "m.onnx", "--input", "empty.pb")


@pytest.mark.slow
def test_quantize_reports_and_saves(output, refusal):
    weight, x = (np.random.default_rng(0).standard_normal(shape, "float32") for shape in ((96, 64), (5, 96)))
    onnx.save(written("(float[n, 96] x) => (y) { y = MatMul(x, w) }", w=weight), "dense.onnx")
    np.save("x.npy", x)
    assert re.search(
        r"int4 +\d\.\d\d% +\d\.\d\d%", output("quantize", "dense.onnx", "--weights", "int4", "--input", "x.npy")
    )
    np.testing.assert_allclose(driver.load("dense-int4.treadle")(x[:2]), x[:2] @ weight, atol=4)
    report = json.loads(output("quantize", "dense.onnx", "--calibration", "x.npy", "--json"))
    assert report["file"] == "dense-int8.treadle" and 0 < report["layers"][-1]["result"] < 0.02
    assert "x.npy" in refusal("quantize", "dense.onnx", "--calibration", "x.npy", "-o", "x.npy")
    assert "compiled already" in refusal("quantize", "dense-int8.treadle")
