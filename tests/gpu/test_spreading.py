"""Scans, sorts, scatters and the like on a GPU: against NumPy or ONNX Runtime, and with nothing left on one thread."""

import numpy as np
import pytest
from support.gpu_graphs import graph, spread
from support.gpu_runs import KINDS, QUICK_KINDS, batches, running
from support.onnx_models import expected, written

import treadle as td
from treadle import schedules
from treadle.runtime.gpu import resident

rng = np.random.default_rng(0)
SLOW = pytest.mark.slow


def whole(*shape, dtype="float32"):
    """Their sums are exact in any order, and many are equal."""
    return rng.integers(-9, 9, shape).astype(dtype)


@pytest.fixture(params=QUICK_KINDS)
def kind(request):
    with running(request.param):
        yield request.param


def test_a_sum_of_any_length_from_the_end(kind):
    model = spread(kind, "R.cumsum(x, 1, exclusive=True, reverse=True)", x=((2, "n"), "float32"))
    for x in (whole(2, 9001), whole(2, 1), whole(2, 0)):
        np.testing.assert_array_equal(model(x), x[:, ::-1].cumsum(1)[:, ::-1] - x)


def test_a_product_after_a_zero_stays_zero_though_later_chunks_overflow(kind):
    x = np.stack([np.exp(rng.standard_normal(999)), np.full(999, 1e30)], 1)
    x[1, 1] = 0
    model = spread(kind, "R.cumprod(x, 0)", x=(x.shape, "float64"))
    np.testing.assert_allclose(model(x), x.cumprod(0), 1e-12)


def test_the_top_of_any_length_keeps_ties_in_order_and_nan_first(kind):
    model = spread(kind, "R.topk(x, 70, 0)", x=(("n", 2), "float32"))
    for x in (whole(1001, 2), whole(70, 2)):
        x[::41, 0] = np.nan
        order = np.argsort(-np.nan_to_num(x, nan=99), 0, kind="stable")[:70]
        np.testing.assert_array_equal(model(x), (np.take_along_axis(x, order, 0), order))


def test_determinants_of_any_size(kind):
    model, x = spread(kind, "R.det(x)", x=((4, "n", "n"), "float64")), rng.standard_normal((4, 70, 70))
    x[1, :, 5], x[2, 40, 3], x[3] = 0, np.nan, np.eye(70)[::-1]
    for matrices in (x, x[:, :1, :1], x[:, :0, :0]):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(model(matrices), np.linalg.det(matrices), 1e-10)


@SLOW
def test_overlapping_boxes_are_suppressed_a_tile_at_a_time(kind):
    proto = written("""(float[2, n, 4] boxes, float[2, 3, n] scores, int64 most, float overlap, float least)
        => (int64[k, 3] y) { y = NonMaxSuppression(boxes, scores, most, overlap, least) }""")
    model = td.compile(proto, kind)
    assert not any(kernel.warnings for kernel in model.kernels)
    for count, most in ((300, 999), (300, 70), (64, 5), (1, 0)):
        feeds = {"boxes": rng.random((2, count, 4), "float32"), "scores": whole(2, 3, count), "most": np.array(most)}
        feeds |= {"overlap": np.array(0.4, "float32"), "least": np.array(-7, "float32")}
        np.testing.assert_array_equal(model(*feeds.values()), expected(proto, feeds)[0])


