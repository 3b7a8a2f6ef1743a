"""Hand-written tensor expressions come back as the operators that they spell out."""

import itertools

import pytest
from support.raised_graphs import attributes, calls, raised

import treadle as td
from treadle import ops, te


def axis(extent):
    return te.reduce_axis((0, extent))


@pytest.mark.parametrize("bias_as", ["a", "b", "init"])
@pytest.mark.parametrize(("transposed", "swapped"), list(itertools.product([0, 1], [0, 1])))
def test_dense_plus_bias_is_a_matmul_and_an_add(transposed, swapped, bias_as):
    x, w, b = te.placeholder((1, 3)), te.placeholder((1000, 3) if transposed else (3, 1000)), te.placeholder((1000,))
    k = axis(3)

    def dense(i, j):
        weight = w[j, k] if transposed else w[k, j]
        return te.sum(weight * x[i, k] if swapped else x[i, k] * weight, k, init=b[j] if bias_as == "init" else None)

    y = total = te.compute((1, 1000), dense)
    if bias_as != "init":
        y = te.compute((1, 1000), lambda i, j: b[j] + total[i, j] if bias_as == "a" else total[i, j] + b[j])
    assert calls(raised([x, w, b, y])) == ["permute_dims"] * transposed + ["matmul", "add"]


