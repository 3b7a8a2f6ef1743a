import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.small_models import agrees, make_model, perceptron

from treadle.driver import compile, unit_pool
from treadle.driver.checking import Schedule
from treadle.errors import InputError, ScriptError, UnsupportedError
from treadle.interpreter import interpret
from treadle.ir.equality import structural_equal
from treadle.ir.expr import ZERO
from treadle.ir.stmt import PrimFunc, Store
from treadle.ir.visit import blocks_in
from treadle.script.parser import parse

PROTO, REFERENCE = perceptron()
X = np.random.default_rng(1).standard_normal((8, 50), np.float32)


@pytest.fixture(scope="module")
def model():
    return compile(PROTO, threads=2)


@pytest.fixture
def compiled_names(monkeypatch):
    """The names of the kernels that are compiled."""
    names, original = [], unit_pool.compile_unit
    monkeypatch.setattr(unit_pool, "compile_unit", lambda job, *rest: names.append(job.name) or original(job, *rest))
    return names


def test_one_model_runs_at_any_size(model):
    assert [(p.name, p.shape, p.dtype) for p in (*model.inputs, *model.outputs)] == [
        ("x", ("n", 50), "float32"),
        ("y", ("n", 50), "float32"),
    ]
    assert all(agrees(model, REFERENCE, rows) for rows in (7, 0, 300, 1, 7))


def test_the_caller_owns_the_outputs(model):
    first = model.run({"x": X})["y"]
    model.run({"x": -X})
    given = np.zeros((8, 50), np.float32)
    assert model.run({"x": X}, out={"y": given})["y"] is given
    np.testing.assert_array_equal(first, given)


def test_wrong_calls_are_refused(model):
    for feeds, out, message in [
        ({}, None, "'x' is missing"),
        ({"x": X, "z": X}, None, "no input named 'z'"),
        (X, None, "must be a dict"),
        ({"x": X[:, 1:]}, None, "must have shape"),
        ({"x": X}, {"x": X}, "no output named 'x'"),
        ({"x": X}, {"y": X}, "overlaps"),
        ({"x": X}, {"y": X[1:].copy()}, "dimension 'n' is 8"),
    ]:
        with pytest.raises(InputError, match=message):
            model.run(feeds, out)
    with pytest.raises(InputError, match="takes 1 inputs"):
        model(X, X)
    with pytest.raises(UnsupportedError, match="bfloat16"):
        compile(PROTO, precision="float16")
    with pytest.raises(InputError, match="apply to models"):
        compile(model.kernels[0].func, outputs=["y"])


def test_many_threads_call_one_model(model):
    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(lambda i: agrees(model, REFERENCE, 1 + i % 40), range(240)))


def test_an_error_in_a_kernel_names_its_node():
    nodes = [helper.make_node("Gather", ["table", "ids"], ["y"], "look {0} up")]
    lookup = compile(make_model(nodes, {"ids": ("int64", (2,))}, ["y"], {"table": X}))
    with pytest.raises(InputError, match=r"look \{0\} up.*index 8 is out of range"):
        lookup(np.array([0, 8]))
    np.testing.assert_array_equal(lookup(np.array([-1, 2])), X[[-1, 2]])


def test_outputs_that_are_inputs_constants_or_repeated():
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    echo = compile(make_model(nodes, {"x": ("float32", (8, 50))}, ["x", "w", "y", "y"], {"w": X[0]}))
    results = echo(X)
    for result, expected in zip(results, (X, X[0], -X, -X), strict=True):
        np.testing.assert_array_equal(result, expected)
        assert result.flags.owndata


def test_sizes_are_checked_before_anything_runs():
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"])]
    conv = compile(make_model(nodes, {"x": ("float32", (1, 1, "h", 5))}, ["y"], {"w": np.ones((1, 1, 5, 5), "f4")}))
    assert conv(np.ones((1, 1, 6, 5), np.float32)).tolist() == [[[[25], [25]]]]
    with pytest.raises(InputError):
        conv(np.ones((1, 1, 2, 5), np.float32))


