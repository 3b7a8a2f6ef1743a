"""Target "c": its source, its compiler and its cache."""

import ctypes
import re

import numpy as np
import pytest
from support.c_programs import compile_c, needs
from support.onnx_models import expected
from support.random_networks import random_network
from support.small_models import agrees, perceptron

import treadle as td
from treadle import te

pytestmark = needs("gcc")
X = np.arange(12, dtype="float32").reshape(3, 4)
AWKWARD = ["int", "a/b:0", 'x"; //', "*/ ??/", "NAN", "INT64_MAX", "expf", "logf", "linux", "float_t", "__LINE__", "é"]
AWKWARD += ["workspace", "error", "td_max_f32", "f32x8", "M_PI", "bool", "tmp", "main", "exp", "y1", "9", "memcpy"]


def doubling(name="A"):
    a = te.placeholder((3, 4), name=name)
    return te.create_prim_func([a, te.compute((3, 4), lambda row, column: a[row, column] * 2 + 1, "B")])


def test_the_saved_source_is_a_function_that_c_can_call(tmp_path):
    built = td.build(doubling(), target="c", name="fadd")
    built.save(tmp_path / "fadd.c")
    text = (tmp_path / "fadd.c").read_text()
    assert text == built.source() == td.build(doubling(), name="fadd").source("c")
    assert "void fadd(const float *restrict A, float *restrict B) {" in text
    assert "B[row * 4 + column] = A[row * 4 + column] * 2.0f + 1.0f;" in text
    compile_c("-pedantic", "-shared", "-fPIC", "fadd.c", "-o", "fadd.so", cwd=tmp_path)
    result = np.zeros_like(X)
    ctypes.CDLL(str(tmp_path / "fadd.so")).fadd(*(x.ctypes.data_as(ctypes.c_void_p) for x in (X, result)))
    assert np.array_equal(result, X * 2 + 1)


@pytest.mark.parametrize("standard", ["-std=c11", "-std=gnu17"])
def test_no_name_means_anything_else(standard, tmp_path):
    inputs = [te.placeholder((16,), name=name) for name in AWKWARD]
    total = te.compute((16,), lambda i: te.log(te.max(sum(x[i] for x in inputs), 1)), "total")
    func = te.create_prim_func([*inputs, total])
    files = [tmp_path / f"{number}.c" for number in range(len(AWKWARD))]
    for name, path in zip(AWKWARD, files):
        td.build(func, "c", name=name).save(path)
    compile_c(standard, "-fsyntax-only", *files)
    arrays = [np.full(16, number, "float32") for number in range(len(AWKWARD) + 1)]
    td.build(func, "c")(*arrays)
    np.testing.assert_allclose(arrays[-1], np.log(sum(range(len(AWKWARD)))), rtol=1e-6)


def test_vector_types_and_openmp_are_options():
    sch = td.Schedule(doubling())
    rows, columns = sch.get_loops("B")
    sch.parallel(rows)
    sch.vectorize(columns)
    for target in ("c", "c --vectors=1", "c --openmp=true", td.Target("c", vectors=True, openmp=True)):
        built, result = td.build(sch.mod, target), np.zeros_like(X)
        assert ("vector_size" in built.source()) == built.target.vectors
        assert ("#pragma omp parallel" in built.source()) == built.target.openmp
        assert td.Target(str(built.target)) == built.target
        built(X, result)
        assert np.array_equal(result, X * 2 + 1)
    with pytest.raises(td.TargetError, match="openmp is on or off"):
        td.Target("c --openmp=maybe")


@pytest.mark.parametrize(("compiler", "message"), [("no-such-cc", "needs a C compiler"), ("false", "status 1")])
def test_a_compiler_is_needed_only_by_a_call(compiler, message, monkeypatch, tmp_path):
    proto, reference = perceptron(layers=1)
    with monkeypatch.context() as patch:
        patch.setenv("CC", compiler)
        built, model = td.build(doubling(), "c"), td.compile(proto, target="c")
        assert "for (" in built.source() and "for (" in model.kernels[0].source() and model.export_c(tmp_path)
        for call in (lambda: built(X, X.copy()), lambda: agrees(model, reference)):
            with pytest.raises(td.TargetError, match=message):
                call()
    assert agrees(model, reference)


def test_a_model_is_cached_profiled_and_changed_a_kernel_at_a_time(monkeypatch, tmp_path):
    log, wrapper = tmp_path / "log", tmp_path / "cc"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec gcc "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    proto, reference = perceptron(rows=8)
    model = td.compile(proto, target="c")
    assert agrees(model, reference) and log.exists()
    log.unlink()
    assert agrees(td.compile(proto, target="c"), reference) and not log.exists()
    assert all(row.seconds > 0 for row in model.profile({"x": np.ones((8, 50), "float32")}, repeat=1))

    kernel = model.kernels[1]
    sch = td.Schedule(kernel.func)
    sch.split(sch.get_loops("matmul")[0], [None, 4])
    assert agrees(model.with_kernel(kernel.name, sch), reference)
    assert len(re.findall(" -c ", log.read_text())) == 2  # that kernel, and the host function


@pytest.mark.parametrize("seed", range(4))
def test_a_random_network_matches_onnx_runtime(seed):
    model, feeds = random_network(seed)
    (want,) = expected(model, feeds)
    found = td.compile(model, target="c --vectors=1 --openmp=1" if seed else "c", threads=2)(feeds["x"])
    np.testing.assert_allclose(found, want, rtol=0, atol=1e-4 * np.abs(want).max(), strict=True)
