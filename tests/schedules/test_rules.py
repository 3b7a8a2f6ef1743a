"""Users' rules beside the library's: who takes a block, what a refusal leaves, and what the user is told."""

import warnings

import numpy as np
import onnx
import pytest
from support.onnx_models import expected, written

import treadle as td
from treadle import ops, schedules, te
from treadle.cli import main
from treadle.schedules import Rule

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((96, 128), "float32"), RNG.standard_normal((128, 160), "float32")
DENSE = written("(float[96, 128] x) => (float[96, 160] y) { p = MatMul(x, w) y = Relu(p) }", w=W)
PLAIN_LOOPS = """
@I.ir_module
class Module:
    @T.prim_func
    def smooth(A: T.Buffer(({n}, 1024), "float32"), B: T.Buffer(({n}, 1024), "float32")):
        last = T.float32(0)
        for i, j in T.grid({n}, 1024):
            last = last * 0.5 + A[i, j]
            B[i, j] = last

    @R.function
    def main(x: R.Tensor(({n}, 1024), "float32")):
        return R.call_tir(Module.smooth, (x,), R.Tensor(({n}, 1024), "float32"))
"""

pytestmark = pytest.mark.filterwarnings("error::treadle.PerformanceWarning")


def is_sum(ctx, block):
    return bool(ctx.block(block).init)


def in_order(ctx, block):
    rows, columns, depth = ctx.sch.get_loops(block)
    outer, lanes = ctx.sch.split(columns, [None, ctx.choose("lanes", 8, (16, 32))])
    ctx.sch.reorder(depth, outer, lanes)
    ctx.sch.vectorize(lanes)
    ctx.sch.parallel(rows)


def racing(ctx, block):
    rows, _, depth = ctx.sch.get_loops(block)
    ctx.sch.split(rows, [None, ctx.choose("height", 7, (9,))])
    ctx.sch.parallel(depth)


def check(model):
    np.testing.assert_allclose(model(X), np.maximum(X.astype(float) @ W, 0), atol=1e-4)
    return model.kernels[0]


def test_a_rule_holds_for_one_compile():
    seen = []

    def has_weights(ctx, block):
        seen.append([ctx.is_constant(buffer) for buffer in ctx.func.buffers])
        return is_sum(ctx, block)

    before = check(td.compile(DENSE))
    mine = check(td.compile(DENSE, rules=[Rule("mine", has_weights, in_order)]))
    assert (before.rule, mine.rule, check(td.compile(DENSE)).rule) == ("gemm", "mine", "gemm")
    assert seen[0] == [False, True, False] and before.warnings == mine.warnings == ()


def test_a_rules_choices_are_the_kernels(tmp_path):
    model = td.compile(DENSE, rules=[Rule("mine", is_sum, in_order)])
    name = model.kernels[0].name
    wider = check(model.with_choices(name, {"lanes": 32}))
    assert wider.choices["lanes"] == schedules.Choice(32, (8, 16, 32)) and "[None, 32]" in str(wider.trace)
    model.save(tmp_path / "dense.treadle")
    with pytest.raises(td.ScheduleError, match="a saved model does not hold its rules"):
        td.load(tmp_path / "dense.treadle").with_choices(name, {"lanes": 32})


@pytest.mark.parametrize("target", ["cpu", "c", "opencl"])
def test_a_refused_rule_is_undone_and_reported(target):
    func = td.get_pipeline(target)(td.from_onnx(DENSE))["fused_matmul_relu"]
    plain, tried = td.Schedule(func), td.Schedule(func)
    usual, report = schedules.apply(plain, target), schedules.apply(tried, target, rules=[Rule("r", is_sum, racing)])
    assert str(tried.trace) == str(plain.trace) and report.choices == usual.choices and report.rule == "gemm"
    (warning,) = report.warnings
    assert warning.startswith('the rule "r" was refused for block "matmul", and undone: cannot parallel loop')
    assert warning in str(report)


