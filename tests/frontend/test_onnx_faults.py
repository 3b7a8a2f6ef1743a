"""Kinds of fault that other compilers have shipped in their importers, each through `td.compile`."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import Fixed, assert_same, single, written

import treadle as td

rng = np.random.default_rng(0)
X = rng.standard_normal((2, 3, 4), "float32")


def run(case):
    return td.compile(case[0], threads=1)(*case[1].values())


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def normalized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5))


@pytest.mark.parametrize("table", [X, Fixed(X)], ids=["fed", "constant"])
def test_gather_counts_from_the_end_and_refuses_what_is_past_it(table):
    model, feeds = single("Gather", table, np.array([-1]), axis=1)
    compiled = td.compile(model)
    assert_same(compiled(*feeds.values()), [X[:, -1:]])
    for index in (3, -4, 2**62):
        with pytest.raises(td.InputError, match=f"index {index} is out of range"):
            compiled.run(feeds | {"in1": np.array([index])})


def test_a_constant_index_past_the_end_is_refused():
    with pytest.raises((td.InputError, td.ModelError), match="out of range"):
        run(single("Gather", X, Fixed(2)))


ONES = np.ones(4, "float32")
CASES = {
    "Clip 7": (single("Clip", X, min=-0.5, max=0.25, opset=7), X.clip(-0.5, 0.25)),
    "Clip 11": (single("Clip", X, None, Fixed(0.25), opset=11), X.clip(None, 0.25)),
    "Squeeze 7": (single("Squeeze", X[:1, :1], axes=[1], opset=7), X[:1, 0]),
    "Squeeze 13": (single("Squeeze", X[:1, :1], Fixed([1]), opset=13), X[:1, 0]),
    "ReduceMean 13": (single("ReduceMean", X, axes=[1], opset=13), X.mean(1, keepdims=True)),
    "ReduceMean 18": (single("ReduceMean", X, Fixed([1]), opset=18), X.mean(1, keepdims=True)),
    "Softmax 7": (single("Softmax", X, opset=7), softmax(X, (1, 2))),
    "Softmax 12": (single("Softmax", X, axis=0, opset=12), softmax(X, (0, 1, 2))),
    "Softmax 13": (single("Softmax", X, opset=13), softmax(X, 2)),
    "bias left out": (single("LayerNormalization", X, Fixed(ONES)), normalized(X)),
    "bias with no name": (single("LayerNormalization", X, Fixed(ONES), None), normalized(X)),
    "Expand to a higher rank": (single("Expand", X[0, :, :1], Fixed([2, 1, 4])), X[0, :, :1] * np.ones_like(X)),
    "Expand by ones": (single("Expand", X, Fixed([1, 1])), X),
    "Expand by a shape that is fed": (single("Expand", X, np.array([2, 1, 3, 1])), np.stack([X, X])),
    "no elements": (single("Add", X[:, :0], ONES), X[:, :0]),
    "a sum of none": (single("MatMul", X[..., :0], X[0, :0]), np.zeros_like(X)),
    "rank 0": (single("Mul", X[0, 0, 0, ...], Fixed(2.0)), np.asarray(X[0, 0, 0] * 2)),
    "a sum of rank 0": (single("ReduceSum", X[0, 0, 0, ...]), X[0, 0, 0, ...]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_numpys(name):
    case, answer = CASES[name]
    assert_same(run(case), [answer])


def test_a_log_probability_near_0_keeps_its_digits():
    x = np.float32([[0, -18, -18], [3, 3, -200]])
    sums = np.log1p(np.exp([[np.log(2) - 18], [0]]))
    np.testing.assert_allclose(run(single("LogSoftmax", x)), x - x.max(1, keepdims=True) - sums, rtol=1e-5)


def test_outputs_that_are_inputs_initializers_or_listed_twice():
    model = td.compile(written("(float[2, 3, 4] x) => (x, w, y, y) { y = Add(x, w) }", w=ONES))
    for _ in range(2):  # the second call sees whether writing to an output changed the weights
        results = model(X)
        assert_same(results, [X, ONES, X + 1, X + 1])
        assert not any(np.shares_memory(a, b) for n, a in enumerate(results) for b in (X, *results[:n]))
        for result in results:
            result[...] = 0


@pytest.mark.parametrize("name", ["a/b:0", "int", 'x"; //', "</script><b>"])
def test_names_stay_text(name):
    names = [name, f"{name} hidden", f"{name} out"]
    nodes = [helper.make_node(op, [a], [b], name=a) for op, a, b in zip(("Neg", "Softmax"), names, names[1:])]
    ends = [[helper.make_tensor_value_info(each, TensorProto.FLOAT, [name, 4])] for each in names[::2]]
    proto = helper.make_model(helper.make_graph(nodes, name, *ends), opset_imports=[helper.make_opsetid("", 20)])
    for model in (td.compile(proto), td.compile(td.parse(td.from_onnx(proto).script()))):
        assert_same(model.run({name: X[0]})[names[2]], [softmax(-X[0], 1)])


def test_inputs_may_lie_in_memory_in_any_way():
    frozen, unaligned = X.copy(), np.frombuffer(bytes(1) + X.tobytes(), "float32", offset=1).reshape(X.shape)
    frozen.flags.writeable = False
    model = td.compile(single("Softmax", X)[0])
    for x in (np.asfortranarray(X), X.repeat(2, axis=2)[..., ::2], frozen, unaligned, X.astype(">f4")):
        np.testing.assert_array_equal(model(x), model(X))


@pytest.mark.parametrize(
    "huge",
    [
        "h = ConstantOfShape(shape)",
        "h = Expand(half, shape)",
        "r = Reshape(half, ones) h = Tile(r, shape)",
        "r = Range(zero, side, half) c = Unsqueeze(r, last) h = Add(r, c)",
    ],
)
def test_folding_builds_no_huge_tensor(huge):
    constants = {"shape": [10**5] * 2, "half": 0.5, "ones": [1, 1], "zero": 0.0, "side": 5e4, "last": [1]}
    model = written(f"(int64[2, 2] at) => (y) {{ {huge} y = GatherND(h, at) }}", **constants)
    td.get_pipeline()(td.from_onnx(single("Neg", X)[0]))
    tracemalloc.start()
    td.get_pipeline()(td.from_onnx(model))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
