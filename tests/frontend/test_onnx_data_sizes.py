"""Results whose shapes depend on data: compiled once, and run against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from support.onnx_models import assert_agrees, expected, single, written

import treadle as td

X = np.arange(24, dtype="float32").reshape(4, 6)
RNG = np.random.default_rng(0)
LAST = 2**63 - 1


def check(op_type, *calls, **options):
    calls = [[np.asarray(x) for x in inputs] for inputs in calls]
    return assert_agrees(single(op_type, *calls[0], **options)[0], *calls)


def test_reshape():
    model = check("Reshape", *([X, shape] for shape in ([2, 3, 4], [0, -1, 2], [-1, 1, 1], [4, 0, 1])))
    for shape in ([5, 5, 1], [-1, 5, 1], [-2, -3, 4], [2**40, 2**40, 1]):
        with pytest.raises(td.InputError):
            model(X, np.array(shape))


def test_expand_tile_fill_and_split():
    check("Expand", [X[:, :1], [2, 1, 3]], [X[:, :1], [0, 4, 1]])
    check("Tile", [X, [2, 3]], [X, [1, 0]])
    check("Split", [X, [1, 3]], [X, [4, 0]], results=2)
    with pytest.raises(td.InputError, match="is -1"):
        check("ConstantOfShape", [[2, 3]], [[0, 1]])(np.array([-1, 2]))


def test_slice():
    text = (
        "(float[n, 6] x, int64[1] start, int64[1] end, int64[1] step) => (y) { y = Slice(x, start, end, axis, step) }"
    )
    bounds = (-LAST, -7, -2, 0, 3, 6, LAST - 1)
    calls = [[X, *np.array(each)[:, None]] for each in itertools.product(bounds, bounds, (1, 2, -1, -3, 100))]
    assert_agrees(written(text, axis=[1]), *calls)
    check("Slice", [X, [1, -4], [3, LAST]], [X, [3, 9], [1, 2]])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    fill = np.float32(7)
    check("Pad", [X, [1, 2, 0, 3], fill], [X, [0, 0, 0, 0], fill], [X, [-1, 1, 0, -2], fill], mode=mode)


def test_range():
    model = check("Range", [2, 11, 3], [10, 4, -2], [3, 1, 1])
    check("Range", *(np.float32(each) for each in ([0.5, 3, 0.25], [1, -1, -0.75], [1, 0, 1])))
    with pytest.raises(td.InputError, match="step cannot be 0"):
        model(*map(np.array, (0, 5, 0)))


def test_what_is_known_of_a_shape_stays_known():
    text = """(float[n, 6] x, int64[1] count) => (y) {
        rows = Shape<end = 1>(x) shape = Concat<axis = 0>(rows, count, two) r = Reshape(x, shape) y = MatMul(r, w)
    }"""
    model = written(text, two=[2], w=np.ones((2, 5), "float32"))
    assert assert_agrees(model, [X, np.array([3])]).outputs[0].shape[2] == 5


def test_non_zero_and_compress():
    text = "(float[a, b] x) => (places, y) { places = NonZero(x) t = Transpose(places) y = GatherND(x, t) }"
    assert_agrees(written(text), [X % 5], [X * 0], [np.float32([[np.nan, -0.0]])])
    check("Compress", [X, [True, False, True]], [X, [False] * 3], axis=-1)


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": 0, "sorted": 0}, {"axis": -1}])
def test_unique(attributes):
    check("Unique", *([RNG.integers(0, top, (9, 3))] for top in (1, 2, 50)), results=4, **attributes)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    boxes, scores = RNG.random((2, 40, 4), "float32"), RNG.random((2, 3, 40), "float32").round(1)
    limits = [(5, 0.3, 0.5), (LAST, 0.1, -1), (0, 0.5, 0), (9, 0.0, 2)]
    calls = ([boxes, scores, [most], np.float32([overlap]), np.float32([least])] for most, overlap, least in limits)
    check("NonMaxSuppression", *calls, center_point_box=centred)


@pytest.mark.parametrize(
    ("resize", "opset"),
    [
        ("Upsample(x, scales)", 9),
        ("Resize(x, scales)", 10),
        ('Resize<mode = "linear">(x, , scales)', 13),
    ],
)
def test_scales_that_follow_from_shapes(resize, opset):
    text = f"""(float[1, 2, h, w] x, float[a, b] like) => (y) {{
        s = Shape(x)  sides = Gather(s, last)  old = Cast<to = 1>(sides)  t = Shape(like)  new = Cast<to = 1>(t)
        ratios = Div(new, old)  scales = Concat<axis = 0>(ones, ratios)  y = {resize}
    }}"""
    shapes = [((4, 6), (8, 15)), ((5, 3), (5, 12)), *[((9, 4), (3, 8))] * (opset > 9)]
    calls = ([RNG.random((1, 2, *old), "float32"), np.zeros(new, "float32")] for old, new in shapes)
    assert assert_agrees(written(text, opset, last=[2, 3], ones=[1.0, 1.0]), *calls).outputs[0].shape[:2] == (1, 2)


def test_scales_that_are_fed():
    model = assert_agrees(single("Resize", X, None, np.ones(2, "float32"))[0], [X, np.float32([0.7, 2.5])])
    for scale in (0, -1, np.nan, 1e30):
        with pytest.raises(td.InputError):
            model(X, np.float32([1, scale]))


def test_axes_from_data_are_refused():
    with pytest.raises(td.UnsupportedError, match="'axes' must be a constant"):
        td.from_onnx(single("ReduceSum", X, np.array([1]))[0])


def test_a_tile_too_large_to_copy_keeps_its_sums():
    """Every size of this window comes from data, so only its innermost loops are versioned."""
    inputs = "float[1,10,12] x, int64[3] image, int64[3] block"
    proto = written(f"({inputs}) => (float[?,?,?,?,?] y) {{ y = Col2Im(x, image, block) }}")
    feeds = {"x": np.arange(120, dtype=np.float32).reshape(1, 10, 12), "image": np.array([3, 4, 5])}
    feeds["block"] = np.array([1, 1, 5])
    model = td.compile(proto)
    np.testing.assert_array_equal(model(*feeds.values()), *expected(proto, feeds))
    td.verify(model.kernels[-1].lowered)
