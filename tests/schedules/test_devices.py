"""Users' own devices: their schedules, layout, fusion, memories and C functions."""

import ctypes
import re

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.c_programs import compile_c, needs
from support.onnx_models import expected, written
from support.small_models import make_model

import treadle as td
from treadle import schedules, te
from treadle.explore.report import render_page

RNG = np.random.default_rng(0)
IMAGE = RNG.standard_normal((1, 3, 8, 8), "float32")
NETWORK = make_model(
    [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("Add", ["c", "b"], ["a"]),
        helper.make_node("Relu", ["a"], ["r"]),
        helper.make_node("MaxPool", ["r"], ["p"], kernel_shape=[2, 2]),
        helper.make_node("Flatten", ["p"], ["f"]),
        helper.make_node("MatMul", ["f", "v"], ["m"]),
        helper.make_node("ReduceMax", ["m"], ["t"]),
        helper.make_node("Sub", ["m", "t"], ["y"]),
    ],
    {"x": ("float32", IMAGE.shape)},
    ["y"],
    {n: RNG.standard_normal(s, "float32") for n, s in {"w": (4, 3, 3, 3), "b": (4, 1, 1), "v": (100, 5)}.items()},
)
NETWORK.ir_version, NETWORK.graph.output[0].type.tensor_type.elem_type = 9, TensorProto.FLOAT
ADD = """
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((160, 640), "float32"), y: R.Tensor((160, 640), "float32")):
        return R.add(x, y)
"""
SCALE = """
@T.prim_func
def scale(A: T.Buffer((4,), "float32")):
    T.call_extern("int32", "{}", A.access_ptr("rw"), 4, T.float32(3))
"""


@pytest.fixture
def device(request):
    """A name that no other test has registered."""
    return re.sub(r"\W", "_", request.node.name)


def compiled(device):
    """For the device, after checking the same choices' answer on this CPU."""
    np.testing.assert_allclose(
        td.compile(NETWORK, f"cpu --device={device}")(IMAGE), expected(NETWORK, {"x": IMAGE})[0], atol=1e-3
    )
    return td.compile(NETWORK, f"c --device={device}")


def tile(sch, block, target=None):
    i, j = sch.get_loops(block)
    (i_outer, i_inner), (j_outer, j_inner) = sch.split(i, [None, 16]), sch.split(j, [None, 32])
    sch.reorder(i_outer, j_outer, i_inner, j_inner)


def test_a_graph_and_a_tensor_expression_give_one_kernel(device):
    a, b = te.placeholder((160, 640), name="A"), te.placeholder((160, 640), name="B")
    c = te.compute(a.shape, lambda ax0, ax1: a[ax0, ax1] + b[ax0, ax1], "T_add")
    sch, target = td.Schedule(te.create_prim_func([a, b, c])), f"c --device={device}"
    tile(sch, "T_add")
    before = td.compile(td.parse(ADD), target).kernels[0].source()
    schedules.register("injective", device=device)(tile)
    (kernel,) = td.compile(td.parse(ADD), target).kernels
    assert kernel.source("c", name="fadd") == td.build(sch.mod, target, name="fadd").source()
    assert re.findall(r"< (\d+);", kernel.source()) == ["10", "20", "16", "32"]
    assert td.schedule_tree(kernel).to_dot() == td.schedule_tree(sch).to_dot()
    assert td.compile(td.parse(ADD), "c").kernels[0].source() == before != kernel.source()


@pytest.mark.parametrize("kind", schedules.KINDS)
def test_each_kind_is_overridden_alone(kind, device):
    schedules.register_device(device, fuse=False)
    defaults = {kernel.name: str(kernel.trace) for kernel in compiled(device).kernels}
    schedules.register(kind, device=device)(lambda sch, block, target: NotImplemented)
    assert {kernel.name: str(kernel.trace) for kernel in compiled(device).kernels} == defaults

    @schedules.register(kind, device=device)
    def mark(sch, block, target):
        assert target.device == device
        sch.annotate(sch.get_loops(block)[0], "mine", 1)

    changed = {k.ops[0] for k in compiled(device).kernels if str(k.trace) != defaults[k.name]}
    wanted = {"matmul": "matmul", "conv": "nn.conv2d", "window": "nn.max_pool2d", "reduction": "max"}
    assert changed == {wanted[kind]} if kind in wanted else changed == {"permute_dims", "add", "nn.relu", "subtract"}


