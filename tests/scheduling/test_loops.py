"""Merging, partitioning, tiling, binding and annotating loops."""

import pytest
from support.schedule_programs import assert_same_answers, matmul
from support.schedule_steps import check, refused, replayed, start

import treadle as td

PRODUCER = "block B(i: 6) S: B[vi] = A[vi] + 1"


def firsts(sch, *blocks):
    return [sch.get_loops(block)[0] for block in blocks]


def names(sch, loops):
    return [sch.get(loop).var.name for loop in loops]


@pytest.mark.parametrize("value", ["B[vi]", "B[vi // 2]", "T.if_then_else(vi > 1, B[vi - 2], 0)", "A[5 - vi]"])
def test_merge_takes_a_consumer_that_keeps_behind(value):
    sch = start("A[6] D[6]", "B[6]", f"{PRODUCER}\nblock D(i: 6) S: D[vi] = {value}")
    assert names(sch, [sch.merge(*firsts(sch, "D", "B"))]) == ["i_m"]
    check(sch)


@pytest.mark.parametrize(
    "store", ["D[vi] = B[5 - vi]", "D[vi] = B[(vi + 1) % 6]", "D[vi] = B[5]", "A[5 - vi] = 0", "B[5 - vi] = 0"]
)
def test_merge_refuses_a_loop_that_runs_ahead(store):
    sch = start("A[6] B[6] D[6]", "", f"{PRODUCER}\nblock D(i: 6) S: {store}")
    refused(sch, "order might change", "merge", *firsts(sch, "B", "D"))


def test_merge_takes_the_loops_around_too_but_not_an_unfinished_sum():
    body = "block S(i, k: 4, 5) SR: init S[vi] = 0; S[vi] += A[vi, vk]\nblock D(i, j: 4, 5) SS: D[vi, vj] = {}"
    sch = start("A[4, 5] S[4] D[4, 5]", "", body.format("A[vi, vj] * 2"))
    sch.merge(sch.get_loops("S")[1], sch.get_loops("D")[1])
    assert names(sch, sch.get_loops("D")) == ["i_m", "k_m"]
    check(sch)
    sch = start("A[4, 5] S[4] D[4, 5]", "", body.format("S[vi]"))
    refused(sch, "order might change", "merge", sch.get_loops("S")[1], sch.get_loops("D")[1])
    refused(sch, "same depth", "merge", sch.get_loops("S")[1], sch.get_loops("D")[0])
    refused(sch, "different loops", "merge", *firsts(sch, "S"))
    sch.parallel(sch.merge(*firsts(sch, "S", "D")))
    check(sch)


def test_merge_passes_only_what_it_does_not_depend_on():
    stages = f"{PRODUCER}\nblock C(i: 5) S: C[vi] = B[vi]\nblock D(i: 6) S: D[vi] = {{}}"
    sch = start("A[6] C[6] D[6]", "B[6]", stages.format("C[vi]"))
    refused(sch, "between the loops", "merge", *firsts(sch, "B", "D"))
    refused(sch, "different ranges", "merge", *firsts(sch, "B", "C"))
    sch = start("A[6] C[6] D[6]", "B[6]", stages.format("B[vi]"))
    sch.merge(*firsts(sch, "B", "D"))
    check(sch)


@pytest.mark.parametrize("level", range(3))
@pytest.mark.parametrize("factors", [[2, 1], [None, 2], [1, None, 2], [2, 3]])
@pytest.mark.parametrize("source", ["matmul_relu", "symbolic_matmul"])
def test_partitions_keep_every_iteration(source, factors, level):
    sch = start(source)
    loop = sch.get_loops(sch.get_child_blocks("root")[0])[level]
    if sch.get(loop).extent.vars or sum(filter(None, factors)) <= int(sch.get(loop).extent):
        sch.loop_partition(loop, factors)
        assert_same_answers(sch.original["main"], sch.mod["main"], native=len(factors) == 3)
    else:
        refused(sch, "add up to more", "loop_partition", loop, factors)


