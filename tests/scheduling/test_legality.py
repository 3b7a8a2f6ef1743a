"""Steps that would change the answer are refused, and those that are easy to get wrong keep it."""

import numpy as np
import pytest
from support.schedule_programs import assert_same_answers, matmul
from support.schedule_steps import check, refused, start, two_stages

import treadle as td

SUM = "A[128] S[1]", "", "block S(k: 128) R: init S[0] = 0; S[0] += A[vk]"


@pytest.mark.parametrize("primitive", ["parallel", "vectorize"])
def test_a_loop_that_is_summed_over_cannot_run_at_once(primitive):
    sch = td.Schedule(matmul())
    _, j, k = sch.get_loops("C")
    lines = refused(sch, 'block "C" sums over it', primitive, k).splitlines()
    assert "k" in lines[next(n for n, line in enumerate(lines) if "^" in line) - 1]
    assert "in parallel: i, j." in lines[-1] and "rfactor(k)" in lines[-1]
    refused(sch, "sums over it", primitive, sch.fuse(j, k))


def test_a_recurrence_cannot_run_in_parallel():
    sch = start("A[9]", "", "block A(i: 8) S: A[vi + 1] = A[vi] + 1")
    refused(sch, r"writes A\[i \+ 1\]", "parallel", *sch.get_loops("A"))


def test_a_write_back_inside_the_sum_waits_for_its_last_term():
    sch = td.Schedule(matmul())
    i, j, k = sch.get_loops("C")
    sch.reorder(k, i, j)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), k)
    assert "T.where(k == 4)" in sch.mod.script()
    check(sch)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("factor", [None, 4, 10])
def test_a_write_back_in_a_loop_that_mixes_a_sum_with_rows_waits_for_each_sum(first, factor):
    sch = td.Schedule(matmul())
    fused = sch.fuse(*sch.get_loops("C")[first:])
    loop = sch.split(fused, [None, factor])[0] if factor else fused
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), loop)
    check(sch)


def test_a_consumer_of_the_next_sum_cannot_go_into_such_a_loop():
    total = "block S(i, k: 5, 6) SR: init S[vi] = 0; S[vi] += A[vi, vk]"
    sch = start("A[5, 6] D[4]", "S[5]", f"{total}\nblock D(i: 4) S: D[vi] = S[vi] + S[vi + 1]")
    refused(sch, "still summing", "reverse_compute_at", "D", sch.fuse(*sch.get_loops("S")))


@pytest.mark.parametrize("which", [0, 1])
def test_several_sums_in_one_block_are_reordered_and_factored(which):
    sch = start("moments")
    parts = sch.split(sch.get_loops("S")[1], [None, 4])
    sch.reorder(*reversed(parts))
    sch.rfactor(parts[which], -1)
    assert [region.buffer.name for region in sch.get("S_rf").writes] == ["S_rf", "Q_rf"]
    check(sch)


@pytest.mark.parametrize("steps", ["S[vi] += A[vi, vk]; Q[vi] += S[vi]", "s = S[vi]; S[vi] += A[vi, vk]; Q[vi] += s"])
def test_a_sum_that_looks_at_its_neighbour_keeps_its_order(steps):
    sch = start("A[5, 6] S[5] Q[5]", "", f"block S(i, k: 5, 6) SR: {steps}")
    outer, inner = sch.split(sch.get_loops("S")[1], [None, 3])
    refused(sch, "order would change", "reorder", inner, outer)
    refused(sch, "not a sum", "rfactor", inner, 0)


def test_an_output_cannot_be_inlined_or_computed_in_part():
    sch = start("A[6] B[6] D[3]", "", "block B(i: 6) S: B[vi] = A[vi]\nblock D(i: 3) S: D[vi] = B[vi]")
    refused(sch, "a parameter of the function", "compute_inline", "B")
    refused(sch, "a parameter of the function", "reverse_compute_inline", "D")
    refused(sch, "a parameter of the function", "compute_at", "B", *sch.get_loops("D"))


