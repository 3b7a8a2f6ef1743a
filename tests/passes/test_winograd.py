import numpy as np
import pytest
from fuzz.contract import Bounded, assert_within, convolve
from support.onnx_models import expected, written

import treadle as td
from treadle.script import R

NARROW = td.Target("cpu", vector_bits=256, vector_registers=16)
WIDE = td.Target("cpu", vector_bits=512, vector_registers=32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def operators(model):
    return {name for kernel in model.kernels for name in kernel.ops}


def error(model, proto, x):
    (wanted,) = expected(proto, {"x": x})
    return np.abs(model(x) - wanted).max() / np.abs(wanted).max()


def convolutions(shape, channels, filters, attributes="pads=[1,1,1,1]"):
    text = f"""(float[{",".join(map(str, shape))}] x) => (float y) {{
        a = Conv(x, w0)  b = Conv<{attributes}>(a, w1, bias)  y = Relu(b) }}"""
    weights = {"w0": normal(channels, shape[1], 1, 1), "w1": normal(filters, channels, 3, 3), "bias": normal(filters)}
    return written(text.replace("float y", "float[?,?,?,?] y"), **weights)


@pytest.mark.parametrize(
    ("shape", "channels", "filters", "pads", "target"),
    [
        ((1, 3, 57, 43), 32, 40, [1, 1, 1, 1], NARROW),
        ((3, 3, 14, 13), 70, 99, [0, 2, 1, 0], NARROW),
        ((1, 3, 7, 7), 256, 256, [1, 1, 1, 1], NARROW),
        ((2, 3, 30, 30), 64, 80, [0, 0, 0, 0], WIDE),
    ],
)
def test_winograd_agrees_with_onnx_runtime(shape, channels, filters, pads, target):
    proto = convolutions(shape, channels, filters, f"pads={pads}")
    model = td.compile(proto, target)
    assert "nn.winograd_conv2d" in operators(model)
    assert error(model, proto, normal(*shape)) < 1e-5


def test_winograd_runs_at_any_size_and_keeps_images_apart():
    proto = convolutions(("n", 3, "h", "w"), 32, 32)
    model = td.compile(proto, NARROW)
    assert "nn.winograd_conv2d" in operators(model) and not any(kernel.warnings for kernel in model.kernels)
    for shape in [(1, 3, 1, 1), (2, 3, 9, 22), (1, 3, 40, 3)]:
        assert error(model, proto, normal(*shape)) < 1e-5
    x = normal(2, 3, 9, 9)
    clean = model(x)
    x[0] = np.nan
    np.testing.assert_array_equal(model(x)[1], clean[1])


@pytest.mark.parametrize(
    ("attributes", "target"),
    [("strides=[2,2]", "cpu"), ("dilations=[2,2]", "cpu"), ("pads=[1,1,1,1]", "cpu --fast-products=0")],
)
def test_other_convolutions_stay_direct(attributes, target):
    mod = td.get_pipeline(target)(td.from_onnx(convolutions((1, 3, 28, 28), 64, 64, attributes)))
    assert "winograd" not in mod.script()


def convolution(w, side=28, target=NARROW):
    text = f"(float[1,{w.shape[1]},{side},{side}] x) => (float[?,?,?,?] y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}"
    return td.compile(written(text, w=w), target)


def assert_meets_the_contract(model, x, w):
    with np.errstate(all="ignore"):
        assert_within(model(x), Bounded.exact(x).summed(convolve, w))


@pytest.fixture(scope="module", params=[(64, 56, NARROW), (32, 47, NARROW), (64, 30, "c --vectors=1")])
def dense(request):
    channels, side, target = request.param
    model = convolution(w := normal(channels, channels, 3, 3), side, target)
    assert "nn.winograd_conv2d" in operators(model)
    return model, normal(1, channels, side, side, seed=1), w


@pytest.mark.parametrize("channels", [slice(3, 4), slice(None)])
@pytest.mark.parametrize("planted", [np.nan, np.inf, -3.4e37, 1e9, 1e4, 100])
def test_a_pixel_reaches_only_its_own_windows(dense, planted, channels):
    model, x, w = dense
    x = x.copy()
    x[0, channels, [0, 7, 13, 18, -1], [0, 8, 2, 17, -1]] = planted / (1 if channels.start else 64)
    assert_meets_the_contract(model, x, w)


@pytest.mark.parametrize("factor", [0, 1e-3, 1e-12])
@pytest.mark.parametrize("scale", [1, 1e-22, 1e25])
def test_a_faint_region_is_right_to_its_own_scale(dense, factor, scale):
    model, x, w = dense
    x = x * np.float32(scale)
    x[..., 5:15, 3:18] *= np.float32(factor)
    assert_meets_the_contract(model, x, w)


def test_a_large_channel_does_not_hide_a_pixel_from_filters_that_ignore_it():
    w, x = normal(64, 64, 3, 3), normal(1, 64, 28, 28, seed=1)
    w[:, :32], x[:, :32], x[0, 40, 9, 9] = 0, 1e9, 1e7
    model = convolution(w)
    assert "nn.winograd_conv2d" in operators(model)
    assert_meets_the_contract(model, x, w)


def uneven_filters():
    w = normal(64, 64, 3, 3)
    yield "whole", np.rint(w * 20)
    yield "box", np.full_like(w, 1 / 9)
    yield "centre", w * np.pad([[np.float32(1)]], 1)
    yield "pruned", w * (normal(*w.shape, seed=2) > 0)
    yield "grouped", w * np.kron(np.eye(2, dtype=np.float32), np.ones((32, 32), np.float32))[..., None, None]
    yield "infinite", np.where(w > 3.9, np.inf, w)


@pytest.mark.parametrize("w", [pytest.param(w, id=name) for name, w in uneven_filters()])
def test_filters_that_the_guard_cannot_vouch_for_stay_direct(w):
    model, x = convolution(w), normal(1, 64, 28, 28, seed=1)
    x[:, :32] *= 1e4
    assert "nn.winograd_conv2d" not in operators(model)
    assert_meets_the_contract(model, x, w)


def test_counts_over_a_mask_are_exact():
    w, x = np.ones((64, 64, 3, 3), np.float32), (normal(1, 64, 28, 28) > 3).astype(np.float32)
    np.testing.assert_array_equal(convolution(w)(x), convolve(x, w))


def test_one_constant_may_be_the_kernel_of_two_layouts():
    w, x = normal(64, 64, 3, 3), normal(1, 64, 28, 28, seed=1)
    bb, data, kernel = td.BlockBuilder(), R.Var("x", R.Tensor(x.shape, "float32")), R.const(w)
    with bb.function("main", [data]):
        bb.emit_func_output([bb.emit(R.nn.conv2d(data, kernel, padding=1, kernel_layout=k)) for k in ("OIHW", "IOHW")])
    model = td.compile(bb.get(), NARROW)
    assert "nn.winograd_conv2d" in operators(model)
    for found, filters in zip(model(x), (w, w.swapaxes(0, 1)), strict=True):
        assert_within(found, Bounded.exact(x).summed(convolve, filters))
