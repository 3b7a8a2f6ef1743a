"""The operators' definitions against NumPy, run both element by element and a stage at a time."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from treadle import ops, te
from treadle.analysis.verifier import verify
from treadle.errors import InputError, ScriptError
from treadle.interpreter import interpret
from treadle.interpreter.bulk import evaluate
from treadle.ir.expr import Binary
from treadle.ir.graph import Constant
from treadle.ir.visit import blocks_in, expressions_in
from treadle.ops.operator import OPERATORS

rng = np.random.default_rng(0)


def floats(*shape):
    return np.asarray(rng.standard_normal(shape), "float32")


def check(name, arrays, wanted, tolerance=1e-5, **attrs):
    op, values = OPERATORS[name], [Constant.of(array) for array in arrays]
    call = op(values, **attrs) if op.variadic else op(*values, **attrs)
    func = op.to_prim_func([value.type for value in values], call.attrs)
    verify(func)
    wanted = wanted if isinstance(wanted, list) else [np.asarray(wanted)]
    stepwise = [np.empty(want.shape, want.dtype) for want in wanted]
    interpret(func, *arrays, *stepwise)
    for results in (stepwise, evaluate(call, arrays)):
        for got, want in zip(results, wanted, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got.astype("float64"), want.astype("float64"), tolerance, tolerance)


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + np.float32(1e-5))


x, row, image = floats(2, 3, 4), floats(4), floats(1, 5, 6, 2)
whole, divisors = np.array([-7, 7, -7, 6], "int8"), np.array([2, -2, -2, 3], "int8")
windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=np.nan), (3, 3), (1, 2))
ties = np.array([[1, 5, 5], [np.nan, 9, np.nan]], "float32")
halves = x.astype(ml_dtypes.bfloat16)

CASES = [
    ("subtract", [x, row], x - row, {}),
    ("divide", [whole, divisors], np.array([-3, -3, 3, 2], "int8"), {}),
    ("floor_divide", [whole, divisors], whole // divisors, {}),
    ("floor_mod", [x, row], x % row, {}),
    ("mod", [whole, divisors], np.fmod(whole, divisors), {}),
    ("sign", [ties - 5], np.sign(ties - 5), {}),
    ("not_equal", [ties, ties], np.isnan(ties), {}),
    ("clip", [ties], ties.clip(2, 6), {"min": 2, "max": 6}),
    ("nn.silu", [x], x / (1 + np.exp(-x)), {}),
    ("nn.softplus", [x * 50], np.logaddexp(x * 100, 0) / 2, {"beta": 2.0}),
    ("nn.prelu", [x, row], np.where(x < 0, x * row, x), {"axis": -1}),
    ("flatten", [x], x.reshape(-1), {}),
    ("expand_dims", [x], x[None, ..., None], {"axis": (-1, 0)}),
    ("squeeze", [x[:1]], x[0], {}),
    ("permute_dims", [halves], halves.transpose(2, 0, 1), {"axes": (2, 0, 1)}),
    ("broadcast_to", [x[:, :1]], np.broadcast_to(x[:, :1], (2, 2, 5, 4)), {"shape": (2, 2, 5, 4)}),
    ("concat", [x[:, :i] for i in range(4)], np.concatenate([x[:, :i] for i in range(4)], 1), {"axis": 1}),
    ("split", [x], np.split(x, [1, 3], 2), {"indices_or_sections": (1, 3), "axis": 2}),
    ("split", [x], np.split(x, [2], 1), {"indices_or_sections": 2, "axis": 1}),
    ("nn.pad", [row], np.pad(row, (9, 2), "reflect"), {"pad_width": (9, 2), "pad_mode": "reflect"}),
    ("tile", [row], np.tile(row, (2, 3)), {"repeats": (2, 3)}),
    ("tril", [x], np.tril(x, -1), {"k": -1}),
    ("take", [x, divisors], x.take(divisors, 2), {"axis": 2}),
    ("arange", [], np.arange(7, -3, -4), {"start": 7, "end": -3, "step": -4}),
    ("full", [], np.full((2, 1), 3, "int8"), {"shape": (2, 1), "fill_value": 3, "dtype": "int8"}),
    ("shape_to_tensor", [], np.array([4, 0, 9]), {"shape": (4, 0, 9)}),
    ("sum", [x], x.sum((0, 2), keepdims=True), {"axis": (2, 0), "keepdims": True}),
    ("sum", [np.ones(4096, "float16")], np.float16(4096), {}),
    ("sum", [x[:, :0]], x[:, :0].sum(1), {"axis": 1}),
    ("max", [ties], ties.max(1), {"axis": 1}),
    ("min", [x > 0], (x > 0).min(0), {"axis": 0}),
    ("mean", [whole * 18], np.int8(-4), {}),
    ("argmax", [ties], ties.argmax(1), {"axis": 1}),
    ("argmin", [x], x.argmin(), {}),
    ("cumsum", [x], x.cumsum(1), {"axis": 1}),
    ("matmul", [x, x[0].T], x @ x[0].T, {}),
    ("nn.softmax", [x], np.exp(x) / np.exp(x).sum(1, keepdims=True), {"axis": 1}),
    ("nn.layer_norm", [x, row, -row], normalized(x, 2) * row - row, {}),
    ("nn.layer_norm", [x, row, row], normalized(x, 2) + row, {"scale": False}),
    (
        "nn.group_norm",
        [x, row, row],
        normalized(x.reshape(2, 3, 2, 2), (1, 3)).reshape(x.shape) * row + row,
        {"num_groups": 2, "channel_axis": -1, "axes": (1,)},
    ),
    ("nn.batch_norm", [x, row, row, row, row**2], (x - row) * np.sign(row) + row, {"axis": 2, "epsilon": 0.0}),
    ("nn.max_pool2d", [image], np.nanmax(windows, (4, 5)), {"pool_size": 3, "padding": 1, "layout": "NHWC"}),
    ("nn.avg_pool2d", [image], np.nanmean(windows, (4, 5)), {"pool_size": 3, "padding": 1, "layout": "NHWC"}),
    (
        "image.resize2d",
        [image],
        image.repeat(2, 1).repeat(3, 2),
        {"size": (10, 18), "layout": "NHWC", "method": "nearest_neighbor"},
    ),
]


@pytest.mark.parametrize(("name", "arrays", "wanted", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_against_numpy(name, arrays, wanted, attrs):
    check(name, arrays, wanted, **attrs)


def test_reshapes():
    shapes = [(24,), (2, 12), (4, 6), (6, 1, 4), (2, 3, 4), (1, 3, 2, 2, 2), (2, 2, 6, 1)]
    for old, new in itertools.product(shapes, repeat=2):
        check("reshape", [x.reshape(old)], x.reshape(new), shape=(-1, *new[1:]))
    check("reshape", [x[:0]], x[:0].reshape(3, 0), shape=(3, 0))


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slices_of_a_symbolic_size_are_pythons(step):
    a = te.placeholder((te.var("n"),))
    for begin, end in itertools.product([-(2**63), -3, 0, 2, 2**63 - 1], repeat=2):
        func = te.create_prim_func([a, ops.strided_slice(a, [0], [begin], [end], [step])])
        for n in (0, 1, 4):
            out = np.empty_like(row[:n][begin:end:step])
            interpret(func, row[:n], out)
            np.testing.assert_array_equal(out, row[:n][begin:end:step])


def test_a_reshape_divides_only_within_the_axes_that_merge():
    b, s = te.var("b"), te.var("s")
    a = te.placeholder((b, s, 3, 4))

    def divisions(shape):
        body = te.create_prim_func([a, ops.reshape(a, shape)]).body
        return [part for part in expressions_in(body) if isinstance(part, Binary) and part.op in ("//", "%")]

    assert not divisions((b, -1, 3, 2, 2))
    assert [part.b.value for part in divisions((b, s, 12))] == [4, 4]


def test_the_name_is_that_of_the_last_block():
    a = te.placeholder((1, 2, 4, 4))
    result = ops.add(ops.avg_pool2d(a, 2, 2, padding=1, name="pool"), 1.0)
    names = [block.name for block in blocks_in(te.create_prim_func([a, result]).body)]
    assert names == ["pool_pad", "pool_sum", "pool", "T_add"]


@pytest.mark.parametrize("index", [4, -5, -(2**63)])
def test_an_index_out_of_range_is_not_wrapped(index):
    arrays = [row, np.array([index])]
    call = OPERATORS["take"](*map(Constant.of, arrays))
    with pytest.raises(InputError, match="out of range"):
        evaluate(call, arrays)
    with pytest.raises(InputError, match="out of range"):
        interpret(call.op.to_prim_func([arg.type for arg in call.args], call.attrs), *arrays, floats(1))


A, B, I = te.placeholder((2, 3)), te.placeholder((2,)), te.placeholder((2, 3), "int32")


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: ops.add(A, B), "do not broadcast"),
        (lambda: ops.add(A, I), "float32 and int32"),
        (lambda: ops.exp(I), "cannot be of int32"),
        (lambda: ops.reshape(A, (4, -1)), "cannot reshape"),
        (lambda: ops.reshape(A, (-1, -1)), "cannot tell"),
        (lambda: ops.permute_dims(A, (0, -2)), "twice"),
        (lambda: ops.squeeze(A, 0), "cannot squeeze"),
        (lambda: ops.sum(A, 2), "no axis 2"),
        (lambda: ops.concat([A, B]), "cannot join"),
        (lambda: ops.take(A, B, 0), "cannot be of float32"),
        (lambda: ops.layer_norm(A, B), r"parameters of shape \[3\]"),
        (lambda: ops.max_pool2d(A), "rank 2"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(define, message):
    with pytest.raises(ScriptError, match=message):
        define()