@SLOW
def test_sorting_and_finding_the_true_elements(kind):
    x = whole(3, 257, dtype="float16")
    order = spread(kind, "R.argsort(x)", x=(x.shape, "float16"))(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    places, wanted = spread(kind, "R.true_places(x, 200)", x=((257,), "bool"))(x[0] > 0), np.flatnonzero(x[0] > 0)
    np.testing.assert_array_equal(places, np.pad(wanted, (0, 200 - len(wanted)), constant_values=-1))


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_write_wins_in_place_and_a_wild_index_is_an_error(kind):
    x, at, new = whole(20, 5), rng.integers(-20, 10, (3, 99, 1)), whole(3, 99, 5)
    wanted = x.copy()
    for place, row in zip(at.flat, new.reshape(-1, 5)):
        wanted[place] = row
    with running(kind):
        shapes = {"x": (x.shape, "float32"), "at": ((3, "n", 1), "int64"), "new": ((3, "n", 5), "float32")}
        model = spread(kind, "R.scatter_nd(x, at, new)", **shapes)
        assert model.state == {"output": "x"}
        model.run({"x": x, "at": at, "new": new}, out={"output": x})
        np.testing.assert_array_equal(x, wanted)
        at[1, 7] = 20
        with pytest.raises(td.InputError, match="index 20 is out of range"):
            model(x, at, new)


def test_state_on_the_device_is_not_copied(kind):
    shapes = {"x": ((2, 50, 8), "float32"), "new": ((2, 3, 8), "float32"), "starts": ((2,), "int64")}
    model, new = spread(kind, "R.scatter_rows(x, new, starts, 1)", **shapes), whole(2, 3, 8)
    with running(kind) as device, batches() as recorded:
        x = resident.zeros(device, (2, 50, 8), "float32")
        model.run({"x": x, "new": new, "starts": np.array([0, 9])}, out={"output": x})
        result = model(x, -new, np.array([3, 12]))
    assert recorded == [1, 2]
    np.testing.assert_array_equal(np.stack([result[0, :6], result[1, 9:15]]), np.concatenate([new, -new], 1))


@pytest.mark.parametrize(
    ("kind", "reduction", "dtype"),
    [
        *((kind, "add", "float32") for kind in KINDS),
        *(pytest.param(kind, "max", "float32", marks=SLOW) for kind in KINDS),
        pytest.param(QUICK_KINDS[0], "add", "int8", marks=SLOW),
    ],
)
def test_updates_that_collide_are_all_taken(kind, reduction, dtype):
    x, at, new = whole(9, 2, dtype=dtype), rng.integers(-9, 9, (30000, 2)), whole(30000, 2, dtype=dtype)
    new[5, 0] = np.nan if dtype == "float32" else 127
    wanted = x.copy()
    with np.errstate(invalid="ignore"):
        {"add": np.add, "max": np.maximum}[reduction].at(wanted, (at, np.arange(2)), new)
    shapes = {"x": (x.shape, dtype), "at": (at.shape, "int64"), "new": (new.shape, dtype)}
    with running(kind):
        model = spread(kind, f"R.scatter_elements(x, at, new, 0, {reduction!r})", **shapes)
        np.testing.assert_array_equal(model(x, at, new), wanted)


def test_a_few_updates_keep_their_order():
    shapes = {"x": ((9, 64), "float32"), "at": ((20, 64), "int64"), "new": ((20, 64), "float32")}
    (kernel,) = td.compile(graph("R.scatter_elements(x, at, new, 0, 'add')", **shapes), "opencl").kernels
    assert "atomic_add" not in kernel.source()


def updating(statement):
    return td.parse(f"""
@T.prim_func
def main(at: T.Buffer((999,), "int64"), A: T.Buffer((999,), "int32"), B: T.Buffer((9,), "int32")):
    for i in range(999):
        {statement}
""")


def test_a_histogram_in_script_is_spread_and_its_trace_replays(kind):
    sch = td.Schedule(func := updating("B[at[i]] += A[i]"))
    assert schedules.apply(sch, kind).warnings == ()
    sch.trace.apply_to_schedule(again := td.Schedule(func))
    at, weights, counts = rng.integers(0, 9, 999), whole(999, dtype="int32"), np.zeros(9, "int32")
    td.build(again.mod, kind)(at, weights, counts)
    np.testing.assert_array_equal(counts, np.bincount(at, weights))


@pytest.mark.parametrize(
    ("statement", "axis"),
    [
        ("B[at[i]] = A[i]", "threadIdx.x"),
        ("B[at[i]] = B[at[i]] * 2 + A[i]", "blockIdx.x"),
        ("B[at[i]] += B[0]", "blockIdx.x"),
        ("B[at[i]] = B[8 - at[i]]", "blockIdx.x"),
        ("B[at[i]] += A[i]", "vthread"),
    ],
)
def test_the_annotation_is_proved_and_not_trusted(statement, axis):
    sch = td.Schedule(updating(statement))
    (block,) = sch.infer_blocks()
    sch.annotate(block, "unordered_writes", 1)
    with pytest.raises(td.ScheduleError, match="iteration"):
        sch.bind(sch.get_loops(block)[0], axis)


def test_nests_that_share_local_memory_stay_one_launch():
    sch = td.Schedule(
        td.parse("""
@T.prim_func
def main(A: T.Buffer((64,), "float32")):
    with T.block("flip"):
        old = T.alloc_buffer((64,), "float32", scope="local")
        for i in range(64):
            old[i] = A[i]
        for i in range(64):
            A[i] = old[63 - i]
""")
    )
    schedules.apply(sch, "opencl")
    assert td.build(sch.mod, "opencl").source().count("__kernel") == 1


def test_few_tiles_are_cut_along_the_sum_to_fill_the_device():
    shapes = {"a": ((49, 4096), "float32"), "b": ((4096, 128), "float32")}
    for count in (16, 132):
        (kernel,) = td.compile(graph("R.matmul(a, b)", **shapes), f"opencl --multiprocessors={count}").kernels
        rows, columns, *_, parts = kernel.choices["tile"].value
        assert count <= -(-49 // rows) * -(-128 // columns) * parts < 8 * count
