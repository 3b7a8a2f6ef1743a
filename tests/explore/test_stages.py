import json
import sys
from itertools import pairwise

import onnx
import pytest
from support.small_models import perceptron

import treadle as td
from treadle.cli import main


@pytest.fixture
def path(tmp_path):
    onnx.save(perceptron(rows=4, width=21, layers=2)[0], tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def test_a_cache_hit_has_every_stage_of_the_miss(path, tmp_path, monkeypatch):
    def stages():
        phases = []
        model = td.compile(path, progress=lambda phase, *_: phases.append(phase))
        return phases, [
            (k.name, k.nodes, k.ops, str(k.trace), k.source(), *(f.script() for f in (k.func, k.scheduled, k.lowered)))
            for k in model.kernels
        ]

    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    (work, on_miss), (no_work, on_hit) = stages(), stages()
    assert work and not no_work
    assert on_hit == on_miss and all(map(all, on_hit))


def test_a_diff_holds_what_the_pass_changed(path):
    with td.record_passes() as passes:
        td.compile(path)
    assert all(a.after is b.before for a, b in pairwise(passes))
    assert passes[0].diff() == ""
    lines = passes[-1].diff(context=1000).splitlines()[3:]
    for side, other in ((passes[-1].before, "+"), (passes[-1].after, "-")):
        assert "\n".join(line[1:] for line in lines if line[0] != other) == side.script()


def test_building_a_function_records_its_lowering(path):
    func = td.compile(path).kernels[0].scheduled
    with td.record_passes() as outer, td.record_passes() as passes:
        built = td.build(func)
    td.lower(func)
    assert outer == passes and passes[0].before is func and passes[-1].after is built.lowered
    assert all(a.after is b.before for a, b in pairwise(passes))
    assert 'with T.block("T_relu")' in next(each for each in passes if each.name == "remove_blocks").diff()


def test_show_prints_passes_trees_and_nodes(path, capsys):
    def show(*arguments):
        assert main(["show", path, *arguments]) == 0
        return capsys.readouterr().out

    kernel = "--kernel", "fused_matmul_relu"
    assert "+++ after fuse_and_legalize" in show("--stage", "passes")
    assert "remove_blocks" in [p["name"] for p in json.loads(show(*kernel, "--stage", "passes", "--json"))["passes"]]
    assert "vectorized" in show(*kernel, "--stage", "tree")
    assert show(*kernel, "--stage", "nodes") == "product0\nrelu0\n"
    assert show(*kernel, "--stage", "source") == show(*kernel, "--stage", "llvm")


@pytest.mark.parametrize("stage", ["graph", "passes", "trace", "source", "asm"])
def test_show_is_highlighted_only_on_a_terminal_that_wants_colour(path, capsys, monkeypatch, stage):
    def is_coloured():
        assert main(["show", path, "--stage", stage]) == 0
        return "\x1b[" in capsys.readouterr().out

    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert not is_coloured()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert is_coloured()
    monkeypatch.setenv("NO_COLOR", "1")
    assert not is_coloured()