A, V, S = te.placeholder((4, 6)), te.placeholder((6,)), te.placeholder((4, 4))
CUBE, INDEX = te.placeholder((2, 3, 4)), te.placeholder((4, 3), "int32")
K, R = axis(6), axis(4)
FORMULAS = [
    ((4, 6), lambda i, j: A[i, j], ""),
    ((4, 6), lambda i, j: V[j] * A[i, j] - 2, "multiply subtract"),
    ((4, 6), lambda i, j: te.max(0, A[i, j]), "nn.relu"),
    ((4, 6), lambda i, j: 1 / (te.exp(-A[i, j]) + 1), "sigmoid"),
    ((4, 6), lambda i, j: te.log2(te.abs(A[i, j])), "abs log divide"),
    ((4, 6), lambda i, j: te.if_then_else(A[i, j] > 0, V[j], 1).astype("int8"), "greater where astype"),
    ((4, 6), lambda i, j: V[j], "broadcast_to"),
    ((6, 6), lambda i, j: V[i] + V[j], "reshape add"),
    ((4, 6), lambda i, j: te.const(3, "int32"), "broadcast_to"),
    ((4, 6), lambda i, j: A[i, j] + (i * j), "add"),
    ((6, 4), lambda i, j: A[j, i], "permute_dims"),
    ((4, 1, 2, 3), lambda i, _, j, k: CUBE[j, k, i], "permute_dims reshape"),
    ((24,), lambda i: A[i // 6, i % 6], "reshape"),
    ((8, 3), lambda i, j: A[(i * 3 + j) // 6, (i * 3 + j) % 6], "reshape"),
    ((24,), lambda i: A[i % 4, i // 4], "permute_dims reshape"),
    ((2, 2), lambda i, j: A[i + 1, j * 3 + 2], "strided_slice"),
    ((6,), lambda i: V[5 - i], "strided_slice"),
    ((6,), lambda j: A[2, j], "strided_slice reshape"),
    ((2, 2), lambda i, j: V[i * 3 + j + 1], "reshape strided_slice"),
    ((4,), lambda i: S[i, i], "reshape strided_slice"),
    ((12,), lambda i: V[i // 2], "reshape broadcast_to reshape"),
    ((6,), lambda i: V[(i + 1) % 6], "take"),
    ((4, 3), lambda i, j: V[i + j], "take"),
    ((4, 3, 6), lambda i, j, k: A[INDEX[i, j], k], "take"),
    ((4, 3), lambda i, j: A[i, INDEX[i, j]], "arange astype reshape broadcast_to reshape reshape concat gather_nd"),
    ((9,), lambda i: te.if_then_else(te.all(i >= 1, i < 7), V[i - 1], 2.5), "nn.pad"),
    ((9,), lambda i: te.if_then_else(te.any(i < 1, i > 6), 0.0, V[i - 1]), "nn.pad"),
    ((9,), lambda i: te.if_then_else(te.all(i >= 2, i < 7), V[i - 1], 0), "strided_slice nn.pad"),
    ((4, 10), lambda i, j: te.if_then_else(j < 6, A[i, j], S[i, j - 6]), "concat"),
    ((4, 4), lambda i, j: te.if_then_else(j <= i, S[i, j], 0), "where"),
    ((12,), lambda i: te.if_then_else(i % 2 == 0, V[i // 2], 0), "reshape nn.pad reshape"),
    ((4,), lambda i: te.sum(A[i, K], K), "sum"),
    ((1, 6), lambda _, j: te.max(A[R, j], R), "max"),
    ((), lambda: te.min(A[R, K], [K, R]), "min"),
    ((4,), lambda i: te.sum(A[i, K] / 6, K), "mean"),
    ((4,), lambda i: te.sum(A[i, K] / 5, K), "divide sum"),
    ((4,), lambda i: te.sum(A[i, K] * A[i, K], K), "square sum"),
    ((4,), lambda i: te.sum(A[i, K], K, where=K % 2 == 0), "where sum"),
    ((4,), lambda i: te.sum(A[i, K] * V[K], K), "matmul"),
    ((4,), lambda i: te.sum(V[K] * A[i, K], K), "matmul"),
    ((6,), lambda j: te.sum(S[0, R] * A[R, j], R), "strided_slice reshape matmul"),
    ((2, 3, 6), lambda b, i, j: te.sum(CUBE[b, i, R] * A[R, j], R), "matmul"),
    ((2, 3, 3), lambda b, i, j: te.sum(CUBE[b, i, R] * CUBE[b, j, R], R), "permute_dims matmul"),
    ((4, 6), lambda i, j: te.sum(2 * S[i, R] * A[R, j], R), "multiply matmul"),
    ((4, 6), lambda i, j: te.max(S[i, R] * A[R, j], R), "reshape permute_dims multiply max"),
    ((4, 6), lambda i, j: te.sum(S[i, (R + 1) % 4] * A[R, j], R), "take reshape permute_dims multiply sum"),
]


@pytest.mark.parametrize(("shape", "formula", "wanted"), FORMULAS, ids=[f"{n} {f[2]}" for n, f in enumerate(FORMULAS)])
def test_a_formula_is_taken_apart(shape, formula, wanted):
    y = te.compute(shape, formula)
    assert calls(raised([*y.op.input_tensors, y])) == wanted.split()


def softmax(x, along, peak=te.max, start=None, total_along=None, shift=0):
    def folded(reducer, source, along, **more):
        k = axis(x.shape[along])
        rest = x.shape[:along] + x.shape[along + 1 :]
        result = te.compute(rest, lambda *i: reducer(source[(*i[:along], k, *i[along:])], k, **more))
        return lambda i: result[i[:along] + i[along + 1 :]]

    top = folded(peak, x, along, init=start)
    weights = te.compute(x.shape, lambda *i: te.exp(x[i] - top(i)))
    total = folded(te.sum, weights, along if total_along is None else total_along, init=shift)
    return te.compute(x.shape, lambda *i: weights[i] / total(i))


@pytest.mark.parametrize("start", [None, te.min_value("float32")])
@pytest.mark.parametrize(("shape", "along"), [((3, 3, 3), 0), ((3, 3, 3), 1), ((1, 3, 3), 2), ((1, 5), 1), ((4,), 0)])
def test_softmax(shape, along, start):
    x = te.placeholder(shape)
    mod = raised([x, softmax(x, along, start=start)])
    assert (calls(mod), attributes(mod, "nn.softmax")) == (["nn.softmax"], {"axis": along})


@pytest.mark.parametrize("change", [{"peak": te.min}, {"start": 0.0}, {"total_along": 0}, {"shift": 1}])
def test_a_near_miss_is_no_softmax(change):
    assert "nn.softmax" not in calls(raised([S, softmax(S, 1, **change)]))


def test_sums_of_rows_that_divide_columns_are_no_softmax():
    total = te.compute((4,), lambda i: te.sum(te.exp(S[i, R]), R))
    assert "nn.softmax" not in calls(raised([S, te.compute((4, 4), lambda i, j: te.exp(S[i, j]) / total[j])]))


@pytest.mark.parametrize("op", ["gelu", "gelu_tanh", "silu", "softmax", "layer_norm"])
def test_an_operator_of_several_steps_comes_back_whole(op):
    inputs = [A, V, te.placeholder((6,))] if op == "layer_norm" else [A]
    assert calls(raised([*inputs, getattr(ops, op)(*inputs)])) == [f"nn.{op}"]


def test_halves_that_are_summed_in_float32_are_a_matmul():
    a, b = te.placeholder((3, 4), "float16"), te.placeholder((4, 2), "float16")
    assert calls(raised([a, b, ops.matmul(a, b)])) == ["matmul"]
    assert attributes(raised([a, b, ops.matmul(a, b, "float32")]), "matmul") == {"out_dtype": "float32"}


def test_sizes_may_be_symbolic():
    n, h = te.var("n"), te.var("h")
    x, w = te.placeholder((n, 2, h, 4)), te.placeholder((3, 2, 3, 3))
    y = ops.max_pool2d(ops.conv2d(x, w, strides=2, padding=1), 2)
    y = ops.softmax(ops.mean(ops.reshape(y, (n * 3, -1)), 1))
    mod = raised([x, w, y], {"n": 2, "h": 7}, native=True)
    assert calls(mod) == ["nn.conv2d", "nn.max_pool2d", "reshape", "mean", "nn.softmax"]


def test_tensors_need_not_list_their_inputs():
    y = te.compute((4, 6), lambda i, j: A[i, j] + V[j], name="y")
    for source in (y, [y], (A, V, y), td.Module({"f": te.create_prim_func([A, V, y])})):
        main = td.raise_to_graph(source)["main"]
        assert ([param.shape for param in main.params], main.output_names) == ([A.shape, V.shape], ("y",))


@pytest.mark.parametrize("source", [None, "add", [], [A], [A, 3]])
def test_anything_else_is_refused(source):
    with pytest.raises(td.ScriptError, match="raise_to_graph"):
        td.raise_to_graph(source)
