"""Arm's instructions: what the inner loops look like, and their answers, under an emulator where need be."""

import re

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.arm_loops import CORES, inner_loop, loaded_registers, matmul, multiplies, spills
from support.exported_libraries import on_arm

import treadle as td
from treadle import te
from treadle.script import R, T

A72, N1, V1 = CORES
slow = pytest.mark.slow
rng = np.random.default_rng(0)


def results(core, folder, build, *arrays, shapes=None):
    builder, shapes = td.BlockBuilder(), shapes or [array.shape for array in arrays]
    params = [R.Var(f"x{n}", R.Tensor(shapes[n], array.dtype.name)) for n, array in enumerate(arrays)]
    with builder.function("main", params):
        builder.emit_func_output(tuple(build(builder, *params)))
    model = td.compile(builder.get(), CORES[core])
    return model, on_arm(model, core, folder)(*arrays)


def used(model):
    return {step.args[1] for kernel in model.kernels for step in kernel.trace if step.name == "tensorize"}


def integers(dtype, *shape):
    """With the extremes side by side, where a sum of two products in 16 bits would overflow."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    array = rng.integers(low, high, shape, dtype, endpoint=True)
    array[..., :2, :2], array[..., -2:, -2:] = high, low
    return array


@pytest.mark.parametrize(
    ("core", "kind", "instruction", "for_each_load"),
    [
        (A72, "float32", "fmla", 4),
        (A72, "int8", "smlal", 4),
        (N1, "int8", "sdot", 4),
        (V1, "int8", "usmmla", 2),
        (V1, "bfloat16", "bfmmla", 2),
        (V1, "q4_0", "usdot", 2.4),
        pytest.param(N1, "q4_0", "sdot", 2.4, marks=slow),
        pytest.param(A72, "q4_0", "smlal", 2, marks=slow),
        pytest.param(N1, "q8_0", "sdot", 2.4, marks=slow),
    ],
)
def test_an_inner_loop_stays_in_registers_and_reuses_its_loads(core, kind, instruction, for_each_load):
    loop = inner_loop(td.compile(matmul(kind, 84, 256, 96), CORES[core]))
    wanted = [line for line in multiplies(loop) if line.startswith(instruction)]
    assert not spills(loop) and len(wanted) >= for_each_load * loaded_registers(loop)
    assert len(wanted) >= (0.35 if kind.startswith("q") else 0.55) * len(loop)
    if not instruction.endswith("mmla") and (core, kind) != (A72, "q4_0"):
        assert {line[-3:] for line in wanted} == {"[0]", "[1]", "[2]", "[3]"}


@pytest.mark.parametrize(
    ("core", "instructions"),
    [
        (A72, set()),
        (N1, {"sdot", "udot"}),
        pytest.param(V1, {"usmmla", "smmla", "ummla", "usdot"}, marks=pytest.mark.platform),
    ],
)
def test_integer_matmuls_with_remainders_are_exact(core, instructions, tmp_path):
    x, signed, short = integers("uint8", 13, 24), integers("int8", 13, 24), integers("uint8", 13, 10)
    w, unsigned = integers("int8", 24, 19), integers("uint8", 24, 19)
    pairs = [(x, w), (signed, w), (x, unsigned), (short, w[:10])]

    def build(_, *inputs):
        return [R.matmul(inputs[n], R.const(pairs[number][1]), "int32") for number, n in enumerate((0, 1, 0, 2))]

    model, found = results(core, tmp_path, build, x, signed, short)
    assert used(model) == instructions
    for result, (a, b) in zip(found, pairs, strict=True):
        np.testing.assert_array_equal(result, a.astype("int32") @ b)


@slow
@pytest.mark.parametrize("core", CORES)
def test_a_padded_convolution_and_symbolic_sizes_are_exact(core, tmp_path):
    image, filters = integers("uint8", 1, 8, 5, 6), integers("int8", 7, 8, 3, 3)
    x, w = integers("uint8", 5, 16), integers("int8", 16, 7)

    def build(_, image, x, w):
        return R.nn.conv2d(image, R.const(filters), padding=1, out_dtype="int32"), R.matmul(x, w, "int32")

    shapes = image.shape, (T.Var("m", "int64"), 16), (16, T.Var("n", "int64"))
    _, (convolved, product) = results(core, tmp_path, build, image, x, w, shapes=shapes)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image[0], ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    np.testing.assert_array_equal(convolved[0], np.einsum("chwrs,ocrs->ohw", windows.astype("int32"), filters))
    np.testing.assert_array_equal(product, x.astype("int32") @ w)


@pytest.mark.parametrize("core", CORES)
def test_word_dots_are_exact_whatever_their_masks(core, tmp_path):
    masks = [0x0F0F0F0F, 0x3F3F3F3F, 0x7F7F7F7F, 0x80808080, 0xFFFFFFFF]
    cases = [*((T.dot_bytes, mask, "uint8", "int8") for mask in masks), (T.dot_shorts, masks[-1], "int16", "int16")]
    a, b = (rng.integers(0, 2**32, shape, "uint32") for shape in ((9, 7), (4, 9)))
    a[:, 0], a[:, 1], b[:3] = 0xFFFFFFFF, 0x80008000, np.uint32([[0x80808080], [0x7F7F7F7F], [0x80008000]])

    def dots(a, b):
        def element(case, i, j):
            sums = [dot(*(a[k, j] & mask for k in range(9)), *(b[i, k] for k in range(9))) for dot, mask, *_ in cases]
            return sum(te.if_then_else(case == number, total, 0) for number, total in enumerate(sums))

        return te.compute((len(cases), 4, 7), element)

    _, (found,) = results(core, tmp_path, lambda builder, *inputs: [builder.emit_te(dots, *inputs)], a, b)
    for result, (_, mask, first, second) in zip(found, cases, strict=True):
        wanted = b.view(second).astype("int64") @ (a & mask).T.copy().view(first).T
        np.testing.assert_array_equal(result, wanted.astype("int32"))


@pytest.mark.parametrize("name", ["q4_0", pytest.param("q8_0", marks=slow)])
@pytest.mark.parametrize("core", [pytest.param(A72, marks=slow), N1, pytest.param(V1, marks=slow)])
def test_compressed_weights_give_the_product(core, name, tmp_path):
    kind, x = gguf.GGMLQuantizationType[name.upper()], rng.integers(-127, 127, (5, 64)).astype("float32")
    x[:, ::32] = 127  # so that rounding changes nothing
    blocks = gguf.quants.quantize(rng.standard_normal((11, 64), "float32"), kind)

    def build(_, x):
        return [R.matmul(R.round_blocks(x), R.permute_dims(R.dequantize_blocks(R.const(blocks), name)))]

    (found,), weights = results(core, tmp_path, build, x)[1], gguf.quants.dequantize(blocks, kind).T
    assert (np.abs(found - x.astype("float64") @ weights) <= 1e-5 * (np.abs(x) @ np.abs(weights))).all()


def test_rounding_to_odd_keeps_a_long_sum_within_the_contract(tmp_path):
    """After the first term, each pair is just under the total's last place, and is lost whole."""
    x = np.full((3, 1024), 2.0**-24 * 0.99, bfloat16)
    x[:, 0], weights = 1, np.ones((1024, 5), bfloat16)

    def build(_, rows, row):
        return [R.matmul(each, R.const(weights), "float32") for each in (rows, row)]

    model, found = results(V1, tmp_path, build, x, x[:1])
    assert used(model) == {"bfmmla", "bfdot"}
    for result in found:
        np.testing.assert_allclose(result, x[0].astype("float64").sum(), rtol=1e-5, atol=0)


