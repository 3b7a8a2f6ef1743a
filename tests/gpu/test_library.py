"""The default GPU schedules: their answers against numpy, and that each kernel has the shape that makes it fast."""

import re
from random import Random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.gpu_runs import QUICK_KINDS, launches_in, require_nvrtc, running, spilled_bytes
from support.native_runs import run
from support.schedule_programs import PROGRAMS, assert_same_answers, program, random_pipeline

import treadle as td
from treadle import ops, schedules, te


def windows(x, size, stride, fill=0.0):
    """Of an NHWC image, as [n, y, x, channel, row, column]."""
    pad = (size // 2, size // 2)
    padded = np.pad(x, ((0, 0), pad, pad, (0, 0)), constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def conv(image, filters, size, stride=1, groups=1, layout="NHWC"):
    def define(x, w):
        return ops.relu(ops.conv2d(x, w, stride, size // 2, groups=groups, data_layout=layout))

    def reference(x, w):
        taps = windows(x.transpose([layout.index(letter) for letter in "NHWC"]), size, stride)
        taps = taps.reshape(*taps.shape[:3], groups, -1)
        result = np.einsum("nyxgk,gfk->nyxgf", taps, w.reshape(groups, filters // groups, -1))
        return np.maximum(result.reshape(*result.shape[:3], filters), 0).transpose(["NHWC".index(c) for c in layout])

    return [image, (filters, image[layout.index("C")] // groups, size, size)], define, reference


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def max_pool(image):
    reference = lambda x: windows(x, 3, 2, -np.inf).max((-1, -2))  # noqa: E731
    return [image], lambda x: ops.max_pool2d(x, 3, 2, 1, layout="NHWC"), reference


# The shapes, the operator and its reference; then the launches, and what the CUDA source must have.
TILED, VECTORS = ("__shared__", r"_local\w*\[.*\] = fmaf?\(.*_shared\[.*_shared\["), ("float4",)
CASES = {
    "ragged matmul": ([(67, 130), (130, 83)], ops.matmul, np.matmul, 1, TILED),
    "long sum": ([(20, 2048), (2048, 40)], ops.matmul, np.matmul, 2, TILED + VECTORS),
    "broadcast batch": ([(2, 1, 37, 48), (3, 48, 44)], ops.matmul, np.matmul, 1, TILED + VECTORS),
    "square": ([(40, 40)], lambda x: ops.matmul(x, x), lambda x: x @ x, 1, ()),
    "row by matrix": ([(1, 500), (500, 333)], ops.matmul, np.matmul, 1, ("_partials",)),
    "matrix by vector": ([(30, 500), (500,)], ops.matmul, np.matmul, 1, ("_partials",)),
    "convolution": (*conv((2, 15, 13, 16), 52, 3), 1, TILED + VECTORS),
    "first convolution": (*conv((1, 45, 40, 3), 24, 7, 2), 1, TILED),
    "planar grouped convolution": (*conv((2, 12, 14, 9), 30, 3, groups=3, layout="NCHW"), 1, TILED),
    "depthwise convolution": (*conv((1, 48, 48, 96), 96, 3, groups=96), 1, VECTORS),
    "max pool": (*max_pool((1, 41, 38, 35)), 1, ()),
    "softmax": ([(3, 7, 197)], ops.softmax, softmax, 1, ("_partials",)),
    "short softmax": ([(300, 5)], ops.softmax, softmax, 1, ()),
    "softmax down columns": ([(2, 100, 30)], lambda x: ops.softmax(x, 1), lambda x: softmax(x, 1), 4, ()),
    "layer norm": ([(6, 300), (300,), (300,)], ops.layer_norm, layer_norm, 1, ("_partials",)),
    "mean of all": ([(301, 333)], ops.mean, np.mean, 2, ("_partials",)),
    "elementwise": (
        [(10, 90, 76), (76,)],
        lambda x, y: ops.relu(ops.add(x, y)),
        lambda x, y: (x + y).clip(0),
        1,
        VECTORS,
    ),
    "transpose": ([(2, 50, 70)], lambda x: ops.permute_dims(x, (0, 2, 1)), lambda x: x.swapaxes(1, 2), 1, (r"\* 33",)),
}


def scheduled(shapes, define, target, dtype="float32", constants=()):
    inputs = [te.placeholder(shape, dtype, f"x{n}") for n, shape in enumerate(shapes)]
    sch = td.Schedule(te.create_prim_func([*inputs, define(*inputs)]))
    assert schedules.apply(sch, target, constants=constants).left == ()
    return sch


def assert_right(compiled, shapes, reference, dtype="float32", tolerance=1e-5):
    arrays = [np.random.default_rng(n).standard_normal(shape).astype(dtype) + 1 for n, shape in enumerate(shapes)]
    expected = np.asarray(reference(*(array.astype(np.float64) for array in arrays)))
    found = run(compiled, [*arrays, np.full(expected.shape, np.nan, dtype)])[-1]
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("kind", QUICK_KINDS)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_is_right_and_well_shaped(case, kind):
    shapes, define, reference, launches, features = CASES[case]
    with running(kind):
        mod = scheduled(shapes, define, kind).mod
        assert_right(td.build(mod, kind), shapes, reference)
    require_nvrtc()
    compiled = td.build(mod, "cuda")
    source = compiled.source()
    assert not any(spilled_bytes(compiled.source("ptxas")))
    assert source.count("__global__") == launches and "td_fail" not in source
    assert [feature for feature in features if not re.search(feature, source)] == []


@pytest.mark.parametrize("case", ["convolution", "layer norm"])
def test_cuda_means_the_same(case):
    shapes, define, reference, *_ = CASES[case]
    with running("cuda"):
        assert_right(td.build(scheduled(shapes, define, "cuda", constants=[1]).mod, "cuda"), shapes, reference)


@pytest.mark.parametrize(
    "case", [([(2, 70, 40), (40, 100)], ops.matmul, np.matmul), conv((1, 16, 7, 6), 24, 3, layout="NCHW")]
)
def test_float16_products_use_tensor_cores(case):
    shapes, define, reference = case
    with running("cuda"):
        compiled = td.build(scheduled(shapes, define, "cuda", "float16").mod, "cuda")
        assert_right(compiled, shapes, reference, "float16", 1e-3)
    assert "wmma.mma.sync" in compiled.source("ptx") and not any(spilled_bytes(compiled.source("ptxas")))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_large_matmul_holds_64_sums_in_registers_and_loads_vectors(arch):
    require_nvrtc()
    target = f"cuda --arch={arch}"
    compiled = td.build(scheduled([(4096, 4096)] * 2, ops.matmul, target).mod, target)
    ptx, report = compiled.source("ptx"), compiled.source("ptxas")
    assert spilled_bytes(report) == [0] and "0 bytes stack frame" in report
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 128, "two blocks should fit on a multiprocessor"
    assert ptx.count("fma.rn.f32") == 16 * ptx.count("ld.shared.v4") > 0 and "ld.shared.f32" not in ptx


def test_no_register_is_spilled_for_the_sake_of_occupancy():
    """This kernel needs just over 64, which is where ptxas would trade."""
    require_nvrtc()

    def define(x, w):
        return ops.conv2d(x, w, 2, 1, data_layout="NHWC")

    sch = scheduled([(1, 14, 14, 512), (512, 512, 3, 3)], define, "cuda", constants=[1])
    assert not any(spilled_bytes(td.build(sch.mod, "cuda --arch=sm_90").source("ptxas")))


@pytest.mark.parametrize(
    ("shapes", "define", "reference", "feature"),
    [
        (lambda n, m: [(2, n, m), (2, m, n)], ops.matmul, np.matmul, "_shared_next"),
        (lambda n, m: [(n, m)], ops.softmax, softmax, "_partials"),
        (lambda n, m: [(1, n, m, 8), (12, 8, 3, 3)], *conv((1, 1, 1, 8), 12, 3)[1:], "_shared_next"),
    ],
)
@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_sizes_may_be_symbolic(shapes, define, reference, feature, kind):
    with running(kind):
        compiled = td.build(scheduled(shapes(te.var("n"), te.var("m")), define, kind).mod, kind)
        for sizes in ((1, 1), (37, 150)):
            assert_right(compiled, shapes(*sizes), reference)
    assert launches_in(compiled) == 1 and feature in compiled.source()


@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_sizes_that_are_sums_still_get_many_threads(kind):
    """No division by `n + m` is proved right, so the loops cannot be fused."""

    def shapes(n, m):
        return [(n, 3, n, 5), (n, 3, m, 5)]

    with running(kind):
        sch = scheduled(shapes(te.var("n"), te.var("m")), lambda a, b: ops.concat([a, b], 2), kind)
        compiled = td.build(sch.mod, kind)
        for sizes in ((1, 0), (37, 150)):
            assert_right(compiled, shapes(*sizes), lambda a, b: np.concatenate([a, b], 2))
    assert all(f"blockIdx.{axis}" in sch.mod.script() for axis in "xyz")


@pytest.mark.parametrize("case", ["convolution", "row by matrix", "layer norm", "mean of all", "transpose"])
@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_a_small_device_is_respected(case, kind):
    """Lowering refuses a launch that is beyond the target's limits."""
    target = f"{kind} --max-threads-per-block=48 --max-shared-bytes=2048 --max-grid-yz=2"
    assert launches_in(td.build(scheduled(*CASES[case][:2], target).mod, target))


def test_a_batch_too_large_for_the_grids_other_axes_goes_on_x():
    sch = scheduled([(70000, 8, 8)] * 2, ops.matmul, "cuda")
    assert 'T.thread_binding(70000, thread="blockIdx.x")' in sch.mod.script()


def test_the_trace_reproduces_the_schedule():
    sch = scheduled(*CASES["long sum"][:2], "cuda")
    again = td.Schedule(sch.original)
    td.Trace.from_json(sch.trace.as_json()).apply_to_schedule(again)
    assert td.structural_equal(again.mod, sch.mod)


@pytest.mark.parametrize("number", range(len(PROGRAMS) + 5))
@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_any_program_keeps_its_answer_and_can_be_launched(number, kind):
    """Stencils, updates in place, views and the like."""
    listed = list(PROGRAMS.values())
    original = program(*listed[number]) if number < len(listed) else random_pipeline(Random(number))
    sch = td.Schedule(original)
    schedules.apply(sch, kind, constants=[0] * (number % 2))
    assert_same_answers(original, sch.mod["main"], native=False)
    assert launches_in(td.build(sch.mod, kind))


@pytest.mark.parametrize("kind", QUICK_KINDS)
@pytest.mark.parametrize(
    "sides", [lambda k, n: (1, 50 - k, 12 - n), lambda k, n: (1, k + 6, n + 6)], ids=["bounded", "sums"]
)
def test_a_transposition_gets_a_tile_of_fixed_size_whatever_its_sides_are(kind, sides):
    k, n, channels = map(te.size_var, "knc")
    sizes, x = te.placeholder((k, n)), te.placeholder((*sides(k, n), channels))
    func = te.create_prim_func([sizes, x, ops.permute_dims(x, (0, 3, 1, 2))])
    with running(kind):
        schedules.apply(sch := td.Schedule(func), kind)
        compiled = td.build(sch.mod, kind)
        array = np.random.default_rng(0).random((*sides(3, 2), 37), "float32")
        wanted = array.transpose(0, 3, 1, 2)
        compiled(np.zeros((3, 2), "float32"), array, result := np.zeros(wanted.shape, "float32"))
    assert np.array_equal(result, wanted)