def test_partitions_are_scheduled_apart():
    sch = td.Schedule(matmul(columns=11), debug_mask="all")
    j = sch.get_loops("C")[1]
    for factors in ([], [0], [None, None]):
        refused(sch, "positive numbers", "loop_partition", j, factors)
    main, rest = sch.loop_partition(j, [8])
    assert names(sch, [*sch.get_loops("C_j0"), rest]) == ["j0", "k", "j1"]
    sch.vectorize(main)
    sch.decompose_reduction("C_j1", rest)
    refused(sch, "loop_partition replaced it", "unroll", j)
    check(sch)


def test_tile_is_one_step():
    sch = td.Schedule(matmul())
    i, j, k = sch.get_loops("C")
    refused(sch, "as many factors", "tile", [i, j], [2])
    refused(sch, "positive", "tile", [i, j], [2, 0])
    assert names(sch, sch.tile([i, k], [4, 2])) == ["i_0", "k_0", "i_1", "k_1"]
    assert [step.name for step in sch.trace] == ["get_loops", "tile"]
    check(sch)
    skewed = start("skewed")
    assert "^^^" in refused(skewed, "order would change", "tile", skewed.get_loops("A"), [2, 2, 2])


def test_unit_loops_and_the_order_of_axes():
    sch = td.Schedule(matmul())
    sch.parallel(sch.add_unit_loop(sch.get_loops("C")[0]))
    sch.add_unit_loop("C")
    refused(sch, "not an order", "reorder_block_iter_var", "C", [0, 0, 1])
    sch.reorder_block_iter_var("C", [2, 0, 1])
    assert [axis.var.name for axis in sch.get("C").axes] == ["vk", "vi", "vj"]
    check(sch)


def test_bind_prints_but_does_not_build_for_a_cpu():
    sch = td.Schedule(matmul())
    i, j, k = sch.get_loops("C")
    for axis in ("blockIdx.x", "vthread"):
        assert "rfactor" in refused(sch, "sums over it", "bind", k, axis)
    refused(sch, "no thread axis", "bind", i, "threadIdx.w")
    sch.bind(i, "blockIdx.x")
    refused(sch, "already bound", "bind", j, "blockIdx.x")
    sch.bind(j, "threadIdx.x")
    assert 'T.thread_binding(6, thread="threadIdx.x")' in sch.mod.script()
    assert_same_answers(matmul(), replayed(sch), native=False)
    with pytest.raises(td.TargetError):
        td.build(sch.mod)


@pytest.mark.parametrize("scope", ["shared", "local"])
def test_threads_share_only_a_load_into_shared_memory(scope):
    sch = td.Schedule(matmul())
    i, j, _ = sch.get_loops("C")
    copy = sch.cache_read("C", 0, scope)
    sch.compute_at(copy, j)
    sch.bind(i, "threadIdx.x")
    if scope == "shared":
        sch.bind(sch.get_loops(copy)[-1], "threadIdx.x")
    else:
        refused(sch, "already bound", "bind", sch.get_loops(copy)[-1], "threadIdx.x")


@pytest.mark.parametrize("value", [3, True, 0.5, 'a"b', [1, [2.0, "c"]], {"handle": [1], "dict": 2}])
def test_annotations_print_replay_and_come_off(value):
    sch = td.Schedule(matmul())
    targets = ["root", sch.get_block("C"), sch.get_loops("C")[0]]
    for target in targets:
        sch.annotate(target, "hint", value)
    assert sch.mod.script().count('{"hint": ') == 3
    check(sch)
    replayed(sch)
    for target in targets:
        sch.unannotate(target, "hint")
        refused(sch, "no annotation", "unannotate", target, "hint")
    assert td.structural_equal(sch.mod["main"], matmul())


def test_what_an_annotation_cannot_be():
    sch = td.Schedule(matmul())
    for value in (None, print, float("nan"), {1: 2}, [[[1]]], sch.get_block("C")):
        refused(sch, "cannot hold", "annotate", "C", "hint", value)
    refused(sch, "only tensorize", "annotate", "C", "view_effects", ["r"])


def test_output_blocks():
    sch = start("nested")
    assert [sch.get(block).name for block in sch.get_output_blocks(sch.get_sblock("root"))] == ["row"]
    assert [sch.get(block).name for block in sch.get_output_blocks("row")] == ["D"]
