"""A float32 sum stays within 1e-5 of its terms' magnitudes at any length, on any back end and under any schedule."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
from support.gpu_runs import KINDS, running

import treadle as td
from treadle import te
from treadle.script import R, T

TERM = np.float32(0.1728)
"""Adding it again and again rounds the same way nearly every time."""


def compiled(define, *shapes, target="cpu"):
    bb, inputs = td.BlockBuilder(), [R.Var(f"x{n}", R.Tensor(shape, "float32")) for n, shape in enumerate(shapes)]
    with bb.function("main", inputs):
        bb.emit_func_output(bb.emit(define(*inputs)))
    return td.compile(bb.get(), target)


def assert_near(found, wanted):
    np.testing.assert_allclose(found.astype(np.float64), np.broadcast_to(wanted, found.shape), rtol=1e-5)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"), [((2160, 3840, 3), [0, 1]), ((10**8,), [0]), ((2, 9_000_001), [1]), ((300_001, 40), [0])]
)
def test_a_mean(shape, axes, is_symbolic):
    sizes = [T.Var(f"n{axis}", "int64") if is_symbolic and axis in axes else n for axis, n in enumerate(shape)]
    assert_near(compiled(lambda x: R.mean(x, axis=axes), sizes)(np.full(shape, TERM)), TERM)


@pytest.mark.parametrize("target", ["cpu", "c", "c --vectors=1", *KINDS])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(7, 700, 33), (1, 100_003, 16), (12, 40_000, 24)])
def test_a_matmul_loses_no_small_terms_after_a_large_one(rows, depth, columns, target):
    x, w = np.full((rows, depth), 0.99 * 2.0**-24, np.float32), np.ones((depth, columns), np.float32)
    x[:, 0] = 1
    with running(target) if target in KINDS else nullcontext():
        model = compiled(R.matmul, x.shape, w.shape, target=target)
        assert_near(model(x, w), x[0].sum(dtype=np.float64))
        assert_near(model(np.full_like(x, TERM), w), np.float64(TERM) * depth)


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("shape", [(200_000, 3), (1, 600_000)])
def test_a_mean_on_a_gpu(shape, target):
    with running(target):
        assert_near(
            compiled(lambda x: R.mean(x, axis=int(np.argmax(shape))), shape, target=target)(np.full(shape, TERM)), TERM
        )


def test_norms_pools_and_a_variance():
    x = np.tile(np.float32([TERM, -TERM]), 4_000_000).reshape(1, 2, 2000, 2000)
    assert_near(abs(compiled(lambda x: R.nn.rms_norm(x, axes=[1, 2, 3], epsilon=0.0), x.shape)(x)), 1)
    assert_near(abs(compiled(lambda x: R.nn.layer_norm(x, axes=[2, 3], epsilon=0.0), x.shape)(x)), 1)
    assert_near(compiled(lambda x: R.variance(x, axis=[0, 2, 3]), x.shape)(x), np.float64(TERM) ** 2)
    assert_near(compiled(lambda x: R.nn.avg_pool2d(x, 1000, 1000), x.shape)(abs(x)), TERM)
    assert_near(compiled(lambda x: R.nn.softmax(R.reshape(x, (-1, 2)), axis=0), x.shape)(x), 1 / 4e6)


def test_a_running_sum_is_rounded_once():
    x = np.full(20_000_000, TERM)
    found = compiled(lambda x: R.cumsum(x, axis=0), x.shape)(x)
    np.testing.assert_array_equal(found, x.cumsum(dtype=np.float64).astype(np.float32))


def test_a_scatter_that_adds_and_a_folded_constant():
    x, places = np.full(300_000, TERM), R.const(np.zeros(300_000, np.int64))
    model = compiled(lambda x: R.scatter_elements(R.zeros((1,), "float32"), places, x, reduction="add"), x.shape)
    assert_near(model(x), np.float64(TERM) * x.size)
    folded = compiled(lambda y: R.multiply(y, R.mean(R.const(x.reshape(-1, 3)), axis=0)), (3,))
    assert_near(folded(np.ones(3, np.float32)), TERM)


@pytest.mark.parametrize("planted", [[np.inf], [-np.inf], [np.nan], [np.inf, -np.inf], [3e38, 3e38]])
def test_what_is_not_finite_stays_so(planted):
    x = np.ones((50_000, 2), np.float32)
    x[np.arange(len(planted)) * 20_000 + 5, 0] = planted
    with np.errstate(all="ignore"):
        wanted = x.sum(0, np.float64).astype(np.float32)
    np.testing.assert_array_equal(compiled(lambda x: R.sum(x, axis=0), x.shape)(x), wanted)


@pytest.mark.parametrize("schedule", ["none", "sum outermost", "split", "decomposed"])
def test_a_hand_schedule(schedule):
    a, k = te.placeholder((5, 70_001)), te.reduce_axis((0, 70_001))
    sch = td.Schedule(te.create_prim_func([a, te.compute((5,), lambda i: te.sum(a[i, k], k), "B")]))
    row, k = sch.get_loops("B")
    if schedule != "none":
        sch.reorder(k, row)
        sch.parallel(row)
    if schedule in ("split", "decomposed"):
        k, _ = sch.split(k, [None, 300])
    if schedule == "decomposed":
        sch.decompose_reduction("B", k)
    x, out = np.full((5, 70_001), TERM) * np.arange(5, dtype=np.float32)[:, None], np.full(5, np.nan, np.float32)
    td.build(sch.mod, threads=1)(x, out)
    assert_near(out, x.sum(1, np.float64))


def test_a_loop_that_reads_or_restarts_its_sum_keeps_its_meaning():
    @T.prim_func
    def running_totals(A: T.Buffer((1000,)), B: T.Buffer((1000,)), C: T.Buffer((2,))):
        for k in range(1000):
            C[0] += A[k]
            B[k] = C[0]
            C[1] += A[k]
            if k == 700:
                C[1] = 5

    x, totals, last = np.ones(1000, np.float32), np.empty(1000, np.float32), np.float32([10, 20])
    td.build(running_totals)(x, totals, last)
    assert totals.tolist() == list(range(11, 1011)) and last.tolist() == [1010, 304]


@pytest.mark.parametrize("target", KINDS)
def test_a_gpu_s_largest_tile(target):
    a, b = te.placeholder((130, 1040)), te.placeholder((1040, 200))
    sch = td.Schedule(te.create_prim_func([a, b, td.ops.matmul(a, b)]))
    td.schedules.apply(
        sch, target, choose=lambda name, default, _: (128, 128, 8, 8, 8, 1) if name == "tile" else default
    )
    x, w = (
        np.full((130, 1040), TERM) * np.arange(130, dtype="f")[:, None],
        np.arange(200, dtype="f") * np.ones((1040, 1), "f"),
    )
    with running(target):
        td.build(sch.mod, target)(x, w, out := np.empty((130, 200), np.float32))
    assert_near(out, x.astype(np.float64) @ w)


def test_a_symbolic_matmul_has_no_guard_or_check_in_its_sums():
    a, b = te.placeholder((te.var("m"), k := te.var("k"))), te.placeholder((k, te.var("n")))
    r = te.reduce_axis((0, k))
    compiled = td.compile([a, b, te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, r] * b[r, j], r))])
    lines = compiled.kernels[0].lowered.script(wrap=False).splitlines()
    sums = [(before, line) for before, line in itertools.pairwise(lines) if "fmuladd" in line]
    assert sums and all("T.vectorized" in before for before, _ in sums)
    x, y = (np.random.default_rng(0).integers(0, 9, shape).astype("float32") for shape in ((7, 131), (131, 17)))
    compiled(x, y, found := np.empty((7, 17), "float32"))
    assert np.array_equal(found, x @ y)