@pytest.mark.parametrize("consumer", ["block D(i: 4) S: D[vi] = B[vi + 1]", "block D(i: 3) S: D[vi] = B[vi * 2]"])
def test_reverse_inlining_a_consumer_of_a_part(consumer):
    sch = two_stages(consumer)
    sch.reverse_compute_inline("D")
    check(sch)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("B[vi] + B[5 - vi]", "more than one place"),
        ("B[vi // 2]", "several instances"),
        ("T.if_then_else(vi > 0, B[vi - 1], 7)", "take nothing from B"),
        ("B[vi + 1]", "take nothing from B"),
    ],
)
def test_reverse_inlining_needs_one_source_for_each_result(value, reason):
    refused(two_stages(f"block D(i: 6) S: D[vi] = {value}"), reason, "reverse_compute_inline", "D")


@pytest.mark.parametrize("which", [0, 1])
def test_rfactor_of_an_imperfect_split(which):
    sch = start(*SUM)
    sch.rfactor(sch.split(*sch.get_loops("S"), [13, 10])[which], 0)
    check(sch)


def test_a_vector_longer_than_its_loop_stays_inside_the_arrays():
    sch = start("A[5] D[5]", "", "block D(i: 5) S: D[vi] = A[vi] + 1")
    sch.vectorize(sch.split(*sch.get_loops("D"), [None, 8])[1])
    memory = np.zeros(16, "int32")
    td.build(sch.mod)(np.arange(5, dtype="int32"), memory[:5])
    assert memory.tolist() == [1, 2, 3, 4, 5] + [0] * 11
    check(sch)


@pytest.mark.parametrize(
    "store", ["D[vi + 2] = A[vi]", "D[vi * 2] = A[vi]", "T.where(i != 1); D[vi] = 9", "D[vi] += 1"]
)
def test_cache_write_keeps_what_the_block_leaves_alone(store):
    sch = start("A[3] D[8]", "", f"block D(i: 3) S: {store}")
    sch.cache_write("D", 0, "local")
    check(sch)


@pytest.mark.parametrize("factors", [[2, 3], [0, None], [None, None], [], [-1, -7], [2**40, None]])
def test_bad_factors(factors):
    sch = td.Schedule(matmul())
    assert "^^^" in refused(sch, "factors", "split", sch.get_loops("C")[0], factors)


def test_a_stale_handle_names_the_step_that_consumed_it():
    sch = start("convolution")
    padding, (o, x) = sch.get_block("P"), sch.get_loops("D")
    sch.fuse(o, x)
    sch.compute_inline(padding)
    refused(sch, "loop x no longer exists: fuse replaced it", "parallel", x)
    refused(sch, "compute_inline removed it", "get_loops", padding)
    refused(td.Schedule(sch.mod), "another schedule", "unroll", o)


@pytest.mark.parametrize("name", ["wavefront", "skewed"])
def test_reorder_accepts_exactly_the_orders_that_keep_dependences(name):
    legal = {"wavefront": {"ijk", "ikj", "jik"}, "skewed": {"ijk", "ikj", "kij", "kji"}}[name]
    for order in ("ijk", "ikj", "jik", "jki", "kij", "kji"):
        sch = start(name)
        loops = dict(zip("ijk", sch.get_loops("A")))
        if order in legal:
            sch.reorder(*map(loops.get, order))
            assert_same_answers(sch.original["main"], sch.mod["main"], native=False)
        else:
            refused(sch, "order would change", "reorder", *map(loops.get, order))


@pytest.mark.parametrize(
    ("name", "block"),
    [("guarded_sums", "V"), ("order_matters", "S"), ("init_reads", "D"), ("repeats", "S")],
)
def test_reorder_of_what_only_looks_like_a_sum(name, block):
    sch = start(name)
    refused(sch, "order would change|before the init", "reorder", *reversed(sch.get_loops(block)))