def test_equal_kernels_are_compiled_once_and_progress_is_told(compiled_names):
    told = []
    model = compile(PROTO, shapes={"x": (8, 50)}, progress=lambda *step: told.append(step))
    assert (len(model.kernels), len(compiled_names)) == (3, 1) and agrees(model, REFERENCE)
    assert ("compiling kernels", 1, 1) in told and told[-1] == ("packing weights", 3, 3)


def test_every_stage_of_a_kernel_can_be_seen(model):
    kernel = model.kernels[1]
    assert model.kernels[kernel.name] is kernel and kernel.func is model.mod[kernel.name]
    assert (kernel.nodes, kernel.origin, len(kernel.ops)) == (("product1", "relu1"), "default", 2)
    assert "split" in str(kernel.trace) and not structural_equal(kernel.func, kernel.scheduled)
    assert not blocks_in(kernel.lowered.body)
    assert "@treadle_mine(" in kernel.source("llvm", name="mine") and "ret" in kernel.source("asm")
    with pytest.raises(InputError, match="no kernel named 'nothing'"):
        model.kernels["nothing"]


def test_the_module_recovers_its_weights_from_their_packed_form(model):
    for constant, initializer in zip(model.mod["main"].constants, PROTO.graph.initializer, strict=True):
        np.testing.assert_array_equal(constant.numpy(), numpy_helper.to_array(initializer))
    np.testing.assert_allclose(interpret(model.mod, X[:1]), REFERENCE(X[:1]), atol=1e-4)
    assert agrees(compile(model.mod), REFERENCE)


def test_profile_counts_the_work(model):
    profile = model.profile({"x": X})
    assert [row.name for row in profile] == [kernel.name for kernel in model.kernels]
    for row in profile:
        assert row.seconds > 0 and row.flops == 8 * 50 * (2 * 50 + 1) and row.bytes == 4 * (2 * 8 * 50 + 50 * 50)
    assert "GFLOP/s" in str(profile)


def test_replacing_a_kernel_compiles_only_that_one(compiled_names):
    model = compile(PROTO)
    first, second, _ = model.kernels
    sch = Schedule(first.func)
    sch.split(sch.get_loops(sch.get_block(blocks_in(first.func.body)[0].name))[1], [None, 7])
    compiled_names.clear()
    changed = model.with_kernel(first.name, sch).with_kernel(second.name, second.scheduled)
    assert len(compiled_names) == 2 and agrees(model, REFERENCE)
    del model
    gc.collect()
    assert [kernel.origin for kernel in changed.kernels] == ["hand", "hand", "default"] and agrees(changed, REFERENCE)
    replaced = changed.kernels[0]
    assert structural_equal(replaced.func, first.func) and structural_equal(replaced.scheduled, sch.mod["main"])
    assert replaced.ops == first.ops and compile(changed.mod).kernels[0].origin == "hand"
    x, w, _ = first.func.buffers
    scribbler = PrimFunc(first.func.params, (Store(w, (ZERO, ZERO), x[0, 0]),))
    with pytest.raises(ScriptError, match="writes its argument"):
        changed.with_kernel(first.name, scribbler)
    with pytest.raises(ScriptError, match="signature"):
        changed.with_kernel(first.name, parse('@T.prim_func\ndef f(A: T.Buffer((1,), "float32")):\n    A[0] = 0.0'))


def test_a_repeated_call_is_checked_like_the_first():
    proto, reference = perceptron()
    model, x = compile(proto), np.random.default_rng(0).standard_normal((50, 50), np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for _ in range(2):
        results = [
            model(each) for each in (x, x, np.asfortranarray(x), x.astype(">f4"), unaligned, x.repeat(2, 1)[:, ::2])
        ]
        assert all(np.allclose(y, reference(x), atol=1e-4) for y in results) and results[0] is not results[1]
        assert np.allclose(model.run({"x": x[:3]})["y"], reference(x[:3]), atol=1e-4)
        for wrong in (x.view(np.int32), x[:, :49], x.tolist()):
            with pytest.raises(InputError):
                model(wrong)
