"""Hand-written convolutions and pools come back as single operators, and their near misses as something else."""

import numpy as np
import pytest
from support.raised_graphs import attributes, calls, raised

from treadle import ops, te


def axis(extent):
    return te.reduce_axis((0, extent))


def guarded(x, index, fill):
    inside = [condition for i, size in zip(index, x.shape) for condition in (i >= 0, i < size)]
    return te.if_then_else(te.all(*inside), x[index], fill)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pad_as", ["stage", "inline", "where"])
@pytest.mark.parametrize(
    ("size", "stride", "dilation", "pad", "groups", "filters"),
    [(3, 1, 1, 1, 1, 2), (3, 2, 1, 1, 2, 4), (2, 1, 2, 0, 4, 4), (2, 3, 2, 2, 4, 8), (1, 2, 1, 0, 1, 3)],
)
def test_a_convolution_is_one_operator(layout, pad_as, size, stride, dilation, pad, groups, filters):
    def placed(n, c, h, w):
        return (n, c, h, w) if layout == "NCHW" else (n, h, w, c)

    x, w = te.placeholder(placed(1, 4, 5, 4)), te.placeholder((filters, 4 // groups, size, size))
    rc, ry, rx = axis(4 // groups), axis(size), axis(size)
    padded = te.compute(
        placed(1, 4, 5 + 2 * pad, 4 + 2 * pad),
        lambda *index: guarded(x, [i - low for i, low in zip(index, placed(0, 0, pad, pad))], 0),
    )

    def element(*index):
        n, f, i, j = (index[layout.index(letter)] for letter in "NCHW")
        c, i, j = f // (filters // groups) * (4 // groups) + rc, i * stride + ry * dilation, j * stride + rx * dilation
        place, weight = placed(n, c, i - pad, j - pad), w[f, rc, ry, rx]
        if pad_as == "where":
            return te.sum(weight * x[place], [ry, rx, rc], where=te.all(i >= pad, i < 5 + pad, j >= pad, j < 4 + pad))
        pixel = guarded(x, place, 0) if pad_as == "inline" else padded[placed(n, c, i, j)]
        return te.sum(weight * pixel, [rx, rc, ry])

    height, width = ((n + 2 * pad - (size - 1) * dilation - 1) // stride + 1 for n in (5, 4))
    mod = raised([x, w, te.compute(placed(1, filters, height, width), element)])
    assert calls(mod) == ["nn.conv2d"]
    found = attributes(mod, "nn.conv2d")
    assert (found["strides"], found["dilation"], found["groups"]) == ((stride,) * 2, (dilation,) * 2, groups)
    assert (found["padding"], found["data_layout"], found["kernel_layout"]) == ((pad,) * 4, layout, "OIHW")


def test_convolutions_of_other_ranks_are_reshaped_to_fit():
    x, w, c, r, s = te.placeholder((2, 5, 5)), te.placeholder((3, 2, 2, 2)), axis(2), axis(2), axis(2)
    unbatched = te.compute((3, 4, 4), lambda f, i, j: te.sum(x[c, i + r, j + s] * w[f, c, r, s], [c, r, s]))
    assert calls(raised([x, w, unbatched])) == ["reshape", "nn.conv2d", "reshape"]
    signal, taps = te.placeholder((6,)), te.placeholder((2,))
    line = te.compute((5,), lambda i: te.sum(signal[i + r] * taps[r], r))
    assert calls(raised([signal, taps, line])) == ["reshape", "reshape", "nn.conv2d", "reshape"]


@pytest.mark.parametrize(
    ("reducer", "fill", "divisor", "wanted"),
    [
        (te.max, -np.inf, None, "nn.max_pool2d"),
        (te.max, 0, None, "nn.pad nn.max_pool2d"),
        (te.sum, 0, 9, "nn.avg_pool2d"),
        (te.sum, 1, 9, "nn.pad nn.avg_pool2d"),
        (te.sum, 0, 8, "nn.pad take take sum multiply"),
        (te.min, np.inf, None, "nn.pad take take min"),
    ],
)
def test_pooling(reducer, fill, divisor, wanted):
    x, r, s = te.placeholder((1, 2, 5, 6)), axis(3), axis(3)
    y = total = te.compute(
        (1, 2, 3, 3), lambda n, c, i, j: reducer(guarded(x, (n, c, i * 2 + r - 1, j * 2 + s - 1), fill), [r, s])
    )
    if divisor:
        y = te.compute(total.shape, lambda *i: total[i] * (1 / divisor))
    assert [op for op in calls(raised([x, y])) if op != "reshape"] == wanted.split()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("max_pool2d", {"pool_size": (2, 3), "strides": (1, 2), "dilation": (2, 1), "padding": (1, 0, 1, 2)}),
        ("max_pool2d", {"pool_size": (1, 2), "strides": (2, 2), "ceil_mode": True}),
        ("avg_pool2d", {"pool_size": (3, 3), "padding": 1}),
        ("avg_pool2d", {"pool_size": (3, 2), "padding": 1, "strides": 2, "count_include_pad": True}),
        ("avg_pool2d", {"pool_size": (2, 2), "strides": 2, "ceil_mode": True}),
    ],
)
def test_the_librarys_pools_come_back(op, attrs, layout):
    x = te.placeholder((2, 5, 5, 5))
    mod = raised([x, getattr(ops, op)(x, layout=layout, **attrs)])
    assert calls(mod) == [f"nn.{op}"]
    assert attributes(mod, f"nn.{op}")["layout"] == layout


def test_tiles_transformed_by_small_matrices_need_no_kernel():
    x, r, s = te.placeholder((1, 5, 5, 2)), axis(4), axis(4)
    matrix = te.compute((4, 4), lambda i, j: te.if_then_else(i == j, 1.0, te.if_then_else(i + j == 2, -1.0, 0.0)))

    def transformed(a, b, tile, c):
        pixel = guarded(x, (tile // 9, tile // 3 % 3 * 2 + r - 1, tile % 3 * 2 + s - 1, c), 0)
        return te.sum(matrix[r, a] * pixel * matrix[s, b], [r, s])

    tiles = te.compute((4, 4, 9, 2), transformed)
    y = te.compute(x.shape, lambda n, i, j, c: tiles[i % 2, j % 2, i // 2 * 3 + j // 2, c])
    assert "call_tir" not in calls(raised([x, y], native=True))
