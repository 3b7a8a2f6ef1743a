import re
from random import Random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.schedule_programs import PROGRAMS, assert_same_answers, program, random_pipeline

import treadle as td
from treadle import ops, schedules, te
from treadle.ir.stmt import For, LoopKind
from treadle.ir.visit import walk

# The second has AVX-512's tiles on any CPU, and so small a cache that long sums are cut into blocks.
TARGETS = {"host": td.Target(), "wide": td.Target("cpu", vector_bits=512, vector_registers=32, l2_bytes=128 << 10)}


def windows(x, size, stride, fill=0.0):
    """Of an NHWC image, as [n, y, x, channel, row, column]."""
    pad = (size // 2, size // 2)
    padded = np.pad(x, ((0, 0), pad, pad, (0, 0)), constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def conv(image, filters, size, stride=1, groups=1):
    def define(x, w):
        return ops.relu(ops.conv2d(x, w, stride, size // 2, groups=groups, data_layout="NHWC"))

    def reference(x, w):
        taps = windows(x, size, stride)
        taps = taps.reshape(*taps.shape[:3], groups, -1)
        result = np.einsum("nyxgk,gfk->nyxgf", taps, w.reshape(groups, filters // groups, -1))
        return np.maximum(result.reshape(*result.shape[:3], filters), 0)

    return [image, (filters, image[-1] // groups, size, size)], define, reference


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def planar_conv(x, w):
    return np.einsum("nyxcij,fcij->nfyx", windows(x.transpose(0, 2, 3, 1), 3, 1), w)


CASES = {
    "matmul": ([(67, 130), (130, 83)], ops.matmul, np.matmul),
    "long sum": ([(20, 6000), (6000, 70)], ops.matmul, np.matmul),
    "tall matmul": ([(700, 40), (40, 24)], ops.matmul, np.matmul),
    "row by matrix": ([(1, 500), (500, 333)], ops.matmul, np.matmul),
    "matrix by vector": ([(300, 500), (500,)], ops.matmul, np.matmul),
    "batched matmul": ([(3, 4, 37, 26), (3, 4, 26, 37)], ops.matmul, np.matmul),
    "broadcast batch": ([(2, 1, 37, 50), (3, 50, 41)], ops.matmul, np.matmul),
    "transposed operand": ([(50, 64), (90, 64)], lambda a, b: ops.matmul(a, ops.permute_dims(b)), lambda a, b: a @ b.T),
    "convolution": conv((1, 15, 13, 20), 50, 3),
    "strided convolution": conv((2, 45, 40, 3), 24, 7, 2),
    "pointwise convolution": conv((1, 7, 7, 96), 200, 1),
    "grouped convolution": conv((1, 14, 9, 24), 60, 3, groups=3),
    "depthwise convolution": conv((1, 30, 23, 44), 44, 3, groups=44),
    "strided depthwise": conv((1, 31, 31, 40), 40, 5, 2, groups=40),
    "planar convolution": ([(1, 8, 20, 35), (10, 8, 3, 3)], lambda x, w: ops.conv2d(x, w, padding=1), planar_conv),
    "max pool": (
        [(1, 41, 38, 35)],
        lambda x: ops.max_pool2d(x, 3, 2, 1, layout="NHWC"),
        lambda x: windows(x, 3, 2, -np.inf).max((-1, -2)),
    ),
    "softmax": ([(3, 40, 197)], ops.softmax, softmax),
    "softmax down columns": ([(2, 100, 130)], lambda x: ops.softmax(x, 1), lambda x: softmax(x, 1)),
    "layer norm": (
        [(60, 300), (300,), (300,)],
        lambda x, g, b: ops.layer_norm(x, g, b, -1, 1e-5),
        lambda x, g, b: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b,
    ),
    "row maxima": ([(100, 333)], lambda x: ops.max(x, 1), lambda x: x.max(1)),
    "column means": ([(300, 333)], lambda x: ops.mean(x, 0), lambda x: x.mean(0)),
    "elementwise": ([(5, 90, 77), (77,)], lambda x, y: ops.tanh(ops.add(x, y)), lambda x, y: np.tanh(x + y)),
    "transpose": ([(150, 170)], ops.permute_dims, np.transpose),
}


def scheduled(shapes, define, target):
    """Every argument but the first is constant."""
    inputs = [te.placeholder(shape, name=f"x{n}") for n, shape in enumerate(shapes)]
    sch = td.Schedule(te.create_prim_func([*inputs, define(*inputs)]))
    return sch, schedules.apply(sch, target, constants=range(1, len(shapes)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_is_right_vectorised_and_threaded(case, target):
    shapes, define, reference = CASES[case]
    sch, report = scheduled(shapes, define, TARGETS[target])
    assert report.left == ()
    assert {LoopKind.VECTORIZED, LoopKind.PARALLEL} <= {
        s.kind for s in walk(sch.mod["main"].body) if isinstance(s, For)
    }
    assert "assert" not in td.lower(sch.mod["main"]).script().lower()

    arrays = [np.random.default_rng(n).standard_normal(shape).astype(np.float32) for n, shape in enumerate(shapes)]
    expected = reference(*(array.astype(np.float64) for array in arrays))
    found = np.full(expected.shape, np.nan, np.float32)
    td.build(sch.mod, TARGETS[target], threads=3)(*arrays, found)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("isa", "register", "least"), [("avx2", "ymm", 12), ("avx512", "zmm", 24)])
@pytest.mark.parametrize("case", [conv((1, 14, 14, 256), 256, 3), ([(128, 9000), (9000, 768)], ops.matmul, None)])
def test_the_register_tile_is_full_and_never_spills(case, isa, register, least):
    target = td.Target("cpu", isa=isa, l2_bytes=512 << 10)
    assembly = td.build(scheduled(*case[:2], target)[0].mod, target).source("asm")
    loops = [found[2] for found in re.finditer(r"(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1\n", assembly)]
    hottest = max(loops, key=lambda loop: loop.count("vfmadd"))
    assert len(set(re.findall(rf"vfmadd.*%({register}\d+)\n", hottest))) >= least
    stores = [loop for loop in loops if "vfmadd" in loop and re.search(r"%[xyz]mm\d+, .*\(%r", loop)]
    assert not stores, "a vector is stored in an inner loop"
    assert "prefetch" in hottest


def test_the_trace_reproduces_the_schedule():
    sch, _ = scheduled(*CASES["convolution"][:2], TARGETS["host"])
    x, w = te.placeholder((1, 15, 13, 20), name="x0"), te.placeholder((50, 20, 3, 3), name="x1")
    again = td.Schedule(te.create_prim_func([x, w, CASES["convolution"][1](x, w)]))
    td.Trace.from_json(sch.trace.as_json()).apply_to_schedule(again)
    assert td.structural_equal(again.mod, sch.mod)


def test_blocks_scheduled_by_hand_or_not_named_are_left():
    x = te.placeholder((64, 64))
    first = te.compute((64, 64), lambda i, j: x[i, j] + 1, name="first")
    second = te.compute((64, 64), lambda i, j: x[j, i] * 2, name="second")
    third = te.compute((64, 64), lambda i, j: x[i, j] * 3, name="third")
    sch = td.Schedule(te.create_prim_func([x, first, second, third]))
    sch.split(sch.get_loops("first")[0], [None, 4])
    report = schedules.apply(sch, blocks=["first", "second"])
    assert (report.scheduled, report.left) == (("second",), ("first", "third"))
    assert [int(sch.get(loop).extent) for loop in sch.get_loops("first")] == [16, 4, 64]
    with pytest.raises(td.ScheduleError, match="fourth"):
        schedules.apply(sch, blocks=["fourth"])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_over_a_symbolic_size_is_right_or_refused_when_that_is_zero(axis):
    n = te.var("n")
    x = te.placeholder((n, 40) if axis == 0 else (40, n))
    sch = td.Schedule(te.create_prim_func([x, ops.tanh(ops.sum(x, axis))]))
    assert schedules.apply(sch).left == ()
    run = td.build(sch.mod)
    for size in (1, 37):
        data = np.random.default_rng(size).standard_normal((size, 40) if axis == 0 else (40, size)).astype(np.float32)
        found = np.full(40, np.nan, np.float32)
        run(data, found)
        np.testing.assert_allclose(found, np.tanh(data.sum(axis)), atol=1e-5)
    with pytest.raises(td.InputError, match="reduced over is 0"):
        run(np.take(data, [], axis), found)


@pytest.mark.parametrize("number", range(len(PROGRAMS) + 40))
def test_any_program_keeps_its_answer(number):
    """Stencils, updates in place, views and the like. What no schedule fits is left as it is."""
    listed = list(PROGRAMS.values())
    original = program(*listed[number]) if number < len(listed) else random_pipeline(Random(number))
    sch = td.Schedule(original)
    schedules.apply(sch, constants=[0] * (number % 2))
    assert_same_answers(original, sch.mod["main"])


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_of_symbolic_sizes_is_right_at_every_remainder(target):
    rows, columns = te.var("rows"), te.var("columns")
    a, b = te.placeholder((rows, 12)), te.placeholder((12, columns))
    sch = td.Schedule(te.create_prim_func([a, b, ops.relu(ops.matmul(a, b))]))
    assert schedules.apply(sch, TARGETS[target]).left == ()
    run, rng = td.build(sch.mod, TARGETS[target]), np.random.default_rng(0)
    for height in range(1, 16):
        for width in (1, 15, 17, 64, 97):
            x, y = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((height, 12), (12, width)))
            found = np.full((height, width), np.nan, np.float32)
            run(x, y, found)
            np.testing.assert_array_equal(found, np.maximum(x @ y, 0))


@pytest.mark.parametrize(("isa", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_a_tile_stays_in_registers_for_any_number_of_rows(isa, register):
    target = td.Target("cpu", isa=isa)
    sch, _ = scheduled([(te.var("rows"), 384), (384, 1152)], ops.matmul, target)
    assembly = td.build(sch.mod, target).source("asm")
    loops = [found[2] for found in re.finditer(r"(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1\n", assembly)]
    sums = [loop for loop in loops if "vfmadd" in loop]
    assert len({loop.count("vfmadd") for loop in sums}) >= 6
    assert not any(re.search(rf"%{register}\d+, .*\(%r", loop) for loop in sums), "a vector is stored in an inner loop"
