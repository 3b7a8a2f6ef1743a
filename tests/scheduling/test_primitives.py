"""The ordinary use of each primitive: the answer stays, and loops, blocks and buffers get TVM's names."""

import numpy as np
import pytest
from support.schedule_programs import PROGRAMS, assert_same_answers, matmul, program

import treadle as td
from treadle import schedules
from treadle.ir.stmt import SCHEDULED, Allocate, LoopKind
from treadle.ir.visit import blocks_in, walk


def start(func):
    return td.Schedule(program(*PROGRAMS[func]) if isinstance(func, str) else func, debug_mask="all")


def check(sch):
    assert_same_answers(sch.original["main"], sch.mod["main"])


def loops(sch, block):
    return " ".join(f"{loop.loop_var.name}:{loop.extent}" for loop in map(sch.get, sch.get_loops(block)))


def blocks(sch):
    return " ".join(block.name for block in blocks_in(sch.mod["main"].body))


def temporaries(func):
    buffers = (stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Allocate))
    return {buffer.name: tuple(map(int, buffer.shape)) for buffer in buffers}


def test_split_fuse_reorder_and_kinds():
    sch = start(matmul())
    i, j, k = sch.get_loops(sch.get_sblock("C"))
    i0, i1 = sch.split(i, factors=[None, np.int64(4)])
    j0, j1 = sch.split(j, [2, 3])
    sch.reorder(i0, j0, k, i1, j1)
    sch.parallel(sch.fuse(i0, j0))
    sch.unroll(i1)
    sch.vectorize(j1)
    assert loops(sch, "C") == "i_0_j_0_fused:4 k:5 i_1:4 j_1:3"
    assert [sch.get(loop).kind for loop in sch.get_loops("C")] == ["parallel", "serial", "unroll", "vectorized"]
    check(sch)


def test_looking_around():
    sch = start("nested")
    root = sch.get_block("root")

    def names(handles):
        return [sch.get(handle).name_hint for handle in handles]

    assert sch.get_loops(root) == []
    assert names(sch.get_child_blocks(root)) == ["B", "row"]
    assert names(sch.get_child_blocks("row")) == ["R", "S", "D"]
    assert names(sch.get_child_blocks(sch.get_loops("row")[0])) == ["row"]
    assert (names(sch.get_producers("S")), names(sch.get_consumers("B"))) == (["R"], ["row"])
    assert loops(sch, "R") == "j:6"


