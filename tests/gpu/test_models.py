"""Whole models on a device, against the same models on the CPU."""

import pickle
import textwrap
from collections import Counter

import numpy as np
import pytest
from support.gpu_runs import KINDS, running

import treadle as td
from treadle.ir.graph import Constant
from treadle.ir.stmt import AxisKind
from treadle.runtime.gpu import cuda
from treadle.runtime.gpu.launching import call_each

WEIGHTS = np.random.default_rng(0).integers(-2, 3, (8, 8)).astype("float32")
X = np.arange(24, dtype="float32").reshape(3, 8) - 9


def module(params, body):
    main = f"@R.function\ndef main({params}):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    return td.parse("@I.ir_module\nclass Module:\n" + textwrap.indent(main, "    "), {"w": Constant.of(WEIGHTS)})


def bind_blocks(sch, threads=8):
    for block in sch.get_child_blocks(sch.get_block("root")):
        count = len(sch.get(block).axes_of(AxisKind.SPATIAL))
        loops = sch.get_loops(block)
        spatial = sch.fuse(*loops[:count]) if count else sch.add_unit_loop(loops[0] if loops else block)
        for loop, axis in zip(sch.split(spatial, [None, threads]), ("blockIdx.x", "threadIdx.x")):
            sch.bind(loop, axis)
    return sch


def compiled(mod, kind):
    sch = td.Schedule(td.get_pipeline(kind)(mod))
    for name, func in list(sch.mod.functions.items()):
        if isinstance(func, td.PrimFunc):
            sch.work_on(name)
            bind_blocks(sch)
    return td.compile(sch.mod, target=kind)


@pytest.fixture(params=KINDS)
def kind(request):
    with running(request.param):
        yield request.param


LAYERS = module(
    'x: R.Tensor(("m", 8), "float32"), at: R.Tensor((2,), "int64")',
    """
    w = R.constant("w")
    y = R.matmul(R.nn.relu(R.matmul(x, w)), w)
    return R.take(y, at, axis=0), y
    """,
)


def test_a_model_its_cache_entry_its_profile_and_a_new_kernel(kind):
    at, y = np.array([2, 0]), np.maximum(X @ WEIGHTS, 0) @ WEIGHTS
    model = compiled(LAYERS, kind)
    for each in (model, model, compiled(LAYERS, kind), pickle.loads(pickle.dumps(model))):
        assert all(map(np.array_equal, each(X, at), (y[at], y)))
    assert np.array_equal(model(X[:1], at * 0)[1], y[:1])

    out = np.zeros_like(y)
    assert model.run({"x": X, "at": at}, out={model.outputs[1].name: out})[model.outputs[1].name] is out
    assert np.array_equal(out, y)
    with pytest.raises(td.InputError, match=r"in kernel \w*take\w*: index 3 is out of range"):
        model(X, at + 1)

    assert all(0 < row.seconds < 5 and row.bytes for row in model.profile({"x": X, "at": at}, repeat=1))
    first = model.kernels[0]
    assert first.origin == "hand" and "kernel" in first.source()
    assert td.structural_equal(td.parse(first.lowered.script()), first.lowered)
    plain = td.get_pipeline(kind)(LAYERS)[first.name]
    assert np.array_equal(model.with_kernel(first.name, bind_blocks(td.Schedule(plain), 4))(X, at)[1], y)


def test_a_repeated_call_moves_only_its_arguments_and_launches_one_graph(monkeypatch):
    with running("cuda") as device:
        model, at = compiled(LAYERS, "cuda"), np.array([2, 0])
        model(X, at), model(X, at)
        made, call = Counter(), device.call
        monkeypatch.setattr(device, "call", lambda name, *args: made.update([name]) or call(name, *args))
        monkeypatch.setattr(cuda, "call_each", lambda rows: made.update(cuLaunchKernel=len(rows)) or call_each(rows))
        assert np.array_equal(model(X + 1, at)[1], np.maximum((X + 1) @ WEIGHTS, 0) @ WEIGHTS)
        assert (made["cuGraphLaunch"], made["cuLaunchKernel"], made["cuMemAlloc"]) == (1, 0, 0)
        assert (made["cuMemcpyHtoDAsync"], made["cuMemcpyDtoHAsync"]) == (2, 3)  # the third is the error slot


def test_branches_loops_and_sizes_from_data(kind):
    body = """
    n = R.size_from(k)
    while k > 0:
        if R.sum(x) > 0:
            x = x - 1
        else:
            x = x + 3
        k = k - 1
    return R.ones((n, 8)) * x
    """
    mod = module('x: R.Tensor((8,), "float32"), k: R.Tensor((), "int64")', body)
    model, reference = td.compile(mod, kind), td.compile(mod)
    for x, count in ((X[2], 3), (X[0], 0), (X[2], 40), (X[2], 3)):
        assert np.array_equal(model(x, np.array(count)), reference(x, np.array(count)))
    with pytest.raises(td.InputError, match="-1"):
        model(X[0], np.array(-1))
    assert len(model.profile({"x": X[2], "k": np.array(2)}, repeat=1)) == len(model.kernels)