@pytest.mark.parametrize(("name", "block"), [("symbolic_matmul", "D"), ("empty", "S"), ("triangle", "S")])
def test_an_empty_sum_is_the_same_after_decomposing(name, block):
    sch = start(name)
    sch.decompose_reduction(block, sch.get_loops(block)[0])
    check(sch)


def test_rfactor_of_a_sum_that_may_be_empty():
    sch = start("symbolic_matmul")
    sch.rfactor(sch.split(sch.get_loops("D")[2], [None, 4])[1], 0)
    check(sch)


def test_an_init_that_is_not_first_stays_in_its_block():
    sch = start("repeats")
    i, k = sch.get_loops("D")
    refused(sch, "first iteration", "decompose_reduction", "D", i)
    refused(sch, "first iteration", "rfactor", k, 0)


def test_an_init_keeps_its_term_when_the_axes_are_reversed():
    sch = start("A[3, 4] D[3]", "", "block D(i, k: 3, 4) SR: init D[vi] = A[vi, vk] + vk; D[vi] += A[vi, vk]")
    sch.transform_block_layout("D", lambda i, k: (i, 3 - k))
    check(sch)


def test_nothing_moves_past_a_write_to_its_input():
    body = """
    for t in range(3):
        block B(i: 5) S: B[vi] = A[vi] + A[4 - vi]
        block A(i: 5) S: A[vi] = B[vi] + 1
    """
    sch = start("A[5]", "B[5]", body)
    refused(sch, "writes A after", "compute_at", "B", sch.get_loops("A")[1])
    refused(sch, "reads A on the way", "reverse_compute_at", "A", sch.get_loops("B")[1])
    refused(sch, "changes A before", "compute_inline", "B")
    refused(sch, "uses A on the way", "reverse_compute_inline", "A")


def test_a_producer_does_not_run_where_its_predicate_protected_it():
    sch = start("guarded_producer")
    outer, _ = sch.split(*sch.get_loops("D"), [None, 4])
    refused(sch, "where it is skipped now", "compute_at", "B", outer)


def test_a_later_step_cannot_make_a_race():
    sch = start("A[4, 4] D[5, 5]", "", "block D(i, j: 4, 4) SS: D[vi + 1, vj + 1] = D[vi, vj] + A[vi, vj]")
    i, j = sch.get_loops("D")
    sch.parallel(j)
    refused(sch, "runs its iterations at once", "reorder", j, i)


def test_nothing_moves_out_of_sight_of_a_name():
    sch = start("locals")
    refused(sch, "o is used where it is not defined", "split", sch.get_loops("B")[0], [None, 2])
    refused(sch, "uses o directly", "compute_inline", "B")
    sch = start(
        "A[6] D[6]",
        "B[6]",
        """
        block B(i: 6) S: B[vi] = A[vi]
        E = T.alloc_buffer((6,), "int32")
        block E(i: 6) S: E[vi] = B[vi]
        block D(i: 6) S: D[vi] = E[vi]
        """,
    )
    refused(sch, "E is used where it is not defined", "reverse_compute_at", "E", *sch.get_loops("B"))


def test_views_that_overlap_are_seen_through():
    sch = start("views")
    (j,) = sch.get_loops("Z")
    refused(sch, "in another iteration", "parallel", j)
    refused(sch, "views may overlap", "reverse_compute_at", "Z", *sch.get_loops("Y"))
    refused(sch, "views B", "compute_inline", "B")
    sch.cache_read("row", 0, "local")
    check(sch)


@pytest.mark.parametrize("primitive", ["compute_inline", "compute_at"])
def test_a_prefetch_does_not_outlive_its_buffer(primitive):
    sch = start("convolution")
    o, x, _, _ = sch.get_loops("C")
    sch.prefetch("C", 0, o)
    getattr(sch, primitive)("P", *[x] * (primitive == "compute_at"))
    check(sch)