def test_a_register_tile():
    sch = start(matmul())
    i, j, k = sch.get_loops("C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    sch.reorder(i0, j0, k, i1, j1)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), j0)
    sch.compute_at(sch.cache_read("C", 1, "global"), j0)
    sch.decompose_reduction("C", k)
    sch.parallel(i0)
    assert blocks(sch) == "B_global C_init C_update C_local"
    assert loops(sch, "C_init") == "i_0:4 j_0:2 i_1_init:2 j_1_init:4"
    assert loops(sch, "C_local") == "i_0:4 j_0:2 ax0:2 ax1:4"
    check(sch)


def test_compute_at_covers_a_window_and_may_keep_unit_loops():
    sch = start("convolution")
    _, x, _, _ = sch.get_loops("C")
    kept = sch.copy()
    sch.compute_at("P", x)
    assert loops(sch, "P") == "o:3 x:4 ax0:2 ax1:3"
    kept.compute_at("P", kept.get_loops("C")[2], preserve_unit_loops=True)
    assert loops(kept, "P") == "o:3 x:4 c:2 ax0:1 ax1:3"
    check(sch)
    check(kept)


@pytest.mark.parametrize(("primitive", "block", "host"), [("compute_at", "C", "D"), ("reverse_compute_at", "D", "C")])
def test_a_block_moves_in_a_second_time(primitive, block, host):
    sch = start("matmul_relu")
    i, j = sch.get_loops(host)[:2]
    getattr(sch, primitive)(block, i)
    getattr(sch, primitive)(block, j)
    assert loops(sch, "D") == "i:7 j:6"
    check(sch)


def test_a_consumer_follows_a_producer_whose_tiles_are_not_boxes():
    sch = start("matmul_relu")
    task, _ = sch.split(sch.fuse(*sch.get_loops("C")[:2]), [None, 4])
    sch.reverse_compute_at("D", task)
    sch.parallel(task)
    assert loops(sch, "D") == "i_j_fused_0:11 i_j_fused_1:4"
    check(sch)


def test_inlining_both_ways():
    body = """
    block B(i, j: 3, 5) SS: B[vi, vj] = A[vi, vj] * 2
    block C(i, j: 5, 3) SS: C[vi, vj] = B[vj, vi] + B[vj, 0]
    block D(i, j: 3, 5) SS: D[vi, vj] = C[vj, vi] + vi
    """
    sch = start(program("A[3, 5] D[3, 5]", "B[3, 5] C[5, 3]", body))
    sch.compute_inline("B")
    sch.reverse_compute_inline("D")
    assert (blocks(sch), temporaries(sch.mod["main"])) == ("C", {})
    check(sch)


@pytest.mark.parametrize(("axis", "shape"), [(0, (2, 7, 6)), (1, (7, 2, 6)), (-1, (7, 6, 2))])
def test_rfactor(axis, shape):
    sch = start(matmul())
    _, lanes = sch.split(sch.get_loops("C")[2], [None, 2])
    partial = sch.rfactor(lanes, axis)
    sch.vectorize(sch.get_loops(partial)[-1])
    assert (blocks(sch), temporaries(sch.mod["main"])) == ("C_rf C", {"C_rf": shape})
    assert (loops(sch, "C_rf"), loops(sch, "C")) == ("i:7 j:6 k_0:3 k_1:2", "i:7 j:6 k_1:2")
    check(sch)


def test_packing_and_prefetching():
    sch = start(matmul())
    i, j, k = sch.get_loops("C")
    j0, j1 = sch.split(j, [None, 4])
    sch.reorder(j0, i, k, j1)
    sch.transform_layout(sch.cache_read("C", 1, "global"), ("write", 0), lambda k, j: (j // 4, k, j % 4))
    sch.prefetch("C", 1, j0, at=i)
    assert temporaries(sch.mod["main"]) == {"B_global": (2, 5, 4)}
    assert "T.prefetch" in sch.mod.script()
    check(sch)


def test_transform_layout_of_a_parameter_changes_the_signature():
    sch = start(matmul())
    sch.transform_layout("C", "B", lambda k, j: (j, k))
    a, b = np.arange(35, dtype="int32").reshape(7, 5), np.arange(30, dtype="int32").reshape(5, 6)
    td.interpret(sch.mod, a, b.T.copy(), c := np.empty((7, 6), "int32"))
    np.testing.assert_array_equal(c, a @ b)


def test_transform_block_layout():
    sch = start(matmul())
    sch.transform_block_layout("C", lambda i, j, k: (k, i * 6 + j))
    assert loops(sch, "C") == "ax0:5 ax1:42"
    check(sch)


def test_symbolic_sizes():
    sch = start("symbolic_rows")
    i, _ = sch.get_loops("D")
    sch.compute_at("M", i)
    sch.compute_at("B", i)
    sch.vectorize(sch.split(sch.get_loops("D")[1], [None, 4])[1])
    sch.parallel(i)
    check(sch)


def test_symbolic_loops_can_be_fused_split_and_shared_out():
    sch = start("symbolic_rows")
    sch.parallel(sch.split(sch.fuse(*sch.get_loops("B")), [None, 4])[0])
    check(sch)


def test_a_write_back_follows_a_sum_of_symbolic_length():
    sch = start("symbolic_matmul")
    sch.reverse_compute_at(sch.cache_write("D", 0, "local"), sch.get_loops("D")[1])
    check(sch)


@pytest.mark.parametrize("primitive", ["cache_read", "cache_write"])
def test_a_copy_inside_a_block_that_declares_its_regions(primitive):
    sch = start("nested_declared")
    getattr(sch, primitive)("R" if primitive == "cache_read" else "D", 0, "local")
    check(sch)


def test_declared_regions_keep_numbering_the_buffers():
    sch = start("declared")
    sch.transform_layout(sch.cache_read("B", 0, "local"), ("write", 0), lambda j: (j // 2, j % 2))
    sch.cache_read("B", 1, "local")
    assert blocks(sch) == "W_local A_local B D"
    check(sch)


def test_a_copy_is_shared_only_by_readers_of_the_same_values():
    body = """
    for t in range(2):
        block A(i: 4) S: A[vi] = A[vi] + 1
        block B(i: 4) S: B[vi] = B[vi] + A[vi]
    block D(i: 4) S: D[vi] = A[vi]
    block E(i: 4) S: E[vi] = A[3 - vi]
    """
    sch = start(program("A[4] B[4] D[4] E[4]", "", body))
    sch.cache_read("D", 0, "local")
    assert blocks(sch) == "A B A_local D E"
    assert "E[vi] = A_local[3 - vi]" in sch.mod.script()
    check(sch)


def test_the_mark_lists_the_blocks_whose_loops_changed():
    sch = start("convolution")
    sch.compute_inline("P")
    assert not sch.mod["main"].is_scheduled
    sch.parallel(sch.get_loops("D")[0])
    assert td.parse(sch.mod["main"].script()).attrs[SCHEDULED] == ("D",)
    assert schedules.apply(sch).left == ("D",)
    assert [sch.get(loop).kind for loop in sch.get_loops("D")] == [LoopKind.PARALLEL, LoopKind.SERIAL]
    check(sch)


def test_work_on_chooses_among_functions():
    sch = td.Schedule(td.Module({"first": matmul(), "second": matmul(2, 3, 4)}))
    with pytest.raises(td.ScheduleError, match="work_on with one of: first, second"):
        sch.get_block("C")
    sch.work_on("second")
    assert loops(sch, "C") == "i:2 j:3 k:4"
    with pytest.raises(td.ScheduleError, match="is in first, not in second"):
        sch.compute_at("C", sch.get_loops(sch.get_block("C", "first"))[0])
