"""Symbolic sizes, the `shapes` argument, and shape arithmetic that vanishes on import."""

import numpy as np
import pytest
from support.onnx_models import assert_agrees, assert_same, expected, written

import treadle as td
from treadle.driver import compile
from treadle.errors import InputError, ModelError
from treadle.frontend.onnx.importer import from_onnx
from treadle.interpreter import interpret

HEADS = """(float[b, s, 6] x) => (y) {
    shape = Shape(x)
    batch = Gather(shape, zero)
    lead = Unsqueeze(batch, first)
    target = Concat<axis = 0>(lead, rest)
    y = Reshape(x, target)
}"""
POSITIONS = """(float[b, s] x) => (y) {
    length = Shape<start = 1>(x)
    used = Slice(table, first, length)
    y = Add(x, used)
}"""
CAUSAL_MASK = """(float[b, s] x) => (y) {
    shape = Shape(x)
    narrow = Cast<to = 6>(shape)
    wide = Cast<to = 7>(narrow)
    length = Gather(wide, one)
    steps = Range(zero, length, one)
    column = Unsqueeze(steps, second)
    allowed = LessOrEqual(steps, column)
    target = Concat<axis = 0>(wide, keep)
    kept = Equal(target, keep)
    stretched = Where(kept, one, target)
    y = Expand(allowed, stretched)
}"""
SIZES_AS_DATA = """(float[b, s] x) => (y, shape, count) {
    shape = Shape(x)
    count = ReduceProd<keepdims = 0>(shape)
    scale = Cast<to = 1>(count)
    y = Div(x, scale)
}"""
LAST_TWO = "(float[b, s] x) => (y) { y = Slice(x, back, end, second) }"
IMAGE = """(float[b, 1, s, 5] x) => (y) {
    a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, filters)
    r = Resize(a, , scales)
    p = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(r)
    y = Flatten(p)
}"""
CONSTANTS = {
    "zero": 0, "one": 1, "first": [0], "second": [1], "keep": [-1], "rest": [-1, 2, 3],
    "back": [-2], "end": [2**63 - 1],
    "table": np.arange(8, dtype="float32"), "filters": np.ones((2, 1, 3, 3), "float32"), "scales": [1, 1, 2.0, 2.0],
}  # fmt: skip


def model_of(text):
    return written(text, **CONSTANTS)


def feeds_for(model, **sizes):
    rng = np.random.default_rng(0)
    shapes = {
        i.name: [sizes.get(d.dim_param, d.dim_value) for d in i.type.tensor_type.shape.dim] for i in model.graph.input
    }
    return {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


def interpreted(model):
    mod = from_onnx(model)
    return lambda *inputs: interpret(mod, *inputs)


def compiled(model):
    return compile(model, threads=1)


ENGINES = pytest.mark.parametrize("engine", [interpreted, compiled])


@ENGINES
@pytest.mark.parametrize("text", [HEADS, POSITIONS, CAUSAL_MASK, SIZES_AS_DATA, LAST_TWO, IMAGE], ids=range(6))
def test_one_import_serves_every_size(text, engine):
    model = model_of(text)
    run = engine(model)
    for b, s in [(1, 1), (2, 7), (3, 8)]:
        feeds = feeds_for(model, b=b, s=s)
        assert_same(run(*feeds.values()), expected(model, feeds))


def test_shape_arithmetic_leaves_only_the_reshape():
    main = from_onnx(model_of(HEADS))["main"]
    (binding,) = main.bindings
    assert binding.result.name == "y"
    assert binding.sources == ("Reshape(y)",)
    assert all(new is old for new, old in zip(binding.result.shape[:2], main.params[0].shape))
    assert not main.requirements


@ENGINES
@pytest.mark.parametrize(
    ("text", "sizes", "message"),
    [
        (POSITIONS, {"b": 1, "s": 9}, r"Add\(y\).*8 and 9 must be equal"),
        ("(float[a] x, float[b] z) => (y) { y = Mul(x, z) }", {"a": 2, "b": 3}, "3 and 2 must be equal"),
        ("(float[2, a] x, float[b, 2] z) => (y) { y = MatMul(x, z) }", {"a": 2, "b": 3}, "must be equal"),
        ("(float[a] x) => (y) { y = Reshape(x, rest) }", {"a": 7}, "7 elements cannot be reshaped to 6"),
        ("(float[a, 2] x) => (y) { y = Squeeze(x, first) }", {"a": 2}, "cannot be squeezed"),
        ("(float[1, 1, a, 5] x) => (y) { y = Conv(x, filters) }", {"a": 1}, "too small"),
    ],
    ids=range(6),
)
def test_what_cannot_be_proved_of_sizes_is_checked_at_the_call(text, sizes, message, engine):
    model = model_of(text)
    run = engine(model)
    with pytest.raises(InputError, match=message):
        run(*feeds_for(model, **sizes).values())


PAIR = "(float[b, 4] x, float[b, n] z) => (y) { y = Concat<axis = 1>(x, z) }"


def test_fixing_one_input_fixes_the_others_that_share_its_sizes():
    x, z = from_onnx(written(PAIR), shapes={"x": (3, 4)})["main"].params
    assert x.type.static_shape == (3, 4)
    assert (z.shape[0].value, z.shape[1].name) == (3, "n")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"w": (1, 4)}, "the inputs are x, z"),
        ({"x": (1, 4, 1)}, "cannot be fixed"),
        ({"x": (1, 5)}, "cannot be fixed"),
        ({"x": (1, 4), "z": (2, 2)}, "'b' is given as both 1 and"),
        ({"x": (-1, 4)}, "sequence of sizes"),
        ({"x": "1,4"}, "sequence of sizes"),
        ([(1, 4)], "must map"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        from_onnx(written(PAIR), shapes=shapes)


def test_a_shape_error_names_the_node():
    with pytest.raises(ModelError, match=r"node 'sum' \(Add\).*\[2\] and \[3\]"):
        from_onnx(written("(float[2] x, float[3] z) => (y) { [sum] y = Add(x, z) }"))


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(x, second)",
        "y = ReduceProd(x, first)",
        "y = ReduceMax(x, second)",
        "y = ReduceL2(x)",
        "y = Softmax(x)",
        "t = Transpose(x) p = MatMul(x, t) y = Add(p, half)",
        "t = Transpose(x) p = MatMul(t, x) y = Softmax(p)",
        "s = Shape<start = 1>(x) w = Slice(wide, first, s) p = MatMul(x, w) y = Sigmoid(p)",
    ],
)
def test_a_symbolic_size_may_be_0(body):
    model = written(f"(float[b, s] x) => (y) {{ {body} }}", **CONSTANTS, half=0.5, wide=np.eye(40, dtype="float32"))
    sizes = [(5, 37), (3, 0), (0, 3), (0, 0), (70, 0), (1, 1)]
    assert_agrees(model, *([feeds_for(model, b=b, s=s)["x"]] for b, s in sizes))