def test_rows_that_share_their_sums_are_not_taken_for_a_matrix_tile():
    def assembly(row):
        words = ", ".join([*(f"A[k, i, {n}]" for n in range(8)), *(f"B[k, j, {n}]" for n in range(8))])
        func = td.parse(f"""
@T.prim_func
def main(A: T.Buffer((9, 2, 8), "int8"), B: T.Buffer((9, 4, 8), "int8"), C: T.Buffer((2, 4), "int32")):
    for k in range(9):
        for i in T.unroll(2):
            for j in T.vectorized(4):
                C[{row}, j] += T.smmla({words})
""")
        return td.build(func, CORES[V1]).source("asm")

    assert "smmla" in assembly("i") and "smmla" not in assembly("0")


def test_float16_is_converted_by_the_instructions(tmp_path):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    floats = rng.integers(0x33000000, 0x47900000, 1 << 16, "uint32").view("float32")
    model, (wide, narrow) = results(
        A72, tmp_path, lambda _, a, b: (R.astype(a, "float32"), R.astype(b, "float16")), halves, floats
    )
    assert {"fcvtl", "fcvtn"} <= set(re.findall(r"\w+", "".join(kernel.source("asm") for kernel in model.kernels)))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, halves.astype("float32"))
        np.testing.assert_array_equal(narrow, floats.astype("float16"))


def test_a_remainder_of_three_is_narrowed_from_64_bits(tmp_path):
    x = integers("int64", 2, 11)[0]
    _, (narrowed,) = results(A72, tmp_path, lambda builder, x: [builder.emit(R.astype(x, "int8"))], x)
    assert np.array_equal(narrowed, x.astype("int8"))


@pytest.mark.parametrize(
    ("target", "advice"), [(CORES[N1], '"cpu --features=.i8mm"'), ("cpu --isa=avx2", "--isa=neon --features=.i8mm")]
)
def test_an_instruction_that_the_target_lacks_is_refused(target, advice):
    scheduled = td.compile(matmul("int8", 4, 16, 8), CORES[V1]).kernels[0].scheduled
    with pytest.raises(td.TargetError, match=f"usmmla, which needs i8mm.*{advice}"):
        td.build(scheduled, target).source("asm")
