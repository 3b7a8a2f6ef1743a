"""A model as C that stands alone."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest
from driver.test_control_flow import COUNT, SELECTION, VECTOR, X, parse, selected
from onnx import helper
from support.c_programs import Exported, compile_c, needs
from support.onnx_lookup import EXPECTED, IDS, save_lookup
from support.onnx_models import expected
from support.small_models import make_model, perceptron

import treadle as td
from treadle.cli import main
from treadle.script import T

pytestmark = needs("gcc")
SANITIZERS = ("-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
FAST = {"vectors": True, "openmp": True}


@pytest.fixture(scope="module")
def network():
    """A compiled classifier of any batch size, an input, and ONNX Runtime's answer."""
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((20, 3, 3, 3), "float32"), "v": rng.standard_normal((20, 7), "float32") / 9}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        helper.make_node("Relu", ["c"], ["r"]),
        helper.make_node("MaxPool", ["r"], ["p"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        helper.make_node("GlobalAveragePool", ["p"], ["g"]),
        helper.make_node("Flatten", ["g"], ["f"]),
        helper.make_node("MatMul", ["f", "v"], ["m"]),
        helper.make_node("Softmax", ["m"], ["y"]),
    ]
    proto = make_model(nodes, {"x": ("float32", ("batch", 3, 13, 13))}, ["y"], weights)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    proto.ir_version, x = 9, rng.standard_normal((3, 3, 13, 13), "float32")
    return td.compile(proto), x, expected(proto, {"x": x})[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flags": ("-O2",), **FAST},  # the options do not oblige the compiler to have AVX or OpenMP
        {"flags": ("-O3", "-march=native", "-fopenmp"), **FAST},
        {"flags": SANITIZERS},
        {"flags": (*SANITIZERS, "-fopenmp"), **FAST},
    ],
    ids=["plain", "no flags", "fast", "sanitized", "sanitized fast"],
)
def test_a_network_gives_onnx_runtimes_answer(network, options, tmp_path):
    model, x, want = network
    exported = Exported(model, tmp_path, **options)
    np.testing.assert_allclose(exported(x)[0], want, rtol=1e-4)
    assert exported(x[:0])[0].shape == (0, 7)
    assert exported.start().stdout == "y: [1, 7]\n"


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize("options", [{}, {"vectors": True}])
def test_it_runs_on_aarch64(network, options, tmp_path):
    model, x, want = network
    exported = Exported(model, tmp_path, ("-O2", "-static"), "aarch64-linux-gnu-gcc", ["qemu-aarch64"], **options)
    np.testing.assert_allclose(exported(x)[0], want, rtol=1e-4)


@needs("aarch64-linux-gnu-gcc")
def test_a_multiply_add_on_aarch64_has_the_type_of_other_vectors(tmp_path):
    @T.prim_func
    def either(A: T.Buffer((4,), "float32"), n: T.int64):
        for i in T.vectorized(4):
            A[i] = T.if_then_else(n > 0, A[i] + A[i], T.fmuladd(A[i], A[i], A[i]))

    (source := tmp_path / "either.c").write_text(td.build(either, "c --vectors=1").source())
    assert "td_fmuladd_f32x4" in source.read_text()
    compile_c("-c", "-Wno-unused", source, "-o", tmp_path / "either.o", compiler="aarch64-linux-gnu-gcc")


@needs("nm")
def test_it_allocates_nothing_and_checks_its_arena(network, tmp_path):
    paths = network[0].export_c(tmp_path / "new" / "folder", name="net")
    assert [path.name for path in paths] == ["net.c", "net.h", "weights.bin", "main.c"]
    folder = paths[0].parent
    compile_c("-O2", "-c", "net.c", cwd=folder)
    symbols = subprocess.run(["nm", "net.o"], cwd=folder, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r" U (\w+)", symbols)) <= {"memset", "memcpy", "memmove", "__stack_chk_fail"}
    assert set(re.findall(r" [TDBdb] (\w+)", symbols)) == {"net_measure", "net_arena_bytes", "net_run"}
    (folder / "check.c").write_text("""
        #include "net.h"
        int main(void) {
            net_error error;
            if (net_arena_bytes(-1) != 0 || net_arena_bytes(64) <= net_arena_bytes(1)) return 1;
            if (net_run(NULL, NULL, 0, -1, NULL, NULL, NULL) != NET_BAD_INPUT) return 2;
            if (net_run(NULL, NULL, net_arena_bytes(2) - 1, 2, NULL, NULL, &error) != NET_SMALL_ARENA) return 3;
            return error.values[0] != (int64_t)net_arena_bytes(2);
        }
    """)
    compile_c("check.c", "net.o", "-lm", "-o", "check", cwd=folder)
    assert subprocess.run([folder / "check"]).returncode == 0


@pytest.mark.parametrize("name", ['x"; // */ ??/', "layout"])
def test_names_stay_text_and_a_bad_index_is_reported(name, tmp_path):
    save_lookup(tmp_path / "lookup.onnx", name, ("model_run", "stdout"))
    exported = Exported(td.compile(tmp_path / "lookup.onnx", target="c"), tmp_path, ("-O0", "-pedantic"))
    assert all(np.array_equal(found, EXPECTED) for found in exported(IDS))
    done, _ = exported.run([IDS + 7])
    assert done.returncode == 1 and re.search(r"index 1\d is out of range", done.stderr)


def test_loops_branches_and_sizes_from_data(tmp_path):
    body = """
    total = x
    while k > 0:
        size = R.size_from(k * 40)
        if k % 2 < 1:
            total = total + R.sum(R.ones((size,), "float32"))
        else:
            total = total * 2
        k = k - 1
    x = total
    """
    mod = parse([VECTOR, COUNT], "\n".join(line.removeprefix("    ") for line in body.splitlines()) + SELECTION)
    exported = Exported(td.compile(mod), tmp_path, SANITIZERS)
    for k, total in [(0, X), (1, X * 2), (3, (X * 2 + 80) * 2)]:
        for runner in (exported, td.compile(mod, target="c")):
            assert all(map(np.array_equal, runner(X, np.array(k)), selected(total)))


def test_a_replaced_kernel_is_exported_with_its_own_weights(tmp_path):
    proto, reference = perceptron(rows=8)
    model = td.compile(proto)
    sch = td.Schedule(model.kernels[1].func)
    sch.split(sch.get_loops("matmul")[0], [None, 4])
    x = np.random.default_rng(0).standard_normal((8, 50), "float32")
    (found,) = Exported(model.with_kernel(model.kernels[1].name, sch), tmp_path, ["-O0"])(x)
    np.testing.assert_allclose(found, reference(x), atol=1e-4)


def test_what_cannot_be_written_is_refused(network, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(td.InputError, match="cannot write"):
        network[0].export_c(tmp_path / "file")
    for name in ("main", "../x", "stdio", ""):
        with pytest.raises(td.InputError, match="cannot name a C model"):
            network[0].export_c(tmp_path, name=name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("flags", "folder"), [(["--c"], "m_c"), (["--c", "out"], "out"), (["--c", "-o", "out", "--vectors"], "out")]
)
def test_the_command(flags, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron(layers=1)[0], "m.onnx")
    assert main(["export", "m.onnx", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"][0] == f"{folder}/model.c"
    assert ("vector_size" in (tmp_path / folder / "model.c").read_text()) == ("--vectors" in flags)
