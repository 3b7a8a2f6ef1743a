"""Each imported operator gives ONNX Runtime's answer, interpreted and compiled."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from support.onnx_models import Fixed, assert_same, expected, single

import treadle as td
from treadle.driver import compile
from treadle.frontend.onnx.importer import from_onnx
from treadle.interpreter import interpret

rng = np.random.default_rng(0)
END, NAN, INF = 2**63 - 1, np.nan, np.inf


def floats(*shape):
    return np.asarray(rng.standard_normal(shape), "float32")


def array(values, dtype="float32"):
    return np.array(values, dtype)


def weights(*shape):
    return Fixed(floats(*shape))


x, y, cube, image, signal = floats(3, 5), floats(5), floats(2, 3, 4), floats(2, 4, 7, 6), floats(2, 4, 9)
unit, positive = np.tanh(x) * 0.9, np.abs(x) + 1
dividend, divisor = array([-7, 7, -7, 7, 6], "int32"), array([2, -2, -2, 2, -3], "int32")
p, q = array([0, 0, 1, 1], bool), array([0, 1, 0, 1], bool)
special = array([NAN, INF, -INF, 0, 1])
channel = [weights(4), weights(4)]

UNARY = "Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu"
UNARY += " Mish Neg Reciprocal Relu Selu Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh"
BINARY = "Add Sub Mul Div Max Min Sum Mean PRelu Equal Less LessOrEqual Greater GreaterOrEqual"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp"

CASES = [
    *(single(op, unit) for op in UNARY.split()),
    *(single(op, positive) for op in ("Acosh", "Log", "Sqrt")),
    *(single(op, x, np.where(y > 0, x[0], y)) for op in BINARY.split()),
    *(single(op, p, q) for op in ("And", "Or", "Xor")),
    *(single(op, dividend, divisor) for op in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(single(f"Reduce{op}", positive, Fixed([-1]), keepdims=0) for op in REDUCTIONS.split()),
    *(single(op, array([-100, 100])) for op in ("Sigmoid", "Tanh", "Softplus")),
    *(single("Pow", positive, Fixed(exponent)) for exponent in (2.0, 3, 0.5, -0.5, 1.7)),
    single("Pow", dividend, Fixed(array(5, "int32"))),
    single("Div", Fixed(dividend), Fixed(divisor)),
    single("Mod", x, y, fmod=1),
    single("Not", p),
    single("BitwiseNot", dividend),
    single("BitShift", array([1, 200], "uint8"), array([3, 1], "uint8"), direction="LEFT"),
    single("Round", array([0.5, 1.5, 2.5, -2.5])),
    single("IsNaN", special),
    single("IsInf", special),
    single("IsInf", special, detect_negative=0),
    single("Gelu", x, approximate="tanh"),
    single("Swish", x, alpha=0.5, opset=24),
    single("Where", x > 0, y, floats()),
    single("Clip", x, None, Fixed(0.5), opset=11),
    single("Clip", x, array(-0.5), array(0.25)),
    single("Clip", x, Fixed(1.0), Fixed(-1.0)),
    single("Cast", array([2.5, 0, -1.9]), to=TensorProto.BOOL),
    single("Cast", array([2.5, 0, -1.9]), to=TensorProto.INT32),
    single("CastLike", x, array([], "float16")),
    single("Dropout", x, Fixed(0.5), results=2),
    single("Add", floats(0, 5), y),
    single("Add", floats(), floats()),
    single("Constant", value_ints=[1, 2]),
    single("Constant", value=numpy_helper.from_array(floats(20, 20))),
    single("ConstantOfShape", Fixed([20, 30]), value=numpy_helper.from_array(array([7], "int32"))),
    single("Range", Fixed(10), Fixed(-900), Fixed(-3)),
    single("Range", Fixed(0.5), Fixed(2.0), Fixed(0.25)),
    single("Shape", image, start=1, end=-1),
    single("Size", image),
    single("Reshape", cube, Fixed([0, -1, 2])),
    single("Reshape", floats(0, 3), Fixed([3, 0]), allowzero=1),
    single("Flatten", image, axis=-1),
    single("Flatten", image, axis=0),
    single("Squeeze", floats(1, 3, 1), axes=[-1], opset=11),
    single("Squeeze", floats(1, 3, 1)),
    single("Unsqueeze", x, axes=[3, 0], opset=11),
    single("Unsqueeze", x, Fixed([-1, 1])),
    single("Transpose", cube),
    single("Transpose", image, perm=[0, 2, 3, 1]),
    single("Expand", floats(3, 1), Fixed([2, 1, 4])),
    single("Tile", x, Fixed([2, 3])),
    single("Concat", x, floats(3, 0), floats(3, 2), x, axis=-1),
    single("Split", x, axis=1, split=[1, 4], results=2, opset=11),
    single("Split", x, Fixed([2, 0, 1]), results=3),
    single("Split", x, axis=1, num_outputs=2, results=2),
    single("Slice", image, Fixed([1, -2]), Fixed([END, -END]), Fixed([1, -1]), Fixed([2, -2])),
    single("Slice", x, Fixed([2, 4]), Fixed([9, 1])),
    single("Slice", y, Fixed([-9]), Fixed([-END]), Fixed([0]), Fixed([-1])),
    single("Pad", x, Fixed([1, -1, 0, 2]), Fixed(3.0), opset=11),
    *(single("Pad", cube, Fixed([2, 1, 1, 2]), None, Fixed([1, -1]), mode=m) for m in ("reflect", "edge", "wrap")),
    single("Trilu", cube, Fixed(1)),
    single("Trilu", cube, upper=0),
    *(single("DepthToSpace", floats(1, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    single("SpaceToDepth", floats(1, 2, 4, 6), blocksize=2),
    single("Gather", cube, array([[-1, 0], [2, -3]], "int64"), axis=1),
    single("Gather", weights(9, 4), array(3, "int32")),
    single("GatherElements", x, array([[-1, 0], [2, 4]], "int64"), axis=1),
    single("GatherND", cube, array([[1, -1], [0, 2]], "int64"), opset=11),
    single("GatherND", cube, array([[[2]], [[0]]], "int64"), batch_dims=1),
    single("MatMul", floats(2, 1, 3, 4), floats(5, 4, 2)),
    single("MatMul", x, y),
    single("Gemm", x, weights(4, 3), weights(4), transA=1, transB=1, alpha=0.5, beta=2.0),
    single("Gemm", x, weights(5, 2)),
    single("Conv", image, weights(6, 2, 3, 2), weights(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1]),
    single("Conv", image, weights(4, 1, 3, 3), group=4, dilations=[2, 1], auto_pad="VALID"),
    *(single("Conv", image, weights(3, 4, 2, 3), strides=[2, 2], auto_pad=f"SAME_{s}") for s in ("UPPER", "LOWER")),
    single("Conv", signal, weights(3, 4, 3), weights(3), pads=[2, 0], strides=[2]),
    single("MaxPool", image - 9, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    single("MaxPool", signal, kernel_shape=[2], dilations=[3]),
    single("AveragePool", image, kernel_shape=[3, 2], auto_pad="SAME_UPPER"),
    *(
        single(
            "AveragePool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=c
        )
        for c in (0, 1)
    ),
    single("AveragePool", image, kernel_shape=[500, 500], strides=[500, 500], ceil_mode=1),
    single("GlobalAveragePool", image),
    single("GlobalMaxPool", signal),
    single("Resize", image, None, Fixed([1, 1, 2.0, 0.7]), nearest_mode="floor"),
    single("Resize", image, None, Fixed([1, 1, 1.5, 2.0]), mode="linear"),
    single("Resize", image, None, None, Fixed([2, 4, 5, 9]), mode="cubic", exclude_outside=1),
    *(
        single("Resize", image, None, None, Fixed([2, 4, 1, 9]), mode="linear", coordinate_transformation_mode=mode)
        for mode in ("align_corners", "asymmetric", "pytorch_half_pixel")
    ),
    single("ReduceMean", image, axes=[0, -1], opset=11),
    single("ReduceSum", cube, keepdims=0),
    single("ReduceSum", cube, noop_with_empty_axes=1),
    single("ReduceSum", floats(2, 0), Fixed([1])),
    single("ReduceMean", dividend[:3]),
    single("ArgMax", array([[1, 3, 3], [2, 2, 0]]), axis=1, select_last_index=1),
    single("ArgMin", array([[1, 3, 1], [2, 2, 0]]), axis=-1, keepdims=0),
    single("CumSum", x, Fixed(1)),
    single("CumSum", dividend, Fixed(-1), exclusive=1, reverse=1),
    single("Softmax", cube, opset=11),
    single("Softmax", cube, axis=1),
    single("Softmax", array([1000, 1000])),
    single("LogSoftmax", cube),
    single("LayerNormalization", cube, weights(4), None),
    single("LayerNormalization", cube, weights(3, 4), weights(3, 4), axis=1, results=3),
    single("LayerNormalization", cube.astype("float16"), Fixed(floats(4).astype("float16"))),
    single("RMSNormalization", cube, weights(4), opset=23),
    single("BatchNormalization", image, *channel, weights(4), Fixed(positive[0, :4]), epsilon=0.1),
    single("InstanceNormalization", image, *channel),
    single("GroupNormalization", image, *channel, num_groups=2, opset=21),
    single("LpNormalization", np.concatenate([x, x[:1] * 0])),
]

# Where ONNX Runtime is wrong, or has no such operator: the case, and what the specification says.
SPECIFIED = [
    (single("Not", p, opset=1), ~p),
    (single("Relu", special), array([NAN, INF, 0, 0, 1])),
    (single("Max", special, array(0.5)), array([NAN, INF, 0.5, 0.5, 1])),
    (single("ReduceMax", array([1, NAN, 2])), array([NAN])),
    (single("ReduceSum", np.ones(4096, "float16")), array([4096], "float16")),
    (single("Mod", array([-7, 7, 1e10]), array([2, -2, 3]), opset=28), array([1, -1, 1])),
    (single("Gemm", cube, Fixed(np.eye(4, dtype="float32")), opset=29), cube),
    (single("Pad", y, Fixed([-6, 3]), Fixed(1.0)), array([1, 1])),
]


def interpreted(model, feeds):
    return interpret(from_onnx(model), *feeds.values())


def compiled(model, feeds):
    return compile(model, threads=1)(*feeds.values())


def op_type(case):
    return case[0].graph.node[0].op_type


@pytest.mark.parametrize("run", [interpreted, compiled])
@pytest.mark.parametrize("case", CASES, ids=op_type)
def test_the_answer_is_onnx_runtimes(case, run):
    assert_same(run(*case), expected(*case))


@pytest.mark.parametrize("run", [interpreted, compiled])
@pytest.mark.parametrize(("case", "answer"), SPECIFIED, ids=[op_type(case) for case, _ in SPECIFIED])
def test_the_answer_is_the_specifications(case, answer, run):
    assert_same(run(*case), [answer])


@pytest.mark.parametrize("exponents", ["int64", "int32"])
def test_a_power_of_integers_is_exact(exponents):
    model, feeds = single("Pow", np.array([3, -7, 2, -1]), np.array([39, 21, -1, -3], exponents))
    assert td.compile(model)(*feeds.values()).tolist() == [3**39, -(7**21), 0, -1]


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [2**63 - 1, -(2**63)])
def test_a_diagonal_may_be_as_far_out_as_int64_goes(k, upper):
    model, feeds = single("Trilu", np.ones((3, 3), "float32"), Fixed(k), upper=upper)
    assert td.compile(model)(*feeds.values()).sum() == (0 if (k > 0) == upper else 9)


def test_an_argument_of_the_wrong_type_is_named():
    model, _ = single("Relu", np.ones(2, "float32"))
    mod = td.from_onnx(model)
    relu = td.Schedule(td.get_pipeline()(mod)["relu"])
    calls = {
        "outputs must be the names": lambda: td.from_onnx(model, outputs=[["out0"]]),
        "append takes a function": lambda: td.append(mod, 3),
        "which is a string": lambda: td.append(mod, lambda x: {1: x}),
        "register_onnx_op takes": lambda: td.register_onnx_op("Op", print, domain=[]),
        "a pipeline takes a Module": lambda: td.get_pipeline()(model),
        "constants are positions": lambda: td.schedules.apply(relu, constants=[7]),
        "no block named 7": lambda: td.schedules.apply(relu, blocks=7),
    }
    for message, call in calls.items():
        with pytest.raises(td.TreadleError, match=message):
            call()