def test_layout(device):
    for layout, shape in (("NCHW", (1, 4, 6, 6)), ("NHWC", (1, 6, 6, 4))):
        schedules.register_device(device, layout=layout)
        assert tuple(map(int, compiled(device).kernels[0].func.buffers[-1].shape)) == shape


def test_channels_first_is_kept_for_a_graph_that_has_them_last(device):
    schedules.register_device(device, layout="NCHW", fuse=False)
    mod = td.parse(ADD.replace("160, 640", "1, 4, 4, 3").replace("R.add(x, y)", 'R.nn.max_pool2d(x, 2, layout="NHWC")'))
    model, x = td.compile(mod, f"cpu --device={device}"), RNG.standard_normal((1, 4, 4, 3), "float32")
    assert tuple(map(int, model.kernels["max_pool2d"].func.buffers[0].shape)) == (1, 3, 4, 4)
    assert np.array_equal(model(x, x), td.interpret(mod, x, x))


def test_fusion(device):
    def groups(fuse):
        schedules.register_device(device, layout="NCHW", fuse=fuse)
        return [kernel.ops for kernel in compiled(device).kernels]

    assert groups(True)[0] == ("nn.conv2d", "add", "nn.relu")
    assert all(len(ops) == 1 for ops in groups(False))
    assert groups(lambda ops: "nn.relu" not in ops)[:2] == [("nn.conv2d", "add"), ("nn.relu",)]
    assert groups(lambda ops: "nn.conv2d" not in ops)[:2] == [("nn.conv2d",), ("add", "nn.relu")]


@needs("gcc")
def test_scopes(device):
    def staged(scope, per_row):
        a = te.placeholder((64, 32), name="A")
        sch = td.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, 31 - j], "B")]))
        copy, (rows, _) = sch.cache_read("B", 0, scope), sch.get_loops("B")
        if per_row:
            sch.compute_at(copy, rows)
        sch.parallel(rows)
        return td.build(sch.mod, f"c --openmp=1 --device={device}")

    schedules.register_device(device, scopes={"sram": 4096, "big.bank": None})
    x = RNG.standard_normal((64, 32), "float32")
    for built, macro in ((staged("sram", True), "SRAM"), (staged("big.bank", False), "BIG_BANK")):
        result = np.zeros_like(x)
        built(x, result)
        assert np.array_equal(result, x[:, ::-1]) and f"({device.upper()}_{macro})" in built.source()
    with pytest.raises(td.TargetError, match="8192 bytes of its 4096"):
        staged("sram", False)
    with pytest.raises(td.TargetError, match=r"its scopes are sram, big\.bank"):
        staged("smar", True)


def test_constants_are_copied_to_a_devices_memory_at_each_run(device):
    schedules.register_device(device, scopes=["sram"])
    schedules.register("matmul", device=device)(lambda sch, block, target: sch.cache_read(block, 1, "sram"))
    assert any("_SRAM)" in kernel.source() for kernel in compiled(device).kernels)


