"""Script, with blocks or without, scheduled or not; and what has to stay a kernel."""

import numpy as np
import pytest
from support.raised_graphs import calls, raised

import treadle as td
from treadle import ops, schedules, te
from treadle.raising.tensors import to_tensors


def kernel(body, signature="A: T.Buffer((4, 6)), W: T.Buffer((6, 5)), B: T.Buffer((5,)), Y: T.Buffer((4, 5))"):
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return td.parse(f"@T.prim_func\ndef f({signature}):\n{lines}")


DENSE = {
    "init is the bias": """
for k, j, i in T.grid(6, 5, 4):
    with T.block("b"):
        vk, vi, vj = T.axis.remap("RSS", [k, i, j])
        with T.init():
            Y[vi, vj] = B[vj]
        Y[vi, vj] = W[vk, vj] * A[vi, vk] + Y[vi, vj]""",
    "plain loops": """
for i, j in T.grid(4, 5):
    Y[i, j] = 0
    for k in range(6):
        Y[i, j] += A[i, k] * W[k, j]
    Y[i, j] += B[j]""",
    "separate nests": """
for i, j in T.grid(4, 5):
    Y[i, j] = B[j]
for i, k, j in T.grid(4, 6, 5):
    Y[i, j] += A[i, k] * W[k, j]""",
    "a scalar accumulator": """
total = T.alloc_buffer((1,))
for i, j in T.grid(4, 5):
    total[0] = 0
    for k in range(6):
        x = A[i, k]
        total[0] += x * W[k, j]
    Y[i, j] = B[j] + total[0]""",
    "a first step": """
for i, j, k in T.grid(4, 5, 6):
    if k == 0:
        Y[i, j] = B[j]
    Y[i, j] += A[i, k] * W[k, j]""",
    "tiles": """
for i, j in T.grid(4, 5):
    Y[i, j] = B[j]
for i0, k0, j, i1, k1 in T.grid(2, 2, 5, 2, 3):
    Y[i0 * 2 + i1, j] += A[i0 * 2 + i1, k0 * 3 + k1] * W[k0 * 3 + k1, j]""",
}


@pytest.mark.parametrize("style", DENSE)
def test_dense_plus_bias_in_any_style(style):
    assert [op for op in calls(raised(kernel(DENSE[style]))) if op != "reshape"] == ["matmul", "add"]


VECTORS = "A: T.Buffer((6,)), Y: T.Buffer((6,))"
PROGRAMS = {
    "for i in range(6):\n    Y[5 - i] = A[i]": "strided_slice",
    "for i in range(6):\n    Y[i] = 1\nfor i in range(4):\n    Y[i + 1] = A[i]": "strided_slice nn.pad",
    "for i in range(2):\n    Y[i] = A[i + 4]\nfor i in range(2, 6):\n    Y[i] = A[i - 2]": "strided_slice " * 2
    + "concat",
    "for i in range(5):\n    Y[i] = A[i]": "strided_slice nn.pad",
    "Y[0] = A[0]\nfor i in range(1, 6):\n    Y[i] = Y[i - 1] + A[i]": "strided_slice nn.pad call_tir",
    "for i in range(6):\n    Y[i] = T.if_then_else(i > 0, Y[i - 1], T.float32(0)) + A[i]": "call_tir",
    "for i in range(6):\n    Y[i] = A[i]\n    for k in range(i):\n        Y[i] -= Y[k]": "call_tir",
    "for i in range(6):\n    if i == 0:\n        Y[i] = A[i]\n    else:\n        Y[i] = Y[i - 1] * A[i]": "call_tir",
    "for i in range(6):\n    Y[i] = 0\n    for k in range(i + 1):\n        Y[i] += A[k]": "call_tir",
    "for i in range(6):\n    Y[i] = 0\n    for k in range(6):\n        Y[i] = Y[i] * 0.5 + A[k]": "call_tir",
    "for i in range(6):\n    Y[T.Cast('int32', A[i] > 0)] = A[i]": "call_tir",
    "for i in range(6):\n    Y[i] = T.atan2(A[i], T.float32(2))": "call_tir",
    "for i in range(6):\n    Y[i] = A[i]\n    while Y[i] < 3:\n        Y[i] += 1": "call_tir",
    "for i in range(6):\n    Y[i] = A[i]\nfor i in range(6):\n    Y[i] = Y[5 - i]": "call_tir",
    "for i in range(6):\n    Y[i] = A[i]\n    Y[0] = -A[i]": "call_tir",
    "t = T.alloc_buffer(())\nt[()] = 0\nfor i in range(6):\n    t[()] += A[i]\n    Y[i] = t[()]": "call_tir",
    "for i in range(6):\n    Y[i] = A[i]\n    old = Y[i]\n    Y[i] = 2\n    Y[i] += old": "call_tir",
}