def test_a_symbolic_size_of_1_broadcasts():
    model = model_of("(float[a, b] x, float[c, 8] z) => (y) { h = Add(x, z) g = Mul(h, x) y = Sub(g, table) }")
    sizes = [(3, 8, 3), (1, 8, 3), (3, 1, 1), (1, 1, 1), (1, 8, 0), (0, 1, 1)]
    run = assert_agrees(model, *(list(feeds_for(model, a=a, b=b, c=c).values()) for a, b, c in sizes))
    with pytest.raises(InputError, match=r"must be equal \(c and a\), or one of them 1"):
        run(*feeds_for(model, a=2, b=8, c=3).values())


def test_a_symbolic_batch_of_1_broadcasts_in_a_product():
    model = written("(float[a, 2, 3] x, float[b, 3, 2] z) => (y) { y = MatMul(x, z) }")
    assert_agrees(model, *(list(feeds_for(model, a=a, b=b).values()) for a, b in [(1, 4), (4, 1), (2, 2)]))


def test_sizes_that_cannot_be_1_alone_do_not_stretch():
    assert "stretch" not in from_onnx(model_of(POSITIONS)).script()


def test_inputs_that_disagree_about_a_dimension_are_told_its_name():
    with pytest.raises(InputError, match=r"dimension 'b' is 2 .* but 3"):
        td.compile(written(PAIR))(np.ones((2, 4), "float32"), np.ones((3, 1), "float32"))


def test_attention_over_a_cache_that_starts_empty():
    text = """(float[s, 8] x, float[past, 8] cache) => (y, keys) {
        keys = Concat<axis = 0>(cache, x) t = Transpose(keys) scores = MatMul(x, t) p = Softmax(scores)
        y = MatMul(p, keys)
    }"""
    model = written(text)
    assert_agrees(model, *(list(feeds_for(model, s=s, past=past).values()) for s, past in [(5, 0), (1, 5), (0, 0)]))


@pytest.mark.parametrize("name", ["None", "-1", "?", "unk", "<unknown>", "*"])
def test_a_placeholder_names_no_size(name):
    proto = written("(float[a, b] x, float[c, 3] w) => (y) { y = MatMul(x, w) }")
    for info in proto.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = name
    x, w = np.ones((2, 5), "float32"), np.ones((5, 3), "float32")
    for shapes in (None, {"x": x.shape}):
        np.testing.assert_array_equal(td.compile(td.from_onnx(proto, shapes))(x, w), x @ w)
