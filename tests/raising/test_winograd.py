"""Winograd's convolution comes back as its own operator, and its near misses do not."""

import pytest
from support.raised_graphs import attributes, calls, raised

import treadle as td
from treadle import te
from treadle.ops.bilinear import winograd_conv2d


def winograd(span=4, padding=(1, 1, 1, 1), is_guarded=False):
    x, w, *guard = map(te.placeholder, [(1, 5, 6, 2), (span, span, 2, 3), *[(3, 3, 2, 3), (2, 2)] * is_guarded])
    return te.create_prim_func([x, w, *guard, winograd_conv2d(x, w, padding, *guard)])


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize(("span", "padding"), [(4, (1, 1, 1, 1)), (6, (0, 1, 1, 0))])
def test_winograd(span, padding, is_guarded):
    mod = raised(winograd(span, padding, is_guarded))
    assert calls(mod) == ["nn.winograd_conv2d"] and attributes(mod, "nn.winograd_conv2d")["padding"] == padding
    assert td.structural_equal(td.parse(mod.script()), mod)


@pytest.mark.parametrize(("old", "new"), [("] - ", "] + "), ("] = T.float32(0.0)", "] = T.float32(1.0)")])
def test_a_near_miss_is_taken_apart(old, new):
    text = winograd().script()
    assert old in text and "matmul" in calls(raised(td.parse(text.replace(old, new, 1))))