@needs("gcc")
def test_a_devices_functions_are_needed_only_by_a_call(device, tmp_path):
    target, x = f"c --device={device}", np.ones(4, "float32")
    definition = "int {}(float *a, long n, float s) {{ while (n--) a[n] *= s{}; return 0; }}"
    built = td.build(td.parse(SCALE.format("from_source")), target)
    assert "int32_t from_source(float *, int64_t, float);" in built.source()
    with pytest.raises(td.TargetError, match="calls 'from_source', which this process does not define"):
        built(x)
    schedules.register_device(device, sources=tmp_path / "driver.c")
    for change, wanted in (("", 3), (" + 1", 12)):  # a build never outlives the device's files
        (tmp_path / "driver.c").write_text(definition.format("from_source", change))
        td.build(td.parse(SCALE.format("from_source")), target)(x)
        assert x.tolist() == [wanted] * 4

    (tmp_path / "driver.c").write_text(definition.format("from_library", ""))
    (tmp_path / "driver.h").write_text("int from_library(float *, long, float);")
    compile_c("-shared", "-fPIC", "driver.c", "-o", "driver.so", cwd=tmp_path)
    ctypes.CDLL(str(tmp_path / "driver.so"), ctypes.RTLD_GLOBAL)
    schedules.register_device(device, include=tmp_path / "driver.h")
    built = td.build(td.parse(SCALE.format("from_library")), target)
    built(x)
    assert x.tolist() == [36] * 4 and '#include "driver.h"' in built.source() and "int32_t from" not in built.source()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a b"}, "a device's name"),
        ({"layout": "HWCN"}, "the layouts are"),
        ({"fuse": "yes"}, "fuse is True"),
        ({"scopes": {"sram": -1}}, "positive number of bytes"),
        ({"scopes": ["*/"]}, "a scope's name"),
        ({"scopes": ["local"]}, "every target has"),
        ({"include": 'a"\n#define x'}, "cannot include"),
        ({"sources": 3}, "a path or a list"),
    ],
)
def test_a_bad_description_is_refused(options, message):
    with pytest.raises(td.TargetError, match=message):
        schedules.register_device(**{"name": "unused", **options})


def test_an_unknown_kind_is_refused():
    with pytest.raises(td.ScheduleError, match="the kinds are matmul"):
        schedules.register("elementwise", device="unused")


def doubling_intrinsic(factor):
    def function(body):
        return td.parse(f"@T.prim_func\ndef f(A: T.Buffer((8,), 'float32'), B: T.Buffer((8,), 'float32')):\n{body}")

    block = "    for i in range(8):\n        with T.block('b'):\n"
    block += "            v = T.axis.spatial(8, i)\n            B[v] = A[v] + A[v]"
    return td.TensorIntrin(function(block), function(f"    for i in range(8):\n        B[i] = A[i] * {factor}"))


def test_a_device_and_an_intrinsic_hold_for_one_compile(tmp_path):
    def in_eights(ctx, block):
        ctx.sch.tensorize(ctx.sch.split(ctx.sch.get_loops(block)[-1], [None, 8])[1], "twice")

    source = written("(float[32] x) => (float[32] y) { d = Add(x, x) y = Neg(d) }")
    rule = schedules.Rule("eights", lambda ctx, block: "add" in ctx.block(block).name, in_eights)
    (tmp_path / "mine.h").write_text("")
    device, x = schedules.Device("mine", fuse=False, include=tmp_path / "mine.h"), np.arange(32, dtype="float32")
    # An implementation is trusted, so a wrong one shows that it is the one in use.
    model = td.compile(source, "c", rules=[rule], device=device, intrinsics={"twice": doubling_intrinsic(3.0)})
    assert np.array_equal(model(x), -3 * x) and model.target.device == "mine"
    assert '#include "mine.h"' in model.kernels["add"].source() and "3.0" in model.kernels["add"].scheduled.script()
    assert "tensorize" in render_page(model, {"x": x}, "twice")
    assert np.array_equal(model.with_choices("add", {})(x), -3 * x)

    assert td.TensorIntrin.get("twice", allow_missing=True) is None
    plain = td.compile(source, "c --device=mine")
    assert len(plain.kernels) == 1 and np.array_equal(plain(x), -2 * x)
    with pytest.raises(td.TargetError, match="names the device 'other'"):
        td.compile(source, "c --device=other", device=device)
    with pytest.raises(td.ScheduleError, match="a dict of"):
        td.compile(source, intrinsics=[doubling_intrinsic(2.0)])
