"""`Schedule.check` measures what steps have cost."""

import numpy as np
import pytest
from support.schedule_programs import PROGRAMS, matmul, program

import treadle as td


def scaled(factor):
    body = f"block B(i: n) S: B[vi] = A[vi] * {factor}\nblock C(i: n) S: C[vi] = C[vi] + B[vi] * 0.5"
    return program("A[n] C[n]", "B[n]", body, "float32")


def test_rounding_shows_and_safe_steps_cost_nothing():
    sch = td.Schedule(scaled(2))
    assert sch.check().max_error == 0
    sch.split(sch.get_loops("C")[0], [None, 8])
    assert sch.check().max_error == 0
    errors = []
    for dtype in ("float16", "bfloat16"):
        fork = sch.copy()
        fork.unsafe_set_dtype("B", 0, dtype)
        errors.append(fork.check(sizes={"n": 4000}))
    assert [each.max_error for each in errors] == pytest.approx([2**-12, 2**-9], rel=0.05)
    assert str(errors[0]).startswith("max_error = 0.000244\n  main: C is off by at most 0.000244 in values up to 1.9")
    assert fork.check(seed=1).max_error == fork.check(seed=1).max_error != fork.check(seed=2).max_error


@pytest.mark.parametrize("consumer", ["B[vi]", "B[vi] - B[vi]"])
def test_a_new_infinity_or_nan_is_an_infinite_error(consumer):
    body = f"block B(i: 9) S: B[vi] = A[vi] * 1e9\nblock C(i: 9) S: C[vi] = {consumer}"
    sch = td.Schedule(program("A[9] C[9]", "B[9]", body, "float32"))
    sch.unsafe_set_dtype("B", 0, "float16")
    assert sch.check().max_error == np.inf


def test_nan_in_both_is_no_error():
    sch = td.Schedule(program("A[9] C[9]", "", "block C(i: 9) S: C[vi] = T.sqrt(A[vi] - 0.5)", "float32"))
    assert sch.check("main").max_error == 0


def test_integer_inputs_may_be_indices():
    sch = td.Schedule(program(*PROGRAMS["gather_and_histogram"]))
    sch.cache_read("D", 0, "local")
    assert sch.check().max_error == 0
    sch.unsafe_set_dtype("B", 0, "bool")
    assert sch.check().max_error >= 1


def test_parameters_follow_their_new_layouts():
    sch = td.Schedule(matmul(6, 6, 6))
    sch.transform_layout("C", "A", lambda i, k: (k, i))
    sch.transform_layout("C", "A", lambda k, i: (i // 4, k, i % 4))
    sch.transform_layout("C", ("write", 0), lambda i, j: (j // 4, i, j % 4), pad_value=7)
    assert sch.check().max_error == 0


def test_each_changed_function_of_a_module_is_compared():
    sch = td.Schedule(td.Module({"exact": scaled(2), "narrow": scaled(3), "untouched": scaled(4)}))
    sch.compute_inline(sch.get_block("B", "exact"))
    sch.unsafe_set_dtype(sch.get_block("B", "narrow"), 0, "bfloat16")
    assert [(each.function, each.max_error > 1e-4) for each in sch.check().differences] == [
        ("exact", False),
        ("narrow", True),
    ]
    assert sch.check("untouched").max_error == 0


def test_scalars_strides_and_rank_zero():
    func = td.parse("""
@T.prim_func
def main(a: T.handle, scale: T.float32, count: T.int32, S: T.Buffer((), "float32")):
    A = T.match_buffer(a, (4, 3), "float32", strides=(8, 2))
    for i, j in T.grid(4, 3):
        with T.block("S"):
            vi, vj = T.axis.remap("RR", [i, j])
            S[()] += A[vi, vj] * scale * T.Cast("float32", count)
""")
    result = td.Schedule(func).check("main")
    assert result.max_error == 0 and result.differences[0].max_value > 0


def test_what_cannot_be_checked_says_why():
    sch = td.Schedule(program("A[n] C[1]", "", "block C(i: 1) S: C[vi] = A[99]"))
    with pytest.raises(td.ScheduleError, match="sizes="):
        sch.check("main")
    assert sch.check("main", sizes={"n": 100}).max_error == 0
    for wrong in ({"sizes": {"m": 1}}, {"sizes": {"n": -1}}, {"sizes": {"n": 1.5}}, {"func_name": "other"}):
        with pytest.raises(td.ScheduleError, match="cannot check"):
            sch.check(**wrong)
