"""The default schedule of users' own functions, against NumPy."""

import pickle
import textwrap

import numpy as np
import pytest

import treadle as td
from treadle import schedules, te

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore::treadle.PerformanceWarning")


def kernel(body, symbolic=False, **arrays):
    def shape(array):
        return tuple(f"n{size}" if symbolic else size for size in array.shape)

    parameters = ", ".join(f'{name}: T.Buffer({shape(array)}, "{array.dtype}")' for name, array in arrays.items())
    return td.parse(f"@T.prim_func\ndef f({parameters}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def run(body, symbolic=False, **arrays):
    """Changes the arrays, and returns the names of the steps."""
    compiled = td.compile(kernel(body, symbolic, **arrays), threads=3)
    compiled(*arrays.values())
    return {step.name for step in compiled.kernels[0].trace}


def whole(*shape, dtype="float32", limit=5):
    return RNG.integers(0, limit, shape).astype(dtype)


GEMMS = {
    "with a scalar": """
        for i, j in T.grid(A.shape[0], B.shape[1]):
            total = 0.0
            for k in range(A.shape[1]):
                total += A[i, k] * B[k, j]
            C[i, j] = total""",
    "by rows": """
        for i in range(A.shape[0]):
            for j in range(B.shape[1]):
                C[i, j] = 0
            for k, j in T.grid(A.shape[1], B.shape[1]):
                C[i, j] += A[i, k] * B[k, j]""",
}


@pytest.mark.parametrize(("way", "symbolic"), [("with a scalar", False), ("by rows", True)])
def test_a_gemm_is_found_in_plain_loops(way, symbolic):
    a, b, c = whole(70, 45), whole(45, 90), whole(70, 90)
    assert {"distribute", "transform_layout", "parallel"} <= run(GEMMS[way], symbolic, A=a, B=b, C=c)
    assert np.array_equal(c, a @ b)


def test_a_symbolic_sum_of_no_terms_is_zero():
    compiled = td.compile(kernel(GEMMS["with a scalar"], True, A=whole(2, 3), B=whole(3, 4), C=whole(2, 4)))
    compiled(whole(30, 0), whole(0, 40), c := np.ones((30, 40), "float32"))
    assert not c.any()


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_recurrence_down_columns_runs_along_rows(symbolic):
    x, y, sums = whole(150, 600), whole(150, 600), whole(600)
    body = """
        for j in range(X.shape[1]):
            state = 0.0
            for i in range(X.shape[0]):
                state += X[i, j]
                Y[i, j] = state
        for j in range(X.shape[1]):
            S[j] = 0
            for i in range(X.shape[0]):
                S[j] += X[i, j]"""
    assert {"reorder", "vectorize", "parallel"} <= run(body, symbolic, X=x, Y=y, S=sums)
    assert np.array_equal(y, x.cumsum(0)) and np.array_equal(sums, x.sum(0))


def test_a_histogram_has_private_copies_and_still_checks_its_indices():
    body = "for i in range(X.shape[0]):\n    H[X[i]] += 1"
    x, counts = whole(300_001, dtype="int32", limit=50), np.ones(50, "int32")
    assert {"privatize", "parallel"} <= run(body, X=x, H=counts)
    assert np.array_equal(counts, 1 + np.bincount(x))
    x[-1] = 50
    with pytest.raises(td.InputError):
        run(body, X=x, H=counts)


def test_a_float_sum_has_the_same_bits_on_any_number_of_threads():
    x = RNG.standard_normal(500_000, "float32")
    func = kernel("for i in range(X.shape[0]):\n    S[0] += X[i]", X=x, S=whole(1))
    sums = np.zeros((3, 1), "float32")
    for threads, total in zip((1, 2, 7), sums):
        td.compile(func, threads=threads)(x, total)
    assert len(set(sums.flat)) == 1 and abs(sums[0, 0] - x.sum(dtype=float)) < 1e-5 * abs(x).sum()


def test_lanes_leave_a_while_loop_one_by_one():
    starts, counts = whole(9, 203, dtype="int32", limit=500), whole(9, 203, dtype="int32")
    body = """
        for i, j in T.grid(9, 203):
            left, count = N[i, j], T.int32(0)
            while left > 0:
                left, count = left >> 1, count + 1
            C[i, j] = count"""
    assert "vectorize" in run(body, N=starts, C=counts)
    assert counts.tolist() == [[int(n).bit_length() for n in row] for row in starts]


@pytest.mark.parametrize("op", ["<", "<="])
def test_argmin_keeps_its_ties_and_passes_over_nans(op):
    x, places = whole(6, 1000), whole(6, dtype="int64")
    x[:, ::7] = np.nan
    body = f"""
        for i in range(6):
            least = T.float32("inf")
            P[i] = -1
            for j in range(1000):
                if X[i, j] {op} least:
                    least = X[i, j]
                    P[i] = j"""
    assert "privatize" in run(body, X=x, P=places)
    assert places.tolist() == [np.flatnonzero(row == 0)[0 if op == "<" else -1] for row in x]


def test_rfactor_of_an_argmax_treats_a_nan_as_the_loop_would():
    keep = te.comm_reducer(
        lambda old, new: tuple(te.if_then_else(old[1] >= new[1], a, b) for a, b in zip(old, new)),
        lambda place, value: (te.const(-1, place), te.min_value(value)),
    )
    x, k = te.placeholder((4, 96), name="x"), te.reduce_axis((0, 96), "k")
    func = te.create_prim_func([x, *te.compute((4,), lambda i: keep((k.astype("int32"), x[i, k]), k), "best")])
    sch = td.Schedule(func, debug_mask="all")
    rows, along = sch.get_loops("best")
    sch.vectorize(sch.get_loops(sch.rfactor(sch.split(along, [None, 8])[1], 0))[-1])
    sch.parallel(rows)
    data, found, wanted = whole(4, 96), (whole(4, dtype="int32"), whole(4)), (whole(4, dtype="int32"), whole(4))
    data[1, 50] = data[2, 95] = np.nan
    td.build(sch.mod)(data, *found)
    td.interpret(func, data, *wanted)
    np.testing.assert_equal(found, wanted)
    assert found[0][0] == data[0].argmax() and found[0][1] == 51 + data[1, 51:].argmax()


@pytest.mark.parametrize("count", [5, 20])
def test_bordered_sweeps_slide_down_strips(count):
    first = stage = te.placeholder((130, 200), "int32")
    want = image = whole(130, 200, dtype="int32")
    for _ in range(count):

        def sweep(y, x, a=stage):
            inside = (y > 0) & (y < 129) & (x > 0) & (x < 199)
            return te.if_then_else(inside, a[y - 1, x] + a[y + 1, x] - a[y, x - 1] + a[y, x + 1], a[y, x])

        stage, old, want = te.compute((130, 200), sweep), want, want.copy()
        want[1:-1, 1:-1] = old[:-2, 1:-1] + old[2:, 1:-1] - old[1:-1, :-2] + old[1:-1, 2:]
    compiled = td.compile([first, stage], "cpu --l2-bytes=524288", threads=3)
    compiled(image, found := np.empty_like(image))
    assert np.array_equal(found, want)
    assert {"store_at", "rolling_buffer", "parallel"} <= {step.name for step in compiled.kernels[0].trace}


@pytest.mark.parametrize("order", [("store_at", "rolling_buffer"), ("rolling_buffer", "store_at")])
def test_a_window_slides_inside_parallel_strips(order):
    a = te.placeholder((42, 16), name="A")
    b = te.compute((42, 16), lambda y, x: a[y, x] * 2, "B")
    sch = td.Schedule(te.create_prim_func([a, te.compute((40, 16), lambda y, x: b[y, x] + b[y + 2, x], "C")]))
    strip, row = sch.split(sch.get_loops("C")[0], [None, 12])
    sch.compute_at("B", row)
    for name in order:
        getattr(sch, name)("B", 0, *[strip] * (name == "store_at"))
    sch.parallel(strip)
    td.build(sch.mod, threads=3)(x := whole(42, 16), found := whole(40, 16))
    assert np.array_equal(found, 2 * (x[:-2] + x[2:])) and "T.alloc_buffer((3, 16)" in sch.mod.script()
    with pytest.raises(td.ScheduleError, match="cannot store_at"):
        sch.store_at("B", 0, sch.get_loops("C")[-1])


def test_skewed_wavefronts_are_parallel():
    table = whole(30, 40, dtype="int32")
    func = kernel("for i, j in T.grid(29, 39):\n    A[i + 1, j + 1] = A[i, j + 1] + A[i + 1, j]", A=table)
    sch, want = td.Schedule(func), table.copy()
    (block,) = sch.infer_blocks()
    i, j = sch.get_loops(block)
    with pytest.raises(td.ScheduleError):
        sch.parallel(i)
    sch.reorder(sch.skew(i, j), i)
    sch.parallel(i)
    td.build(sch.mod, threads=3)(table)
    td.interpret(func, want)
    assert np.array_equal(table, want)


@pytest.mark.parametrize(
    ("step", "body", "message"),
    [
        ("distribute", "A[i + 1] = B[i]\n    B[i + 1] = A[i + 1]", "before a later iteration"),
        ("distribute", "old = A[i]\n    A[i] = 1\n    B[i] = old\n    B[i] += old", "a value that the loop changes"),
        ("privatize", "A[0] += B[i]\n    B[i] = A[0]", "that is not a sum"),
        ("privatize", "A[0] += B[i]\n    A[0] *= 2", "that is not a sum"),
    ],
)
def test_a_step_that_would_change_the_answer_is_refused(step, body, message):
    sch = td.Schedule(kernel(f"for i in range(8):\n    {body}", A=whole(9), B=whole(9)))
    with pytest.raises(td.ScheduleError, match=message):
        getattr(sch, step)(*sch.get_loops(sch.infer_blocks()[0]))


def test_a_compiled_function_is_cached_and_can_be_read_changed_and_pickled(monkeypatch):
    x, y = whole(300, 700), whole(300)
    func = kernel("for i, j in T.grid(300, 700):\n    Y[i] += X[i, j]", X=x, Y=y)
    compiled, sch = td.compile(func), td.Schedule(func)
    assert schedules.apply(sch).rule == "nest" and td.structural_equal(sch.mod["main"], compiled.kernels[0].scheduled)
    assert "vector" not in td.build(func).lowered.script() and "x float>" in compiled.source()
    other = compiled.with_choices("f", {"width": compiled.kernels[0].choices["width"].options[-1]})
    for function in (other, pickle.loads(pickle.dumps(compiled))):
        function(x, sums := np.zeros(300, "float32"))
        assert np.array_equal(sums, x.sum(1))
    monkeypatch.setattr("treadle.driver.scheduling.Scheduler.schedule", None)
    assert td.compile(func).kernels[0].rule == "nest"


def test_a_scalar_takes_the_widest_type_that_is_assigned_to_it():
    x, found = np.full(3, 0.1), np.zeros(3)
    body = """
        total, a, b = 0, 0, 1
        for i in range(3):
            total += X[i]
            a, b = b, a + b
        Y[0], Y[1], Y[2] = total, a, b
        Y[1], Y[2] = Y[2], Y[1]"""
    td.interpret(kernel(body, X=x, Y=found), x, found)
    assert found.tolist() == [0.1 + 0.1 + 0.1, 3, 2]


@pytest.mark.parametrize("rows", [700, "n"])
def test_a_time_loop_over_large_arrays_is_tiled(rows):
    func = td.parse(f"""@T.prim_func
def f(A: T.Buffer(({rows!r}, 40), "int32"), B: T.Buffer(({rows!r}, 40), "int32")):
    for t in range(11):
        for i, j in T.grid(A.shape[0] - 3, 40):
            B[i + 1, j] = A[i, j] + A[i + 3, j] * 3 + t
        for i in range(1, A.shape[0] - 1):
            for j in range(40):
                A[i, j] = B[i - 1, j] - B[i + 1, j]""")
    compiled, (a, b) = td.compile(func, "cpu --l2-bytes=4096", threads=3), whole(2, 700, 40, dtype="int32")
    assert [step.name for step in compiled.kernels[0].trace if step.name in ("tile_time", "parallel")] == [
        "tile_time",
        "parallel",
        "parallel",
    ]
    found = a.copy(), b.copy()
    compiled(*found)
    for t in range(11):
        b[1:-2] = a[:-3] + a[3:] * 3 + t
        a[1:-1] = b[:-2] - b[2:]
    assert np.array_equal(found, (a, b))


@pytest.mark.parametrize(
    ("second", "rows", "reason"),
    [
        ("A[i] = B[i + 1]", 9, "at least 10 rows"),
        ("A[i] = A[i - 1] + B[i]", 16, "depend on each other"),
        ("A[i] = B[63 - i]", 16, "no dimension of B"),
    ],
)
def test_sweeps_that_reach_too_far_are_not_tiled_in_time(second, rows, reason):
    body = f"for t in range(4):\n for i in range(1, 63):\n  B[i] = A[i - 1]\n for i in range(1, 63):\n  {second}"
    sch = td.Schedule(kernel(body, A=whole(64), B=whole(64)))
    with pytest.raises(td.ScheduleError, match=reason):
        sch.tile_time(sch.get_loops(sch.infer_blocks()[0])[0], 2, rows)


def test_a_sum_over_three_operands_is_tiled_like_a_gemm():
    x, b, c = whole(20, 9, 11), whole(9, 40), whole(11, 40, dtype="int8")
    a, u, v = (te.placeholder(each.shape, str(each.dtype)) for each in (x, b, c))
    k, m = te.reduce_axis((0, 9)), te.reduce_axis((0, 11))
    y = te.compute((20, 40), lambda i, j: te.sum(a[i, k, m] * u[k, j] * v[m, j].astype("float32"), [k, m]))
    compiled = td.compile([a, u, v, y])
    compiled(x, b, c, found := np.empty((20, 40), "float32"))
    assert compiled.kernels[0].rule == "gemm" and np.array_equal(found, np.einsum("ikm,kj,mj->ij", x, b, c))


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_interior_of_a_periodic_stencil_has_no_remainders(symbolic):
    body = """
        for i, j in T.grid(A.shape[0], A.shape[1]):
            B[i, j] = A[i, (j - 1) % A.shape[1]] * 3 + A[i, (j + 2) % A.shape[1]]"""
    a, b = whole(9, 203), whole(9, 203)
    compiled = td.compile(kernel(body, symbolic, A=a, B=b))
    compiled(a, b)
    assert np.array_equal(b, np.roll(a, 1, 1) * 3 + np.roll(a, -2, 1))
    stores = [line for line in compiled.kernels[0].lowered.script(wrap=False).splitlines() if " B[" in line]
    assert any("%" not in line for line in stores)
