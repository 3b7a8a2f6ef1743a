"""`td.quantize`, against the float32 model and against plain rounding."""

import numpy as np
import pytest
from support.onnx_models import expected, written

import treadle as td

RNG = np.random.default_rng(0)
TABLE, MIXER = (RNG.standard_normal(shape, np.float32) for shape in ((300, 72), (72, 72)))
IDS = {"ids": RNG.integers(0, 300, (2, 9))}


def named(model):
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def language_model():
    """Its rows are no multiple of a block, and its last layer is its embedding."""
    text = """(int64[batch, length] ids) => (y) {
        rows = Gather(table, ids)  mixed = MatMul(rows, mixer)
        turned = Transpose(table)  y = MatMul(mixed, turned) }"""
    return named(written(text, table=TABLE, mixer=MIXER))


def relative(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


def plainly_rounded(rows, bits):
    """Each block's extremes become the extreme integers, as in ONNX Runtime's quantiser."""
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 32)]).reshape(-1, 32)
    low, high, top = (
        np.minimum(blocks.min(1, keepdims=True), 0),
        np.maximum(blocks.max(1, keepdims=True), 0),
        2**bits - 1,
    )
    zero = np.rint(-low / (step := (high - low) / top))
    return ((np.clip(np.rint(blocks / step) + zero, 0, top) - zero) * step).reshape(len(rows), -1)[:, : rows.shape[1]]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bits"), [("int4", 4), ("int8", 8)])
def test_weights_are_closer_than_plain_rounding_and_the_report_is_true(tmp_path, kind, bits):
    errors, (true,) = [], expected(language_model(), IDS)
    model = td.compile(td.quantize(language_model(), kind, samples=[IDS], report=errors.append))
    assert [(each.name, each.kind) for each in errors] == [
        ("rows", kind),
        ("mixed", kind),
        ("y", kind),
        ("y", "output"),
    ]
    assert errors[-1].result == pytest.approx(relative(model(IDS["ids"]), true), rel=1e-3)
    assert 0 < errors[-1].result < 4 / 2**bits
    table = td.compile(td.quantize(language_model(), kind, outputs=["rows"]))(np.arange(300)[None])[0]
    assert relative(table, TABLE) == pytest.approx(errors[0].weights, rel=1e-2)
    assert relative(table, TABLE) < relative(plainly_rounded(TABLE, bits), TABLE)
    weights = sum(constant.numpy().nbytes for constant in model.mod["main"].constants)
    assert weights < 1.1 * 384 * 96 * (bits + 1.25) / 8 + 4 * 300  # the table is there once


@pytest.mark.slow
def test_calibration_gives_integer_convolutions_and_skip_leaves_a_layer():
    text = """(float[n, 8, 10, 10] x) => (y) {
        first = Conv<pads = [1, 1, 1, 1]>(x, a)  r = Relu(first)
        second = Conv<group = 16>(r, b)  y = Conv(second, c) }"""
    shapes = {"a": (16, 8, 3, 3), "b": (16, 1, 3, 3), "c": (4, 16, 1, 1)}
    weights = {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights["a"][0], weights["a"][1] = 0, weights["a"][1] * 1e-3
    source, errors = named(written(text, **weights)), []
    feeds = [{"x": RNG.standard_normal((n, 8, 10, 10), np.float32)} for n in (3, 1)]
    model = td.compile(td.quantize(source, calibration=iter(feeds), skip="y", report=errors.append))
    assert [each.kind for each in errors] == ["int8, activations too"] * 2 + ["float32", "output"]
    assert 1e-4 < relative(model(feeds[0]["x"]), expected(source, feeds[0])[0]) < 0.03
    assert any(step.name == "tensorize" for kernel in model.kernels for step in kernel.trace)
    with pytest.raises(td.InputError, match="not finite"):
        td.quantize(source, calibration={"x": np.full((1, 8, 10, 10), np.nan, "float32")})


def test_a_table_of_coefficients_is_no_embedding():
    model = written(
        "(int64[n] at, float[n, 72] x) => (y) { sines = Gather(table, at)  y = Mul(x, sines) }", table=TABLE
    )
    with pytest.raises(td.UnsupportedError, match="nothing to quantise"):
        td.quantize(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must"),
        ({"weights": "int4", "calibration": [IDS]}, "without calibration"),
        ({"calibration": []}, "one or more dicts"),
        ({"samples": [IDS["ids"]]}, "one or more dicts"),
        ({"block_size": 48}, "block_size"),
        ({"skip": ["mixd"]}, "'mixd', which names none"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(td.InputError, match=message):
        td.quantize(language_model(), **options)


@pytest.mark.slow
def test_a_quantised_model_is_not_quantised_again():
    with pytest.raises(td.UnsupportedError, match="quantised already"):
        td.quantize(td.quantize(language_model()))
