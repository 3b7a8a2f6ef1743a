"""`treadle check`, on models that are right and on faults planted in the compiler."""

import json
import re

import numpy as np
import onnx
import pytest
from support.onnx_models import written
from support.random_networks import random_network

import treadle as td
from treadle import te
from treadle.cli import main
from treadle.explore import reference
from treadle.explore.divergence import find_divergence
from treadle.ops.operator import OPERATORS

RNG = np.random.default_rng(0)


def network():
    return written(
        """(float[1, 3, 8, 8] x) => (float[1, 4] y) {
            [conv1] a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            [relu] b = Relu(a)
            [conv2] c = Conv<pads = [1, 1, 1, 1]>(b, w2)
            [tanh] d = Tanh(c)
            [skip] e = Add(d, b)
            [flatten] f = Flatten(e)
            [fold] g = Neg(w3)
            [dense] y = MatMul(f, g)
        }""",
        w1=RNG.standard_normal((8, 3, 3, 3), np.float32) / 5,
        w2=RNG.standard_normal((8, 8, 3, 3), np.float32) / 8,
        w3=RNG.standard_normal((512, 4), np.float32) / 20,
    )


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Each has a cache of its own, which knows nothing of a planted fault."""
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))

    def run(model, *arguments, feeds=None, status=0):
        onnx.save(model, tmp_path / "m.onnx")
        if feeds:
            np.savez(tmp_path / "feeds.npz", **feeds)
            arguments = (*arguments, "--input", str(tmp_path / "feeds.npz"))
        assert main(["check", str(tmp_path / "m.onnx"), *arguments]) == status
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


@pytest.fixture
def spoil(monkeypatch):
    def plant(name, fault):
        define = type(OPERATORS[name]).define

        def spoiled(op, *args):
            results = define(op, *args)
            if op.name != name:
                return results
            return (te.compute(results[0].shape, lambda *index: fault(results[0], index), "spoiled"),)

        monkeypatch.setattr(type(OPERATORS[name]), "define", spoiled)

    return plant


@pytest.mark.parametrize("engine", ["onnxruntime", "onnx"])
def test_a_right_model_agrees(check, engine):
    report = check(network(), "--json", "--reference", engine)
    assert (report["ok"], report["reference"], report["divergence"]) == (True, engine, None)
    assert {kernel["tensor"] for kernel in report["kernels"] if kernel["ok"]} >= {"b", "e", "y"}


def test_onnx_is_the_reference_where_onnx_runtime_is_absent(check, monkeypatch):
    monkeypatch.setattr(reference, "find_spec", lambda name: name == "onnx")
    assert "agrees with ONNX's own evaluator" in check(network())
    check(network(), "--reference", "onnxruntime", status=1)


@pytest.mark.parametrize("seed", range(6))
def test_no_layout_or_fusion_is_taken_for_a_fault(seed):
    proto, feeds = random_network(seed)
    findings = find_divergence(proto, td.compile(proto), feeds)
    assert findings.divergence is None
    assert any(verdict.tensor for verdict in findings.kernels.values())


def test_a_wrong_operator_is_found_inside_its_fused_kernel(check, spoil):
    spoil("tanh", lambda x, index: x[index] * 1.01)
    report = check(network(), "--json", status=1)
    found = report["divergence"]
    assert (found["node"], found["op_type"], found["tensor"], found["isolated"]) == ("tanh", "Tanh", "d", True)
    assert found["found"] == pytest.approx(found["expected"] * 1.01, rel=1e-4)
    assert [(k["name"], "conv2" in k["nodes"]) for k in report["kernels"] if k["ok"] is False] == [
        (found["kernel"], True)
    ]
    assert f"kernel  {found['kernel']}\n  node    tanh (Tanh)" in check(network(), status=1)
    check(network(), "--tolerance", "0.1")


def test_a_fault_in_a_folded_constant_is_traced_to_its_node(check, spoil):
    spoil("negative", lambda x, index: x[index] + 0.5)
    found = check(network(), "--json", status=1)["divergence"]
    assert found["node"] == "fold" and "matmul" in found["kernel"]


def test_right_values_in_wrong_places_are_found(check, spoil):
    spoil("nn.softmax", lambda x, index: x[index[0], 5 - index[1]])
    text = "(float[n, 6] x) => (float[n, 6] y) { [soft] a = Softmax(x) [dense] y = MatMul(a, w) }"
    found = check(written(text, w=RNG.standard_normal((6, 6), np.float32)), "--json", status=1)["divergence"]
    assert (found["node"], found["kernel"]) == ("soft", "softmax")


def test_a_nan_is_a_divergence_unless_the_reference_has_it_too(check, spoil):
    text = "(float[9] x) => (float[9] y) { [root] a = Sqrt(x) [last] y = %s(a) }"
    check(written(text % "Neg"))
    spoil("exp", lambda x, index: te.log(-x[index]))
    found = check(written(text % "Exp"), "--json", status=1)["divergence"]
    assert (found["node"], found["error"], found["found"]) == ("last", "inf", "nan")


def test_the_code_that_the_model_runs_is_what_is_checked():
    """This kernel gives the tensor before its last node, which must not pass for its result."""
    proto, feeds = network(), {"x": RNG.standard_normal((1, 3, 8, 8), np.float32)}
    model = td.compile(proto)
    kernel = next(kernel for kernel in model.kernels if "relu" in kernel.nodes)
    without_relu = td.parse(re.sub(r"T.max\((.*), T.float32\(0.0\)\)", r"\1", kernel.func.script()))
    found = find_divergence(proto, model.with_kernel(kernel.name, without_relu), feeds).divergence
    assert (found.kernel, found.node, found.is_isolated) == (kernel.name, "relu", False)


def test_rounding_that_the_model_magnifies_is_no_fault(check):
    layers = " ".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Tanh(p{n})" for n in range(60))
    weight = RNG.standard_normal((48, 48), np.float32) * 0.8
    report = check(written(f"(float[4, 48] x0) => (float[4, 48] x60) {{ {layers} }}", w=weight), "--json")
    assert report["outputs"][0]["error"] > 1e-2
    assert all(kernel["ok"] for kernel in report["kernels"]) and not report["outputs_agree"]


@pytest.mark.parametrize("seed", range(3))
def test_layouts_are_told_apart_after_all_likeness_is_lost(check, seed):
    text = """(float[1, 6, 5, 700] x) => (y) {
        p = MatMul(x, w)  big = Mul(p, k)  wave = Sin(big)  sums = CumSum(wave, axis)
        turned = Transpose<perm = [0, 2, 1, 3]>(sums)  more = CumSum(turned, axis)  y = Softmax(more) }"""
    weight = np.random.default_rng(seed).standard_normal((700, 64), np.float32)
    model = written(text, w=weight, k=np.float32(1e9), axis=np.int64(3))
    model.graph.output.append(onnx.ValueInfoProto(name="p"))  # so that the sine has a kernel of its own
    report = check(model, "--json")
    assert report["ok"] and not report["outputs_agree"]


def test_the_place_that_magnifies_is_named(tmp_path, capsys):
    # The second product takes differences of nearly equal numbers, so the first's rounding is most of its result.
    text = "(float[8, 512] x) => (float[8, 8] y) { p = MatMul(x, w) q = MatMul(p, cancel) y = MatMul(q, v) }"
    half = RNG.standard_normal((512, 64), np.float32)
    weights = {"w": np.hstack([half, half * np.float32(1 + 2e-6)]), "v": RNG.standard_normal((64, 8), np.float32)}
    cancel = np.vstack([np.eye(64), -np.eye(64)]).astype(np.float32) * 1e6
    onnx.save(written(text, cancel=cancel, **weights), tmp_path / "m.onnx")
    main(["check", str(tmp_path / "m.onnx"), "--reference", "onnx"])
    report = capsys.readouterr().out
    assert report.startswith("The outputs differ") and "agrees" not in report
    assert re.search(r"The difference grows most, from \S+e-0[67] to \S+, .* comes from MatMul\(q\)", report)


def test_outputs_that_are_inputs_or_constants_and_sums_that_cancel(check):
    text = """(float[1, 500] x) => (float[1, 500] x, float[2] w, float[1, 1] y, int64[2] s) {
        m = ReduceMean(x) d = Sub(x, m) y = ReduceMean(d) s = Shape(x)
    }"""
    assert len(check(written(text, w=[1.0, 2.0]), "--json")["outputs"]) == 4


def test_a_fault_in_a_loop_names_the_loop(check, spoil):
    text = """(float[5] x) => (float[5] y) {
        a = Abs(x)
        [loop] b = Loop<body = g (int64 i, bool c, float[5] v) => (bool d, float[5] u) { d = Identity(c) u = %s(v) }>(
            n, t, a)
        y = Neg(b)
    }"""
    check(written(text % "Sqrt", n=np.array(3), t=np.array(True)))
    spoil("tanh", lambda x, index: x[index] + 0.1)
    found = check(written(text % "Tanh", n=np.array(3), t=np.array(True)), "--json", status=1)["divergence"]
    assert found["node"] == "loop"


def test_products_that_were_merged_are_judged_one_by_one():
    heads = " ".join(f"[{n}] {n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, s) {n}2 = Transpose({n}1)" for n in "qkv")
    proto = written(
        f"(float[3, 8] x) => (float[4, 2, 3] y) {{ {heads} p = Mul(q2, k2) y = Add(p, v2) }}",
        s=np.array([3, 2, 4]),
        **{f"w{n}": RNG.standard_normal((8, 8), np.float32) for n in "qkv"},
    )
    model, feeds = td.compile(proto), {"x": RNG.standard_normal((3, 8), np.float32)}
    kernel = model.kernels[0]
    assert kernel.nodes == ("q", "k", "v") and find_divergence(proto, model, feeds).divergence is None
    wrong_keys = kernel.func.script().replace("= T.float32(0.0)", '= T.Cast("float32", v_i1 == 9)')
    found = find_divergence(proto, model.with_kernel(kernel.name, td.parse(wrong_keys)), feeds).divergence
    assert (found.kernel, found.node) == (kernel.name, "k")