@pytest.mark.parametrize("body", PROGRAMS, ids=range(len(PROGRAMS)))
def test_loops_are_raised_only_where_they_are_a_formula(body):
    assert calls(raised(kernel(body, VECTORS), native=True)) == PROGRAMS[body].split()


def test_both_arms_of_a_branch_on_data():
    func = kernel("for i in range(6):\n    if A[i] > 0:\n        Y[i] = A[i]\n    else:\n        Y[i] = 1", VECTORS)
    assert calls(raised(func)) == ["greater", "where"]


def test_a_convolution_that_skips_its_padding():
    body = """
for f, y, x in T.grid(3, 4, 4):
    Y[0, f, y, x] = 0
    for c, r, s in T.grid(2, 3, 3):
        if 1 <= y + r and y + r < 5 and 1 <= x + s and x + s < 5:
            Y[0, f, y, x] += A[0, c, y + r - 1, x + s - 1] * W[f, c, r, s]"""
    signature = "A: T.Buffer((1, 2, 4, 4)), W: T.Buffer((3, 2, 3, 3)), Y: T.Buffer((1, 3, 4, 4))"
    assert calls(raised(kernel(body, signature))) == ["nn.conv2d"]


def test_softmax_row_by_row():
    body = """
top = T.alloc_buffer(())
total = T.alloc_buffer(())
for i in range(3):
    top[()] = T.min_value("float32")
    total[()] = 0
    for j in range(4):
        top[()] = T.max(top[()], A[i, j])
    for j in range(4):
        Y[i, j] = T.exp(A[i, j] - top[()])
        total[()] += Y[i, j]
    for j in range(4):
        Y[i, j] = Y[i, j] / total[()]"""
    assert calls(raised(kernel(body, "A: T.Buffer((3, 4)), Y: T.Buffer((3, 4))"))) == ["nn.softmax"]


def test_a_sum_that_is_rounded_to_half_at_each_step_is_no_operator():
    body = "Y[0] = 0\nfor k in range(6):\n    Y[0] += A[k] * A[5 - k]"
    assert calls(raised(kernel(body, 'A: T.Buffer((6,), "float16"), Y: T.Buffer((1,), "float16")')))[-1] == "call_tir"


