"""Operators between convolutions work with the channels last, and rows of plain loops run on threads and in lanes."""

import numpy as np
import pytest
from support.onnx_models import Fixed, assert_agrees, assert_same, expected, single, written
from support.random_nodes import Dice

import treadle as td

d = Dice(0)


def permutes(model):
    return sum(kernel.ops.count("permute_dims") for kernel in model.kernels)


def test_a_group_norm_spelled_as_an_instance_norm_needs_no_permute():
    model = written(
        """(float[n, 4, h, w] x) => (y) {
            a = Conv(x, first)  r = Reshape(a, groups)  m = InstanceNormalization(r, gamma, beta)
            s = Shape(a)  b = Reshape(m, s)  y = Conv(b, second)
        }""",
        first=d.floats(18, 4, 1, 1),
        second=d.floats(4, 18, 1, 1, scale=0.2),
        groups=[0, 3, -1],
        gamma=d.floats(3),
        beta=d.floats(3),
    )
    assert permutes(assert_agrees(model, [d.floats(2, 4, 5, 7) + 3], [d.floats(1, 4, 1, 1)])) == 2


def test_tokens_become_an_image_without_moving():
    model = written(
        """(float[n, 12, 8] x) => (y) {
            t = Transpose<perm = [0, 2, 1]>(x)  image = Reshape(t, shape)  r = Resize(image, , scales)
            c = Conv(r, filters)  y = Transpose<perm = [0, 2, 3, 1]>(c)
        }""",
        shape=[0, 8, 3, 4],
        scales=[1, 1, 2.0, 2.0],
        filters=d.floats(5, 8, 1, 1),
    )
    assert permutes(assert_agrees(model, [d.floats(2, 12, 8)])) == 0


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_final_enlargement_comes_after_the_permute(mode):
    text = f'(float[1, 4, h, w] x) => (y) {{ a = Conv(x, filters) y = Resize<mode = "{mode}">(a, , scales) }}'
    model = written(text, filters=d.floats(5, 4, 1, 1), scales=[1, 1, 4.0, 2.0])
    compiled = assert_agrees(model, [d.floats(1, 4, 5, 19)], [d.floats(1, 4, 1, 1)])
    assert compiled.kernels[len(compiled.kernels) - 1].ops[-1] == "image.resize2d"


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("image", [(5, 6), (3, 4, 5)])
def test_a_grid_samples_many_channels_at_once(image, padding):
    grid = d.floats(2, *[3] * len(image), len(image))
    model, feeds = single("GridSample", d.floats(2, 37, *image), grid, padding_mode=padding)
    assert permutes(assert_agrees(model, list(feeds.values()))) == 2


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 0)])
def test_regions_are_aligned_for_many_channels_at_once(mode, ratio):
    boxes = np.float32([[0, 0, 7, 8], [2.5, 1.25, 3, 4], [-3, -4, 12, 11], [4, 4, 4, 4]])
    options = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
    model, feeds = single("RoiAlign", d.floats(2, 41, 9, 8), boxes, np.array([1, 0, 1, 0]), **options)
    compiled = assert_agrees(model, list(feeds.values()))
    with pytest.raises(td.InputError, match="region 2"):
        compiled.run(feeds | {"in2": np.array([1, 0, 2, 0])})


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        (single("CumSum", d.floats(3, 90, 45), Fixed(1), reverse=1, exclusive=1), ["parallel", "vectorize"]),
        (single("CumSum", d.floats(45, 300), Fixed(1)), ["parallel"]),
        (single("TopK", d.floats(300, 45), Fixed([7]), axis=0, results=2), ["parallel"]),
    ],
    ids=["scan of columns", "scan of rows", "top of columns"],
)
def test_rows_of_loops_are_shared_out(case, steps):
    model = td.compile(case[0], threads=2)
    assert_same(model(*case[1].values()), expected(*case))
    assert [
        step for step in ("parallel", "vectorize") if step in {each.name for each in model.kernels[0].trace}
    ] == steps


@pytest.mark.parametrize("limits", [(Fixed([3]), Fixed([0.3]), Fixed([0.4])), (Fixed([2**63 - 1]), Fixed([0.1]))])
def test_suppression_takes_the_first_of_equal_scores(limits):
    corners = d.floats(2, 60, 2)
    scores = np.round(d.floats(2, 3, 60) * 2) / 2
    case = single("NonMaxSuppression", np.concatenate([corners, corners + 1], 2), scores, *limits)
    assert_same(td.compile(case[0], threads=2)(*case[1].values()), expected(*case))
