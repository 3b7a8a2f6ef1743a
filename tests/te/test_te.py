"""Tensor expressions as TVM's users write them, compiled and interpreted, against NumPy."""

import numpy as np
import pytest
from support.native_runs import agrees

import treadle as td
from treadle import te
from treadle.errors import InputError, ScriptError

X = np.random.default_rng(0).integers(-9, 9, (4, 6)).astype("float32")


def test_stages_with_symbolic_sizes():
    n, m = te.var("n"), te.var("m")
    a, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m), "k")
    gram = te.compute((n, n), lambda i, j: te.sum(a[i, k] * a[j, k], axis=k))
    func = te.create_prim_func([a, te.compute(gram.shape, lambda *i: te.max(gram(*i), 0))])
    assert np.array_equal(agrees(func, (X, np.ones((4, 4), "float32")))[1], np.maximum(X @ X.T, 0))


@pytest.mark.parametrize("length", [1, 6])
def test_a_reduction_over_nothing_is_its_identity(length):
    m = te.var("m")
    a, k, r = te.placeholder((4, m), name="A"), te.reduce_axis((0, m), "k"), te.reduce_axis((2, 1), "r")
    total = te.compute((4,), lambda i: te.sum(a[i, k], axis=k))
    nothing = te.compute((4,), lambda i: te.sum(a[i, r], axis=r))
    x, out = X[:, :length].copy(), np.ones(4, "float32")
    results = agrees(te.create_prim_func([a, total, nothing]), (x, out, out))
    assert np.array_equal(results[1], x.sum(1)) and not results[2].any()


def test_a_symbolic_size_of_0_never_leaves_a_sum_unwritten():
    m = te.var("m")
    a, k = te.placeholder((m,)), te.reduce_axis((0, m))
    compiled = td.build(te.create_prim_func([a, te.compute((1,), lambda _: te.sum(a[k], k))]))
    with pytest.raises(InputError, match="reduced over is 0"):
        compiled(np.ones(0, "float32"), np.ones(1, "float32"))


def test_rows_of_a_sparse_matrix_may_be_empty():
    data, starts = te.placeholder((6,), name="data"), te.placeholder((5,), "int32", "starts")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(data[k], axis=k)

    func = te.create_prim_func([data, starts, te.compute((4,), row)])
    results = agrees(func, (np.float32([1, 2, 3, 4, 5, 6]), np.int32([0, 2, 2, 6, 6]), np.ones(4, "float32")))
    assert results[2].tolist() == [3, 0, 18, 0]


def test_max_of_indices_is_not_a_reduction():
    func = te.create_prim_func([te.compute((5,), lambda i: te.max(2, i) + te.min(9, i, 3))])
    assert agrees(func, (np.zeros(5, "int64"),))[0].tolist() == [2, 3, 4, 6, 7]


def test_where_and_a_range_that_depends_on_the_element():
    a, k = te.placeholder((4, 6), name="A"), te.reduce_axis((1, 6), "k")
    positive = te.compute((4,), lambda i: te.sum(a[i, k], axis=k, where=a[i, k] > 0))

    def before(i, j):
        r = te.reduce_axis((0, j), "r")
        return te.sum(a[i, r], axis=r)

    func = te.create_prim_func([a, positive, te.compute((4, 6), before)])
    results = agrees(func, (X, np.ones(4, "float32"), np.ones_like(X)))
    assert np.array_equal(results[1], np.maximum(X[:, 1:], 0).sum(1))
    assert np.array_equal(results[2], X.cumsum(1) - X)


def test_argmax_as_a_reduction_of_pairs():
    argmax = te.comm_reducer(
        lambda x, y: (te.if_then_else(x[1] >= y[1], x[0], y[0]), te.max(x[1], y[1])),
        lambda index, value: (te.const(-1, index), te.min_value(value)),
    )
    a, k = te.placeholder((4, 6), name="A"), te.reduce_axis((0, 6), "k")
    func = te.create_prim_func([a, *te.compute((4,), lambda i: argmax((k, a[i, k]), axis=k))])
    results = agrees(func, (X, np.zeros(4, "int64"), np.zeros(4, "float32")))
    assert np.array_equal(results[1], X.argmax(1)) and np.array_equal(results[2], X.max(1))


def test_a_maximum_passes_nan_on():
    a, k = te.placeholder((3,), name="A"), te.reduce_axis((0, 3))
    func = te.create_prim_func([a, te.compute((), lambda: te.max(a[k], axis=k))])
    assert np.isnan(agrees(func, (np.float32([1, np.nan, 2]), np.zeros((), "float32")))[1])


def test_a_sum_of_half_precision_does_not_stall():
    a, k = te.placeholder((4096,), "float16"), te.reduce_axis((0, 4096))
    func = te.create_prim_func([a, te.compute((), lambda: te.sum(a[k], axis=k))])
    total = np.zeros((), "float16")
    td.build(func)(np.ones(4096, "float16"), total)
    assert total == 4096


A, K = te.placeholder((4, 6), name="A"), te.reduce_axis((0, 6), "k")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: te.compute((4,), lambda i: te.sum(A[i, K], axis=K) + 1), "whole body"),
        (lambda: te.compute((4,), lambda i, j: A[i, j]), "takes 2 indices"),
        (lambda: te.compute((4,), lambda i: A[i]), "2 dimensions"),
        (lambda: te.compute((4,), lambda i: A[i, 0] if i < 2 else 0), "if_then_else"),
        (lambda: te.compute((4,), lambda i: A[i, K]), "k .*reduc"),
        (lambda: te.compute((4,), lambda i: te.sum(A[i, 0], axis=i)), "reduce_axis"),
        (lambda: te.compute((4,), lambda i: te.sum(A[i, K], axis=[K, K])), "twice"),
        (lambda: te.compute((4,), lambda i: te.sum(A[i, K], axis=1)), "reduce_axis"),
        (lambda: te.create_prim_func([te.compute((4,), lambda i: A[i, 0])]), "placeholder A"),
        (lambda: te.create_prim_func([A, 3]), "tensors and variables"),
        (lambda: te.placeholder((-1,)), "negative"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ScriptError, match=message):
        mistake()
