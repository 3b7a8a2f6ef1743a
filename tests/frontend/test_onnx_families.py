"""The families of compute operators, compiled, on varied shapes and attributes and on input that is wrong."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_models import Fixed, assert_same, expected, single, written
from support.random_nodes import MAKERS, Dice, symbolic

import treadle as td

d = Dice(0)


def run(model, feeds):
    return td.compile(model, threads=2)(*feeds.values())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", MAKERS)
def test_the_answer_is_onnx_runtimes(family, seed):
    model, feeds, axes = MAKERS[family](Dice(seed))
    assert_same(run(symbolic(model, axes) if seed % 2 else model, feeds), expected(model, feeds))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64"])
@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("ConvTranspose", [(1, 64, 9), (64, 3, 4)], {"strides": [2]}),
        ("LSTM", [(9, 2, 5), (1, 16, 5), (1, 16, 4)], {"hidden_size": 4}),
        ("Attention", [(1, 2, 3, 8), (1, 1, 40, 8), (1, 1, 40, 8)], {}),
        ("Einsum", [(3, 90), (90, 9), (9,)], {"equation": "ab,bc,c"}),
        ("LpPool", [(1, 2, 300)], {"kernel_shape": [290]}),
        ("GridSample", [(1, 2, 90, 90), (1, 3, 3, 2)], {"mode": "cubic"}),
    ],
)
def test_every_float_type_is_rounded_once(op, shapes, attributes, dtype):
    inputs = [d.floats(*shape, scale=0.5).astype(dtype) for shape in shapes]
    (wanted,) = expected(*single(op, *(x.astype("float32") for x in inputs), opset=23, **attributes))
    actual = run(*single(op, *inputs, opset=23, **attributes))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.astype("float32"), wanted, float(ml_dtypes.finfo(dtype).eps), 2e-5)


x, cube = d.floats(3, 4), d.floats(3, 2, 4)
recurrent_weights = d.weights(1, 2, 4), d.weights(1, 2, 2), None


def indices(*values, dtype="int64"):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    "case",
    [
        single("ScatterElements", x, indices([3]), x[:1, :1]),
        single("ScatterElements", x, indices([0], [0], [0], [0]), d.floats(4, 1), axis=1),
        single("ScatterND", x, indices([-4]), x[:1]),
        single("ScatterND", x, indices([0, -(2**63)]), x[0, :1], reduction="add"),
        single("ScatterND", x[:, :0], indices([3]), x[:1, :0]),
        single("TensorScatter", cube, cube[:, :1], indices(0, 1, 2), opset=24),
        single("TensorScatter", cube, cube[:, :1], indices(0, -1, 0), opset=24),
        single("TopK", x, indices(5), results=2),
        single("TopK", x, indices(-1), results=2),
        single("ReverseSequence", x, indices(1, 1, 4, 1)),
        single("ReverseSequence", x, indices(1, 1, -1, 1)),
        single("RNN", cube, *recurrent_weights, indices(1, 4, dtype="int32"), hidden_size=2),
        single("MaxUnpool", cube[:1, :1, :1], indices([[2]]), kernel_shape=[2]),
        single("RotaryEmbedding", cube[:1, :1], x[:, :2], x[:, :2], indices([3]), num_heads=1, opset=23),
        single("RoiAlign", cube[None], x[:1], indices(1)),
        single("RoiAlign", cube[None], x[:1] * np.inf, indices(0)),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_an_index_out_of_range_is_an_input_error(case):
    model = td.compile(case[0])
    with pytest.raises(td.InputError):
        model.run(case[1])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_grid_may_point_anywhere(mode, padding):
    grid = np.array([[1e30, 0], [0, -1e30], [np.nan, 0], [np.inf, -np.inf]], "float32").reshape(1, 1, 4, 2)
    result = run(*single("GridSample", np.ones((1, 1, 3, 3), "float32"), grid, mode=mode, padding_mode=padding))
    np.testing.assert_allclose(result[0, 0, 0, :2], float(padding != "zeros"), atol=1e-6)


def test_a_transposed_convolution_multiplies_by_no_inserted_zero():
    signal = np.array([[[1, np.inf, 1]]], "float32")
    result = run(*single("ConvTranspose", signal, Fixed(np.ones((1, 1, 3), "float32")), strides=[2]))
    np.testing.assert_array_equal(result[0, 0], [1, 1, np.inf, np.inf, np.inf, 1, 1])


def test_signals_keep_their_channels_last_between_convolutions():
    model = written(
        """(float[1, 4, n] x) => (y) {
            a = Conv<pads=[1, 1]>(x, w)  b = LeakyRelu(a)  c = ConvTranspose<strides=[2]>(b, v)
            e = Conv<pads=[2, 2], dilations=[2]>(c, v)  f = Add(e, c)  y = Transpose<perm=[0, 2, 1]>(f)
        }""",
        w=d.floats(8, 4, 3, scale=0.3),
        v=d.floats(8, 8, 3, scale=0.2),
    )
    compiled = td.compile(model)
    assert sum(kernel.ops.count("permute_dims") for kernel in compiled.kernels) == 1
    for length in (1, 50):
        feeds = {"x": d.floats(1, 4, length)}
        assert_same(compiled(feeds["x"]), expected(model, feeds))


def test_a_recurrent_layer_compiles_once_and_may_have_the_batch_first():
    weights = d.weights(2, 9, 4), d.weights(2, 9, 3), d.weights(2, 18)
    options = {"hidden_size": 3, "direction": "bidirectional", "results": 2}
    compiled = td.compile(symbolic(single("GRU", cube, *weights, layout=1, **options)[0], {0: "bt"}))
    for batch, steps in ((1, 1), (3, 20)):
        inputs = d.floats(batch, steps, 4)
        every, last = expected(*single("GRU", inputs.swapaxes(0, 1), *weights, **options))
        assert_same(compiled(inputs), [every.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


image, wide = d.floats(1, 2, 5, 6), d.floats(1, 2, 4, 3, 4, 5)
OLD_AND_RARE = [
    single("Clip", x, min=-0.5, opset=7),
    single("Gemm", x, d.weights(4, 2), d.weights(2), opset=7),
    single("BatchNormalization", image, *(Fixed(abs(d.floats(2, 5, 6))) for _ in range(4)), spatial=0, opset=7),
    single("Upsample", image, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    single("Upsample", image, Fixed([1, 1, 2.0, 1.5]), mode="linear", opset=9),
    single("Resize", image, Fixed([1, 1, 0.6, 2.0]), opset=10),
    single("Resize", image, Fixed([1, 1, 0.6, 0.5]), mode="linear", opset=10),
    single("Scatter", x, indices([2, 0]), x[:1, :2], opset=9),
    single("Conv", wide, d.weights(3, 2, 2, 1, 3, 2), pads=[1] * 8),
    single("ConvTranspose", image, d.weights(2, 3, 3, 3), strides=[2, 2], output_shape=[10, 12]),
    single("Einsum", d.floats(2, 1, 3, 4), d.floats(1, 5, 4, 2), equation="...ij, ...jk"),
]


@pytest.mark.parametrize("case", OLD_AND_RARE, ids=lambda case: case[0].graph.node[0].op_type)
def test_old_opsets_and_rare_forms(case):
    assert_same(run(*case), expected(*case))


@pytest.mark.parametrize(
    "case",
    [
        single("MaxPool", wide, kernel_shape=[2, 2, 1, 3]),
        single("Resize", image, None, Fixed([1, 1.5, 0.5, 2.0]), mode="cubic"),
        single("Col2Im", d.floats(1, 8, 8), Fixed([3, 3, 4]), Fixed([2, 2, 2]), dilations=[1, 1, 2]),
        single("DFT", d.floats(2, 9, 2), Fixed(15), inverse=1, onesided=1),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_what_onnx_runtime_lacks_is_as_in_the_reference(case):
    assert_same(run(*case), ReferenceEvaluator(case[0]).run(None, case[1]))
