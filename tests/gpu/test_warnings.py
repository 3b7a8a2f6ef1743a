"""What `kernel.warnings` says of work that leaves most of a GPU idle."""

import warnings

import pytest
from support.gpu_graphs import graph

import treadle as td
from treadle import schedules
from treadle.ops.determinant import det
from treadle.script import R, T


def warnings_of(*shape):
    """Of a determinant's plain loops, which `td.compile` would respell."""
    builder, x = td.BlockBuilder(), R.Var("x", R.Tensor(shape, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(det, x))
    with warnings.catch_warnings(record=True, action="always") as caught:
        (kernel,) = td.compile(builder.get(), "opencl").kernels
    assert [each.category for each in caught] == [td.PerformanceWarning] * bool(kernel.warnings)
    return kernel.warnings


def test_a_few_long_rows_are_named_with_the_reason():
    (alone,), (few,) = warnings_of(90, 90), warnings_of(3, 90, 90)
    assert alone.startswith('block "T_det" runs on one thread: ') and "in order" in alone
    assert "threads in one block, for 108 multiprocessors: each of its rows takes one thread" in few


@pytest.mark.parametrize("shape", [(4, 4), (20000, 30, 30), (T.Var("n"), 30, 30)])
def test_little_work_or_many_rows_earn_none(shape):
    assert warnings_of(*shape) == ()


def test_a_recurrence_of_unknown_length_says_what_depends_on_what():
    @T.prim_func
    def smooth(a: T.handle):
        n = T.int64()
        A = T.match_buffer(a, (n,), "float32")
        for i in range(1, n):
            A[i] = A[i] * 0.5 + A[i - 1]

    (warning,) = schedules.apply(td.Schedule(smooth), "opencl").warnings
    assert "runs on one thread" in warning and "in another iteration" in warning


def test_a_schedule_by_hand_is_reviewed_too():
    model = td.compile(graph("R.exp(x)", x=((1 << 22,), "float32")), "opencl")
    (kernel,) = model.kernels
    sch = td.Schedule(kernel.func)
    (block,) = sch.get_child_blocks(sch.get_block("root"))
    sch.bind(sch.split(sch.get_loops(block)[0], [None, 256])[1], "threadIdx.x")
    (warning,) = model.with_kernel(kernel.name, sch).kernels[0].warnings
    assert kernel.warnings == () and "on only 256 threads in one block" in warning