def test_the_rest_is_reported_and_its_neighbours_are_raised():
    a = te.placeholder((3, 4))
    k = te.reduce_axis((0, 4))
    hypotenuse = te.comm_reducer(lambda x, y: te.sqrt(x * x + y * y), lambda _: 0)
    doubled = te.compute((3, 4), lambda i, j: a[i, j] * 2)
    norm = te.compute((3,), lambda i: hypotenuse(doubled[i, k], k), name="norm")
    with pytest.warns(UserWarning, match='"norm", since its reduction is none of'):
        mod = td.raise_to_graph([a, ops.exp(norm)])
    assert (calls(mod), list(mod.attrs["not_raised"])) == (["multiply", "call_tir", "exp"], ["norm"])
    assert td.structural_equal(td.parse(mod.script()), mod)
    x = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)
    np.testing.assert_allclose(td.compile(mod)(x), np.exp(np.linalg.norm(x * 2, axis=1)), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:raise_to_graph left")
def test_an_index_that_is_out_of_range_stays_an_error():
    mod = td.raise_to_graph(kernel("for i in range(6):\n    Y[i] = A[i - 1]", VECTORS))
    with pytest.raises(td.InputError):
        td.compile(mod)(np.ones(6, "float32"))


def test_a_buffer_that_is_updated_is_an_input_too_and_a_scalar_is_a_tensor():
    mod = td.raise_to_graph(kernel("for i in range(6):\n    Y[i] += s * A[i]", f"s: T.float32, {VECTORS}"))
    x = np.arange(6, dtype="float32")
    np.testing.assert_array_equal(td.compile(mod)(np.array(2, "float32"), x, x + 1), x * 3 + 1)


def test_a_size_that_no_input_gives_is_passed():
    n = te.var("n")
    x = te.placeholder((n * 2,))
    assert calls(raised([x, te.compute((n,), lambda i: x[i * 2 + 1] * n), n], {"n": 3}, native=True))[-1] == "multiply"


def dense():
    x, w, b = te.placeholder((12, 10)), te.placeholder((10, 20)), te.placeholder((20,))
    return te.create_prim_func([x, w, b, ops.add(ops.matmul(x, w, name="product"), b, name="bias")])


def test_a_function_scheduled_by_hand():
    sch = td.Schedule(dense())
    product = sch.get_block("product")
    i, j, k = sch.get_loops(product)
    (i0, i1), (j0, j1), (k0, k1) = sch.split(i, [None, 5]), sch.split(j, [None, 4]), sch.split(k, [None, 4])
    sch.reorder(i0, j0, k0, i1, k1, j1)
    sch.compute_at(sch.cache_read(product, 1, "global"), k0)
    sch.reverse_compute_at(sch.get_block("bias"), j0)
    sch.parallel(sch.fuse(i0, j0))
    sch.decompose_reduction(product, k0)
    assert calls(raised(sch.mod["main"])) == ["matmul", "add"]


def test_a_function_with_the_default_schedule():
    sch = td.Schedule(dense())
    schedules.apply(sch, target="cpu")
    assert {"matmul", "add"} <= set(calls(raised(sch.mod["main"])))


def test_tensors_are_read_back_and_can_be_inspected():
    func = dense()
    x, w, b, y = to_tensors(func)
    assert td.structural_equal(te.create_prim_func([x, w, b, y]), func)
    product, bias = y.op.input_tensors
    assert (bias, product.op.input_tensors, product.op.num_outputs, product.op.tag) == (b, (x, w), 1, "")
    (body,), (i, j), (k,) = product.op.body, product.op.axis, product.op.reduce_axis
    assert body.source[0] is x[i, k] * w[k, j] and body.axis[0] is k and int(k.dom.extent) == 10
    assert body.combiner.result[0] is body.combiner.lhs[0] + body.combiner.rhs[0]


def test_a_reduction_of_several_values_is_read_back():
    x, k = te.placeholder((3, 4)), te.reduce_axis((0, 4))
    argmax = te.comm_reducer(
        lambda a, b: (te.if_then_else(a[1] >= b[1], a[0], b[0]), te.max(a[1], b[1])), lambda *_: (-1, -np.inf)
    )
    func = te.create_prim_func([x, *te.compute((3,), lambda i: argmax((k, x[i, k]), k))])
    assert td.structural_equal(te.create_prim_func(to_tensors(func)), func)
    assert calls(raised(func)) == ["call_tir"]


@pytest.mark.parametrize("body", ["for i in range(6):\n    Y[i] += A[i]", "for i in range(6):\n    Y[0] = A[i]"])
def test_what_is_no_tensor_expression_is_refused(body):
    with pytest.raises(td.UnsupportedError, match="Y"):
        to_tensors(kernel(body, VECTORS))
