import numpy as np
import pytest
from support.graph_sketch import Sketch, kernels, legalized

from treadle.ir.expr import SizeVar


def fused(s, *outputs):
    return kernels(legalized(s.graph(*outputs)))


def gelu(s, x):
    return s("multiply", s("multiply", x, s("add", s("erf", s("divide", x, 1.414)), 1.0)), 0.5)


def test_an_epilogue_may_be_a_diamond():
    s = Sketch()
    assert fused(s, gelu(s, s.dense(s.input(3, 4), 5))) == ["matmul add multiply erf add multiply multiply"]


def test_the_later_product_takes_the_sum_of_two():
    s = Sketch()
    x = s.input(3, 4)
    assert fused(s, s("nn.relu", s("add", s.dense(x, 5), s.dense(x, 5)))) == ["matmul add", "matmul add add relu"]


def test_a_value_that_is_read_outside_ends_the_group():
    s = Sketch()
    y = s.dense(s.input(3, 4), 4)
    assert fused(s, s("add", s("exp", y), s.dense(y, 4)), y) == ["matmul add", "exp matmul add add"]


@pytest.mark.parametrize(("axes", "expected"), [((1, 0, 2), 1), ((0, 2, 1), 2)])
def test_an_epilogue_takes_a_permute_that_keeps_rows(axes, expected):
    s = Sketch()
    assert len(fused(s, s("permute_dims", s.dense(s.input(2, 3, 4), 5), axes))) == expected


def test_a_spelled_out_layer_norm_is_one_kernel():
    s = Sketch()
    x = s.dense(s.input(2, SizeVar("n"), 4), 4)
    centered = s("subtract", x, s("mean", x, -1, True))
    deviation = s("sqrt", s("add", s("mean", s("power", centered, 2.0), -1, True), 1e-5))
    y = s("add", s("multiply", s("divide", centered, deviation), s.weight(4)), s.weight(4))
    assert fused(s, y) == ["matmul add", "mean subtract multiply mean add sqrt divide multiply add"]


def test_two_moments_of_a_row_are_one_kernel():
    s = Sketch()
    x = s.input(3, 4)
    mean, squares = s("mean", x, 1, True), s("mean", s("square", x), 1, True)
    assert len(fused(s, s("multiply", s("subtract", x, mean), s("subtract", squares, s("square", mean))))) == 1


@pytest.mark.parametrize(("axis", "keepdims"), [(0, True), (1, False)])
def test_a_reduction_that_is_read_across_rows_stays_apart(axis, keepdims):
    s = Sketch()
    x = s.input(4, 4)
    assert fused(s, s("subtract", x, s("exp", s("sum", x, axis, keepdims)))) == ["sum exp", "subtract"]


def test_attention():
    s = Sketch()
    x, mask = s.input(1, 5, 6), s("multiply", s.input(1, 1, 1, 5), -9.0)
    q, k, v = (s("permute_dims", s("reshape", s.dense(x, 6), (1, 5, 2, 3)), (0, 2, 1, 3)) for _ in range(3))
    scores = s("add", s("matmul", s("multiply", q, 0.5), s("permute_dims", k, (0, 1, 3, 2))), mask)
    weights = s("nn.softmax", scores)
    heads = s("permute_dims", s("matmul", s("where", s("isnan", weights), 0.0, weights), v), (0, 2, 1, 3))
    *before, attention = fused(s, s("reshape", heads, (1, 5, 6)))
    assert before == ["multiply", "matmul add"]
    assert attention.endswith("multiply permute_dims matmul add softmax isnan where matmul permute_dims")


def test_a_gather_joins_its_consumers_but_reads_a_real_buffer():
    s = Sketch()
    rows = s("take", s("exp", s.input(3, 4)), s.input(5, dtype="int64"), 0)
    assert fused(s, s("nn.softmax", s("add", rows, 1.0))) == ["exp", "take add softmax"]


def test_a_gather_is_not_fused_where_some_of_it_would_go_unread():
    s = Sketch()
    rows = s("take", s.weight(3, 4), s.input(5, dtype="int64"), 0)
    assert fused(s, s("strided_slice", rows, (0,), (0,), (2,))) == ["take", "strided_slice"]


def test_a_concat_takes_producers_but_joins_no_consumer():
    s = Sketch()
    x = s.input(2, 2)
    assert fused(s, s.dense(s("concat", [x, s("exp", x)], 1), 3)) == ["exp concat", "matmul add"]


@pytest.mark.parametrize("length", [3, SizeVar("n")])
def test_a_reshape_moves_out_of_the_way_of_an_epilogue(length):
    s = Sketch()
    x = s.input(2, length, 4)
    y = s("reshape", s("matmul", s("reshape", x, (-1, 4)), s.weight(4, 4)), x.shape)
    (kernel,) = fused(s, s("add", gelu(s, s("add", y, s.weight(4))), x))
    assert kernel.startswith("matmul add multiply erf")


def test_a_reshape_stays_if_an_operand_cannot_follow():
    s = Sketch()
    y = s("reshape", s.dense(s.input(6, 4), 4), (2, 3, 4))
    assert fused(s, s("add", y, s.weight(3, 1))) == ["matmul add", "add"]


@pytest.mark.parametrize(("step", "longest"), [(lambda s, x: s("sin", x), 40), (lambda s, x: s("maximum", x, x), 10)])
def test_groups_are_bounded(step, longest):
    s = Sketch()
    x = s.dense(s.input(2, 2), 2)
    for _ in range(90):
        x = step(s, x)
    assert max(len(kernel.split()) for kernel in fused(s, x)) <= longest


def test_one_element_constants_are_written_into_the_kernel():
    s = Sketch()
    mod = legalized(s.graph(s("add", s.input(3), np.full((1, 1), 2, np.float32))))
    assert len(mod["add"].params) == 2