def test_compile_warns_once_of_a_refusal():
    with pytest.warns(td.PerformanceWarning, match='the rule "r" was refused') as caught:
        kernel = check(td.compile(DENSE, rules=[Rule("r", is_sum, racing), Rule("mine", is_sum, in_order)]))
    assert kernel.rule == "mine" and [each.filename for each in caught] == [__file__]


def test_a_rule_that_declines_leaves_nothing():
    def decline(ctx, block):
        in_order(ctx, block)
        return NotImplemented

    kernel = check(td.compile(DENSE, rules=[Rule("no", is_sum, decline)]))
    assert kernel.warnings == () and str(kernel.trace) == str(td.compile(DENSE).kernels[0].trace)


def test_a_mistake_in_a_rule_is_not_hidden():
    with pytest.raises(ZeroDivisionError):
        td.compile(DENSE, rules=[Rule("broken", is_sum, lambda *_: 1 / 0)])


def test_work_that_a_rule_leaves_slow_is_reported():
    with pytest.warns(td.PerformanceWarning, match="of the model's work"):
        kernel = check(td.compile(DENSE, rules=[Rule("idle", is_sum, lambda *_: None)]))
    assert kernel.warnings == (
        'block "matmul" runs on one thread and without vectors: that is how the rule "idle" schedules it',
    )


def test_a_slow_schedule_by_hand_is_reported_without_a_warning():
    model = td.compile(DENSE)
    sch = td.Schedule(model.kernels[0].func)
    sch.parallel(sch.get_loops("matmul")[0])
    kernel = check(td.compile(model.with_kernel(model.kernels[0].name, sch).mod))
    assert kernel.rule is None and kernel.choices == {}
    assert kernel.warnings == ('block "matmul" runs without vectors: its schedule leaves it so',)


def test_sequential_loops_warn_from_the_cache_too_unless_they_are_small():
    assert td.compile(td.parse(PLAIN_LOOPS.format(n=8))).kernels[0].warnings == ()
    for _ in range(2):
        with pytest.warns(td.PerformanceWarning, match="runs on one thread and without vectors"):
            assert td.compile(td.parse(PLAIN_LOOPS.format(n=1024))).kernels[0].rule == "nest"


@pytest.mark.parametrize("command", ["show", "bench"])
def test_the_command_shows_warnings(command, tmp_path, capsys):
    with warnings.catch_warnings(action="ignore"):
        td.compile(td.parse(PLAIN_LOOPS.format(n=1024))).save(tmp_path / "slow.treadle")
    assert not main([command, str(tmp_path / "slow.treadle")])
    assert "warning: in smooth, block" in capsys.readouterr().out


def test_show_names_the_rule(tmp_path, capsys):
    onnx.save(DENSE, tmp_path / "dense.onnx")
    assert not main(["show", str(tmp_path / "dense.onnx")])
    assert capsys.readouterr().out.splitlines()[1].split()[1:3] == ["default", "gemm"]


@pytest.mark.parametrize("rules", [[in_order], Rule("mine", is_sum, in_order), "gemm", None])
def test_malformed_rules_are_refused(rules):
    with pytest.raises(td.TreadleError, match=r"rules is a list of schedules\.Rule"):
        td.compile(DENSE, rules=rules)


def test_an_option_must_be_plain_data():
    a = te.placeholder((8,), name="A")
    sch = td.Schedule(te.create_prim_func([a, ops.relu(a)]))
    report = schedules.apply(sch, rules=[Rule("odd", lambda *_: True, lambda ctx, _: ctx.choose("f", min, [max]))])
    assert "must be numbers, strings" in report.warnings[0]


def has_channels(count):
    """A registered schedule that takes only the convolutions with so many filters."""

    def mine(sch, block, target):
        *_, filters = (axis for axis in sch.get(block).axes if axis.kind == "spatial")
        return None if int(filters.extent) == count else NotImplemented

    return mine