def test_layouts_must_be_one_to_one_and_checked():
    sch = start("gather_and_histogram")
    refused(sch, "out of range", "transform_layout", "B", ("write", 0), lambda i: (i // 2, i % 2))
    refused(sch, "keep different indices apart", "transform_layout", "Y", ("write", 0), lambda i, j: i + j)
    refused(sch, "leaves gaps", "transform_block_layout", "B", lambda i: (i // 2, i % 2))
    refused(
        td.Schedule(matmul()), "mixes spatial and reduce", "transform_block_layout", "C", lambda i, j, k: (i, j * 5 + k)
    )


def test_a_model_fixes_the_layout_of_its_kernels_parameters():
    mod = td.parse('@I.ir_module\nclass M:\n @R.function\n def main(x: R.Tensor((4, 4), "float32")): return R.exp(x)')
    model = td.compile(mod)
    (kernel,) = model.kernels
    whole, alone = td.Schedule(td.get_pipeline()(mod)), td.Schedule(kernel.func)
    (block,) = whole.get_child_blocks(whole.get_block("root"))
    refused(whole, "fixes its layout", "transform_layout", block, ("read", 0), lambda i, j: (j, i))
    alone.transform_layout(whole.get(block).name, ("read", 0), lambda i, j: (j, i))
    with pytest.raises(td.ScheduleError, match="layout of a parameter"):
        model.with_kernel(kernel.name, alone)


@pytest.mark.parametrize("wrong", [None, 1.5, "no such thing", [None], [[1]], {}, 10**30, object(), lambda: 1 / 0])
def test_a_wrong_argument_is_a_schedule_error(wrong):
    base = start("matmul_relu")
    (i, j, k), (row, _) = base.get_loops("C"), base.get_loops("D")
    calls = {
        "work_on": ["main"], "get_block": ["C", "main"], "get_loops": ["C"], "get_child_blocks": [i],
        "get_producers": ["D"], "get_consumers": ["C"], "split": [i, [None, 2], True], "fuse": [i, j],
        "reorder": [j, i], "parallel": [i], "vectorize": [j], "unroll": [j], "cache_read": ["C", 0, "local", ["C"]],
        "cache_write": ["C", 0, "local"], "compute_at": ["C", row, False, -1], "compute_inline": ["C"],
        "reverse_compute_at": ["D", i, False, -1], "reverse_compute_inline": ["D"], "decompose_reduction": ["C", k],
        "rfactor": [k, 0], "transform_layout": ["C", ("write", 0), lambda i, j: (j, i)], "get": [i],
        "transform_block_layout": ["D", lambda i, j: (j, i)], "prefetch": ["C", 0, i, j, 1],
    }  # fmt: skip
    for name, args in calls.items():
        for position in range(len(args)):
            sch = base.copy()
            try:
                getattr(sch, name)(*args[:position], wrong, *args[position + 1 :])
            except td.ScheduleError as error:
                assert str(error).startswith(f"cannot {name}")
            else:  # such as None for an optional argument
                assert_same_answers(base.mod["main"], sch.mod["main"], native=False)


def test_messages_about_arguments():
    sch = td.Schedule(matmul())
    block = sch.get_block("C")
    refused(sch, "loop must be a loop, not a block", "split", block, [None, 2])
    refused(sch, "unexpected keyword argument 'factor'", "split", sch.get_loops(block)[0], [2], factor=2)
    refused(sch, "It reads 0: A, 1: B", "cache_read", block, 2, "local")
    refused(sch, "Its blocks are: C", "get_block", "D")
    refused(sch, "index map failed", "transform_layout", block, ("write", 0), lambda i, j: (i / 2.0, j))
    with pytest.raises(td.ScheduleError, match="not a str"):
        td.Schedule("main")