def test_a_registered_schedule_costs_only_its_own_convolutions_their_winograd():
    weights = {"a": RNG.standard_normal((64, 64, 3, 3), "float32"), "b": RNG.standard_normal((96, 64, 3, 3), "float32")}
    text = "(float[1, 64, 28, 28] x) => (float[1, 96, 28, 28] y) { h = Conv<PADS>(x, a) y = Conv<PADS>(h, b) }"
    source = written(text.replace("PADS", "pads=[1, 1, 1, 1]"), **weights)
    x = RNG.standard_normal((1, 64, 28, 28), "float32")
    schedules.register("conv", device="takes_96")(has_channels(96))
    schedules.register("matmul", device="takes_96")(lambda *_: None)
    with pytest.warns(td.PerformanceWarning, match='the rule "mine"'):
        model = td.compile(source, "cpu --device=takes_96")
    assert [kernel.rule for kernel in model.kernels if "conv" in kernel.name] == ["winograd", "mine"]
    np.testing.assert_allclose(model(x), expected(source, {"x": x})[0], atol=0.01)


def test_a_registered_schedule_costs_only_its_own_convolutions_their_integers():
    weights = {name: RNG.integers(-99, 99, (n, 16, 3, 3), "int8") for name, n in {"a": 16, "b": 24}.items()}
    body = "".join(f"{n}f = DequantizeLinear({n}, s, zero) {n}y = Conv(xf, {n}f) " for n in weights)
    head = "(uint8[1, 16, 6, 6] x) => (float[1, 16, 4, 4] ay, float[1, 24, 4, 4] by)"
    constants = {"s": np.float32(0.5), "zero": np.int8(0), "z": np.uint8(128)}
    source = written(f"{head} {{ xf = DequantizeLinear(x, s, z) {body} }}", **weights, **constants)
    schedules.register("conv", device="takes_24")(has_channels(24))
    model, x = td.compile(source, "cpu --device=takes_24"), RNG.integers(0, 255, (1, 16, 6, 6), "uint8")
    found = {k.rule: "tensorize" in str(k.trace) for k in model.kernels if "conv" in k.name}
    assert found == {"gemm": True, "mine": False}
    for got, want in zip(model(x), expected(source, {"x": x})):
        assert np.array_equal(got, want)


LAYERS = {
    "bottleneck": (
        "float[{n}, 256, 28, 28]",
        "p = Conv(x, a) q = Relu(p) r = Conv<pads=[1, 1, 1, 1]>(q, b) s = Relu(r) t = Conv(s, c) y = Add(t, x)",
        {"a": (64, 256, 1, 1), "b": (64, 64, 3, 3), "c": (256, 64, 1, 1)},
    ),
    "separable": (
        "float[{n}, 96, 56, 56]",
        "p = Conv<pads=[1, 1, 1, 1], group=96>(x, a) q = MaxPool<kernel_shape=[1, 1]>(p) y = Conv(q, b)",
        {"a": (96, 1, 3, 3), "b": (96, 96, 1, 1)},
    ),
    "transformer": (
        "float[{n}, 384, 256]",
        "p = LayerNormalization(x, g) k = Transpose<perm=[0, 2, 1]>(p) s = MatMul(p, k) w = Softmax(s) "
        "v = MatMul(w, p) h = MatMul(v, a) e = Erf(h) y = MatMul(e, b)",
        {"g": (256,), "a": (256, 1024), "b": (1024, 256)},
    ),
}


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_layers_of_common_networks_have_no_warnings(layer, batch):
    tensor, body, shapes = LAYERS[layer]
    weights = {name: RNG.standard_normal(shape, "float32") for name, shape in shapes.items()}
    source = written(f"({tensor} x) => ({tensor} y)".format(n=batch) + f"{{ {body} }}", **weights)
    kernels = td.compile(source).kernels
    assert all(kernel.rule for kernel in kernels) and [kernel.warnings for kernel in kernels if kernel.warnings] == []
